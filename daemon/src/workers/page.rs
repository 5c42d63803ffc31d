//! The page of shared memory in which a Python worker says what it is doing.
//!
//! The daemon looks at every worker's page each second. It maps them, since a system call for each
//! would be most of what an idle daemon costs.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::libc;
use rustix::fs::{MemfdFlags, SealFlags};

const BYTES: usize = 4096;

pub struct Page {
    file: File,
    /// Without one, the file is read.
    mapping: Option<Mapping>,
}

impl Page {
    pub fn new() -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let fd = rustix::fs::memfd_create("gpud-activity", flags)?;
        rustix::fs::ftruncate(&fd, BYTES as u64)?;
        rustix::fs::fcntl_add_seals(&fd, SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(fd.into())
    }

    /// The eight bytes at this offset, which is a multiple of eight.
    pub fn number(&self, at: u64) -> u64 {
        let mut bytes = [0; 8];
        match &self.mapping {
            Some(mapping) => mapping.word(at as usize / 8),
            None => self.read_exact_at(&mut bytes, at).map_or(0, |()| u64::from_ne_bytes(bytes)),
        }
    }

    pub fn byte(&self, at: u64) -> u8 {
        self.number(at - at % 8).to_ne_bytes()[at as usize % 8]
    }
}

impl From<OwnedFd> for Page {
    fn from(fd: OwnedFd) -> Self {
        let file = File::from(fd);
        Self { mapping: Mapping::of(&file), file }
    }
}

impl Deref for Page {
    type Target = File;

    fn deref(&self) -> &File {
        &self.file
    }
}

impl AsFd for Page {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// The address of a read-only mapping of `BYTES`.
struct Mapping(usize);

#[allow(unsafe_code)]
impl Mapping {
    /// None if the worker could shorten the file, since reading would then kill the daemon.
    fn of(file: &File) -> Option<Self> {
        rustix::fs::fcntl_get_seals(file).ok().filter(|seals| seals.contains(SealFlags::SHRINK))?;
        file.metadata().ok().filter(|found| found.len() >= BYTES as u64)?;
        // SAFETY: the kernel chooses the address, so the mapping replaces nothing.
        let start = unsafe {
            libc::mmap(null_mut(), BYTES, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), 0)
        };
        (start != libc::MAP_FAILED).then(|| Self(start as usize))
    }

    fn word(&self, index: usize) -> u64 {
        // SAFETY: the memory is aligned and mapped until the drop. Another process writes to it, so
        // it is read only by relaxed atomic loads, which work on read-only memory.
        let words = unsafe { &*(self.0 as *const [AtomicU64; BYTES / 8]) };
        let word = words[index].load(Ordering::Relaxed);
        std::sync::atomic::fence(Ordering::Acquire);
        word
    }
}

#[allow(unsafe_code)]
impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `of` made, and no reference to it outlives `word`.
        unsafe { libc::munmap(self.0 as *mut _, BYTES) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_shows_later_writes_and_is_mapped_only_if_it_cannot_shrink() {
        let unsealed = rustix::fs::memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&unsealed, BYTES as u64).unwrap();
        for (page, is_sealed) in [(Page::new().unwrap(), true), (unsealed.into(), false)] {
            assert_eq!(page.mapping.is_some(), is_sealed);
            page.write_all_at(&[7], 3).unwrap();
            page.write_all_at(&(1_u64 << 40).to_ne_bytes(), 16).unwrap();
            assert_eq!((page.byte(2), page.byte(3), page.number(16)), (0, 7, 1 << 40));
            assert_eq!(page.set_len(0).is_err(), is_sealed);
            assert_eq!(page.byte(3), if is_sealed { 7 } else { 0 });
        }
    }
}
