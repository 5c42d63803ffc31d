//! Reads what a running worker is doing, and how much memory it holds.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpud_wire::Channel;
use gpud_wire::messages::{ToKeeper, ToWorker};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::time::{ClockId, clock_gettime};

use super::Context;
use super::tree::Tree;
use crate::base::lock;
use crate::devices::meter::{Meter, TreeState};
use crate::devices::{Survey, host};

/// The offsets of the activity page's fields. `DOING` holds 0, or a value from below.
const DOING: u64 = 0;
const COMMITTED: u64 = 1;
const CAPPED: u64 = 2;
/// Set while it makes a memory report.
const OWN_WORK: u64 = 3;
/// When the last call ended, in nanoseconds of the monotonic clock.
const LAST_CALL: u64 = 8;
/// The host memory that gpud's own work has left in the worker, mostly as copies of pages that it
/// shared with its fork server. The worker reports it, so only so much of it is believed.
const OVERHEAD: u64 = 16;
const MOST_OVERHEAD: u64 = 1 << 30;
const IN_A_CALL: u8 = 1;
const SAVING: u8 = 2;
const FINISHING: u8 = 3;

pub struct Worker {
    pub tree: Tree,
    /// For a Python worker, a page that says what it is doing. A message for each call would
    /// wake the daemon and more than double the cost of a short one.
    pub activity: Option<File>,
    /// One for each of its GPUs, by id. With none, its device is `cpu`.
    pub meters: Mutex<BTreeMap<String, Meter>>,
    /// The host memory that it shared with its fork server at the start.
    pub inherited: u64,
    /// What it held of host memory when that was last measured.
    pub host_seen: Mutex<Option<u64>>,
    /// Locked while host memory is measured, which can outlast the caller's timeout. It caches the
    /// last figure, with the worker's `Mark` at the time, if the worker had no children.
    pub measuring: Arc<tokio::sync::Mutex<Option<(host::Mark, u64)>>>,
    pub began: Instant,
    /// When a parking last failed, which starts its idle time afresh.
    pub idle_reset_at: Mutex<Option<Instant>>,
    /// Whether it writes straight to a client's streams, so that its keeper sees no output.
    pub has_lent_streams: bool,
}

/// The daemon reads this page and never maps it. No seal keeps the worker from freeing the page,
/// and a read of a mapping would then kill or stall the daemon if memory is short.
pub fn activity_page() -> io::Result<File> {
    let page = File::from(rustix::fs::memfd_create(
        "gpud-activity",
        MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
    )?);
    page.set_len(4096)?;
    rustix::fs::fcntl_add_seals(&page, SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(page)
}

impl Worker {
    pub fn gpus(&self) -> Vec<String> {
        lock(&self.meters).keys().cloned().collect()
    }

    /// Whether its last readings showed it on one of its GPUs.
    pub fn is_on_a_gpu(&self) -> bool {
        lock(&self.meters).values().any(Meter::is_in_use)
    }

    fn flag(&self, at: u64) -> Option<u8> {
        let mut flag = [0];
        Some(self.activity.as_ref()?.read_exact_at(&mut flag, at).map_or(0, |()| flag[0]))
    }

    fn number(&self, at: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        self.activity.as_ref()?.read_exact_at(&mut bytes, at).ok()?;
        Some(u64::from_ne_bytes(bytes))
    }

    pub fn is_busy(&self) -> bool {
        self.flag(DOING).is_none_or(|doing| matches!(doing, IN_A_CALL | FINISHING))
    }

    pub fn is_finishing(&self) -> bool {
        self.flag(DOING) == Some(FINISHING)
    }

    pub fn is_saving(&self) -> bool {
        self.flag(DOING) == Some(SAVING)
    }

    fn is_at_own_work(&self) -> bool {
        self.is_saving() || self.flag(OWN_WORK) == Some(1)
    }

    /// Whether it holds torch's allocator under its limit.
    pub fn is_capped(&self) -> bool {
        self.flag(CAPPED) == Some(1)
    }

    pub fn is_parking_committed(&self) -> bool {
        self.flag(COMMITTED) == Some(1)
    }

    /// Tells the worker that its snapshot has replaced it, so that it never serves a call again.
    pub fn commit_parking(&self) -> io::Result<()> {
        self.activity.as_ref().ok_or(io::ErrorKind::Unsupported)?.write_all_at(&[1], COMMITTED)
    }

    /// Starts its idle time afresh, and forgets what it held while it made a snapshot.
    pub fn reset_idle_time(&self) {
        (*lock(&self.idle_reset_at), *lock(&self.host_seen)) = (Some(Instant::now()), None);
    }

    /// The time since its last call ended, if it says when that was.
    pub fn idle_for(&self) -> Option<Duration> {
        let ended = Duration::from_nanos(self.number(LAST_CALL)?);
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).ok()?;
        let most = lock(&self.idle_reset_at).map_or(Duration::MAX, |at| at.elapsed());
        (!ended.is_zero()).then(|| now.saturating_sub(ended).min(most))
    }

    /// A socket for calls to a Python worker, or on which a command's output arrives.
    pub fn connect(&self) -> io::Result<OwnedFd> {
        let (workers, clients) = Channel::pair()?;
        match self.activity {
            Some(_) => self.tree.to_worker.try_send(&ToWorker::Connect, &[workers.as_fd()])?,
            None => self.tree.to_keeper.try_send(&ToKeeper::Listen, &[workers.as_fd()])?,
        }
        Ok(clients.into())
    }

    /// Updates the meters. A dead or dying worker keeps its last figures, since the driver stops
    /// listing it before its memory is free.
    pub fn observe(&self, survey: &Survey, context: &Context) {
        let mut meters = lock(&self.meters);
        if meters.is_empty() || context.reclaiming.has(self) || self.tree.worker.has_exited() {
            return;
        }
        let has_opened_cuda =
            &|| self.tree.members().into_iter().take(64).any(host::has_opened_cuda);
        for (gpu, meter) in meters.iter_mut() {
            if let Ok(reading) = survey.reading(gpu) {
                let draining = context.reclaiming.held_on(gpu);
                meter.observe(
                    reading,
                    &TreeState { keeper: self.tree.keeper_pid(), has_opened_cuda, draining },
                );
            }
        }
    }

    /// What it holds on its GPUs, if each was read at `since` or later.
    pub fn gpu_bytes(&self, since: Instant) -> Option<u64> {
        lock(&self.meters)
            .values()
            .map(|meter| meter.bytes().filter(|_| meter.taken >= Some(since)))
            .sum()
    }

    /// What it holds of host memory.
    pub async fn host_bytes(&self, patience: Duration) -> Option<u64> {
        let (worker, inherited, was_at_own_work) =
            (self.tree.worker.pid(), self.inherited, self.is_at_own_work());
        let bytes = async {
            let mut last = self.measuring.clone().lock_owned().await;
            let mark = host::mark(worker);
            if let Some((_, bytes)) = last.filter(|(before, _)| Some(*before) == mark) {
                return Ok(Some(bytes));
            }
            let members = self.tree.members();
            let measure = move || {
                let bytes = host::private_bytes(worker, inherited, &members);
                *last = mark.zip(bytes).filter(|_| members.len() == 1);
                bytes
            };
            tokio::task::spawn_blocking(measure).await
        };
        let bytes = tokio::time::timeout(patience, bytes).await.ok()?.ok()?;
        let bytes = bytes.filter(|_| !self.tree.worker.has_exited());
        // What gpud's own work takes must not count against a limit.
        let is_learners = !was_at_own_work && !self.is_at_own_work();
        let overhead = self.number(OVERHEAD).unwrap_or(0).min(MOST_OVERHEAD);
        *lock(&self.host_seen) =
            bytes.filter(|_| is_learners).map(|bytes| bytes.saturating_sub(overhead));
        bytes
    }
}
