//! Applies events to the ledger, and carries out the effects that it returns.

use std::sync::Arc;

use gpud_proto::v1::{self as pb, EventKind, State};
use gpud_proto::{CPU, Fault};
use gpud_wire::shared_memory;

use super::worker_task::WorkerTask;
use super::{Load, Supervisor, Task, finishing};
use crate::access::privacy::{Viewer, Visible};
use crate::ledger::{Effect, Event};
use crate::platform::scheduler;
use crate::store::holder::HasFds;
use crate::store::records::{Plan, Record, WorkerRecord};
use crate::workers::start::StartRequest;
use crate::workers::worker::Worker;
use crate::workers::{Kind, environment};

impl Supervisor {
    /// Applies an event that states a fact, which the ledger cannot refuse.
    pub fn report(&mut self, event: Event) {
        let _ = self.apply(event);
    }

    pub fn apply(&mut self, event: Event) -> Result<(), Fault> {
        // These events can admit a learner, so the ledger first needs the latest figures.
        let makes_room = matches!(event, Event::Reclaimed { .. } | Event::Recovered { .. });
        let admits = matches!(event, Event::Create { .. }) || makes_room && self.ledger.has_queue();
        if admits || (self.owes_measurement && !matches!(event, Event::Activity { .. })) {
            self.measure();
        }
        if matches!(event, Event::Stop) {
            self.forget_remains(|_| true);
        }
        for effect in self.ledger.apply(event)? {
            self.carry_out(effect);
        }
        self.update_load();
        Ok(())
    }

    pub(super) fn update_load(&self) {
        let is_active = self.slots.values().any(|slot| slot.view.borrow().state() != State::Parked);
        let load = match (is_active, self.holds_nothing()) {
            (_, true) => Load::Nothing,
            (false, false) => Load::Handles,
            (true, false) => Load::Learners,
        };
        self.load.send_if_modified(|old| std::mem::replace(old, load) != load);
    }

    pub(super) fn carry_out(&mut self, effect: Effect) {
        self.changes += 1;
        match effect {
            Effect::Launch(id) => self.launch(&id),
            Effect::Answer(id, outcome) => self.answer_claimants(&id, outcome),
            Effect::Time(id, patience) => {
                let (own_handle, late) = (self.own_handle.clone(), Event::Late(id.clone()));
                let timer = Task::spawn(async move {
                    tokio::time::sleep(patience).await;
                    own_handle.send(late);
                });
                self.slots.entry(id).and_modify(|slot| slot.timer = Some(timer));
            }
            Effect::Save(id, idle) => self.save(id, idle),
            Effect::Finish(id, end) => self.finish(id, end),
            Effect::Reclaim(id) => {
                self.slots.get(&id).iter().for_each(|slot| slot.halt.notify_one())
            }
            Effect::NotResumed(id, fault) => {
                self.slots.entry(id).and_modify(|slot| slot.resume_error = Some(fault));
            }
            Effect::Update(learner) => {
                self.slots.get(&learner.id).map(|slot| slot.view.send_replace(*learner.clone()));
                self.keep(&learner.id);
            }
            Effect::Announce(event) => self.announce(*event),
        }
    }

    pub(super) fn worker_task(&self, id: &str) -> Option<WorkerTask> {
        let slot = self.slots.get(id)?;
        Some(WorkerTask {
            context: self.context.clone(),
            supervisor: self.own_handle.clone(),
            id: id.into(),
            view: slot.view.subscribe(),
            halt: slot.halt.clone(),
        })
    }

    fn launch(&mut self, id: &str) {
        let Some((worker_task, slot)) = self.worker_task(id).zip(self.slots.get_mut(id)) else {
            return;
        };
        // A command runs once, and its streams must close when it does.
        let once = slot.program.take_if(|program| matches!(program.kind, Kind::Command(_)));
        let Some(mut program) = once.or(slot.program.clone()) else { return };
        let learner = slot.view.borrow();
        let devices = [&learner.devices[..], &learner.offered].concat();
        let gpus: Vec<_> =
            devices.iter().map(|device| device.id.clone()).filter(|id| id != CPU).collect();
        environment::grant(&mut program.env, &devices, &self.context.monitor.latest());
        if !learner.offered.is_empty() {
            program.env.insert(environment::CLAIM.into(), format!("{id} {}", self.context.socket));
        }
        scheduler::set_socket_variable(&mut program.env);
        let snapshot = slot.snapshot.clone();
        if snapshot.is_some() {
            // The snapshot restores the working directory, and the original one may be gone.
            program.cwd = "/".into();
        }
        let owner = self
            .session_watches
            .get(&learner.session)
            .and_then(|session_watch| session_watch.owner);
        let owner = owner.or(scheduler::anchor());
        let shared_memory = shared_memory::list_of(id);
        program.env.insert(shared_memory::LIST.into(), shared_memory.clone());
        tokio::spawn(worker_task.begin(StartRequest {
            program,
            owner,
            shared_memory,
            gpus,
            snapshot,
            went_back: learner.parking.as_ref().is_some_and(|parking| parking.went_back),
        }));
    }

    pub(super) fn restoring(&mut self, id: String, worker: Arc<Worker>) {
        let slot = self.slots.get_mut(&id);
        if let Some(slot) = slot.filter(|slot| slot.view.borrow().state() == State::Starting) {
            slot.restoring = Some(worker);
        }
    }

    pub fn started(&mut self, id: String, worker: Arc<Worker>, cold_reason: Option<String>) {
        self.report(Event::Started { id: id.clone(), pid: worker.tree.worker.pid(), cold_reason });
        // If it is not ready, the start was cancelled, and its snapshot must stay on record.
        if self.slots.get(&id).is_some_and(|slot| slot.view.borrow().state() == State::Ready) {
            self.record_worker(&id, worker);
            self.outgrow_snapshot(&id);
            self.keep(&id);
        }
    }

    /// Stores a learner's running worker in its slot, and with the holder.
    pub(super) fn record_worker(&mut self, id: &str, worker: Arc<Worker>) {
        let Some((plan, slot)) = self.plan(id).zip(self.slots.get_mut(id)) else { return };
        slot.worker = Some(worker.clone());
        self.changes += 1;
        for (gpu, meter) in crate::base::lock(&worker.meters).iter_mut() {
            meter.outside = meter.outside.or(self.ledger.outside(gpu));
        }
        let learner = Box::new(slot.view.borrow().clone());
        let (session, shares_name) = (learner.session.clone(), plan.terms.shares_name);
        let record =
            Record::Learner { learner, shares_name, worker: WorkerRecord::of(&worker), plan };
        self.record(id, &session, &record, worker);
    }

    pub(super) fn plan(&self, id: &str) -> Option<Box<Plan>> {
        let (terms, program) =
            (self.ledger.terms(id)?.clone(), self.slots.get(id)?.program.clone());
        Some(Box::new(Plan { terms, program, finalisers: self.slots[id].finalisers }))
    }

    pub(super) fn record(&self, key: &str, session: &str, record: &Record, kept: Arc<dyn HasFds>) {
        self.holder.put(key, self.owner(session), record.encode(), Some(kept));
    }

    pub(super) fn announce(&mut self, event: pb::Event) {
        match (event.kind(), &event.session, &event.learner, &event.handle) {
            (EventKind::LearnerChanged, _, Some(learner), _) => {
                log(&event, learner, self.context.policy().system);
                self.changed(learner)
            }
            (EventKind::SessionEnded, Some(session), ..) => {
                self.session_watches.remove(&session.id);
                self.holder.forget(&session.id);
            }
            (EventKind::HandleReleased, .., Some(handle)) => {
                self.keep_released(handle);
                crate::base::close_in_background(self.memfds.remove(&handle.id));
                self.holder.forget(&handle.id);
            }
            (EventKind::Drained | EventKind::Undrained, ..) => {
                tracing::info!(by = event.by_uid, why = event.reason, "{}", event.kind())
            }
            _ => {}
        }
        let _ = self.events.send(pb::Event { time: crate::base::now(), ..event });
    }

    fn changed(&mut self, learner: &pb::Learner) {
        let (id, state) = (&learner.id, learner.state());
        let Some(slot) = self.slots.get_mut(id) else { return };
        let has_claimed = !slot.view.borrow().offered.is_empty() && !learner.devices.is_empty();
        if state == State::Ended {
            finishing::publish_end(slot.view.clone(), learner.clone());
        } else {
            slot.view.send_replace(learner.clone());
        }
        slot.timer.take_if(|_| state != State::Queued && learner.wait.is_none());
        slot.attempt.take_if(|_| state != State::Parking);
        slot.restoring.take_if(|_| state != State::Starting);
        match state {
            _ if has_claimed => self.note_claim(learner),
            State::Ready | State::Busy => self.forget_namesakes(learner),
            State::Parked => {
                slot.claimants.clear();
                if let Some(worker) = slot.worker.take() {
                    slot.finalisers = finishing::finalisers(&worker);
                    self.note_lost_work(learner, &worker);
                }
                self.record_snapshot(id);
                self.holder.forget(id);
            }
            // A daemon that dies now must not bring back what was destroyed.
            State::Draining => self.drop_snapshot(id),
            State::Ended => {
                self.keep_remains(learner);
                self.keep_ended(learner);
                self.drop_snapshot(id);
                self.slots.remove(id);
                self.holder.forget(id);
            }
            _ => {}
        }
        self.keep(id);
    }
}

fn log(event: &pb::Event, learner: &pb::Learner, is_shared: bool) {
    let receipt = match learner.state() {
        State::Ended => learner.receipt.as_ref(),
        State::Parked => learner.parking.as_ref().and_then(|parking| parking.receipt.as_ref()),
        _ => None,
    };
    if let Some(receipt) = receipt {
        // Those who can read the system's journal need not be gpud's admins.
        let reader = if is_shared { Viewer::Anyone } else { Viewer::User(learner.uid) };
        let event = event.clone().seen_by(reader);
        tracing::info!(
            learner = learner.id,
            name = learner.name,
            owner = learner.uid,
            by = event.by_uid,
            why = event.reason,
            outcome = %receipt.outcome(),
            freed = receipt.freed_bytes,
            reason = receipt.reason,
            "{}",
            learner.state()
        );
    }
}
