//! Keeps a copy of a worker's recent output, for `gpud logs`, `gpud wait` and the status.
//!
//! Nothing waits for a watcher: one that falls behind by more than is kept misses output, and is
//! told so.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use gpud_wire::messages::{LastLine, stream};
use gpud_wire::pieces::Piece;
use rustix::event::PollFlags;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::net::SendFlags;

use crate::output::is_readable;

const KEPT_BYTES: u64 = 256 << 10;
/// Writes that alternate between the streams are not joined, so they have a limit of their own.
const KEPT_PIECES: usize = 32 << 10;
/// Short writes are joined up to this size, so that bookkeeping does not outweigh them.
const JOINED_BYTES: usize = 4 << 10;
/// How far back the last line is looked for, and how much of it is told.
const SEARCHED_BYTES: usize = 2 << 10;
const LINE_CHARACTERS: usize = 200;

#[derive(Default)]
pub struct History {
    pieces: VecDeque<Piece>,
    end: u64,
    written: Option<Instant>,
    watchers: Vec<Watcher>,
}

struct Watcher {
    socket: OwnedFd,
    next: u64,
    /// None for as long as it follows.
    until: Option<u64>,
    wants_places: bool,
}

impl History {
    /// How many bytes have been written in all.
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn push(&mut self, stream: u8, bytes: &[u8]) {
        match self.pieces.back_mut() {
            Some(last)
                if last.stream == stream && last.bytes.len() + bytes.len() <= JOINED_BYTES =>
            {
                last.bytes.extend(bytes)
            }
            _ => self.pieces.push_back(Piece { at: self.end, stream, bytes: bytes.into() }),
        }
        (self.end, self.written) = (self.end + bytes.len() as u64, Some(Instant::now()));
        while self.pieces.len() > KEPT_PIECES
            || self.pieces.get(1).is_some_and(|second| self.end - second.at >= KEPT_BYTES)
        {
            self.pieces.pop_front();
        }
    }

    /// Writes what is kept, from this place on. The last piece is empty, and marks the end.
    pub fn save(&self, from: u64, file: &mut File) -> io::Result<()> {
        let pieces = self.pieces.iter().filter(|piece| piece.end() > from);
        let end = Piece { at: self.end, stream: stream::STDOUT, bytes: Vec::new() };
        let pieces = pieces.map(|piece| piece.since(from)).chain([end]);
        file.write_all(&pieces.flat_map(|piece| piece.encode()).collect::<Vec<_>>())
    }

    /// All that is kept, in a sealed memfd.
    pub fn sealed(&self) -> io::Result<File> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let mut file = File::from(rustix::fs::memfd_create("gpud-output", flags)?);
        self.save(0, &mut file)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
        Ok(file)
    }

    /// Puts what an earlier worker's keeper saved before what this one has seen.
    pub fn recall(&mut self, mut file: File) -> io::Result<()> {
        let mut data = Vec::new();
        file.read_to_end(&mut data)?;
        let mut earlier = Piece::decode(&data).peekable();
        self.end = earlier.peek().map_or(0, |first| first.at.min(u64::MAX / 2));
        for piece in earlier.chain(std::mem::take(&mut self.pieces)) {
            if !piece.bytes.is_empty() {
                self.push(piece.stream, &piece.bytes);
            }
        }
        Ok(())
    }

    pub fn last_line(&self) -> Option<LastLine> {
        let bytes = self.pieces.iter().rev().flat_map(|piece| piece.bytes.iter().rev());
        let mut tail: Vec<_> = bytes.take(SEARCHED_BYTES).copied().collect();
        tail.reverse();
        let text = last_line(&String::from_utf8_lossy(&tail))?;
        Some(LastLine { text, age_seconds: self.written?.elapsed().as_secs_f64() })
    }

    pub fn watch(&mut self, socket: OwnedFd, follow: bool, from: Option<u64>) {
        let (next, until) = (from.unwrap_or(0).min(self.end), (!follow).then_some(self.end));
        self.watchers.push(Watcher { socket, next, until, wants_places: from.is_some() });
    }

    /// A watcher never writes, so its socket is readable only once it has stopped following.
    pub fn interests(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        self.watchers.iter().map(|watcher| {
            let mut flags = PollFlags::empty();
            flags.set(PollFlags::IN, watcher.until.is_none());
            flags.set(PollFlags::OUT, watcher.next < self.end);
            (watcher.socket.as_fd(), flags)
        })
    }

    /// Sends what there is room for, and lets go of watchers that are done or gone.
    pub fn step(&mut self) {
        self.watchers.retain_mut(|watcher| {
            if watcher.until.is_none() && is_readable(watcher.socket.as_fd()) {
                watcher.until = Some(self.end);
            }
            let first = self.pieces.partition_point(|piece| piece.end() <= watcher.next);
            for piece in self.pieces.range(first..) {
                let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
                match rustix::net::send(&watcher.socket, &watcher.datagram(piece), flags) {
                    Ok(_) => watcher.next = piece.end(),
                    Err(Errno::AGAIN | Errno::INTR) => break,
                    Err(_) => return false,
                }
            }
            if first == self.pieces.len() {
                watcher.next = self.end;
            }
            watcher.until.is_none_or(|until| watcher.next < until)
        });
    }
}

impl Watcher {
    fn datagram(&self, piece: &Piece) -> Vec<u8> {
        let unsent = piece.since(self.next);
        if self.wants_places {
            return unsent.encode();
        }
        let gap = if piece.at > self.next { stream::AFTER_GAP } else { 0 };
        [&[piece.stream | gap][..], &unsent.bytes].concat()
    }
}

/// The last line that shows anything. A progress bar draws each of its states as a line.
fn last_line(text: &str) -> Option<String> {
    text.rsplit(['\n', '\r']).find_map(|line| {
        let mut parts = line.split("\x1b[");
        let before = parts.next();
        // A terminal's escape sequence ends at its first letter.
        let after = parts.filter_map(|part| Some(part.split_once(char::is_alphabetic)?.1));
        let shown: String = before.into_iter().chain(after).collect();
        let words = shown.split(|c: char| c.is_whitespace() || c.is_control());
        let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
        (!words.is_empty()).then(|| words.join(" ").chars().take(LINE_CHARACTERS).collect())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_line_is_the_last_that_shows_anything() {
        assert_eq!(last_line("one\ntwo\n\n").as_deref(), Some("two"));
        assert_eq!(last_line("\r 1%|# |\r 2%|##  |\x1b[A\r  \r").as_deref(), Some("2%|## |"));
        assert_eq!(last_line("\x1b[1;31mred\x1b[0m alert").as_deref(), Some("red alert"));
        assert_eq!(last_line(" \n"), None);
    }

    #[test]
    fn output_keeps_its_places_from_one_keeper_to_the_next() {
        let (mut old, mut new) = (History::default(), History::default());
        (0..3).for_each(|_| old.push(stream::STDOUT, &[b'x'; 200 << 10]));
        new.push(stream::STDERR, b"restored");
        let mut file = old.sealed().unwrap();
        io::Seek::rewind(&mut file).unwrap();
        new.recall(file).unwrap();
        let places: Vec<_> = new.pieces.iter().map(|piece| piece.at >> 10).collect();
        assert_eq!((places, new.end()), (vec![200, 400, 600], old.end() + 8));
    }
}
