//! Tells whether a worker's SIGKILL came from the kernel's OOM killer.
//!
//! Without a memory controller of the worker's own, the only record that any user can read is the
//! machine's count of OOM kills. A rise in it excuses one death, if that follows closely.

use std::time::{Duration, Instant};

/// A large process takes seconds to exit after the kernel has counted its kill.
const WINDOW: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct OomWatch {
    /// The count, and when it was read.
    last: Option<(u64, Instant)>,
    /// For each OOM kill that is not yet matched to a worker's death, the last reading's time
    /// before it.
    rises: Vec<Instant>,
}

impl OomWatch {
    /// Reads the count. Call this when a worker starts, and often while any runs.
    pub fn sample(&mut self) {
        let Some(&count) = procfs::vmstat().unwrap_or_default().get("oom_kill") else { return };
        if let Some((before, at)) = self.last.replace((count as u64, Instant::now())) {
            self.rises.extend((before..count as u64).take(64).map(|_| at));
        }
        self.rises.retain(|at| at.elapsed() < WINDOW);
    }

    /// Whether the OOM killer has just acted, within the life of a worker that began at `since`.
    pub fn claim(&mut self, since: Instant) -> bool {
        self.sample();
        self.rises.pop_if(|at| *at >= since).is_some()
    }
}
