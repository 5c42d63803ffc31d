//! Takes over what an earlier daemon left with the holder.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use gpud_proto::{Fault, v1 as pb};
use gpud_wire::Process;

use super::{LearnerSlot, Supervisor};
use crate::ledger::Event;
use crate::store::disk::Place;
use crate::store::records::{Plan, Record, files_key, snapshot_key};
use crate::workers::snapshot::Snapshot;
use crate::workers::worker::Worker;

/// A learner's records: that of its worker, that of its snapshot, or both.
#[derive(Default)]
struct LearnerRecords {
    running: Option<(pb::Learner, Plan, Worker)>,
    parked: Option<(pb::Learner, Plan, OwnedFd)>,
    /// The batches of files that its snapshot holds.
    files: BTreeMap<usize, Arc<Vec<OwnedFd>>>,
}

impl Supervisor {
    /// Runs before the ledger gets its policy, so that a lowered quota cannot reject what exists
    /// already. `place` is the folder on the disk, or why there is none.
    pub fn adopt(
        &mut self,
        mut records: Vec<(Record, Vec<OwnedFd>)>,
        place: Result<Place, String>,
    ) {
        // Sessions first, since the other records refer to them.
        records.sort_by_key(|(record, _)| !matches!(record, Record::Session { .. }));
        let mut learners = BTreeMap::<String, LearnerRecords>::new();
        let mut previous = None;
        for (record, mut fds) in records {
            let key = record.key();
            let mut memfd =
                || fds.pop().ok_or_else(|| Fault::system("adopt it", "it has no memfd"));
            let adopted = match record {
                Record::Session { session, owner } => {
                    self.open_session(session, owner.map(Process::reopen))
                }
                Record::Handle { handle } => {
                    memfd().and_then(|memfd| self.store_handle(handle, Arc::new(memfd)))
                }
                Record::Remains { learner, output_from } => {
                    self.adopt_remains(*learner, output_from, memfd().ok().map(Arc::new));
                    Ok(())
                }
                Record::Drain { reason } => self.drain(Some(reason), None),
                Record::Folder { path } => {
                    previous = Some(path);
                    Ok(())
                }
                Record::Removal { id } => {
                    self.keeping.resume_removal(id);
                    Ok(())
                }
                Record::Snapshot { learner, plan } => memfd().map(|memfd| {
                    let found = learners.entry(learner.id.clone()).or_default();
                    found.parked = Some((*learner, *plan, memfd));
                }),
                Record::SnapshotFiles { learner, batch } => {
                    learners.entry(learner).or_default().files.insert(batch, Arc::new(fds));
                    Ok(())
                }
                Record::Learner { learner, worker, plan, .. } => {
                    let worker = worker.into_worker(fds, &self.context.tree_maker.children);
                    worker.map_err(|error| Fault::system("adopt a worker", error)).map(|worker| {
                        let found = learners.entry(learner.id.clone()).or_default();
                        found.running = Some((*learner, *plan, worker));
                    })
                }
            };
            self.log_or_forget(&key, adopted);
        }
        let mut learners: Vec<_> = learners.into_iter().collect();
        learners.sort_by(|(_, a), (_, b)| a.created().total_cmp(&b.created()));
        for (id, found) in learners {
            let batches: Vec<_> = found.files.keys().copied().collect();
            if let Err(fault) = self.adopt_learner(&id, found) {
                self.slots.remove(&id);
                self.holder.forget(&snapshot_key(&id));
                self.log_or_forget(&id, Err(fault));
            }
            if self.slots.get(&id).is_none_or(|slot| slot.snapshot.is_none()) {
                batches.into_iter().for_each(|batch| self.holder.forget(&files_key(&id, batch)));
            }
        }
        self.report(Event::Configure(self.context.policy()));
        self.open_folder(place, previous);
    }

    fn log_or_forget(&self, key: &str, adopted: Result<(), Fault>) {
        match adopted {
            Ok(()) => tracing::info!(id = key, "adopted"),
            Err(fault) => {
                tracing::warn!(id = key, %fault, "not adopted");
                self.holder.forget(key);
            }
        }
    }

    fn adopt_learner(
        &mut self,
        id: &str,
        LearnerRecords { running, parked, files }: LearnerRecords,
    ) -> Result<(), Fault> {
        let parked = parked.map(|(learner, plan, memfd)| {
            let files = files.into_values().collect();
            (learner, plan, Snapshot { memfd: Arc::new(memfd), files })
        });
        let (learner, plan, worker, snapshot) = match (running, parked) {
            (None, None) => return Ok(()),
            (None, Some((learner, plan, snapshot))) => (learner, plan, None, Some(snapshot)),
            (Some((before, _, worker)), Some((mut learner, plan, snapshot)))
                if worker.is_parking_committed() =>
            {
                // The last daemon may have died between the commit and its record.
                if learner.parkings == before.parkings {
                    let message = "it was parked".into();
                    let snapshot_bytes = snapshot.bytes();
                    let time = crate::base::now();
                    learner.parkings += 1;
                    learner.parking =
                        Some(pb::Parking { time, message, snapshot_bytes, ..Default::default() });
                }
                (learner, plan, Some(Arc::new(worker)), Some(snapshot))
            }
            (Some((running, plan, worker)), Some((saved, _, snapshot)))
                if saved.recovery.is_some() =>
            {
                // Its snapshot is for recovery, and that record has the later news of it.
                let pb::Learner { recovery, parking, parkings, .. } = saved;
                let learner = pb::Learner { recovery, parking, parkings, ..running };
                (learner, plan, Some(Arc::new(worker)), Some(snapshot))
            }
            (Some((learner, plan, worker)), stale) => {
                self.holder.forget(&snapshot_key(id));
                crate::base::close_in_background(stale);
                // It was destroyed as it was being parked, and will never serve again.
                if worker.is_parking_committed() {
                    worker.tree.kill();
                }
                (learner, plan, Some(Arc::new(worker)), None)
            }
        };
        self.open_if_kept(&learner.session, learner.uid)?;
        let is_serving = worker.as_ref().is_some_and(|worker| !worker.is_parking_committed());
        let (has_worker, has_snapshot) = (worker.is_some(), snapshot.is_some() && !is_serving);
        let mut slot = LearnerSlot::new(learner.clone(), plan.program);
        slot.snapshot = snapshot.map(Arc::new);
        slot.finalisers = plan.finalisers;
        self.slots.insert(id.into(), slot);
        // Its session is missing if the last daemon died while it was ending that session.
        self.apply(Event::Adopt { learner, terms: plan.terms, has_worker, has_snapshot })
            .inspect_err(|_| worker.iter().for_each(|worker| worker.tree.kill()))?;
        self.record_snapshot(id);
        if let Some((worker, worker_task)) = worker.zip(self.worker_task(id)) {
            self.record_worker(id, worker.clone());
            tokio::spawn(worker_task.resume(worker));
        }
        Ok(())
    }
}

impl LearnerRecords {
    fn created(&self) -> f64 {
        let running = self.running.as_ref().map(|(learner, ..)| learner.created);
        running.or(self.parked.as_ref().map(|(learner, ..)| learner.created)).unwrap_or(0.0)
    }
}
