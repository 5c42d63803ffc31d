//! Decides what happens to sessions, handles and learners. Events go in and effects come out.
//!
//! There is no I/O, clock or lock here. Every state answers every event; an event that no longer
//! applies, such as the start of a learner that is being destroyed, changes nothing.

mod capacity;
mod claims;
mod demands;
mod disk;
mod endings;
mod events;
mod excess;
mod idle;
mod learner;
mod queue;
mod recovery;
mod replacement;
#[cfg(test)]
mod tests;
mod transitions;
mod unattributed;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use gpud_proto::v1::{self as pb, Cause, EventKind};
use gpud_proto::{Code, Fault, Reason};

pub use endings::gives_way;
pub use events::{Effect, Event, Measurement, Protection, Space};
pub use learner::{Builder, Terms, Want};
use learner::{Demand, Learner, State};

use crate::config::policy::Policy;

/// How many of a user's ended learners are remembered, for a late question about why one ended.
const ENDED_KEPT: usize = 512;

#[derive(Default)]
pub struct Ledger {
    policy: Arc<Policy>,
    sessions: BTreeMap<String, pb::Session>,
    handles: BTreeMap<String, pb::Handle>,
    live: BTreeMap<String, Learner>,
    ended: BTreeMap<u32, VecDeque<pb::Learner>>,
    /// A copy of each learner whose worker has ended without giving its memory back.
    not_freed: Vec<Learner>,
    /// The ids of learners that are queued or have a demand, in the order in which they joined.
    queue: Vec<String>,
    /// The latest turn that has been served.
    last_turn: u64,
    measured: Measurement,
    /// The last known capacity of each device, so that a share does not shrink when one is lost.
    capacities: BTreeMap<String, u64>,
    splits: BTreeMap<String, unattributed::Split>,
    /// By learner and GPU, when it was first seen over its limit, if it still is.
    over_since: BTreeMap<(String, String), f64>,
    /// The users whose quota has changed, and who have not been seen within the new one.
    under_new_quota: BTreeSet<u32>,
    arrivals: u64,
    drain_reason: Option<String>,
    stopping: bool,
    effects: Vec<Effect>,
}

impl Ledger {
    /// Applies one event. A refused one changes nothing.
    pub fn apply(&mut self, event: Event) -> Result<Vec<Effect>, Fault> {
        let is_measurement = matches!(event, Event::Measured(_));
        // These are frequent, and cannot let a queued learner in.
        let leaves_queue_alone = matches!(
            event,
            Event::Activity { .. }
                | Event::StoreHandle(_)
                | Event::ReleaseHandle(_)
                | Event::OnDisk { .. }
        );
        match event {
            Event::Configure(policy) => {
                self.note_new_quotas(&policy);
                self.policy = policy;
            }
            Event::Drain { reason, by_uid } => {
                let kind = if reason.is_some() { EventKind::Drained } else { EventKind::Undrained };
                self.drain_reason = reason.clone();
                self.announce(kind, |event| (event.by_uid, event.reason) = (by_uid, reason));
            }
            Event::OpenSession(session) => self.open_session(session)?,
            Event::EndSession(id) => {
                self.end_session(&id, Cause::SessionEnded, "its session ended")
            }
            Event::Expire(id) => self.expire(&id),
            Event::StoreHandle(handle) => {
                self.check_session(&handle.session, handle.uid)?;
                self.check_handle(handle.uid, handle.nbytes)?;
                self.adopt_handle(handle)?;
            }
            Event::AdoptHandle(handle) => self.adopt_handle(handle)?,
            Event::OnDisk { id, disk } => self.on_disk(&id, disk),
            Event::Setback(id, setback) => {
                self.live.entry(id).and_modify(|learner| learner.info.setback = setback);
            }
            Event::ReleaseHandle(id) => self.release(&id),
            Event::Create { learner, terms } => self.create(learner, terms)?,
            Event::Confirm(id) => self.confirm(&id),
            Event::Copy { learner, original } => self.copy(learner, &original)?,
            Event::Adopt { learner, terms, has_worker, has_snapshot } => {
                self.adopt(learner, terms, has_worker, has_snapshot)?
            }
            Event::Measured(measurement) => {
                let capacities = measurement.devices.iter().map(|(id, s)| (id.clone(), s.capacity));
                self.capacities.extend(capacities);
                self.measured = measurement;
                self.grant_what_is_used();
                self.split_unattributed();
                self.time_excesses();
                self.forget_quotas_that_are_met();
                self.offenders().into_iter().for_each(|(id, end)| self.lose_worker(&id, end));
            }
            Event::Demand { id, is_fixed } => self.demand(&id, is_fixed),
            Event::DropDemand(id) => self.drop_demand(&id),
            Event::Late(id) => {
                if let Some(
                    Learner { state: State::Queued { is_late, .. }, .. }
                    | Learner { demand: Some(Demand { is_late, .. }), .. },
                ) = self.live.get_mut(&id)
                {
                    *is_late = true;
                }
            }
            Event::Started { id, pid, cold_reason } => self.started(&id, pid, cold_reason),
            Event::Activity { id, busy } => match (self.state(&id), busy) {
                (Some(State::Ready), true) => self.enter(&id, State::Busy),
                (Some(State::Busy), false) => self.enter(&id, State::Ready),
                _ => {}
            },
            Event::Park { id, parking } => self.park(&id, parking)?,
            Event::Redirect { id, want } => {
                self.check_redirect(&id, want.clone())?;
                self.live.entry(id).and_modify(|learner| learner.terms.want = want);
            }
            Event::Saved { id, bytes } => self.saved(&id, bytes),
            Event::NotSaved { id, reason } => self.not_saved(&id, reason),
            Event::Protect { id, news } => self.protect(&id, news),
            Event::Resume(id) => self.resume(&id)?,
            Event::Withdraw(id) => self.withdraw(&id),
            Event::Failed { id, end } => self.fail(&id, end),
            Event::Finish { id, end } => self.finish(&id, end),
            Event::FinishOnCpu(id) => self.finish_on_cpu(&id),
            Event::BeforeFinishing { id, host_bytes } => {
                let learner = self.live.get_mut(&id).and_then(|each| each.finishing.as_mut());
                learner.into_iter().for_each(|finishing| finishing.host_bytes = host_bytes);
            }
            Event::End { id, end } => self.end(&id, end),
            Event::Reclaimed { id, receipt } => self.reclaimed(&id, receipt),
            Event::Recovered { id } => {
                if let Some(at) = self.not_freed.iter().position(|each| each.info.id == id) {
                    let learner = Some(self.not_freed.remove(at).view());
                    self.announce(EventKind::MemoryRecovered, |event| event.learner = learner);
                }
            }
            Event::Stop => {
                (self.stopping, self.drain_reason) = (true, None);
                for id in self.sessions.keys().cloned().collect::<Vec<_>>() {
                    self.end_session(&id, Cause::Stopped, "the daemon was stopped");
                }
            }
        }
        let waiting = if leaves_queue_alone { Vec::new() } else { self.serve_queue() };
        if is_measurement {
            self.park_idle(&waiting);
        }
        Ok(std::mem::take(&mut self.effects))
    }

    pub fn sessions(&self) -> impl Iterator<Item = &pb::Session> {
        self.sessions.values()
    }

    pub fn session(&self, id: &str) -> Option<&pb::Session> {
        self.sessions.get(id)
    }

    pub fn handles(&self) -> impl Iterator<Item = &pb::Handle> {
        self.handles.values()
    }

    pub fn handle(&self, id: &str) -> Option<&pb::Handle> {
        self.handles.get(id)
    }

    pub fn terms(&self, id: &str) -> Option<&Terms> {
        self.live.get(id).map(|learner| &learner.terms)
    }

    /// Whether a snapshot, and no worker, is what the learner is now.
    pub fn has_snapshot(&self, id: &str) -> bool {
        self.live.get(id).is_some_and(|learner| learner.has_snapshot)
    }

    /// Refuses a move to where the learner could never be admitted.
    pub fn check_redirect(&self, id: &str, want: Want) -> Result<(), Fault> {
        let Some(learner) = self.live.get(id) else { return Ok(()) };
        self.check_request(&Terms { want, ..learner.terms.clone() }, learner.info.uid)
    }

    pub fn drain_reason(&self) -> Option<&String> {
        self.drain_reason.as_ref()
    }

    pub fn has_queue(&self) -> bool {
        !self.queue.is_empty()
    }

    /// The learners that have not ended, oldest first.
    pub fn learners(&self) -> Vec<pb::Learner> {
        let mut learners: Vec<_> = self.live.values().collect();
        learners.sort_by_key(|learner| learner.arrival);
        learners.into_iter().map(Learner::view).collect()
    }

    /// The learner that this user's request has made, unless it is ending.
    pub fn made_by(&self, request_id: &str, uid: u32) -> Option<pb::Learner> {
        let mut own = self.of_user(uid).filter(|each| !matches!(each.state, State::Draining(_)));
        own.find(|each| each.terms.request_id.as_deref() == Some(request_id)).map(Learner::view)
    }

    /// The learner with this id, or the only live one with this name. The user's own come first.
    pub fn find(&self, wanted: &str, uid: u32) -> Result<pb::Learner, Fault> {
        let ended = || self.ended.values().flatten().find(|learner| learner.id == wanted).cloned();
        if let Some(learner) = self
            .live
            .get(wanted)
            .map(Learner::view)
            .or_else(ended)
            .or_else(|| self.made_by(wanted, uid))
        {
            return Ok(learner);
        }
        let mut named = self.learners();
        named.retain(|learner| {
            learner.name.as_deref() == Some(wanted) && !learner.finishing.iter().any(gives_way)
        });
        if named.iter().any(|learner| learner.uid == uid) {
            named.retain(|learner| learner.uid == uid);
        }
        // During a replacement, the name is that of the one that is neither being built nor going.
        let is_settled = |learner: &pb::Learner| {
            let Learner { terms, finishing, .. } = &self.live[&learner.id];
            terms.builder.is_none() && finishing.is_none() && learner.end.is_none()
        };
        if named.iter().any(is_settled) {
            named.retain(is_settled);
        }
        if named.len() > 1 {
            let ids: Vec<_> = named.iter().map(|learner| learner.id.as_str()).collect();
            let message =
                format!("{} learners are named {wanted:?}: {}", ids.len(), ids.join(", "));
            return Err(Fault::invalid(message, "give one of these ids instead of the name"));
        }
        let message =
            format!("no learner has the name or id {:?}", crate::base::label(wanted.into()));
        named.pop().ok_or_else(|| Fault::not_found(message, "`gpud status` lists the learners"))
    }

    pub fn holds_nothing(&self) -> bool {
        // A detached session counts, since no client would open it again for a new daemon.
        let detached = self.sessions().any(|session| session.lease_seconds.is_some());
        self.live.is_empty() && self.handles.is_empty() && !detached && self.drain_reason.is_none()
    }

    fn state(&self, id: &str) -> Option<&State> {
        self.live.get(id).map(|learner| &learner.state)
    }

    fn check_running(&self) -> Result<(), Fault> {
        if self.stopping { Err(Fault::unavailable("the daemon is stopping")) } else { Ok(()) }
    }

    /// Refuses unless the session is open and this user's.
    pub fn check_session(&self, id: &str, uid: u32) -> Result<(), Fault> {
        self.check_running()?;
        let (code, message) = match self.sessions.get(id) {
            Some(session) if session.uid == uid => return Ok(()),
            Some(_) => (Code::PermissionDenied, format!("session {id} is another user's")),
            None => {
                (Code::NotFound, format!("there is no session {:?}", crate::base::label(id.into())))
            }
        };
        Err(Fault::new(code, message, "open a new session"))
    }

    fn open_session(&mut self, session: pb::Session) -> Result<(), Fault> {
        self.check_running()?;
        let own = self.sessions().filter(|each| each.uid == session.uid && !each.kept).count();
        if !session.kept && own >= capacity::MOST_SESSIONS {
            let message =
                format!("you have {} sessions, which is the most", capacity::MOST_SESSIONS);
            let hint = "close some, or use one for many learners";
            return Err(Fault::exhausted(Reason::Overloaded, message, hint));
        }
        self.sessions.insert(session.id.clone(), session.clone());
        self.announce(EventKind::SessionOpened, |event| event.session = Some(session));
        Ok(())
    }

    fn end_session(&mut self, id: &str, cause: Cause, message: &str) {
        let Some(session) = self.sessions.remove(id) else { return };
        let builder = Some(Builder::Session(id.into()));
        for learner in self.learners() {
            if learner.session == id || self.live[&learner.id].terms.builder == builder {
                self.end(&learner.id, pb::End::new(cause, message));
            }
        }
        self.release_all(id);
        self.announce(EventKind::SessionEnded, |event| event.session = Some(session));
    }

    fn release_all(&mut self, session: &str) {
        let owned = self.handles.values().filter(|handle| handle.session == session);
        for handle in owned.map(|handle| handle.id.clone()).collect::<Vec<_>>() {
            self.release(&handle);
        }
    }

    fn release(&mut self, id: &str) {
        if let Some(handle) = self.handles.remove(id) {
            self.announce(EventKind::HandleReleased, |event| event.handle = Some(handle));
        }
    }

    fn announce(&mut self, kind: EventKind, fill: impl FnOnce(&mut pb::Event)) {
        let mut event = pb::Event { kind: kind.into(), ..Default::default() };
        fill(&mut event);
        self.effects.push(Effect::Announce(Box::new(event)));
    }
}
