//! Takes a learner's snapshot, and counts the callers that wait for it to be resumed.
//!
//! A worker that has sent its snapshot serves nothing until its job's channel closes, and then
//! reads in the activity page whether the parking is committed. The daemon commits only once the
//! holder has the snapshot. So whenever the daemon dies, exactly one of the two is the learner.

use std::time::Duration;

use gpud_proto::{Code, Fault, v1 as pb};
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::{Supervisor, SupervisorHandle, Task};
use crate::ledger::Event;
use crate::platform::scheduler;
use crate::store::records::{Record, files_key, snapshot_key};
use crate::workers::environment;
use crate::workers::snapshot::Snapshot;
use crate::workers::start::StartRequest;
use crate::workers::trial::Saving;
use crate::workers::worker::Worker;

/// How long an idle worker may take to begin its snapshot, and to finish it.
const TO_BEGIN: Duration = Duration::from_secs(2);
const TO_FINISH: Duration = Duration::from_secs(15 * 60);

/// What a parking may lose. Each allows all that the one before it does.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Loss {
    Nothing,
    /// Objects that the learner does not reach, and autograd graphs.
    Unreached,
    /// Threads and child processes.
    Background,
    /// Random state that no snapshot can hold, so that a seeded run changes.
    Anything,
}

/// One attempt at a snapshot. Dropping it abandons the attempt.
pub struct Attempt {
    number: u64,
    _task: Task,
    /// Tells whoever asked for the parking if it fails.
    asker: Option<oneshot::Sender<Fault>>,
}

/// Held by whoever has asked for a parking. Dropping it abandons one that is not yet committed.
pub struct ParkGuard {
    pub failure: oneshot::Receiver<Fault>,
    supervisor: SupervisorHandle,
    id: String,
    number: u64,
}

/// Held by each caller that waits for a resume. Dropping the last one leaves the learner parked.
pub struct ResumeGuard(SupervisorHandle, String);

impl Drop for ParkGuard {
    fn drop(&mut self) {
        let (id, number) = (self.id.clone(), self.number);
        self.supervisor.tell(move |supervisor| supervisor.not_saved(id, number, None));
    }
}

impl Drop for ResumeGuard {
    fn drop(&mut self) {
        let id = self.1.clone();
        self.0.tell(move |supervisor| {
            let Some(slot) = supervisor.slots.get_mut(&id) else { return };
            slot.wakers -= 1;
            if slot.wakers == 0 {
                supervisor.report(Event::Withdraw(id));
            }
        });
    }
}

impl Supervisor {
    /// Begins a parking. `None` if the learner's state does not allow one now.
    pub fn park(
        &mut self,
        id: &str,
        parking: pb::Parking,
        loss: Loss,
    ) -> Result<Option<ParkGuard>, Fault> {
        self.slots.entry(id.into()).and_modify(|slot| slot.loss = loss);
        let before = self.attempts;
        self.apply(Event::Park { id: id.into(), parking })?;
        let attempt = self.slots.get_mut(id).and_then(|slot| slot.attempt.as_mut());
        Ok(attempt.filter(|attempt| attempt.number > before).map(|attempt| {
            let (asker, failure) = oneshot::channel();
            attempt.asker = Some(asker);
            ParkGuard {
                failure,
                supervisor: self.own_handle.clone(),
                id: id.into(),
                number: attempt.number,
            }
        }))
    }

    /// Sends a parked learner to the queue. Any other is left as it is.
    pub fn wake(&mut self, id: &str) -> Result<Option<ResumeGuard>, Fault> {
        self.measure();
        let Some(slot) = self.slots.get_mut(id) else { return Ok(None) };
        if slot.view.borrow().state() == pb::State::Parked {
            slot.resume_error = None;
        }
        slot.wakers += 1;
        let guard = ResumeGuard(self.own_handle.clone(), id.into());
        self.apply(Event::Resume(id.into())).map(|()| Some(guard))
    }

    /// Why the last attempt to bring a learner back failed.
    pub fn resume_error(&self, id: &str) -> Option<Fault> {
        self.slots.get(id)?.resume_error.clone()
    }

    pub(super) fn save(&mut self, id: String, idle: Option<Duration>) {
        let Some((trial, slot)) = self.trial(&id).zip(self.slots.get_mut(&id)) else { return };
        let Some(worker) = slot.worker.clone() else { return };
        let loss = match idle {
            Some(_) if self.context.policy().park_with_loss => Loss::Background,
            Some(_) => Loss::Nothing,
            None => slot.loss,
        };
        let idle_seconds = idle.map(|idle| idle.as_secs_f64());
        let request = serde_json::json!({
            "idle_seconds": idle_seconds,
            "lossless": loss == Loss::Nothing,
            "may_lose_background": loss >= Loss::Background,
            "may_lose_seeds": loss == Loss::Anything,
            "standalone": slot.view.borrow().kept,
        });
        let (saving, context) = (Saving::begin(&worker, request), self.context.clone());
        self.attempts += 1;
        let (number, supervisor) = (self.attempts, self.own_handle.clone());
        let task = Task::spawn(async move {
            let saved = async {
                let mut saving = saving?;
                let snapshot = tokio::select! {
                    snapshot = saving.finish(&context, trial) => snapshot?.0,
                    fault = overdue(&worker), if idle.is_some() => return Err(fault),
                };
                let theirs = id.clone();
                let stored = supervisor
                    .ask(move |s| Ok(s.offer_snapshot(&theirs, number, snapshot)))
                    .await?;
                stored
                    .await
                    .map_err(|_| Fault::system("keep the snapshot", "there is no holder"))?;
                let id = id.clone();
                // The job's channel goes along, so that it cannot close before the commit.
                supervisor.tell(move |s| drop((s.commit(id, number), saving.job)));
                Ok(())
            };
            if let Err(fault) = saved.await {
                supervisor.tell(move |s| s.not_saved(id, number, Some(fault)));
            }
        });
        slot.attempt = Some(Attempt { number, _task: task, asker: None });
    }

    /// A worker like the one that will restore this learner, but with no device.
    pub(super) fn trial(&self, id: &str) -> Option<StartRequest> {
        let slot = self.slots.get(id)?;
        let mut program = slot.program.clone()?;
        environment::grant(&mut program.env, &[], &self.context.monitor.latest());
        scheduler::set_socket_variable(&mut program.env);
        program.cwd = "/".into();
        let owner = self.owner(&slot.view.borrow().session).or(scheduler::anchor());
        // A trial has no list of shared memory, since it makes none and must remove none.
        let shared_memory = String::new();
        Some(StartRequest {
            program,
            owner,
            shared_memory,
            gpus: Vec::new(),
            snapshot: None,
            went_back: false,
        })
    }

    fn is_current(&self, id: &str, number: u64) -> bool {
        let attempt = self.slots.get(id).and_then(|slot| slot.attempt.as_ref());
        attempt.is_some_and(|attempt| attempt.number == number)
    }

    /// Gives the snapshot to the holder. The result resolves once the holder has it.
    fn offer_snapshot(
        &mut self,
        id: &str,
        number: u64,
        snapshot: Snapshot,
    ) -> oneshot::Receiver<()> {
        if self.is_current(id, number) {
            self.hold_snapshot(id, snapshot, None);
        }
        self.holder.flush()
    }

    fn commit(&mut self, id: String, number: u64) -> Option<()> {
        let slot = self.slots.get(&id).filter(|_| self.is_current(&id, number))?;
        let bytes = slot.snapshot.as_ref()?.bytes();
        if let Err(error) = slot.worker.as_ref()?.commit_parking() {
            self.not_saved(id, number, Some(Fault::system("park the learner", error)));
            return None;
        }
        self.slots.get_mut(&id)?.attempt = None;
        self.report(Event::Saved { id: id.clone(), bytes });
        self.record_snapshot(&id);
        Some(())
    }

    fn not_saved(&mut self, id: String, number: u64, fault: Option<Fault>) {
        if !self.is_current(&id, number) {
            return;
        }
        let Some(slot) = self.slots.get_mut(&id) else { return };
        // It gets a whole idle time before the next attempt.
        slot.worker.iter().for_each(|worker| worker.reset_idle_time());
        let reason = match (slot.attempt.take().and_then(|attempt| attempt.asker), fault) {
            (Some(asker), Some(fault)) => asker.send(fault).ok().and(None),
            // `Aborted` means that the learner was not idle after all, which is not worth showing.
            (_, fault) => fault.filter(|fault| fault.code() != Code::Aborted),
        };
        let reason = reason.map(|fault| gpud_proto::clip(&fault.message, 1000));
        self.report(Event::NotSaved { id: id.clone(), reason });
        self.outgrow_snapshot(&id);
    }

    pub(super) fn record_snapshot(&self, id: &str) {
        let Some((slot, plan)) = self.slots.get(id).zip(self.plan(id)) else { return };
        let Some(snapshot) = slot.snapshot.clone() else { return };
        let learner = Box::new(slot.view.borrow().clone());
        let session = learner.session.clone();
        // The files go first, so that the holder never has a snapshot without them.
        for (batch, files) in snapshot.files.iter().enumerate() {
            let record = Record::SnapshotFiles { learner: id.into(), batch };
            self.record(&record.key(), &session, &record, files.clone());
        }
        let record = Record::Snapshot { learner, plan };
        self.record(&record.key(), &session, &record, snapshot.memfd.clone());
    }

    pub(super) fn drop_snapshot(&mut self, id: &str) {
        if let Some(snapshot) = self.slots.get_mut(id).and_then(|slot| slot.snapshot.take()) {
            self.holder.forget(&snapshot_key(id));
            (0..snapshot.files.len()).for_each(|batch| self.holder.forget(&files_key(id, batch)));
            crate::base::close_in_background(snapshot);
        }
    }
}

/// Waits until a worker that seemed idle turns out to be in a call, stopped, or stuck.
async fn overdue(worker: &Worker) -> Fault {
    sleep(TO_BEGIN).await;
    if worker.is_busy() {
        return Fault::new(Code::Aborted, "it is in a call", "");
    }
    sleep(if worker.is_saving() { TO_FINISH } else { TO_BEGIN * 5 }).await;
    Fault::precondition("its worker did not answer", "")
}
