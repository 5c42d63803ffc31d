//! Sends a job to a Python worker, and receives its reports. Closing the job's channel cancels it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use gpud_proto::{Code, Fault, Reason};
use gpud_wire::AsyncChannel;
use gpud_wire::messages::{FromJob, ToWorker};
use serde::de::DeserializeOwned;

use super::worker::Worker;
use crate::base::{UntrustedFds, is_immutable};

pub enum Report {
    Progress(serde_json::Value),
    /// Descriptors for a snapshot to hold.
    Files(Vec<OwnedFd>),
    Done(serde_json::Value, Option<OwnedFd>),
}

pub struct JobChannel(AsyncChannel);

impl Worker {
    /// This never waits, so that a request to park cannot overtake the job.
    pub fn send_job(
        &self,
        job: &ToWorker,
        handles: &[BorrowedFd<'_>],
    ) -> Result<JobChannel, Fault> {
        let failed = |error| Fault::system("start a job", error);
        let (channel, theirs) = AsyncChannel::pair().map_err(failed)?;
        match self.tree.to_worker.try_send(job, &[&[theirs.as_fd()], handles].concat()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(Fault::exhausted(
                Reason::Overloaded,
                "too many calls are waiting for this learner",
                "wait for some of them to finish",
            )),
            // It has died, which the job's reader finds out.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(failed(error)),
            _ => Ok(JobChannel(channel)),
        }
    }
}

impl JobChannel {
    pub fn new(channel: AsyncChannel) -> Self {
        Self(channel)
    }

    pub fn channel(&self) -> &AsyncChannel {
        &self.0
    }

    /// None if the worker has hung up.
    pub async fn next(&self) -> Result<Option<Report>, Fault> {
        Ok(match self.0.recv_within(super::MOST_WORKER_BYTES).await.map_err(bad_reply)? {
            Some((FromJob::Progress { steps }, _)) => Some(Report::Progress(steps)),
            Some((FromJob::Files, fds)) => {
                let mut fds = UntrustedFds(fds);
                if !fds.0.iter().all(is_path_only) {
                    return Err(bad_reply("it sent an open file"));
                }
                Some(Report::Files(std::mem::take(&mut fds.0)))
            }
            Some((FromJob::Done { result }, fds)) => {
                Some(Report::Done(result, UntrustedFds(fds).0.pop_if(|fd| is_immutable(fd))))
            }
            Some((FromJob::Failed { fault }, _)) => return Err(with_reason(parse(fault)?)),
            None => None,
        })
    }

    /// Waits for a job that reports no progress. The outer `None` means that the worker has hung
    /// up, and the inner one that the job made no file.
    pub async fn outcome(&self) -> Result<Option<Option<OwnedFd>>, Fault> {
        match self.next().await? {
            Some(Report::Done(_, file)) => Ok(Some(file)),
            Some(_) => Err(bad_reply("it reported progress")),
            None => Ok(None),
        }
    }

    /// If this fails the worker has gone, which the job's reader finds out.
    pub async fn send_files(&self, files: &[OwnedFd]) {
        let fds: Vec<_> = files.iter().map(AsFd::as_fd).collect();
        let _ = self.0.send(&FromJob::Files, &fds).await;
    }
}

fn is_path_only(fd: &OwnedFd) -> bool {
    rustix::fs::fcntl_getfl(fd).is_ok_and(|flags| flags.contains(rustix::fs::OFlags::PATH))
}

/// A worker need not give a reason, and memory is all that one can run out of.
fn with_reason(fault: Fault) -> Fault {
    match (fault.code(), fault.reason()) {
        (Code::ResourceExhausted, Reason::Unspecified) => fault.because(Reason::OutOfMemory),
        _ => fault,
    }
}

pub fn parse<T: DeserializeOwned>(value: serde_json::Value) -> Result<T, Fault> {
    serde_json::from_value(value).map_err(bad_reply)
}

pub fn bad_reply(error: impl std::fmt::Display) -> Fault {
    let hint = "install the daemon's release of gpud for the learner's interpreter";
    Fault::new(Code::Internal, format!("cannot understand the worker: {error}"), hint)
}
