//! Serves a worker that takes a snapshot and goes on: for a checkpoint, or for recovery.
//!
//! The worker chooses the moment, since only it knows when a call or a step has ended. The daemon
//! starts the trial worker, and holds a snapshot that is for recovery.

use std::io;
use std::os::fd::AsFd;

use gpud_proto::{Fault, clip};
use gpud_wire::AsyncChannel;
use serde_json::json;

use super::service::Service;
use crate::access::Caller;
use crate::supervisor::Asker;
use crate::workers::MOST_TEXT;
use crate::workers::trial::Saving;

pub struct Request {
    pub channel: AsyncChannel,
    pub is_for_recovery: bool,
    pub caller: Caller,
}

pub async fn serve(request: Request, service: &Service) -> io::Result<()> {
    let (Request { channel, is_for_recovery, caller }, supervisor) = (request, &service.supervisor);
    let pid = caller.peer.pid.unwrap_or(0);
    let Asker { is_kept, trial, .. } = match supervisor.ask(move |s| s.asker(pid)).await {
        Ok(asker) => asker,
        Err(fault) => return channel.send(&Err::<(), _>(fault), &[]).await,
    };
    let (mut saving, link) = Saving::on(channel)?;
    let answer = Ok::<_, Fault>(json!({"standalone": is_kept}));
    saving.job.channel().send(&answer, &[link.as_fd()]).await?;
    drop(link);
    let taken = saving.finish(&service.context, trial).await;
    if !is_for_recovery {
        // The worker writes the file itself, and reads this only if its trial has failed.
        return saving.job.channel().send(&taken.map(drop), &[]).await;
    }
    let taken = taken.map(|(snapshot, lacks)| (snapshot, lacks.as_str().map(shorten)));
    let failure = taken.as_ref().err().cloned();
    let taken = taken.map_err(|fault| shorten(&fault.message));
    let held = async {
        let recorded = supervisor.ask(move |s| s.protect(pid, taken)).await?.await;
        recorded.map_err(|_| Fault::system("keep the snapshot", "there is no holder"))?;
        failure.map_or(Ok(()), Err)
    };
    saving.job.channel().send(&held.await, &[]).await
}

fn shorten(text: &str) -> String {
    clip(text, MOST_TEXT)
}
