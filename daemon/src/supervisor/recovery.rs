//! Holds the snapshot of a learner that goes on running, for the day that its worker crashes.
//!
//! It is in the same slot and the same records as a parking's, and the newer replaces the older.

use std::sync::Arc;

use gpud_proto::Fault;
use gpud_proto::v1::State;
use tokio::sync::oneshot;

use super::Supervisor;
use crate::ledger::{Event, Protection};
use crate::store::records::files_key;
use crate::workers::snapshot::Snapshot;
use crate::workers::start::StartRequest;

/// The learner whose worker has asked for a trial.
pub struct Asker {
    pub id: String,
    pub is_kept: bool,
    pub trial: StartRequest,
}

impl Supervisor {
    /// The running learner that has this process as its worker.
    pub fn asker(&self, pid: u32) -> Result<Asker, Fault> {
        let found = self.slots.iter().find_map(|(id, slot)| {
            slot.worker.as_ref().filter(|worker| worker.tree.worker.pid() == pid)?;
            let learner = slot.view.borrow();
            let trial = self.trial(id).filter(|_| learner.end.is_none())?;
            Some(Asker { id: id.clone(), is_kept: learner.kept, trial })
        });
        found.ok_or_else(|| Fault::precondition("this process is no running learner's worker", ""))
    }

    /// Takes a worker's snapshot, or why it has none. The result resolves once that is recorded.
    pub fn protect(
        &mut self,
        pid: u32,
        taken: Result<(Snapshot, Option<String>), String>,
    ) -> Result<oneshot::Receiver<()>, Fault> {
        let id = self.asker(pid)?.id;
        let is_leaving = self.ledger.has_snapshot(&id);
        if is_leaving || !self.recovers(&id) {
            return Err(Fault::precondition("this learner keeps no snapshot for recovery", ""));
        }
        match taken {
            Ok((snapshot, lacks)) => self.hold_snapshot(&id, snapshot, lacks),
            Err(why) => self.report(Event::Protect { id, news: Protection::NotSaved(why) }),
        }
        Ok(self.holder.flush())
    }

    /// Notes that the owner knows of the last crash.
    pub fn acknowledge(&mut self, id: &str) {
        self.report(Event::Protect { id: id.into(), news: Protection::Reported });
        self.record_snapshot(id);
    }

    pub(super) fn recovers(&self, id: &str) -> bool {
        self.slots.get(id).is_some_and(|slot| slot.view.borrow().recovery.is_some())
    }

    /// Makes this the learner's snapshot, in place of any other, and gives it to the holder.
    pub(super) fn hold_snapshot(&mut self, id: &str, snapshot: Snapshot, lacks: Option<String>) {
        let Some(slot) = self.slots.get_mut(id) else { return };
        let (bytes, batches) = (snapshot.bytes(), snapshot.files.len());
        let old = slot.snapshot.replace(Arc::new(snapshot));
        let news = Protection::Saved { time: crate::base::now(), bytes, lacks };
        self.report(Event::Protect { id: id.into(), news });
        self.record_snapshot(id);
        if let Some(old) = old {
            (batches..old.files.len()).for_each(|batch| self.holder.forget(&files_key(id, batch)));
            crate::base::close_in_background(old);
        }
    }

    /// For a learner that runs on: its snapshot is dropped, unless it is wanted for recovery.
    pub(super) fn outgrow_snapshot(&mut self, id: &str) {
        let state = self.slots.get(id).map(|slot| slot.view.borrow().state());
        match self.recovers(id) && state != Some(State::Draining) {
            // So that the record says that the learner has gone on from there.
            true => self.record_snapshot(id),
            false => self.drop_snapshot(id),
        }
    }
}
