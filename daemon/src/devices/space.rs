//! Converts a GPU's reading to the figures that admission needs, with a display's memory set apart.
//!
//! The host's own use of an integrated GPU's memory is set apart in the same way. On a NUMA node
//! only listed processes count, so one that is hidden in another container is missed.
//!
//! Assumed: under WSL2 the display is active and holds GiBs, with no figure for any process, as
//! nvitop's issues 49 and 55 show.

use std::collections::BTreeSet;

use super::{GpuProcess, Memory, Reading};
use crate::ledger::Space;

/// Browsers and video players use CUDA too. A process that both draws and computes counts as part
/// of the desktop up to this size.
const MOST_OF_A_DESKTOP_PROGRAM: u64 = 1 << 30;
/// What a display is assumed to hold if the driver withholds its figure, as under WSL2.
const MOST_OF_A_HIDDEN_DISPLAY: u64 = 4 << 30;

impl GpuProcess {
    fn is_desktop(&self) -> bool {
        self.draws && (!self.computes || self.bytes <= Some(MOST_OF_A_DESKTOP_PROGRAM))
    }
}

impl From<Memory> for Space {
    fn from(memory: Memory) -> Self {
        Self { capacity: memory.used + memory.free, free: memory.free, ..Self::default() }
    }
}

/// `None` if the GPU has no figures. Processes that descend from one of `keepers` are learners'.
/// `is_all_listed` is false if a learner is known to be missing from the driver's list.
pub fn of_gpu(
    reading: &Reading,
    host: Option<Memory>,
    keepers: &BTreeSet<u32>,
    is_all_listed: bool,
) -> Option<Space> {
    // An integrated GPU has no figures of its own, because its memory is the host's.
    let mut memory = reading.memory.or(host.filter(|_| reading.is_integrated))?;
    let clients = || reading.clients.iter().flatten();
    // On a NUMA node the pages of processes that have exited stay counted, but can be taken.
    if reading.is_numa_node
        && is_all_listed
        && reading.clients.is_some()
        && let Some(listed) = clients().map(|client| client.bytes).sum::<Option<u64>>()
    {
        let cached = memory.used.saturating_sub(listed);
        (memory.used, memory.free) = (memory.used - cached, memory.free + cached);
    }
    let (desktop, jobs): (Vec<_>, Vec<_>) =
        clients().filter(|client| !client.is_below(keepers)).partition(|each| each.is_desktop());
    let display = desktop.iter().filter_map(|client| client.bytes).sum();
    let unlisted = if reading.is_integrated {
        memory.used.saturating_sub(clients().filter_map(|client| client.bytes).sum())
    } else if display == 0 && (reading.has_display || !desktop.is_empty()) && jobs.is_empty() {
        MOST_OF_A_HIDDEN_DISPLAY
    } else {
        0
    };
    Some(Space { display, unlisted, ..memory.into() })
}

/// For a GPU that takes one process at a time: whether a process outside gpud has it. For any other
/// GPU, `None`.
pub fn single_process(reading: &Reading, keepers: &BTreeSet<u32>) -> Option<bool> {
    // An MPS server is that one process, and takes many clients.
    let is_stranger = |client: &GpuProcess| client.computes && !client.is_below(keepers);
    (reading.is_single_process && !reading.has_mps())
        .then(|| reading.clients.iter().flatten().any(is_stranger))
}
