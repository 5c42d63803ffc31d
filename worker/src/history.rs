//! Keeps a copy of a worker's recent output, for `gpud logs`.
//!
//! Nothing waits for a watcher: one that falls behind by more than is kept misses output, and is
//! told so.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use gpud_wire::messages::stream;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::SendFlags;

use crate::output::is_readable;

const KEPT_BYTES: usize = 256 << 10;
/// Short writes are joined up to this size, so that bookkeeping does not outweigh them.
const JOINED_BYTES: usize = 4 << 10;

#[derive(Default)]
pub struct History {
    /// Each piece's offset in all the output so far, its stream, and its bytes.
    pieces: VecDeque<(u64, u8, Vec<u8>)>,
    end: u64,
    watchers: Vec<Watcher>,
}

struct Watcher {
    socket: OwnedFd,
    next: u64,
    until: u64,
}

impl History {
    pub fn push(&mut self, datagram: &[u8]) {
        let Some((&kind, bytes)) = datagram.split_first() else { return };
        match self.pieces.back_mut() {
            Some((_, same, last)) if *same == kind && last.len() + bytes.len() <= JOINED_BYTES => {
                last.extend(bytes)
            }
            _ => self.pieces.push_back((self.end, kind, bytes.into())),
        }
        self.end += bytes.len() as u64;
        while self.pieces.get(1).is_some_and(|(at, ..)| self.end - at >= KEPT_BYTES as u64) {
            self.pieces.pop_front();
        }
    }

    pub fn watch(&mut self, socket: OwnedFd, follow: bool) {
        let until = if follow { u64::MAX } else { self.end };
        self.watchers.push(Watcher { socket, next: 0, until });
    }

    /// A watcher never writes, so its socket is readable only once it has gone.
    pub fn interests(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        self.watchers.iter().map(|watcher| {
            let room = if watcher.next < self.end { PollFlags::OUT } else { PollFlags::empty() };
            (watcher.socket.as_fd(), PollFlags::IN | room)
        })
    }

    /// Sends what there is room for, and lets go of watchers that are done or gone.
    pub fn step(&mut self) {
        self.watchers.retain_mut(|watcher| {
            let ends = |(at, _, bytes): &(u64, u8, Vec<u8>)| at + bytes.len() as u64;
            let first = self.pieces.partition_point(|piece| ends(piece) <= watcher.next);
            for piece @ (at, kind, bytes) in self.pieces.range(first..) {
                let gap = if *at > watcher.next { stream::AFTER_GAP } else { 0 };
                let unsent = &bytes[watcher.next.saturating_sub(*at) as usize..];
                let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
                match rustix::net::send(&watcher.socket, &[&[kind | gap], unsent].concat(), flags) {
                    Ok(_) => watcher.next = ends(piece),
                    Err(Errno::AGAIN | Errno::INTR) => break,
                    Err(_) => return false,
                }
            }
            watcher.next < watcher.until && !is_readable(watcher.socket.as_fd())
        });
    }
}
