//! Tells whether a worker's SIGKILL came from the kernel's OOM killer, and at which limit.
//!
//! Without a memory controller of the worker's own, the only record that any user can read is the
//! machine's count of OOM kills. A rise in it excuses one death, if that follows closely. Each
//! cgroup also counts how often its own limit has called for a kill.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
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
    /// The count of each cgroup around a worker, and when it was last seen to rise.
    around: BTreeMap<PathBuf, (u64, Option<Instant>)>,
}

/// A cgroup whose memory has run out.
pub struct Exhausted {
    /// Such as `user-1000.slice`.
    pub name: String,
    pub limit_bytes: u64,
}

impl OomWatch {
    /// Reads the count. Call this when a worker starts, and often while any runs.
    pub fn sample(&mut self) {
        let Some(count) = crate::devices::host::oom_kills() else { return };
        if let Some((before, at)) = self.last.replace((count, Instant::now())) {
            self.rises.extend((before..count).take(64).map(|_| at));
            if before != count {
                self.sample_cgroups();
            }
        }
        self.rises.retain(|at| at.elapsed() < WINDOW);
    }

    fn sample_cgroups(&mut self) {
        self.around.retain(|cgroup, (before, risen)| {
            let Some(count) = exhaustions(cgroup) else { return false };
            if std::mem::replace(before, count) < count {
                *risen = Some(Instant::now());
            }
            true
        });
    }

    /// Starts to follow a worker's cgroup, and those around it.
    pub fn watch(&mut self, cgroup: &Path) {
        self.sample();
        self.around.retain(|cgroup, _| cgroup.exists());
        for each in cgroup.ancestors() {
            if let Some(count) = exhaustions(each) {
                self.around.entry(each.into()).or_default().0 = count;
            }
        }
    }

    /// Whether the OOM killer has just acted, within the life of a worker that began at `since`.
    pub fn claim(&mut self, since: Instant) -> bool {
        self.sample();
        self.rises.pop_if(|at| *at >= since).is_some()
    }

    /// The cgroup around a worker's that has just run out of memory, if it was not the machine.
    pub fn exhausted(&mut self, cgroup: &Path) -> Option<Exhausted> {
        self.sample();
        let risen = cgroup.ancestors().filter_map(|each| Some((self.around.get(each)?.1?, each)));
        let (_, cgroup) = risen.filter(|(at, _)| at.elapsed() < WINDOW).max()?;
        Some(Exhausted {
            name: cgroup.file_name()?.to_string_lossy().into(),
            limit_bytes: fs::read_to_string(cgroup.join("memory.max")).ok()?.trim().parse().ok()?,
        })
    }
}

fn exhaustions(cgroup: &Path) -> Option<u64> {
    let events = fs::read_to_string(cgroup.join("memory.events.local")).ok()?;
    events.lines().find_map(|line| line.strip_prefix("oom ")?.parse().ok())
}
