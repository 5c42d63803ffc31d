//! Receives a snapshot and its files from a worker, and gives them to another.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use gpud_proto::Fault;
use gpud_wire::messages::ToWorker;
use serde_json::json;

use super::jobs::{JobChannel, Report, bad_reply};
use super::worker::Worker;

/// Tells a worker how many seconds old its snapshot for recovery may get.
pub const RECOVER: &str = "GPUD_RECOVER";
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

    pub async fn restore(&self, worker: &Worker, went_back: bool) -> Result<(), Fault> {
        let request = json!({"batches": self.files.len(), "went_back": went_back});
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

pub(super) fn job(kind: &str, request: serde_json::Value, file: &str) -> ToWorker {
    ToWorker::Job { kind: kind.into(), request, handles: vec![(file.into(), file.into())] }
}

/// The snapshot, and what the worker says of it.
pub(super) async fn receive(job: &JobChannel) -> Result<(Snapshot, serde_json::Value), Fault> {
    let mut files = Vec::new();
    loop {
        match job.next().await? {
            Some(Report::Files(batch))
                if batch.len() <= FILES_PER_MESSAGE
                    && files.len() < MOST_FILES / FILES_PER_MESSAGE =>
            {
                files.push(Arc::new(batch))
            }
            Some(Report::Done(result, Some(memfd))) => {
                return Ok((Snapshot { memfd: Arc::new(memfd), files }, result));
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
