//! Closes descriptors without blocking the main thread, and asks what a client's descriptor is.

use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, SealFlags, StatxFlags};

/// Closes a descriptor off the main thread: the last close of 1 GiB takes about 160 ms.
pub fn close_in_background(holder: impl Send + 'static) {
    tokio::task::spawn_blocking(move || drop(holder));
}

/// Descriptors that a client or a worker has sent. Closing one can block, on a lingering socket or
/// a hung mount, so dropping this closes them on a thread of their own.
#[derive(Debug)]
pub struct UntrustedFds(pub Vec<OwnedFd>);

impl Drop for UntrustedFds {
    fn drop(&mut self) {
        let fds = std::mem::take(&mut self.0);
        if !fds.is_empty() {
            let _ = std::thread::Builder::new().stack_size(64 << 10).spawn(move || drop(fds));
        }
    }
}

/// Whether this is a memfd that no one can write to or resize.
pub fn is_immutable(memfd: &OwnedFd) -> bool {
    let needed = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK;
    rustix::fs::fcntl_get_seals(memfd).is_ok_and(|seals| seals.contains(needed))
}

/// The device and inode of a pipe. No file system is asked, since a client's may hang.
pub fn pipe_identity(fd: &OwnedFd) -> Option<(u64, u64)> {
    rustix::pipe::fcntl_getpipe_size(fd).ok()?;
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let found = rustix::fs::statx(fd, "", flags, StatxFlags::INO).ok()?;
    Some((rustix::fs::makedev(found.stx_dev_major, found.stx_dev_minor), found.stx_ino))
}
