//! Gives a name to a new learner without losing the old one if the new one fails.
//!
//! The old one is parked, which frees its memory. If it cannot be, it runs on beside the new one.
//! It ends only when the new one is confirmed as built: by the daemon for a model or a command, and
//! by Python's client for a factory. Until then the new one is provisional, and ends with whoever
//! is building it, so that the next daemon adopts no half-built learner.

use gpud_proto::v1::{self as pb, Cause};

use super::Ledger;
use super::learner::{Learner, State};
use super::queue::Obstacle;

impl Ledger {
    /// The live learners that this one replaces.
    pub(super) fn namesakes<'a>(&'a self, new: &'a Learner) -> impl Iterator<Item = &'a Learner> {
        fn name(learner: &Learner) -> Option<&String> {
            learner.info.name.as_ref().filter(|_| !learner.terms.shares_name)
        }
        let older = name(new).into_iter().flat_map(|_| self.live.values());
        older.filter(move |old| {
            old.arrival < new.arrival
                && old.info.session == new.info.session
                && name(old) == name(new)
        })
    }

    pub fn namesake_ids(&self, id: &str) -> Vec<String> {
        let namesakes = self.live.get(id).into_iter().flat_map(|new| self.namesakes(new));
        namesakes.map(|old| old.info.id.clone()).collect()
    }

    fn replaced(&self, id: &str) -> pb::End {
        let end = pb::End::new(Cause::Replaced, "a new learner took its name");
        pb::End { by_uid: self.live.get(id).map(|learner| learner.info.uid), ..end }
    }

    /// Parks the learners that this one is to replace. Those that never began have nothing to lose.
    pub(super) fn make_way_for(&mut self, id: &str) {
        for old in self.namesake_ids(id) {
            let Learner { state, has_snapshot, .. } = &self.live[&old];
            if matches!(state, State::Queued { .. } | State::Starting) && !has_snapshot {
                self.end(&old, self.replaced(id));
            } else {
                self.park_if_idle(&old, "it was parked to make room for a replacement");
            }
        }
    }

    pub(super) fn confirm(&mut self, id: &str) {
        let Some(learner) = self.live.get_mut(id) else { return };
        if matches!(learner.state, State::Draining(_)) || learner.finishing.is_some() {
            return;
        }
        learner.terms.builder = None;
        for old in self.namesake_ids(id) {
            self.finish(&old, self.replaced(id));
        }
    }

    /// Why a request is refused, if it would wait for nothing but the learner that it replaces.
    pub(super) fn blocked_by_namesake(&self, new: &Learner, obstacle: &Obstacle) -> Option<String> {
        let is_in_the_way = |old: &&Learner| match obstacle {
            Obstacle::Quota { .. } => self.gpu_bytes(old) > 0,
            Obstacle::Memory(..) => {
                let (count, devices) = new.asking().want.among();
                let fitting = |gone: &dyn Fn(&Learner) -> bool| {
                    let fits = |device: &&pb::Assignment| {
                        let available = self.availability(&device.id, gone);
                        self.fits(new.asking(), &device.id, available.as_ref())
                    };
                    devices.iter().filter(fits).count() >= count
                };
                !fitting(&|_| false) && fitting(&|each| each.info.id == old.info.id)
            }
            _ => false,
        };
        let old = self.namesakes(new).filter(|old| old.is_running()).find(is_in_the_way)?;
        let why = old.info.not_parked_reason.as_deref().unwrap_or("it is in use");
        Some(format!(
            "there is no room beside the learner that it replaces, which could not be parked: {why}\n\
             that one is as it was; to give it up, destroy it first, as with `gpud destroy {}`",
            old.info.id
        ))
    }
}
