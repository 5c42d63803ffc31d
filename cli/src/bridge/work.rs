//! Passes a wait for submitted work on to Python.

use std::os::fd::OwnedFd;

use futures_util::TryStreamExt;
use gpud_client::{Client, Code, Fault, Target, v1 as pb};
use gpud_wire::AsyncChannel;
use serde_json::Value;

use crate::context::work::Wait;

/// A socket that gets each update as a `Result`. Closing it ends the wait.
pub async fn relay(target: &Target, request: pb::WaitWorkRequest) -> Result<OwnedFd, Fault> {
    let mut wait = Wait::begin(target, request).await?;
    let (ours, theirs) = AsyncChannel::pair().map_err(|error| Fault::system("wait", error))?;
    tokio::spawn(async move {
        loop {
            let update = tokio::select! {
                update = wait.next() => update,
                _ = ours.recv::<Value>() => return,
            };
            let goes_on = update.as_ref().is_ok_and(|update| update.result.is_none());
            if ours.send(&update, &[]).await.is_err() || !goes_on {
                return;
            }
        }
    });
    Ok(theirs)
}

/// The kept learner of this name, if it has died with work that no one had waited for.
pub async fn ended_unseen(client: &Client, learner: String) -> Option<pb::Learner> {
    // A live one that answers to it is another session's, and must not be waited for.
    match client.learner(&learner).await {
        Ok(found) if found.end.is_some() => {}
        Err(fault) if fault.code() == Code::NotFound => {}
        _ => return None,
    }
    let request = pb::WaitWorkRequest { learner, output_from: u64::MAX };
    let first = client.wait_work(request).await.ok()?.try_next().await.ok()??;
    first.learner.filter(|learner| learner.receipt.is_some() && learner.work.is_some())
}
