//! Lists the kept learners and handles that did not come back, and says why.

use gpud_proto::Fault;
use gpud_proto::v1::{self as pb, Cause, State};
use gpud_wire::{Identity, Process};
use rustix::process::Signal;

use crate::access::{Caller, Right};
use crate::store::disk::{Entry, Subject, boot_id};
use crate::supervisor::Supervisor;

/// A daemon that starts later than this after a loss was found no longer lists it.
const LISTED_SECONDS: f64 = 30.0 * 86400.0;

pub struct Listing {
    lost: pb::Lost,
    /// Set if its worker is still running, out of every daemon's reach.
    keeper: Option<Identity>,
}

impl Listing {
    pub fn subject(&self) -> Subject {
        Subject::Lost { lost: self.lost.clone(), keeper: self.keeper }
    }
}

impl Supervisor {
    /// Oldest first.
    pub fn lost(&self) -> Vec<pb::Lost> {
        let mut all: Vec<_> = self.keeping.lost.values().map(|each| each.lost.clone()).collect();
        all.sort_by(|a, b| a.time.total_cmp(&b.time));
        all
    }

    /// The lost learner with this id, or this user's with this name, as one that has ended.
    pub(in crate::supervisor) fn lost_learner(
        &self,
        wanted: &str,
        uid: u32,
    ) -> Option<pb::Learner> {
        let is_wanted = |lost: &pb::Lost| {
            lost.id == wanted || (lost.uid == uid && lost.name.as_deref() == Some(wanted))
        };
        let pb::Lost { id, name, label, uid, cause, .. } =
            self.lost().into_iter().rfind(|lost| is_wanted(lost) && !lost.is_handle)?;
        let (end, receipt) = (Some(pb::End::new(Cause::NotSaved, cause)), Some(nothing_freed()));
        let state = State::Ended.into();
        Some(pb::Learner {
            id,
            name,
            label,
            uid,
            state,
            end,
            receipt,
            kept: true,
            ..Default::default()
        })
    }

    /// Why this user's handle is missing, if it was lost.
    pub(in crate::supervisor) fn lost_handle(&self, id: &str, uid: u32) -> Option<Fault> {
        let Listing { lost, .. } = self.keeping.lost.get(id).filter(|it| it.lost.uid == uid)?;
        let message = format!("handle {id} was lost: {}", lost.cause);
        Some(Fault::not_found(message, "upload the file again"))
    }

    /// Takes a lost handle off the list, and returns whether there was one.
    pub fn dismiss_handle(&mut self, id: &str, caller: &Caller) -> Result<bool, Fault> {
        let listing = self.keeping.lost.get(id).filter(|listing| listing.lost.is_handle);
        let Some(uid) = listing.map(|listing| listing.lost.uid) else { return Ok(false) };
        caller.check(Right::Manage, uid, &format!("handle {id}"))?;
        self.dismiss(id);
        Ok(true)
    }

    /// Forgets what is left of something that has ended.
    pub fn dismiss(&mut self, id: &str) {
        let listing = self.keeping.lost.remove(id);
        let keeper = listing.as_ref().and_then(|listing| listing.keeper);
        keeper.into_iter().for_each(|keeper| Process::reopen(keeper).signal(Signal::TERM));
        if listing.is_some() | self.keeping.killed.remove(id).is_some() {
            self.remove_from_disk(id);
        }
    }

    /// For a stop. Only a forced one empties the list of losses, which their owners may not have seen.
    pub fn dismiss_all(&mut self, is_forced: bool) {
        let lost = self.keeping.lost.keys().filter(|_| is_forced);
        let ids: Vec<_> = lost.chain(self.keeping.killed.keys()).cloned().collect();
        ids.iter().for_each(|id| self.dismiss(id));
    }

    /// A worker that still runs stays listed, since nothing else shows it.
    pub(super) fn dismiss_namesakes(&mut self, new: &pb::Learner) {
        let lost = self.keeping.lost.values().filter(|each| each.keeper.is_none());
        let lost = lost.map(|Listing { lost, .. }| (&lost.id, lost.uid, &lost.name));
        let killed = self.keeping.killed.values().map(|(old, _)| (&old.id, old.uid, &old.name));
        let same = |&(_, uid, name): &(_, _, &Option<_>)| (uid, name) == (new.uid, &new.name);
        let ids = lost.chain(killed).filter(same).filter(|_| new.name.is_some());
        let ids: Vec<_> = ids.map(|(id, ..)| id.clone()).collect();
        ids.iter().for_each(|id| self.dismiss(id));
    }

    pub(super) fn list_as_lost(&mut self, entry: &Entry, time: f64) {
        let (id, uid) = (entry.subject.id().to_owned(), entry.subject.uid());
        let found =
            pb::Lost { id: id.clone(), uid, time, cause: explain(entry), ..Default::default() };
        let lost = match &entry.subject {
            Subject::Lost { lost, .. } => lost.clone(),
            Subject::Handle { handle } => {
                pb::Lost { label: handle.label.clone(), is_handle: true, ..found }
            }
            Subject::Learner { learner, .. } => {
                pb::Lost { name: learner.name.clone(), label: learner.label.clone(), ..found }
            }
        };
        if time - lost.time < LISTED_SECONDS {
            self.keeping.lost.insert(id, Listing { lost, keeper: running_keeper(entry) });
        }
    }
}

/// Why the disk does not have this as it last was.
pub fn explain(entry: &Entry) -> String {
    let event = match entry.boot == boot_id() {
        true => "the daemon and its holder were ended",
        false => "the machine went down",
    };
    let why = match (&entry.subject, &entry.trouble) {
        (_, Some(trouble)) => format!("{event} before it could be written to disk: {trouble}"),
        (Subject::Learner { left_running: Some(why), .. }, _) => {
            format!("it could not be parked when the machine shut down: {why}")
        }
        (Subject::Learner { learner, .. }, _) if learner.state() != State::Parked => {
            format!("it was running when {event}")
        }
        _ => format!("its last state was not on the disk yet when {event}"),
    };
    match running_keeper(entry) {
        Some(Identity { pid, .. }) => {
            format!(
                "{why}; its worker ran on for the clients that it had, and `kill {pid}` ends that"
            )
        }
        None => why,
    }
}

fn running_keeper(entry: &Entry) -> Option<Identity> {
    let (Subject::Learner { keeper, .. } | Subject::Lost { keeper, .. }) = &entry.subject else {
        return None;
    };
    keeper.filter(|&keeper| entry.boot == boot_id() && !Process::reopen(keeper).has_exited())
}

/// A time as people read it, in the machine's zone.
pub fn moment(seconds: f64) -> String {
    let time = jiff::Timestamp::from_second(seconds as i64).unwrap_or_default();
    time.to_zoned(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S %Z").to_string()
}

pub fn nothing_freed() -> pb::Receipt {
    let outcome = pb::Outcome::Verified.into();
    pb::Receipt { outcome, freed_bytes: Some(0), residual_bytes: Some(0), ..Default::default() }
}
