//! Reads what a worker is working on, from its activity page and from its keeper.
//!
//! `python/gpud/_runtime/board.py` writes this part of the page.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use gpud_proto::{clip, v1 as pb};
use gpud_wire::AsyncChannel;
use gpud_wire::messages::{LastLine, ToKeeper};
use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};

use super::worker::Worker;

/// Flags. The first is set by every worker that can take submitted work.
const TAKES_WORK: usize = 256;
const IS_SUBMITTED: usize = 257;
const IS_UNCOLLECTED: usize = 258;
const HAS_BEGUN_WORK: usize = 259;
/// Times, in nanoseconds of the monotonic clock.
const BEGAN: usize = 264;
const BAR_DRAWN: usize = 272;
const STEP_TAKEN: usize = 280;
/// The daemon writes this one: work that was submitted before it is cancelled.
const CANCELLED: usize = 288;
/// Where the output of the latest submitted work begins, and where it ends once it has.
const OUTPUT_FROM: usize = 296;
const OUTPUT_UNTIL: usize = 304;
/// Texts, each of which ends at a zero byte.
const TITLE: usize = 512;
const BAR: usize = 1024;
const STEP: usize = 2048;

const MOST_SHOWN_BYTES: usize = 400;
/// A keeper answers at once, unless its user has stopped it.
const KEEPER_PATIENCE: Duration = Duration::from_millis(250);

/// A copy of the page.
pub struct Board([u8; 4096]);

pub fn monotonic_ns() -> u64 {
    clock(ClockId::Monotonic).as_nanos() as u64
}

fn clock(id: ClockId) -> Duration {
    clock_gettime(id).try_into().unwrap_or_default()
}

impl Board {
    /// Whether there is submitted work, running or done, that no one has waited for.
    pub fn is_uncollected(&self) -> bool {
        self.0[IS_UNCOLLECTED] == 1
    }

    /// Whether this worker has begun any submitted work, as opposed to an earlier one of its learner.
    pub fn has_begun_work(&self) -> bool {
        self.0[HAS_BEGUN_WORK] == 1
    }

    pub fn output_from(&self) -> u64 {
        self.number(OUTPUT_FROM)
    }

    pub fn output_until(&self) -> Option<u64> {
        (self.0[IS_SUBMITTED] == 0).then(|| self.number(OUTPUT_UNTIL))
    }

    fn number(&self, at: usize) -> u64 {
        self.0[at..].first_chunk().map_or(0, |bytes| u64::from_ne_bytes(*bytes))
    }

    fn text(&self, at: usize) -> String {
        String::from_utf8_lossy(self.0[at..].split(|&byte| byte == 0).next().unwrap_or(&[])).into()
    }

    pub fn work(&self) -> pb::Work {
        let began = self.number(BEGAN);
        let recent = |time, text| (self.number(time) >= began).then(|| self.text(text));
        let training = recent(STEP_TAKEN, STEP).and_then(|json| serde_json::from_str(&json).ok());
        let step = training.as_ref().map(|step: &pb::Progress| {
            let pb::Progress { steps_done, steps_total, epoch, loss, .. } = step;
            let total = if *steps_total == 0 { String::new() } else { format!("/{steps_total}") };
            format!("step {steps_done}{total}, epoch {epoch}, loss {loss:.4}")
        });
        pb::Work {
            title: clip(&self.text(TITLE), MOST_SHOWN_BYTES),
            seconds: monotonic_ns().saturating_sub(began) as f64 / 1e9,
            submitted: self.0[IS_SUBMITTED] == 1,
            progress: step.or(recent(BAR_DRAWN, BAR)).map(|text| clip(&text, MOST_SHOWN_BYTES)),
            last_line: None,
            training,
        }
    }
}

impl Worker {
    /// None for a command, and for a worker of a release that takes no submitted work.
    pub fn board(&self) -> Option<Board> {
        let mut page = [0; 4096];
        self.activity.as_ref()?.read_exact_at(&mut page, 0).ok()?;
        (page[TAKES_WORK] == 1).then_some(Board(page))
    }

    /// What it is running now, if anything. A command's title is its learner's label.
    pub async fn work(&self, label: &str) -> Option<pb::Work> {
        let work = match self.activity {
            Some(_) if !self.is_busy() || self.is_finishing() => return None,
            Some(_) => self.board()?.work(),
            None => pb::Work {
                title: label.into(),
                seconds: self.age_seconds(),
                submitted: !self.has_lent_streams,
                ..Default::default()
            },
        };
        let line = self.last_line().await.filter(|line| line.age_seconds <= work.seconds);
        Some(pb::Work { last_line: line.map(|line| clip(&line.text, MOST_SHOWN_BYTES)), ..work })
    }

    /// By its process's start, which a later daemon knows too.
    fn age_seconds(&self) -> f64 {
        let ticks = rustix::param::clock_ticks_per_second() as f64;
        let started = self.tree.worker.identity().started as f64 / ticks;
        (clock(ClockId::Boottime).as_secs_f64() - started).max(0.0)
    }

    async fn last_line(&self) -> Option<LastLine> {
        // Questions would pile up for a stopped keeper, and leave no room for an order to kill.
        let mut unread =
            [rustix::event::PollFd::new(&self.tree.to_keeper, rustix::event::PollFlags::OUT)];
        rustix::event::poll(&mut unread, Some(&Default::default())).ok().filter(|&n| n == 1)?;
        let (ours, keepers) = AsyncChannel::pair().ok()?;
        self.tree.to_keeper.try_send(&ToKeeper::LastLine, &[keepers.as_fd()]).ok()?;
        drop(keepers);
        let answer = tokio::time::timeout(KEEPER_PATIENCE, ours.recv_short()).await.ok()?;
        let (line, fds) = answer.ok()??;
        drop(crate::base::UntrustedFds(fds));
        line
    }

    /// Cancels all that has been submitted so far.
    pub fn cancel_work(&self) -> io::Result<()> {
        let page = self.activity.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        page.write_all_at(&monotonic_ns().to_ne_bytes(), CANCELLED as u64)?;
        // As a client's Ctrl-C does, this makes a running call look.
        self.tree.worker.signal(Signal::IO);
        Ok(())
    }
}
