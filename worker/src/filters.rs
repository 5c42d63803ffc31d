//! Picks out the processes that finish by themselves once a command has exited.
//!
//! An output filter, such as the `gzip` in `exec > >(gzip > log.gz)`, reads a pipe until its last
//! writer has gone. So do the helpers that remove a Python program's shared memory. Every other
//! process is killed at once, which gives them the end of their input.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::{Duration, Instant};

use gpud_wire::{Process, children, cpu_ticks, is_runnable};

/// How often to look again.
pub const POLL: Duration = Duration::from_millis(20);
/// A process that does nothing for this long after the end of its input is no filter after all.
const MOST_IDLE: Duration = Duration::from_secs(30);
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
    /// The processor time of the filters, and when it last changed.
    progress: (u64, Instant),
}

impl Filters {
    pub fn new(input: Option<Pipe>) -> Self {
        Self { input, began: Instant::now(), progress: (0, Instant::now()) }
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
        let Some(ticks) = filters.into_iter().filter_map(cpu_ticks).reduce(|a, b| a + b) else {
            return false;
        };
        before_kill();
        others.into_iter().flat_map(Process::open).for_each(|other| other.kill());
        if ticks != self.progress.0 {
            self.progress = (ticks, Instant::now());
        }
        self.progress.1.elapsed() < MOST_IDLE
    }

    fn is_filter(&self, pid: u32) -> bool {
        let command = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let command = String::from_utf8_lossy(&command);
        input_of(pid).is_some_and(|pipe| Some(pipe) != self.input)
            || HELPERS.iter().any(|helper| command.contains(helper))
    }
}

fn input_of(pid: u32) -> Option<Pipe> {
    let input = fs::metadata(format!("/proc/{pid}/fd/0")).ok()?;
    input.file_type().is_fifo().then(|| (input.dev(), input.ino()))
}
