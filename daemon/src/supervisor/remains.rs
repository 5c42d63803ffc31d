//! Keeps the end and the last output of a kept learner that ended while no one was waiting for it.
//!
//! Until its owner has been told, the holder has a record of it, and the daemon does not exit for
//! being idle. A learner that has gone back to a snapshot has remains too, until it gets new work:
//! what the snapshot says of its last work is out of date.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use gpud_proto::v1::{self as pb, Cause};
use gpud_wire::pieces::Piece;

use super::Supervisor;
use crate::store::holder::HasFds;
use crate::store::records::{Record, remains_key};
use crate::workers::worker::Worker;

/// How many are kept for one user, and how much of each one's output is read.
const MOST_KEPT: usize = 32;
const MOST_OUTPUT_BYTES: u64 = 1 << 20;
/// A hint must fit in the headers of a reply.
const MOST_NAMED: usize = 5;

#[derive(Clone)]
pub struct Remains {
    pub learner: pb::Learner,
    /// Where the output of its last work begins.
    pub output_from: u64,
    output: Option<Arc<OwnedFd>>,
    is_told: bool,
}

impl Remains {
    pub fn is_command(&self) -> bool {
        self.learner.work.is_none()
    }

    pub fn output(&self) -> Vec<Piece> {
        let read = || {
            let file = File::from(self.output.as_ref()?.try_clone().ok()?);
            let mut data = vec![0; file.metadata().ok()?.len().min(MOST_OUTPUT_BYTES) as usize];
            file.read_exact_at(&mut data, 0).ok().map(|()| data)
        };
        Piece::decode(&read().unwrap_or_default()).collect()
    }
}

impl Supervisor {
    /// Call it when a learner has ended, while it still has its slot.
    pub(super) fn keep_remains(&mut self, learner: &pb::Learner) {
        self.forget_remains(|each| each.id == learner.id);
        if !learner.kept {
            return;
        }
        let Some(worker) = self.worker(&learner.id) else { return };
        let end = learner.end.clone().unwrap_or_default();
        let is_news = match end.cause() {
            Cause::Died | Cause::DeviceFault | Cause::MemoryLimit => true,
            Cause::Destroyed => end.by_uid.is_some_and(|by| by != learner.uid),
            _ => false,
        };
        if is_news {
            self.keep_if_at_work(learner, &worker);
        }
    }

    /// Call it when a learner has been parked, with the worker that it had.
    pub(super) fn note_lost_work(&mut self, learner: &pb::Learner, worker: &Worker) {
        if worker.board().is_some_and(|board| board.has_begun_work()) {
            self.forget_remains(|each| each.id == learner.id);
        }
        if !worker.is_parking_committed() && self.remains_of(&learner.id, learner.uid).is_none() {
            self.keep_if_at_work(learner, worker);
        }
    }

    fn keep_if_at_work(&mut self, learner: &pb::Learner, worker: &Worker) {
        let board = worker.board();
        let has_work = match &board {
            Some(board) => board.is_uncollected(),
            None => worker.activity.is_none() && !worker.has_lent_streams,
        };
        if has_work {
            let work = board.as_ref().map(|board| board.work());
            let learner = pb::Learner { work, ..learner.clone() };
            let output_from = board.map_or(0, |board| board.output_from());
            self.adopt_remains(learner, output_from, worker.tree.last_output());
        }
    }

    pub(super) fn adopt_remains(
        &mut self,
        learner: pb::Learner,
        output_from: u64,
        output: Option<Arc<OwnedFd>>,
    ) {
        let record = Record::Remains { learner: Box::new(learner.clone()), output_from };
        let kept = output.clone().map(|memfd| memfd as Arc<dyn HasFds>);
        self.holder.put(&record.key(), None, record.encode(), kept);
        let uid = learner.uid;
        self.remains.push(Remains { learner, output_from, output, is_told: false });
        let own: Vec<_> = self.remains.iter().filter(|each| each.learner.uid == uid).collect();
        if own.len() > MOST_KEPT {
            let oldest = own.iter().find(|each| each.is_told).unwrap_or(&own[0]).learner.id.clone();
            self.forget_remains(|each| each.id == oldest);
        }
    }

    /// Call it when a learner is ready. A name stands for the latest learner that had it.
    pub(super) fn forget_namesakes(&mut self, new: &pb::Learner) {
        if new.kept {
            self.forget_remains(|old| {
                old.end.is_some() && (old.uid, &old.name) == (new.uid, &new.name)
            });
        }
    }

    pub(super) fn forget_remains(&mut self, is_gone: impl Fn(&pb::Learner) -> bool) {
        for gone in self.remains.extract_if(.., |each| is_gone(&each.learner)) {
            self.holder.forget(&remains_key(&gone.learner.id));
        }
    }

    /// What is left of this user's learner that had this id or name.
    pub fn remains_of(&self, wanted: &str, uid: u32) -> Option<Remains> {
        let mut own = self.remains.iter().rev().filter(|each| each.learner.uid == uid);
        own.find(|each| each.learner.id == wanted || each.learner.name() == wanted).cloned()
    }

    /// The quoted names of this user's ended learners that no one has waited for, the latest first.
    pub fn unwaited_ends(&self, uid: u32) -> Vec<String> {
        let untold = self.remains.iter().rev().filter(|each| !each.is_told);
        let own = untold.map(|each| &each.learner).filter(|it| it.uid == uid && it.end.is_some());
        own.take(MOST_NAMED).map(|learner| format!("{:?}", learner.name())).collect()
    }

    /// Notes that its owner knows. It can still be asked for, as long as this daemon runs.
    pub fn mark_as_told(&mut self, id: &str) {
        for each in self.remains.iter_mut().filter(|each| each.learner.id == id) {
            each.is_told = true;
            self.holder.forget(&remains_key(id));
        }
        self.update_load();
    }

    pub(super) fn holds_nothing(&self) -> bool {
        self.ledger.holds_nothing()
            && self.remains.iter().all(|each| each.is_told || each.learner.end.is_none())
    }
}
