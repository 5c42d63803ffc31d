//! Keeps a few descriptors in reserve, so that a daemon that has run out can still answer.
//!
//! Without them a client would wait in the socket's backlog for as long as the shortage lasts.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use gpud_proto::{Fault, Reason};
use rustix::event::{EventfdFlags, eventfd};

const KEPT: usize = 16;
/// What a new connection needs beside its own.
const WORKING: usize = 4;
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub struct Reserve {
    fds: Vec<OwnedFd>,
    warned: Option<Instant>,
}

impl Reserve {
    pub fn new() -> Self {
        let mut reserve = Self { fds: Vec::new(), warned: None };
        let _ = reserve.refill();
        reserve
    }

    /// Fails for as long as the shortage lasts.
    pub fn refill(&mut self) -> Result<(), Fault> {
        let missing = self.fds.len()..KEPT + WORKING;
        let more = missing.map(|_| Ok(eventfd(0, EventfdFlags::CLOEXEC)?));
        let more = more.collect::<io::Result<Vec<_>>>().map_err(|error| self.refuse(&error))?;
        self.fds.extend(more);
        self.fds.truncate(KEPT);
        Ok(())
    }

    fn refuse(&mut self, error: &io::Error) -> Fault {
        self.spend(error);
        let hint = "release handles or destroy learners, or raise the daemon's limit on open files";
        Fault::exhausted(Reason::Overloaded, "the daemon has run out of descriptors", hint)
    }

    /// Gives the descriptors up. Returns whether there were any.
    pub fn spend(&mut self, error: &io::Error) -> bool {
        if self.warned.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            self.warned = Some(Instant::now());
            tracing::warn!(%error, "cannot accept a connection");
        }
        !std::mem::take(&mut self.fds).is_empty()
    }
}
