//! Moves a learner from one state to the next, from its creation to its end.

use gpud_proto::Fault;
use gpud_proto::v1::{self as pb, Cause, EventKind};

use super::capacity::not_admitted;
use super::learner::{Builder, Learner, State};
use super::{ENDED_KEPT, Effect, Ledger, Terms, Want};

impl Ledger {
    pub(super) fn create(&mut self, info: pb::Learner, terms: Terms) -> Result<(), Fault> {
        if terms.on_demand && (terms.exclusive || !terms.can_park) {
            let message = "`on_demand` goes with neither `exclusive` nor `command`";
            return Err(Fault::invalid(message, "leave `on_demand` unset"));
        }
        let learner = self.arrive(info, terms)?;
        self.check_admitting(&learner)?;
        let replaced: Vec<_> = self.namesakes(&learner).map(|old| old.info.id.clone()).collect();
        self.check_count(learner.info.uid, &replaced)?;
        self.check_request(&learner.terms, learner.info.uid)?;
        let id = learner.info.id.clone();
        self.live.insert(id.clone(), learner);
        self.enqueue(&id);
        self.make_way_for(&id);
        Ok(())
    }

    pub(super) fn copy(&mut self, info: pb::Learner, original: &str) -> Result<(), Fault> {
        // A user who is at their quota of learners must still be able to read one.
        self.check_count(info.uid, &[original.into()])?;
        let user = self.terms(original).map(|terms| terms.user.clone()).unwrap_or_default();
        let terms = Terms { want: Want::cpu(), can_park: true, user, ..Terms::default() };
        self.adopt(pb::Learner { finishing: None, ..info }, terms, false, true)
    }

    pub(super) fn adopt(
        &mut self,
        info: pb::Learner,
        terms: Terms,
        has_worker: bool,
        has_snapshot: bool,
    ) -> Result<(), Fault> {
        let finishing = info.finishing.clone();
        let mut learner = Learner { has_snapshot, ..self.arrive(info, terms)? };
        if !has_worker {
            learner.note_lost_worker();
        }
        let id = learner.info.id.clone();
        self.live.insert(id.clone(), learner);
        match (has_worker, has_snapshot) {
            (true, true) => self.vacate(&id),
            (true, false) => self.enter(&id, State::Ready),
            (false, _) => self.enter(&id, State::Parked),
        }
        let has_gone = |builder: &Builder| match builder {
            Builder::Daemon => true,
            Builder::Session(session) => !self.sessions.contains_key(session),
        };
        if self.live[&id].terms.builder.as_ref().is_some_and(has_gone) {
            self.end(&id, pb::End::new(Cause::Destroyed, "its creation was cut short"));
        } else if let Some(end) = finishing {
            self.finish(&id, end);
        }
        Ok(())
    }

    fn arrive(&mut self, mut info: pb::Learner, terms: Terms) -> Result<Learner, Fault> {
        self.check_session(&info.session, info.uid)?;
        self.arrivals += 1;
        info.exclusive = terms.exclusive;
        let state = State::Starting;
        Ok(Learner {
            info,
            terms,
            arrival: self.arrivals,
            has_snapshot: false,
            finishing: None,
            demand: None,
            state,
        })
    }

    /// The reason of the drain that keeps this learner out. A parked one may come back with no GPU,
    /// so that its owner can save it before the machine goes down.
    pub(super) fn drain_against(&self, learner: &Learner) -> Option<&String> {
        let takes_no_gpu = learner.terms.want.is_cpu() || learner.wants_only_a_worker();
        self.drain_reason.as_ref().filter(|_| !(learner.has_snapshot && takes_no_gpu))
    }

    pub(super) fn check_admitting(&self, learner: &Learner) -> Result<(), Fault> {
        let Some(reason) = self.drain_against(learner) else { return Ok(()) };
        let hint = match learner.has_snapshot {
            true => {
                "it stays parked until the drain ends; `gpud.fetch(learner)` and `gpud export` still work, and so does `gpud.move(learner, \"cpu\")`"
            }
            false => "try again when the administrator has run `gpud drain --cancel`",
        };
        Err(not_admitted(format!("admission is stopped: {reason}"), hint))
    }

    pub(super) fn started(&mut self, id: &str, pid: u32, cold_reason: Option<String>) {
        if let Some(learner @ Learner { state: State::Starting, .. }) = self.live.get_mut(id) {
            (learner.info.pid, learner.info.cold_reason) = (Some(pid), cold_reason);
            learner.has_snapshot = false;
            self.enter(id, State::Ready);
        }
    }

    pub(super) fn park(&mut self, id: &str, parking: pb::Parking) -> Result<(), Fault> {
        let Some(learner) = self.live.get(id) else { return Ok(()) };
        if !learner.terms.can_park {
            let message = "this learner cannot be parked: it runs a command";
            return Err(Fault::precondition(message, "wait for it, or destroy it"));
        }
        if matches!(learner.state, State::Ready | State::Busy) {
            self.enter(id, State::Saving(parking));
            self.effects.push(Effect::Save(id.into(), None));
        }
        Ok(())
    }

    pub(super) fn saved(&mut self, id: &str, snapshot_bytes: u64) {
        let Some(learner) = self.live.get_mut(id) else { return };
        let State::Saving(parking) = &learner.state else { return };
        learner.info.parking = Some(pb::Parking { snapshot_bytes, ..parking.clone() });
        learner.info.parkings += 1;
        (learner.info.not_parked_reason, learner.has_snapshot) = (None, true);
        self.vacate(id);
    }

    pub(super) fn not_saved(&mut self, id: &str, reason: Option<String>) {
        if let Some(learner @ Learner { state: State::Saving(_), .. }) = self.live.get_mut(id) {
            learner.info.not_parked_reason = reason;
            self.enter(id, State::Ready);
        }
    }

    pub(super) fn vacate(&mut self, id: &str) {
        self.enter(id, State::Vacating);
        self.effects.push(Effect::Reclaim(id.into()));
    }

    pub(super) fn resume(&mut self, id: &str) -> Result<(), Fault> {
        if let Some(learner @ Learner { state: State::Parked, .. }) = self.live.get(id) {
            self.check_admitting(learner)?;
            self.check_request(&learner.terms, learner.info.uid)?;
            self.enqueue(id);
        }
        Ok(())
    }

    pub(super) fn withdraw(&mut self, id: &str) {
        match self.live.get(id).filter(|learner| learner.has_snapshot).map(|each| &each.state) {
            Some(State::Queued { .. }) => self.enter(id, State::Parked),
            Some(State::Starting) => self.vacate(id),
            _ => {}
        }
    }

    pub(super) fn fail(&mut self, id: &str, end: pb::End) {
        match self.live.get(id).map(|learner| (learner.has_snapshot, &learner.state)) {
            Some((true, State::Starting)) => {
                let message = format!(
                    "the learner could not be restored: {}\n{}",
                    end.message, end.stderr_tail
                );
                let hint = "it is still parked: remove the cause and use it again, or move it";
                let fault = match end.cause() {
                    // Clients then read it through a copy.
                    Cause::NotAdmitted => not_admitted(
                        message.trim_end(),
                        "it is still parked, and `gpud.fetch(learner)` and `gpud export` still work",
                    ),
                    _ => Fault::precondition(message.trim_end(), hint),
                };
                self.effects.push(Effect::NotResumed(id.into(), fault));
                self.vacate(id);
            }
            Some((false, State::Starting | State::Ready | State::Busy | State::Saving(_))) => {
                // A worker that has outlived the daemon that told it to finish exits when it has.
                let finishing = self.live[id].finishing.clone();
                let finished = finishing.filter(|_| end.exit_code == Some(0));
                self.lose_worker(id, finished.map_or(end, |finished| finished.end))
            }
            _ => {}
        }
    }

    pub(super) fn end(&mut self, id: &str, end: pb::End) {
        match self.state(id) {
            Some(State::Queued { .. } | State::Parked) => {
                let nothing = pb::Receipt {
                    outcome: pb::Outcome::Verified.into(),
                    freed_bytes: Some(0),
                    residual_bytes: Some(0),
                    ..Default::default()
                };
                // The memory of a replaced learner was freed by its parking.
                let parking = self.live[id].info.parking.clone();
                let parked = parking.filter(|_| end.cause() == Cause::Replaced);
                let receipt = parked.and_then(|parking| parking.receipt).unwrap_or(nothing);
                self.enter(id, State::Ended(end, receipt));
            }
            Some(State::Starting | State::Ready | State::Busy | State::Saving(_)) => {
                self.enter(id, State::Draining(end));
                self.effects.push(Effect::Reclaim(id.into()));
            }
            Some(State::Vacating) => self.enter(id, State::Draining(end)),
            Some(State::Draining(_) | State::Ended(..)) | None => {}
        }
    }

    pub(super) fn reclaimed(&mut self, id: &str, mut receipt: pb::Receipt) {
        let Some(learner) = self.live.get_mut(id) else { return };
        learner.finishing.iter().for_each(|finishing| finishing.add_to(&mut receipt));
        let next = match (&learner.state, &mut learner.info.parking) {
            (State::Draining(end), _) => State::Ended(end.clone(), receipt.clone()),
            (State::Vacating, Some(parking)) => {
                // After a failed restore, keep the receipt of the original parking.
                parking.receipt.get_or_insert(receipt.clone());
                State::Parked
            }
            _ => return,
        };
        if receipt.outcome() == pb::Outcome::NotFreed {
            let info = pb::Learner { receipt: Some(receipt), ..learner.info.clone() };
            self.not_freed.push(Learner { info, state: next.clone(), ..learner.clone() });
        }
        self.enter(id, next);
    }

    pub(super) fn enter(&mut self, id: &str, state: State) {
        let Some(learner) = self.live.get_mut(id) else { return };
        match state {
            State::Busy => learner.info.not_parked_reason = None,
            State::Parked => {
                let info = &mut learner.info;
                (info.pid, info.devices, info.offered) = (None, Vec::new(), Vec::new());
            }
            _ => {}
        }
        let has_ended = matches!(state, State::Ended(..));
        learner.state = state;
        if learner.demand.is_none() || !learner.can_demand() {
            (learner.demand, learner.info.wait) = (None, None);
        }
        if has_ended || matches!(learner.state, State::Parked) {
            self.measured.used.retain(|(learner, _), _| learner != id);
            self.measured.idle.remove(id);
        }
        self.announce_state(id);
        if has_ended {
            self.live.remove(id).into_iter().for_each(|learner| self.remember(learner));
        }
    }

    /// Ended learners are kept for each user separately, so that one user's many learners do not
    /// push out another's.
    fn remember(&mut self, learner: Learner) {
        let ended = self.ended.entry(learner.info.uid).or_default();
        ended.truncate(ENDED_KEPT - 1);
        ended.push_front(learner.view());
    }

    pub(super) fn announce_state(&mut self, id: &str) {
        let Some(learner) = self.live.get(id) else { return };
        let (view, cause) = (learner.view(), learner.cause());
        self.announce(EventKind::LearnerChanged, |event| {
            (event.learner, (event.by_uid, event.reason)) = (Some(view), cause)
        });
    }
}
