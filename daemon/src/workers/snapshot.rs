//! Takes a snapshot from a worker, with a trial worker to try it on, and restores one.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use gpud_proto::Fault;
use gpud_wire::Channel;
use gpud_wire::messages::ToWorker;
use serde_json::json;

use super::Context;
use super::jobs::{JobChannel, Report, bad_reply};
use super::start::{self, StartRequest};
use super::worker::Worker;

/// How many files a snapshot may hold. `python/gpud/_snapshot/files.py` has the same figure.
const MOST_FILES: usize = 240;
/// A message takes 16 descriptors, and a long one needs one of them for itself.
const FILES_PER_MESSAGE: usize = 15;

pub struct Snapshot {
    pub memfd: Arc<OwnedFd>,
    /// The files that the learner had open or mapped, in batches that each fit a message. They are
    /// `O_PATH` descriptors: those keep a replaced file alive, and cannot be read or block a close.
    pub files: Vec<Arc<Vec<OwnedFd>>>,
}

impl Snapshot {
    pub fn bytes(&self) -> u64 {
        rustix::fs::fstat(&self.memfd).map_or(0, |stat| stat.st_size as u64)
    }

    pub async fn restore(&self, worker: &Worker) -> Result<(), Fault> {
        let request = json!({"batches": self.files.len()});
        let job = worker.send_job(&job("restore", request, "snapshot"), &[self.memfd.as_fd()])?;
        for batch in &self.files {
            job.send_files(batch).await;
        }
        match job.outcome().await? {
            Some(_) => Ok(()),
            None => Err(hung_up().await),
        }
    }
}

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

    /// Waits for the snapshot, which the worker sends once it has loaded in the trial worker.
    pub async fn finish(
        &mut self,
        context: &Arc<Context>,
        trial: StartRequest,
    ) -> Result<Snapshot, Fault> {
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

fn job(kind: &str, request: serde_json::Value, file: &str) -> ToWorker {
    ToWorker::Job { kind: kind.into(), request, handles: vec![(file.into(), file.into())] }
}

fn failed(error: io::Error) -> Fault {
    Fault::system("start a process to try the snapshot in", error)
}

async fn receive(job: &JobChannel) -> Result<Snapshot, Fault> {
    let mut files = Vec::new();
    loop {
        match job.next().await? {
            Some(Report::Files(batch))
                if batch.len() <= FILES_PER_MESSAGE
                    && files.len() < MOST_FILES / FILES_PER_MESSAGE =>
            {
                files.push(Arc::new(batch))
            }
            Some(Report::Done(_, Some(memfd))) => {
                return Ok(Snapshot { memfd: Arc::new(memfd), files });
            }
            Some(_) => return Err(bad_reply("it sent no snapshot")),
            None => return Err(hung_up().await),
        }
    }
}

/// If the worker has died, its keeper gives a better reason before this returns.
async fn hung_up() -> Fault {
    tokio::time::sleep(Duration::from_secs(5)).await;
    bad_reply("it hung up")
}
