//! Forwards a worker's standard output and error to the client that is calling it.
//!
//! The keeper does this because the worker cannot: C code that fills a pipe while it holds the GIL
//! would deadlock a Python thread, and a crash's last words must outlive the worker. Nothing here
//! blocks. A slow reader stops the pipes from being read, which slows the writer as a terminal does.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use gpud_wire::Channel;
use gpud_wire::messages::{FromKeeperToWorker, FromWorkerToKeeper, stream};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{SendFlags, Shutdown};

use crate::history::History;

const CHUNK_BYTES: usize = 32 << 10;
/// How much is kept for a reader that has not arrived yet.
const BACKLOG_BYTES: usize = 64 << 10;
/// Only a worker that asks for flushes without waiting for them gets so far ahead of its reader.
const MOST_UNSENT: usize = 256;
const TAIL_BYTES: usize = 4 << 10;
/// After a crash's traceback Python lists every extension module, which can be longer than the tail.
const MODULE_LIST: &str = "Extension modules: ";
const KEPT_BYTES: usize = 32 << 10;

#[derive(Default)]
pub struct Output {
    stdout: Option<OwnedFd>,
    stderr: Option<OwnedFd>,
    worker: Option<Channel>,
    sink: Option<OwnedFd>,
    /// Datagrams that the sink has not taken yet.
    backlog: VecDeque<Vec<u8>>,
    backlog_bytes: usize,
    stderr_tail: VecDeque<u8>,
    history: History,
    /// Whether the worker has been told `Dirty` since the last `Flushed`.
    dirty: bool,
    flush: Option<u64>,
}

impl Output {
    pub fn assign(&mut self, [stdout, stderr, worker]: [OwnedFd; 3]) {
        (self.stdout, self.stderr, self.worker) = (Some(stdout), Some(stderr), Some(worker.into()));
    }

    pub fn set_sink(&mut self, sink: Option<OwnedFd>) {
        self.sink = sink;
    }

    /// The recent output, with what is still in the pipes unless a slow reader holds that up.
    pub fn history(&mut self) -> &mut History {
        if self.is_settled() {
            self.read_pipes();
        }
        &mut self.history
    }

    /// What to wait for before the next [`Self::step`].
    pub fn interests(&self) -> Vec<(BorrowedFd<'_>, PollFlags)> {
        let mut wanted: Vec<_> = self.worker.iter().map(|c| (c.as_fd(), PollFlags::IN)).collect();
        match &self.sink {
            Some(sink) if !self.backlog.is_empty() => wanted.push((sink.as_fd(), PollFlags::OUT)),
            _ => wanted.extend(
                self.stdout.iter().chain(&self.stderr).map(|fd| (fd.as_fd(), PollFlags::IN)),
            ),
        }
        wanted.extend(self.history.interests());
        wanted
    }

    /// Does whatever can be done now.
    pub fn step(&mut self) {
        let asked = self.hear_worker();
        if (asked && self.backlog.len() < MOST_UNSENT) || self.is_settled() {
            self.read_pipes();
        }
        self.forward();
        self.history.step();
        if self.is_settled()
            && let Some(ticket) = self.flush.take()
        {
            self.dirty = false;
            self.tell(&FromKeeperToWorker::Flushed { ticket, written: self.history.end() });
        }
    }

    /// The last of standard error, including what is still in the pipe.
    pub fn stderr_tail(&mut self) -> String {
        self.read_pipes();
        let lines = self.stderr_tail.make_contiguous().split_inclusive(|&byte| byte == b'\n');
        let lines: Vec<_> =
            lines.filter(|line| !line.starts_with(MODULE_LIST.as_bytes())).collect();
        let kept = lines.concat();
        String::from_utf8_lossy(&kept[kept.len().saturating_sub(TAIL_BYTES)..]).into_owned()
    }

    /// Delivers what is left to a reader that takes it within `patience`, then hangs up on it.
    pub fn finish(&mut self, patience: Duration) {
        let deadline = Instant::now() + patience;
        self.read_pipes();
        self.history.step();
        loop {
            self.forward();
            let Some(sink) = &self.sink else { return };
            let left = deadline.saturating_duration_since(Instant::now());
            if self.backlog.is_empty() || left.is_zero() {
                // Closing is not enough while a process that cannot be killed holds a copy.
                let _ = rustix::net::shutdown(sink, Shutdown::Both);
                return;
            }
            let left = Timespec::try_from(left).ok();
            let _ = poll(&mut [PollFd::new(sink, PollFlags::OUT)], left.as_ref());
        }
    }

    fn is_settled(&self) -> bool {
        self.sink.is_none() || self.backlog.is_empty()
    }

    /// Returns whether the worker has just asked for a flush.
    fn hear_worker(&mut self) -> bool {
        let Some(worker) = self.worker.as_ref().filter(|worker| is_readable(worker.as_fd())) else {
            return false;
        };
        match worker.recv_short() {
            Ok(Some((FromWorkerToKeeper::Sink, mut fds))) => self.sink = fds.pop(),
            Ok(Some((FromWorkerToKeeper::Flush { ticket }, _))) => {
                self.flush = Some(ticket);
                return true;
            }
            Ok(Some((FromWorkerToKeeper::Discard, _))) if self.sink.is_none() => {
                (self.backlog, self.backlog_bytes) = Default::default();
            }
            Ok(Some((FromWorkerToKeeper::Discard, _))) => {}
            Ok(Some((FromWorkerToKeeper::Note { text }, _))) => {
                self.history().push(stream::STDERR, text.as_bytes())
            }
            Ok(Some((FromWorkerToKeeper::Save { from }, mut fds))) => {
                let _ = fds.pop().map(|file| self.history().save(from, &mut file.into()));
            }
            Ok(Some((FromWorkerToKeeper::Recall, mut fds))) => {
                let _ = fds.pop().map(|file| self.history().recall(file.into()));
            }
            // A message from a later release, which this keeper predates.
            Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {}
            Ok(None) | Err(_) => self.worker = None,
        }
        false
    }

    fn tell(&self, message: &FromKeeperToWorker) {
        // At most two are unread at a time, unless the worker misbehaves; then it must not stall us.
        if let Some(worker) = self.worker.as_ref().filter(|w| is_ready(w.as_fd(), PollFlags::OUT)) {
            let _ = worker.send(message, &[]);
        }
    }

    fn read_pipes(&mut self) {
        // Python flushes through us after writing to stderr, so stdout in the pipe now came first.
        // Measuring stderr first keeps that true of what arrives while we look.
        let errors = waiting(&mut self.stderr);
        let prints = waiting(&mut self.stdout);
        if errors + prints > 0 && !self.dirty {
            self.dirty = true;
            self.tell(&FromKeeperToWorker::Dirty);
        }
        self.read(stream::STDOUT, prints);
        self.read(stream::STDERR, errors);
    }

    fn read(&mut self, kind: u8, mut length: usize) {
        let pipe = if kind == stream::STDOUT { &self.stdout } else { &self.stderr };
        while let Some(pipe) = pipe.as_ref().filter(|_| length > 0) {
            let mut datagram = vec![kind; 1 + length.min(CHUNK_BYTES)];
            let Ok(count @ 1..) = rustix::io::read(pipe, &mut datagram[1..]) else { return };
            datagram.truncate(1 + count);
            length -= count;
            if kind == stream::STDERR {
                self.stderr_tail.extend(&datagram[1..]);
                self.stderr_tail.drain(..self.stderr_tail.len().saturating_sub(KEPT_BYTES));
            }
            self.history.push(kind, &datagram[1..]);
            self.backlog_bytes += datagram.len();
            self.backlog.push_back(datagram);
        }
    }

    fn forward(&mut self) {
        while let Some(datagram) = self.backlog.front() {
            match &self.sink {
                None if self.backlog_bytes <= BACKLOG_BYTES => return,
                None => {}
                Some(sink) => {
                    match rustix::net::send(
                        sink,
                        datagram,
                        SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
                    ) {
                        Ok(_) => {}
                        Err(Errno::AGAIN | Errno::INTR) => return,
                        Err(_) => {
                            self.sink = None;
                            continue;
                        }
                    }
                }
            }
            self.backlog_bytes -= datagram.len();
            self.backlog.pop_front();
        }
    }
}

/// How many bytes a pipe holds. It is closed once it is empty and has no writer.
fn waiting(pipe: &mut Option<OwnedFd>) -> usize {
    let Some(fd) = pipe.as_ref().filter(|fd| is_readable(fd.as_fd())) else { return 0 };
    let length = ioctl_fionread(fd).unwrap_or(0) as usize;
    if length == 0 {
        *pipe = None;
    }
    length
}

pub fn is_readable(fd: BorrowedFd) -> bool {
    is_ready(fd, PollFlags::IN)
}

fn is_ready(fd: BorrowedFd, flags: PollFlags) -> bool {
    poll(&mut [PollFd::new(&fd, flags)], Some(&Timespec::default())) == Ok(1)
}
