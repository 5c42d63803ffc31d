//! Takes a snapshot from a worker, with a trial worker to try it on.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use gpud_proto::Fault;
use gpud_wire::{AsyncChannel, Channel};
use serde_json::json;

use super::Context;
use super::jobs::JobChannel;
use super::snapshot::{Snapshot, job, receive};
use super::start::{self, StartRequest};
use super::worker::Worker;

/// A snapshot that a worker has been asked for.
pub struct Saving {
    /// The worker serves nothing until this closes.
    pub job: JobChannel,
    /// The trial worker's end of the socket on which the two workers talk.
    link: Option<Channel>,
}

impl Saving {
    pub fn begin(worker: &Worker, request: serde_json::Value) -> Result<Self, Fault> {
        let (ours, theirs) = Channel::pair().map_err(failed)?;
        let job = worker.send_job(&job("park", request, "trial"), &[ours.as_fd()])?;
        Ok(Self { job, link: Some(theirs) })
    }

    /// For a worker that has asked by itself, on this channel. It must be sent the returned socket.
    pub fn on(channel: AsyncChannel) -> io::Result<(Self, Channel)> {
        let (ours, theirs) = Channel::pair()?;
        Ok((Self { job: JobChannel::new(channel), link: Some(theirs) }, ours))
    }

    /// Waits for the snapshot, which the worker sends once it has loaded in the trial worker.
    pub async fn finish(
        &mut self,
        context: &Arc<Context>,
        trial: StartRequest,
    ) -> Result<(Snapshot, serde_json::Value), Fault> {
        let mut disposable = Disposable { context: context.clone(), worker: None };
        let link = self.link.take();
        let run_trial = async {
            let started = start::start(context, &trial, &mut disposable.worker).await;
            started.map_err(|end| failed(io::Error::other(end.message)))?;
            let Some((worker, link)) = disposable.worker.as_ref().zip(link) else {
                return Err(failed(io::ErrorKind::NotFound.into()));
            };
            let _job = worker.send_job(&job("trial", json!({}), "link"), &[link.as_fd()])?;
            drop(link);
            std::future::pending().await
        };
        let snapshot = tokio::select! {
            snapshot = receive(&self.job) => snapshot,
            failure = run_trial => failure,
        };
        if let Some(worker) = &disposable.worker {
            worker.tree.discard(&context.tree_maker.children).await;
        }
        disposable.worker = None;
        snapshot
    }
}

/// Ends the trial worker if the parking is abandoned.
struct Disposable {
    context: Arc<Context>,
    worker: Option<Arc<Worker>>,
}

impl Drop for Disposable {
    fn drop(&mut self) {
        if let Some(worker) = self.worker.take() {
            worker.tree.kill();
            let context = self.context.clone();
            tokio::spawn(async move { worker.tree.discard(&context.tree_maker.children).await });
        }
    }
}

fn failed(error: io::Error) -> Fault {
    Fault::system("start a process to try the snapshot in", error)
}
