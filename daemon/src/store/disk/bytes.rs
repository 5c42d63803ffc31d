//! Copies snapshots and handles to the disk within each user's quota, and checks them on their way back.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Weak};

use gpud_proto::units::{Size, format_bytes};
use rustix::fs::{FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::Errno;
use tokio::sync::OwnedMutexGuard;

use super::folder::{self, Folder};
use super::format::Content;
use super::place::is_local;
use super::{Cancel, on_thread};
use crate::base::now;

const PIECE_BYTES: u64 = 1 << 20;
/// Written pages are host memory until they are synced, and a sync cannot be cancelled.
const SYNC_BYTES: u64 = 128 << 20;
/// A twentieth of the disk stays free for records and for other programs, but no more than this.
const MOST_SPARE_BYTES: u64 = 1 << 30;

/// Whose quota some bytes count against.
#[derive(Clone, Copy, PartialEq)]
pub struct Owner {
    pub uid: u32,
    pub quota: Option<Size>,
    /// Whether they must leave as much free as they hold, so that other users still find room.
    pub leaves_half: bool,
}

impl Folder {
    /// Writes a file that no record names yet, and opens it for reading.
    pub(super) async fn copy(
        self: &Arc<Self>,
        id: &str,
        owner: Owner,
        source: &Arc<OwnedFd>,
        side: bool,
        cancel: Cancel,
    ) -> io::Result<(Content, Arc<OwnedFd>)> {
        let time = now();
        let _turn = self.files.copying.lock().await;
        let (folder, id, source) = (self.clone(), id.to_owned(), source.clone());
        on_thread(move |_| {
            cancel.check()?;
            folder.make_again()?;
            let (path, length) = (folder.bytes_path(&id, side), length_of(&source)?);
            folder.check_room(&id, owner, length, true)?;
            let written = folder.write(&source, folder::create(&path)?, length, &cancel);
            let opened = written.and_then(|crc32| {
                folder.sync()?;
                Ok((crc32, Arc::new(folder::open(&path)?.into())))
            });
            let (crc32, file) = opened.inspect_err(|_| drop(fs::remove_file(&path)))?;
            folder.files.add(&file, &id, owner.uid, length, None);
            Ok((Content { side, length, crc32, time }, file))
        })
        .await
    }

    /// Copies a snapshot into a file with no name, which goes when its last descriptor does.
    ///
    /// A network's disk is not used, since the session would then depend on the network.
    pub async fn offload(
        self: &Arc<Self>,
        id: &str,
        owner: Owner,
        source: Weak<OwnedFd>,
    ) -> io::Result<Arc<OwnedFd>> {
        let _turn = self.files.offloading.lock().await;
        let (folder, id) = (self.clone(), id.to_owned());
        on_thread(move |cancel| {
            let source = source.upgrade().ok_or(ErrorKind::NotFound)?;
            folder.make_again()?;
            if !is_local(&folder.path) {
                return Err(io::Error::other("it is not on a local disk"));
            }
            let length = length_of(&source)?;
            folder.check_room(&id, owner, length, false)?;
            let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
            let draft = File::from(rustix::fs::open(&folder.path, flags, Mode::RUSR)?);
            // A worker must get a descriptor that cannot write.
            let file = Arc::new(File::open(format!("/proc/self/fd/{}", draft.as_raw_fd()))?.into());
            folder.write(&source, draft, length, cancel)?;
            folder.files.add(&file, &id, owner.uid, length, None);
            Ok(file)
        })
        .await
    }

    /// Counts a file that an earlier daemon has offloaded.
    pub fn count(&self, file: &Arc<OwnedFd>, id: &str, uid: u32, length: u64) {
        if self.files.with(file, |_| ()).is_none() {
            self.files.add(file, id, uid, length, None);
        }
    }

    /// Compares a file with its checksum, if an earlier daemon wrote it and that is yet to be done.
    pub async fn check(self: &Arc<Self>, file: &Arc<OwnedFd>) -> io::Result<()> {
        if self.files.with(file, |known| known.unchecked).flatten().is_none() {
            return Ok(());
        }
        let (folder, file) = (self.clone(), file.clone());
        on_thread(move |cancel| {
            folder.read_whole(&file, cancel, |_| Ok(()))?;
            folder.files.with(&file, |known| known.unchecked = None);
            Ok(())
        })
        .await
    }

    /// Waits until no one else is loading this file.
    pub async fn turn_to_load(&self, file: &Arc<OwnedFd>) -> OwnedMutexGuard<()> {
        self.files.with(file, |known| known.loading.clone()).unwrap_or_default().lock_owned().await
    }

    /// Reads a file into a sealed memfd, and checks it on the way.
    pub async fn load(self: &Arc<Self>, file: &Arc<OwnedFd>) -> io::Result<OwnedFd> {
        let (folder, file) = (self.clone(), file.clone());
        on_thread(move |cancel| {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let mut memfd = File::from(rustix::fs::memfd_create("gpud", flags)?);
            folder.read_whole(&file, cancel, |piece| memfd.write_all(piece))?;
            let seals = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL;
            rustix::fs::fcntl_add_seals(&memfd, seals)?;
            Ok(memfd.into())
        })
        .await
    }

    /// Refuses unless the bytes fit. What is not kept gets half of the quota, and leaves as much
    /// free as its owner then holds.
    fn check_room(&self, id: &str, owner: Owner, length: u64, is_kept: bool) -> io::Result<()> {
        let disk = rustix::fs::statvfs(&self.path)?;
        let [size, free] = [disk.f_blocks, disk.f_bavail].map(|n| n.saturating_mul(disk.f_frsize));
        let [held, replaced] = self.files.held(id, owner.uid);
        // Some file systems give no figures, and so have no shares.
        let quota = owner.quota.filter(|quota| size > 0 || matches!(quota, Size::Bytes(_)));
        let quota = quota.map_or(u64::MAX, |quota| quota.of(size));
        if held + length > if is_kept { quota } else { quota / 2 } {
            let [length, held, quota] = [length, held, quota].map(format_bytes);
            let why = format!("it needs {length}, and {held} of a quota of {quota} are in use");
            return Err(io::Error::new(ErrorKind::QuotaExceeded, why));
        }
        let free = free.saturating_sub((size / 20).min(MOST_SPARE_BYTES));
        let room = if is_kept { free } else { free.saturating_sub(held) / 2 };
        if size == 0 {
            return Ok(());
        }
        if length > room {
            let [length, room] = [length, room].map(format_bytes);
            let why = format!("the disk is full: it needs {length}, and there is room for {room}");
            return Err(io::Error::new(ErrorKind::StorageFull, why));
        }
        let half = (free + held + replaced) / 2;
        if owner.leaves_half && held + length > half.max(held + replaced) {
            let [length, held, half] = [length, held, half].map(format_bytes);
            let why = format!(
                "it needs {length}, and {held} of {half} are in use, which is the half of the \
                 disk's room that a user gets unless the admin sets `quota.disk_bytes`"
            );
            return Err(io::Error::new(ErrorKind::QuotaExceeded, why));
        }
        Ok(())
    }

    fn write(
        &self,
        source: &Arc<OwnedFd>,
        mut file: File,
        length: u64,
        cancel: &Cancel,
    ) -> io::Result<u32> {
        // A file system's own quota then refuses at once, and not after gigabytes.
        if let Err(full @ (Errno::NOSPC | Errno::DQUOT)) =
            rustix::fs::fallocate(&file, FallocateFlags::KEEP_SIZE, 0, length)
        {
            return Err(full.into());
        }
        let mut unsynced = 0;
        let crc32 = self.read_whole(source, cancel, |piece| {
            file.write_all(piece)?;
            unsynced += piece.len() as u64;
            if unsynced >= SYNC_BYTES {
                unsynced = 0;
                file.sync_data()?;
            }
            Ok(())
        })?;
        file.sync_all().map(|()| crc32)
    }

    /// Passes every piece to `take`, and returns their checksum. It fails if that should be another.
    fn read_whole(
        &self,
        source: &Arc<OwnedFd>,
        cancel: &Cancel,
        mut take: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<u32> {
        let (mut piece, mut hasher, mut at) =
            (vec![0; PIECE_BYTES as usize], crc32fast::Hasher::new(), 0);
        while let length @ 1.. = rustix::io::pread(source, &mut piece, at)? {
            cancel.check()?;
            hasher.update(&piece[..length]);
            take(&piece[..length])?;
            at += length as u64;
        }
        let crc32 = hasher.finalize();
        let expected = self.files.with(source, |known| Some((known.id.clone(), known.unchecked?)));
        match expected.flatten() {
            Some((id, content)) if (content.length, content.crc32) != (at, crc32) => {
                let path = self.bytes_path(&id, content.side);
                let why = format!("{} is damaged: its checksum is wrong", path.display());
                Err(io::Error::new(ErrorKind::InvalidData, why))
            }
            _ => Ok(crc32),
        }
    }
}

fn length_of(file: &OwnedFd) -> io::Result<u64> {
    Ok(rustix::fs::fstat(file)?.st_size as u64)
}
