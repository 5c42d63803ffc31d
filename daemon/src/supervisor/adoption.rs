//! Takes over what an earlier daemon left with the holder.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use gpud_proto::{Fault, v1 as pb};
use gpud_wire::Process;
use tokio::sync::watch;

use super::{Post, Supervisor};
use crate::ledger::Event;
use crate::records::Record;
use crate::workers::worker::Worker;

impl Supervisor {
    pub fn adopt(&mut self, mut records: Vec<(Record, Vec<OwnedFd>)>) {
        // Sessions own the rest, and learners keep their order.
        let rank = |record: &Record| match record {
            Record::Session { .. } => 0.0,
            Record::Handle { .. } => 1.0,
            Record::Learner { learner, .. } => learner.created,
        };
        records.sort_by(|(a, _), (b, _)| rank(a).total_cmp(&rank(b)));
        for (record, mut fds) in records {
            let (key, adopted) = match record {
                Record::Session { session, owner } => {
                    (session.id.clone(), self.open_session(session, owner.map(Process::reopen)))
                }
                Record::Handle { handle } => {
                    let memfd =
                        fds.pop().ok_or_else(|| Fault::system("adopt a handle", "it has no memfd"));
                    (
                        handle.id.clone(),
                        memfd.and_then(|memfd| self.store_handle(handle, Arc::new(memfd))),
                    )
                }
                Record::Learner { learner, shares_name, worker } => {
                    let worker = worker.revive(fds, &self.context.nursery.family);
                    let worker = worker.map_err(|error| Fault::system("adopt a worker", error));
                    (
                        learner.id.clone(),
                        worker.and_then(|worker| self.adopt_learner(*learner, shares_name, worker)),
                    )
                }
            };
            match adopted {
                Ok(()) => tracing::info!(id = key, "adopted"),
                Err(fault) => {
                    tracing::warn!(id = key, %fault, "not adopted");
                    self.holder.forget(&key);
                }
            }
        }
    }

    fn adopt_learner(
        &mut self,
        learner: pb::Learner,
        shares_name: bool,
        worker: Worker,
    ) -> Result<(), Fault> {
        let (id, worker) = (learner.id.clone(), Arc::new(worker));
        self.admit_to(&learner.session, learner.uid)?;
        // Its session is missing if the last daemon died while it was ending that session.
        self.apply(Event::Adopt { learner, shares_name }).inspect_err(|_| worker.tree.kill())?;
        let view = watch::Sender::new(self.ledger.find(&id)?);
        self.posts.insert(
            id.clone(),
            Post { view, shares_name, halt: Arc::default(), program: None, worker: None },
        );
        self.keep(&id, worker.clone());
        self.life(&id).into_iter().for_each(|life| drop(tokio::spawn(life.resume(worker.clone()))));
        Ok(())
    }
}
