//! Estimates how much GPU memory is learners', where the driver does not say whose it is.
//!
//! In many containers and under WSL2 the driver gives a GPU's total, but no learner's part of it.
//! What the total has risen by since those learners came is taken for theirs, up to what they have
//! reserved. Otherwise it would count twice: as used, and as promised and not yet taken.
//!
//! The estimate can be wrong in three ways:
//!
//! - A hidden process that exits meanwhile is taken for a learner that has freed memory. Its share
//!   is then not handed out until those learners have gone.
//! - A hidden process that grows is taken for a learner that is filling its reservation.
//! - While a learner with no reservation uses the GPU, further growth counts on top of the
//!   reservations, since it may be that learner's.

use gpud_proto::CPU;

use super::Ledger;

#[derive(Clone, Copy, Debug, Default)]
pub struct Split {
    /// The memory that was in use before the learners with no figure came.
    pub outside: u64,
    /// What those learners have taken of their reservations.
    pub taken: u64,
}

impl Ledger {
    /// Updates the estimate after each measurement.
    pub(super) fn split_unattributed(&mut self) {
        for (device, space) in self.measured.devices.iter().filter(|(id, _)| *id != CPU) {
            let (mut rest, mut limits) = (space.capacity.saturating_sub(space.free), Vec::new());
            for learner in self.live.values() {
                match (learner.grant(device), self.last_seen(learner, device)) {
                    (None, _) => {}
                    (Some(_), Some(bytes)) => rest = rest.saturating_sub(bytes),
                    (Some(grant), None) => limits.push(grant.limit_bytes),
                }
            }
            let mut split = Split { outside: rest, taken: 0 };
            if !limits.is_empty() {
                let last = self.splits.get(device).copied().unwrap_or(split);
                let least = self.measured.most_outside.get(device).copied().unwrap_or(rest);
                split.outside = rest.min(last.outside).min(least);
                split.taken = (rest - split.outside).min(limits.iter().flatten().sum());
                // The growth of a learner with no reservation must not use up another's promise.
                if limits.contains(&None) {
                    split.taken = split.taken.min(last.taken);
                }
            }
            self.splits.insert(device.clone(), split);
        }
    }

    /// The last estimate of the memory that belongs to no learner, if there is one.
    pub fn outside(&self, device: &str) -> Option<u64> {
        self.splits.get(device).map(|split| split.outside)
    }

    pub(super) fn split(&self, device: &str) -> Split {
        self.splits.get(device).copied().unwrap_or_default()
    }
}
