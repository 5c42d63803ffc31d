//! Picks out the processes that finish by themselves once a command has exited.
//!
//! An output filter, such as the `gzip` in `exec > >(gzip > log.gz)`, reads a pipe until its last
//! writer has gone. So do the helpers that remove a Python program's shared memory. Every other
//! process is killed at once, which gives them the end of their input.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::{Duration, Instant};

use gpud_wire::{Process, children, cpu_ticks, io_bytes, is_runnable};

/// How often to look again.
pub const POLL: Duration = Duration::from_millis(20);
/// A process that does nothing for this long after the end of its input is no filter after all.
const MOST_IDLE: Duration = Duration::from_secs(30);
/// The processor time that counts as work without any I/O: 2% of `MOST_IDLE`. Polling takes less.
const WORKING_TICKS: u64 = 60;
/// A monitor that has inherited a pipe looks like a filter, and never ends.
const MOST_WAIT: Duration = Duration::from_secs(5 * 60);
/// How long a process that has just been forked may take to connect its input.
const TO_START: Duration = Duration::from_secs(1);
/// A part of each helper's command line.
const HELPERS: [&str; 2] = [".resource_tracker import main", "torch_shm_manager"];

/// A pipe's device and inode.
pub type Pipe = (u64, u64);

pub struct Filters {
    /// The command's own standard input, which what it starts may inherit and never read.
    input: Option<Pipe>,
    began: Instant,
    /// The filters' processor time and bytes of I/O when they last made progress, and that time.
    progress: (u64, u64, Instant),
    /// Set once it has given up on them.
    pub unfinished: Option<String>,
}

impl Filters {
    pub fn new(input: Option<Pipe>) -> Self {
        Self { input, began: Instant::now(), progress: (0, 0, Instant::now()), unfinished: None }
    }

    /// Whether it has given up on filters that were still at work.
    pub fn are_cut_short(&self) -> bool {
        self.unfinished.is_some() && self.progress.2.elapsed() < MOST_IDLE
    }

    /// Kills what is neither a filter nor below one. Returns whether a filter is still at work.
    pub fn are_working(&mut self, before_kill: impl FnOnce()) -> bool {
        let (mut pending, mut filters) = (children(std::process::id()), Vec::new());
        let (mut others, mut may_be_starting) = (Vec::new(), false);
        // Bounded, since a tree may fork faster than it is read.
        while let Some(pid) = pending.pop().filter(|_| others.len() < 4096) {
            // Read first, or it could connect its input and fall asleep between the two readings.
            let was_runnable = is_runnable(pid);
            if self.is_filter(pid) {
                filters.extend([pid].into_iter().chain(gpud_wire::descendants(pid)));
            } else {
                pending.extend(children(pid));
                others.push(pid);
                may_be_starting |= was_runnable;
            }
        }
        if may_be_starting && self.began.elapsed() < TO_START {
            return true;
        }
        filters.retain(|&pid| cpu_ticks(pid).is_some());
        if filters.is_empty() {
            return false;
        }
        before_kill();
        others.into_iter().flat_map(Process::open).for_each(|other| other.kill());
        let total =
            |of: fn(u32) -> Option<u64>| filters.iter().copied().filter_map(of).sum::<u64>();
        let (ticks, bytes) = (total(cpu_ticks), total(io_bytes));
        if ticks.abs_diff(self.progress.0) >= WORKING_TICKS || bytes != self.progress.1 {
            self.progress = (ticks, bytes, Instant::now());
        }
        let why = if self.progress.2.elapsed() >= MOST_IDLE {
            format!("idle for {} s", MOST_IDLE.as_secs())
        } else if self.began.elapsed() >= MOST_WAIT {
            format!("still running after {} s", MOST_WAIT.as_secs())
        } else {
            return true;
        };
        let titles: Vec<_> = filters.into_iter().take(5).map(title).collect();
        self.unfinished =
            Some(format!("killed what the command left, which was {why}: {}", titles.join(", ")));
        false
    }

    fn is_filter(&self, pid: u32) -> bool {
        let command = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let command = String::from_utf8_lossy(&command);
        input_of(pid).is_some_and(|pipe| Some(pipe) != self.input)
            || HELPERS.iter().any(|helper| command.contains(helper))
    }
}

fn title(pid: u32) -> String {
    let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    format!("the process {pid} ({})", name.trim_end())
}

fn input_of(pid: u32) -> Option<Pipe> {
    let input = fs::metadata(format!("/proc/{pid}/fd/0")).ok()?;
    input.file_type().is_fifo().then(|| (input.dev(), input.ino()))
}
