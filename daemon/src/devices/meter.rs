//! Measures what a process tree holds on a GPU, and judges whether that came back after its kill.
//!
//! A pid leaving NVML proves nothing, since a forked child keeps its dead parent's memory and the
//! driver frees late. So the test is on the memory that *no other listed process* accounts for: it
//! must fall to what it was without the tree. What other processes do cancels out of that figure.
//!
//! What hidden processes do cannot cancel out, so where they have been seen to move, a doubtful
//! verdict is unknown.
//!
//! Assumed: the open driver gives pids in the caller's namespace and leaves out the others (its
//! `gpu_rmapi.c`), older drivers give the host's (nvidia-docker's issue 1483), and gVisor
//! translates none (its nvproxy). It is not settled for current closed drivers, so unmatched memory
//! is unknown.
//!
//! Assumed: the open driver lists a client without checking that its process lives, as its source
//! shows. It is not settled whether NVML filters those out.
//!
//! Assumed: where a GPU is a NUMA node, its pages can stay in use after their process exits, as the
//! manual of `nvidia-smi` says.

use std::collections::BTreeSet;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{GpuProcess, Reading};

/// The driver's own bookkeeping moves by some MiB for each context that anyone opens or closes.
pub const TOLERANCE: u64 = 32 << 20;

/// More unlisted memory than this is a hidden process, and not the driver's own.
const STRANGER: u64 = 256 << 20;

/// What a tree holds on a device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Held {
    Bytes(u64),
    /// The driver does not say, for this reason.
    Withheld(String),
}

/// What a meter needs to know about its tree, beside the driver's reading.
pub struct TreeState<'a> {
    pub keeper: u32,
    /// Asked only if the driver lists none of the tree.
    pub has_opened_cuda: &'a dyn Fn() -> bool,
    /// Memory on the device that other trees, being destroyed, may not have given back yet.
    pub draining: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Freed {
        residual: u64,
    },
    /// Not yet: the driver lists the tree, or this much has not come back.
    Pending {
        residual: u64,
        listed: bool,
    },
    /// The tree is not listed, and what has not come back may be pages that Linux keeps for reuse.
    Cached,
    /// There are no figures to go by. `settled` says whether waiting longer is pointless.
    Unknown {
        reason: String,
        settled: bool,
    },
}

/// One tree on one GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Meter {
    pub held: Held,
    /// The memory that other listed processes do not account for, without this tree.
    pub floor: u64,
    /// The tree's processes that the driver has listed. They stay ours when their parents die.
    pub pids: BTreeSet<u32>,
    /// The worker's pid. The driver can list it after its death, when it can no longer be
    /// recognised by its ancestors.
    worker: Option<u32>,
    /// The least memory seen to belong to no visible process since before the tree began.
    least_unowned: u64,
    /// The least memory seen in use since before the tree began.
    least_used: u64,
    /// What admission took for no learner's when the tree began, so that a restart knows it.
    #[serde(default)]
    pub outside: Option<u64>,
    /// Whether a tree whose figure is withheld has been seen to use the driver.
    #[serde(default)]
    uses_cuda: bool,
    /// Whether memory that belongs to no visible process has come or gone while the tree lived.
    restless: bool,
    /// When the reading behind `held` was taken.
    #[serde(skip)]
    pub taken: Option<Instant>,
}

/// Used memory, less that of the listed processes that `counts`.
fn used_beyond(reading: &Reading, counts: impl Fn(&GpuProcess) -> bool) -> Option<u64> {
    let listed = reading.clients.iter().flatten().filter(|client| counts(client));
    Some(reading.memory?.used.saturating_sub(listed.filter_map(|client| client.bytes).sum()))
}

fn unowned(reading: &Reading) -> Option<u64> {
    used_beyond(reading, |client| client.ancestors.is_some())
}

fn descends_from(client: &GpuProcess, keeper: u32) -> bool {
    client.ancestors.as_ref().is_some_and(|ancestors| ancestors.contains(&keeper))
}

impl Meter {
    /// `before` is a reading from before the tree could touch the device.
    pub fn new(worker: u32, before: Option<&Reading>) -> Self {
        Self {
            held: Held::Bytes(0),
            floor: before.and_then(|reading| used_beyond(reading, |_| true)).unwrap_or(0),
            pids: BTreeSet::new(),
            worker: Some(worker),
            least_unowned: before.and_then(unowned).unwrap_or(0),
            least_used: before.and_then(|reading| reading.memory).map_or(0, |memory| memory.used),
            outside: None,
            uses_cuda: false,
            restless: false,
            taken: None,
        }
    }

    pub fn bytes(&self) -> Option<u64> {
        match self.held {
            Held::Bytes(bytes) => Some(bytes),
            Held::Withheld(_) => None,
        }
    }

    /// The figure that admission uses. A tree that has never opened CUDA holds 0, even if the
    /// driver withholds its figure.
    pub fn charged_bytes(&self) -> Option<u64> {
        self.bytes().or((!self.uses_cuda).then_some(0))
    }

    /// Whether the driver lists the tree, or may be hiding it.
    pub fn is_in_use(&self) -> bool {
        !self.pids.is_empty() || self.uses_cuda
    }

    /// The most memory that can be no learner's.
    pub fn most_outside(&self) -> u64 {
        self.least_used.min(self.outside.unwrap_or(u64::MAX))
    }

    /// Takes in a reading from while the tree was alive.
    pub fn observe(&mut self, reading: &Reading, tree: &TreeState) {
        if self.taken.is_some_and(|taken| taken >= reading.taken) {
            return;
        }
        let withheld = |reason: &str| Held::Withheld(reason.into());
        let is_ours = |client: &GpuProcess| descends_from(client, tree.keeper);
        let ours: Vec<_> =
            reading.clients.iter().flatten().filter(|client| is_ours(client)).collect();
        let unowned = unowned(reading).unwrap_or(0);
        let used = reading.memory.map_or(0, |memory| memory.used);
        let moved = unowned.saturating_sub(tree.draining).abs_diff(self.least_unowned) > STRANGER;
        self.restless |= moved && !ours.is_empty();
        self.least_unowned = self.least_unowned.min(unowned);
        self.least_used = self.least_used.min(used);
        // Some sandboxes list everything under one visible pid, so growth of any kind is suspect.
        let grown = used.saturating_sub(tree.draining) > self.least_used + TOLERANCE;
        let unexplained = unowned.saturating_sub(tree.draining);

        self.held = if reading.clients.is_none() {
            withheld("the driver lists no processes for this device")
        } else if !ours.is_empty() {
            let sum = ours.iter().map(|client| client.bytes).sum::<Option<u64>>();
            sum.map_or_else(
                || withheld("the driver gives no memory figure for each process"),
                Held::Bytes,
            )
        } else if unexplained > self.least_unowned + TOLERANCE && !self.pids.is_empty() {
            // A listed process has just died and is not freed yet: the last figures still hold.
            return;
        } else if unexplained > self.least_unowned + TOLERANCE
            || ((unexplained > TOLERANCE || grown) && (tree.has_opened_cuda)())
        {
            withheld("the driver does not list this learner's processes, as in some containers")
        } else {
            Held::Bytes(0)
        };
        if self.bytes().is_none() && !self.uses_cuda {
            self.uses_cuda = !ours.is_empty() || (tree.has_opened_cuda)();
        }
        self.taken = Some(reading.taken);
        self.pids = ours.iter().map(|client| client.pid).collect();
        if let (Held::Bytes(held), Some(beyond)) =
            (&self.held, used_beyond(reading, |c| !is_ours(c)))
            && reading.is_steady
        {
            self.floor = beyond.saturating_sub(*held);
        }
    }

    /// Judges a reading from after the kill. `is_fresh` says whether the tree was read just before.
    pub fn judge(&self, reading: &Reading, keeper: u32, is_fresh: bool) -> Verdict {
        let is_ours = |client: &GpuProcess| {
            self.pids.contains(&client.pid)
                || (self.worker == Some(client.pid) && client.ancestors.is_none())
                || descends_from(client, keeper)
        };
        let listed = reading.clients.iter().flatten().any(is_ours);
        let Some(beyond) = used_beyond(reading, |client| !is_ours(client)) else {
            let reason = "the driver gives no memory figures for this device".into();
            return Verdict::Unknown { reason, settled: !listed };
        };
        if let Held::Withheld(reason) = &self.held {
            let back = unowned(reading).is_some_and(|now| now <= self.least_unowned + TOLERANCE);
            let used = reading.memory.map_or(0, |memory| memory.used);
            let back = back && (!self.pids.is_empty() || used <= self.least_used + TOLERANCE);
            return Verdict::Unknown { reason: reason.clone(), settled: back && !listed };
        }
        let residual = beyond.saturating_sub(self.floor);
        let is_back = !listed && residual <= TOLERANCE;
        if reading.is_numa_node && !listed && !is_back {
            return Verdict::Cached;
        }
        // A hidden process may have left since an old floor was taken, or be growing now.
        let is_doubtful =
            if is_back { !is_fresh && self.floor > STRANGER } else { self.restless && !listed };
        if is_doubtful {
            let reason = "the driver hides other processes whose memory comes and goes".into();
            return Verdict::Unknown { reason, settled: is_back };
        }
        if is_back && !reading.is_steady {
            let reason = "the device's memory kept changing while it was read".into();
            return Verdict::Unknown { reason, settled: false };
        }
        if is_back {
            return Verdict::Freed { residual };
        }
        let vague = reading.clients.iter().flatten().any(|client| client.bytes.is_none());
        if vague && !listed {
            let reason = "the driver gives no figures for the device's other processes".into();
            return Verdict::Unknown { reason, settled: false };
        }
        Verdict::Pending { residual, listed }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::devices::Memory;

    const GIB: u64 = 1 << 30;
    const KEEPER: u32 = 10;
    const WORKER: u32 = 11;

    /// `clients` are (pid, GiB). Only `WORKER` descends from the keeper.
    fn reading(used: u64, clients: &[(u32, u64)]) -> Reading {
        let client = |&(pid, gib): &(u32, u64)| {
            let parent = if pid == WORKER { KEEPER } else { 1 };
            GpuProcess {
                pid,
                bytes: Some(gib * GIB),
                ancestors: Some(vec![parent]),
                ..GpuProcess::default()
            }
        };
        let memory = Some(Memory { total: 80 * GIB, used: used * GIB, free: (80 - used) * GIB });
        Reading {
            taken: Instant::now(),
            memory,
            is_integrated: false,
            is_numa_node: false,
            has_display: false,
            is_single_process: false,
            is_steady: true,
            clients: Some(clients.iter().map(client).collect()),
        }
    }

    fn meter(before: &Reading, during: &Reading, opened_cuda: bool, draining: u64) -> Meter {
        let mut meter = Meter::new(WORKER, Some(before));
        meter.observe(
            during,
            &TreeState { keeper: KEEPER, has_opened_cuda: &|| opened_cuda, draining },
        );
        meter
    }

    #[test]
    fn leaving_the_list_is_not_being_freed() {
        let meter = meter(&reading(0, &[]), &reading(3, &[(WORKER, 3)]), true, 0);
        let pending = Verdict::Pending { residual: 3 * GIB, listed: false };
        assert_eq!(meter.judge(&reading(3, &[]), KEEPER, true), pending);
        assert_eq!(meter.judge(&reading(0, &[]), KEEPER, true), Verdict::Freed { residual: 0 });
    }

    #[test]
    fn a_worker_that_died_unseen_and_is_still_listed_is_no_neighbour() {
        let meter = Meter::new(WORKER, Some(&reading(0, &[])));
        let mut after = reading(3, &[(WORKER, 3)]);
        after.clients.as_mut().unwrap()[0].ancestors = None;
        let pending = Verdict::Pending { residual: 3 * GIB, listed: true };
        assert_eq!(meter.judge(&after, KEEPER, false), pending);
    }

    #[test]
    fn a_total_and_a_list_from_different_moments_prove_nothing() {
        let unsteady = |reading| Reading { is_steady: false, ..reading };
        // A neighbour's 3 GiB are in the total and not yet in the list, and then the reverse.
        let meter = meter(&reading(0, &[]), &unsteady(reading(6, &[(WORKER, 3)])), true, 0);
        let freed = |reading| matches!(meter.judge(&reading, KEEPER, true), Verdict::Freed { .. });
        assert!(!freed(reading(6, &[(99, 3)])));
        assert!(!freed(unsteady(reading(3, &[(99, 3)]))));
        assert!(freed(reading(3, &[(99, 3)])));
    }

    #[test]
    fn what_other_processes_do_cancels_out() {
        let meter = meter(&reading(5, &[(99, 5)]), &reading(8, &[(WORKER, 3), (99, 5)]), true, 0);
        assert_eq!(
            meter.judge(&reading(20, &[(99, 20)]), KEEPER, true),
            Verdict::Freed { residual: 0 }
        );
        let pending = Verdict::Pending { residual: 3 * GIB, listed: false };
        assert_eq!(meter.judge(&reading(4, &[(99, 1)]), KEEPER, true), pending);
    }

    #[test]
    fn a_hidden_neighbour_makes_a_doubtful_verdict_unknown() {
        let is_unknown = |verdict| matches!(verdict, Verdict::Unknown { .. });
        let growing = meter(&reading(1, &[]), &reading(5, &[(WORKER, 3)]), true, 0);
        assert!(is_unknown(growing.judge(&reading(4, &[]), KEEPER, true)));
        assert_eq!(growing.judge(&reading(2, &[]), KEEPER, true), Verdict::Freed { residual: 0 });
        // After a crash: the neighbour may have left, and what remains may be the tree's.
        assert!(is_unknown(growing.judge(&reading(2, &[]), KEEPER, false)));
    }

    #[test]
    fn memory_listed_under_another_pid_is_not_taken_for_none() {
        let meter = meter(&reading(0, &[]), &reading(3, &[(1, 3)]), true, 0);
        assert_eq!(meter.bytes(), None);
        let verdict = meter.judge(&reading(3, &[(1, 3)]), KEEPER, true);
        assert!(matches!(verdict, Verdict::Unknown { settled: false, .. }));
    }

    #[test]
    fn an_unlisted_tree_holds_nothing_only_if_nothing_suggests_otherwise() {
        let (idle, hidden) = (reading(0, &[]), reading(2, &[]));
        assert_eq!(meter(&idle, &idle, true, 0).bytes(), Some(0));
        assert_eq!(meter(&hidden, &hidden, false, 0).bytes(), Some(0));
        assert_eq!(meter(&idle, &reading(2, &[]), false, 2 * GIB).bytes(), Some(0));
        assert_eq!(meter(&idle, &reading(2, &[]), false, 0).bytes(), None);
        // Another hidden process left as this one grew, so the total did not move.
        assert_eq!(meter(&hidden, &reading(2, &[]), true, 0).bytes(), None);
    }
}
