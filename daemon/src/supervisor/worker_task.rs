//! The task that sees one learner's worker through from its start to its receipt.
//!
//! It reports what happens to the supervisor and decides nothing: even after a crash it waits to be
//! told to reclaim, so that every end takes the same path.

use std::sync::Arc;

use gpud_proto::clip;
use gpud_proto::v1::{self as pb, Cause};
use gpud_wire::messages::{FromWorker, Why};
use nix::sys::signal::Signal;
use tokio::sync::Notify;

pub use super::start::Job;
use super::worker::Worker;
use super::{Context, MOST_WORKER_BYTES, reclaim, start};
use crate::ledger::Event;
use crate::lock;
use crate::supervisor::Remote;

/// What a user's process says is kept, recorded and shown to all, so it is cut to this.
pub const MOST_TEXT: usize = 2048;

pub struct Life {
    pub context: Arc<Context>,
    pub supervisor: Remote,
    pub id: String,
    pub devices: Vec<pb::Assignment>,
    /// Notified once, when the ledger says to reclaim.
    pub halt: Arc<Notify>,
}

impl Life {
    pub async fn begin(self, job: Job) {
        let mut slot = None;
        let started = tokio::select! {
            biased;
            () = self.halt.notified() => None,
            started = start::start(&self.context, &job, &mut slot) => Some(started),
        };
        drop(job);
        match (started, slot) {
            (Some(Ok(cold_reason)), Some(worker)) => {
                let cold_reason = cold_reason.map(|reason| clip(&reason, MOST_TEXT));
                let (id, theirs) = (self.id.clone(), worker.clone());
                self.supervisor.tell(move |supervisor| supervisor.started(id, theirs, cold_reason));
                self.resume(worker).await;
            }
            (started, slot) => {
                if let Some(Err(end)) = started {
                    self.report(end).await;
                }
                self.reclaim(slot.as_deref()).await;
            }
        }
    }

    /// Takes over a worker that is running.
    pub async fn resume(self, worker: Arc<Worker>) {
        let end = tokio::select! {
            biased;
            () = self.halt.notified() => None,
            end = ruin(&worker) => Some(end),
            end = death(&self.context, &worker) => Some(end),
        };
        if let Some(end) = end {
            self.report(end).await;
        }
        self.reclaim(Some(&worker)).await;
    }

    async fn report(&self, end: pb::End) {
        let (message, stderr_tail) =
            (clip(&end.message, MOST_TEXT), clip(&end.stderr_tail, 8 * MOST_TEXT));
        let end = pb::End { message, stderr_tail, ..end };
        self.supervisor.send(Event::Failed { id: self.id.clone(), end });
        self.halt.notified().await;
    }

    async fn reclaim(&self, worker: Option<&Worker>) {
        let receipt = match worker {
            Some(worker) => reclaim::reclaim(&self.context, worker, &self.devices).await,
            None => reclaim::nothing(&self.devices),
        };
        let stuck = receipt.outcome() == pb::Outcome::NotFreed;
        self.supervisor.send(Event::Reclaimed { id: self.id.clone(), receipt });
        if let Some(worker) = worker.filter(|_| stuck) {
            reclaim::recovered(&self.context, worker).await;
            self.supervisor.send(Event::Recovered { id: self.id.clone() });
        }
    }
}

/// Waits for the worker to say that its CUDA context is beyond use, which it may never do.
async fn ruin(worker: &Worker) -> pb::End {
    match worker.tree.to_worker.recv_within(MOST_WORKER_BYTES).await {
        Ok(Some((FromWorker::Ruined { reason }, _))) => pb::End::new(
            Cause::DeviceFault,
            format!("its CUDA context was ruined by an error: {reason}"),
        ),
        _ => std::future::pending().await,
    }
}

/// Waits for the tree to end by itself, and says why it did.
pub async fn death(context: &Context, worker: &Worker) -> pb::End {
    let died = |message: String| pb::End::new(Cause::Died, message);
    let name = |signal| {
        Signal::try_from(signal).map_or(format!("signal {signal}"), |known| known.to_string())
    };
    let Some((why, stderr_tail)) = worker.tree.ending().await else {
        return died("its keeper process was killed".into());
    };
    let end = match why {
        Why::OwnerGone => return pb::End::new(Cause::SessionEnded, "its session ended"),
        Why::Ordered => return pb::End::new(Cause::Destroyed, "it was destroyed"),
        Why::Signalled(signal) => died(format!("its keeper process was sent {}", name(signal))),
        Why::Exited(code) => {
            pb::End { exit_code: Some(code), ..died(format!("its worker exited with code {code}")) }
        }
        Why::Killed(signal) => {
            let own_count = worker.tree.cgroup.as_ref().and_then(|cgroup| cgroup.oom_kills());
            let out_of_memory = signal == Signal::SIGKILL as i32
                && own_count
                    .map_or_else(|| lock(&context.oom).claim(worker.began), |kills| kills > 0);
            let sender = if out_of_memory {
                " as the kernel's OOM killer ran: host memory was exhausted"
            } else {
                ""
            };
            let message = format!("its worker was killed by {}{sender}", name(signal));
            pb::End { signal: Some(signal), out_of_memory, ..died(message) }
        }
    };
    pb::End { stderr_tail, ..end }
}
