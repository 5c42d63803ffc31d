//! Serves a process that claims its learner's GPUs, and tells it of its place in the queue.

use std::io;

use gpud_proto::{Fault, v1 as pb};
use gpud_wire::AsyncChannel;
use gpud_wire::messages::Env;
use serde::de::IgnoredAny;
use tokio::sync::{oneshot, watch};

use super::service::{DRIVER_PATIENCE, Service};
use crate::access::{Caller, Right};
use crate::base::UntrustedFds;

pub struct Claim {
    pub channel: AsyncChannel,
    pub learner: String,
    pub is_fixed: bool,
    pub caller: Caller,
}

pub async fn serve(request: Claim, service: &Service) -> io::Result<()> {
    let Claim { channel, learner, is_fixed, caller } = request;
    match claim(&channel, learner, is_fixed, caller, service).await.transpose() {
        Some(answer) => channel.send(&answer, &[]).await,
        None => Ok(()),
    }
}

/// `None` if the claim was withdrawn, or the daemon or the worker is going.
async fn claim(
    channel: &AsyncChannel,
    learner: String,
    is_fixed: bool,
    caller: Caller,
    Service { supervisor, context, .. }: &Service,
) -> Result<Option<Env>, Fault> {
    let view = supervisor.ask(move |s| Ok(s.watch(&learner, &caller, Right::Use))).await;
    let Ok(view) = view else { return Ok(None) };
    let view = view?;
    let id = view.borrow().id.clone();
    // Without a fresh reading it is placed by the last one.
    let _ = context.monitor.read(None, DRIVER_PATIENCE).await;
    let ((claimant, mut answer), theirs) = (oneshot::channel(), id.clone());
    supervisor.tell(move |supervisor| supervisor.demand(&theirs, is_fixed, claimant));
    let given = tokio::select! {
        given = &mut answer => given.ok(),
        () = report_waits(channel, view) => None,
        received = channel.recv_short::<IgnoredAny>() => {
            drop(received.map(|message| message.map(|(_, fds)| UntrustedFds(fds))));
            None
        }
    };
    let given = match given {
        Some(given) => Some(given),
        // In one step, so that a claim is either withdrawn or its claimant hears of the grant.
        None => {
            let withdraw = supervisor.ask(move |supervisor| {
                answer.close();
                supervisor.review_claimants(&id);
                Ok(answer.try_recv().ok())
            });
            withdraw.await.ok().flatten()
        }
    };
    // The next daemon must know of a grant that is used. Without a holder it adopts nothing.
    let _ = supervisor.until_recorded(|_| {}).await;
    given.transpose()
}

async fn report_waits(channel: &AsyncChannel, mut view: watch::Receiver<pb::Learner>) {
    loop {
        let learner = view.borrow_and_update().clone();
        // While it is restored, its waits go to whoever asked for that.
        let is_its_own = learner.state() != pb::State::Starting;
        if let Some(pb::Wait { position, reason }) = learner.wait.filter(|_| is_its_own) {
            let line = format!("waiting, number {position} in the queue: {reason}");
            // A slow reader misses some.
            let _ = channel.try_send(&serde_json::json!({"Waiting": line}), &[]);
        }
        if view.changed().await.is_err() {
            return;
        }
    }
}
