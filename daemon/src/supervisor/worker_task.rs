//! The task that starts one worker, watches it, and finally kills it and writes its receipt.
//!
//! It reports what happens to the supervisor and decides nothing: even after a crash it waits to be
//! told to reclaim, so that every end takes the same path.

use std::sync::Arc;

use gpud_proto::clip;
use gpud_proto::v1::{self as pb, Cause};
use gpud_wire::messages::FromWorker;
use tokio::sync::{Notify, watch};

use super::SupervisorHandle;
use super::keeping::not_restored;
use crate::ledger::Event;
use crate::workers::start::{self, StartRequest};
use crate::workers::worker::Worker;
use crate::workers::{Context, MOST_TEXT, MOST_WORKER_BYTES, death, reclaim};

pub struct WorkerTask {
    pub context: Arc<Context>,
    pub supervisor: SupervisorHandle,
    pub id: String,
    pub view: watch::Receiver<pb::Learner>,
    /// Notified once, when the ledger says to reclaim.
    pub halt: Arc<Notify>,
}

impl WorkerTask {
    pub async fn begin(self, request: StartRequest) {
        let mut slot = None;
        let started = tokio::select! {
            biased;
            () = self.halt.notified() => None,
            started = self.start(&request, &mut slot) => Some(started),
        };
        drop(request);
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

    /// Starts a worker, restores any snapshot into it, and returns why it started cold if it did.
    async fn start(
        &self,
        request: &StartRequest,
        slot: &mut Option<Arc<Worker>>,
    ) -> Result<Option<String>, pb::End> {
        if let Some(snapshot) = &request.snapshot {
            self.supervisor.clear_for_restore(&self.id, &snapshot.memfd).await?;
        }
        let cold_reason = start::start(&self.context, request, slot).await?;
        if let Some((worker, snapshot)) = slot.as_ref().zip(request.snapshot.as_ref()) {
            let (id, theirs) = (self.id.clone(), worker.clone());
            self.supervisor.tell(move |supervisor| supervisor.restoring(id, theirs));
            tokio::select! {
                biased;
                end = death::wait(&self.context, worker) => return Err(end),
                restored = snapshot.restore(worker, request.went_back) => {
                    restored.map_err(not_restored)?
                }
            }
        }
        Ok(cold_reason)
    }

    /// Watches a running worker until it fails or is to be killed.
    pub async fn resume(self, worker: Arc<Worker>) {
        let end = tokio::select! {
            biased;
            () = self.halt.notified() => None,
            end = device_fault(&worker) => Some(end),
            end = death::wait(&self.context, &worker) => Some(end),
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
        let learner = self.view.borrow().clone();
        let receipt = match worker {
            Some(worker) => reclaim::reclaim(&self.context, worker, &learner).await,
            None => reclaim::nothing(&learner.devices),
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
async fn device_fault(worker: &Worker) -> pb::End {
    match worker.tree.to_worker.recv_within(MOST_WORKER_BYTES).await {
        Ok(Some((FromWorker::Ruined { reason }, _))) => pb::End::new(
            Cause::DeviceFault,
            format!("its CUDA context was ruined by an error: {reason}"),
        ),
        _ => std::future::pending().await,
    }
}
