//! Serves `UploadHandle` and `DownloadHandle`. Copying and freeing happen off the main thread.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use gpud_proto::{CHUNK_BYTES, Fault, Reason, v1 as pb};
use rustix::fs::{MemfdFlags, SealFlags};
use tokio::task::spawn_blocking;
use tonic::{Status, Streaming};

use super::{ReplyStream, Service};
use crate::access::Caller;
use crate::base::is_immutable;
use crate::devices::host;
use crate::ledger::Event;
use crate::supervisor::SupervisorHandle;

/// An upload stops while the machine still has this much, so that the OOM killer is not the limit.
const SPARE_BYTES: u64 = 256 << 20;

/// Drops its value off the main thread, since that may free gigabytes.
pub struct DropInBackground<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> DropInBackground<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }

    pub fn get(&self) -> &T {
        self.0.as_ref().expect("it is taken only by drop")
    }
}

impl<T: Send + 'static> Drop for DropInBackground<T> {
    fn drop(&mut self) {
        crate::base::close_in_background(self.0.take());
    }
}

impl Service {
    pub(super) async fn upload(
        &self,
        mut pieces: Streaming<pb::UploadRequest>,
        uid: u32,
    ) -> Result<pb::Handle, Fault> {
        let mut piece = next(&mut pieces).await?;
        let (session, label) = (piece.session.clone(), piece.label.clone());
        let _in_use = self.hold_for_storing(session.clone(), uid).await?;
        let failed = |error| Fault::system("store a handle", error);
        let memfd =
            rustix::fs::memfd_create("gpud", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
        let memfd =
            DropInBackground::new(Arc::new(File::from(memfd.map_err(|e| failed(e.into()))?)));
        let mut nbytes = 0;
        loop {
            nbytes += piece.data.len() as u64;
            self.supervisor.ask(move |s| s.ledger.check_handle(uid, nbytes)).await?;
            let (file, last) = (memfd.get().clone(), piece.last);
            let written = spawn_blocking(move || append(&file, &piece.data));
            written.await.map_err(|error| failed(error.into()))??;
            if last {
                break;
            }
            piece = next(&mut pieces).await?;
        }
        if let Ok(Some(_)) = pieces.message().await {
            let message = "the upload went on after its last piece";
            return Err(Fault::invalid(message, "set `last` on the last piece only"));
        }
        let seals = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL;
        let file = memfd.get().clone();
        // Sealing visits every page.
        let sealed = spawn_blocking(move || {
            rustix::fs::fcntl_add_seals(&file, seals)?;
            file.try_clone()
        });
        let sealed = sealed.await.map_err(io::Error::from).flatten().map_err(failed)?;
        let handle =
            store_handle(&self.supervisor, Some(sealed.into()), session, label, uid).await?;
        self.refuse_without_room(handle).await
    }

    /// Gives a kept upload up if the disk has no room for it. Its sender still has the bytes.
    async fn refuse_without_room(&self, handle: pb::Handle) -> Result<pb::Handle, Fault> {
        let handle = pb::Handle { disk: self.supervisor.first_verdict(&handle.id).await, ..handle };
        let Some(pb::Disk { is_full: true, error: Some(why), .. }) = &handle.disk else {
            return Ok(handle);
        };
        self.supervisor.send(Event::ReleaseHandle(handle.id.clone()));
        let hint = "make room on the disk, with `gpud rm` or `gpud destroy` for example";
        Err(Fault::exhausted(Reason::StorageFull, format!("cannot keep the upload: {why}"), hint))
    }

    pub(super) async fn download(
        &self,
        id: String,
        caller: Caller,
    ) -> Result<ReplyStream<pb::Chunk>, Fault> {
        let (handle, memfd) = self.supervisor.use_handle(id, caller).await?;
        let held = (DropInBackground::new(memfd), self.hold(Some(handle.session)).await?);
        let chunks = futures_util::stream::try_unfold((0, held), move |(at, held)| async move {
            if at == handle.nbytes {
                return Ok::<_, Status>(None);
            }
            let memfd = held.0.get().clone();
            let data = spawn_blocking(move || read(&memfd, at)).await.map_err(io::Error::from);
            let data = data.flatten().map_err(|error| Fault::system("read a handle", error))?;
            let next = at + data.len() as u64;
            Ok(Some((pb::Chunk { data }, (next, held))))
        });
        Ok(Box::pin(chunks))
    }

    /// Checks, before any work is done, that a session can take a new handle, and holds it open.
    pub(super) async fn hold_for_storing(
        &self,
        session: String,
        uid: u32,
    ) -> Result<Option<crate::supervisor::InUse>, Fault> {
        let claimed = self.supervisor.ask(move |supervisor| {
            supervisor.measure_for_quota(uid);
            supervisor.open_if_kept(&session, uid)?;
            supervisor.ledger.check_session(&session, uid)?;
            Ok(supervisor.use_session(&session))
        });
        claimed.await
    }
}

/// Makes a handle of a memfd, which must be sealed.
pub async fn store_handle(
    supervisor: &SupervisorHandle,
    memfd: Option<OwnedFd>,
    session: String,
    label: String,
    uid: u32,
) -> Result<pb::Handle, Fault> {
    let unsealed = || {
        Fault::invalid("a handle must be a sealed memfd", "seal it against writing and resizing")
    };
    let memfd = Arc::new(memfd.filter(is_immutable).ok_or_else(unsealed)?);
    let stat = rustix::fs::fstat(&memfd).map_err(|error| Fault::system("read a handle", error))?;
    let (id, label) = (crate::base::new_id('h'), crate::base::label(label));
    let handle = pb::Handle { id, session, nbytes: stat.st_size as u64, label, uid, disk: None };
    let stored = supervisor.ask(move |supervisor| {
        let stored = supervisor.store_handle(handle.clone(), memfd.clone());
        crate::base::close_in_background(memfd);
        stored.map(|()| handle)
    });
    let handle = stored.await?;
    let release = Event::ReleaseHandle(handle.id.clone());
    supervisor.until_recorded(|supervisor| supervisor.report(release)).await.map(|()| handle)
}

async fn next(pieces: &mut Streaming<pb::UploadRequest>) -> Result<pb::UploadRequest, Fault> {
    // A cancelled stream looks like one that has ended.
    pieces.message().await?.ok_or_else(|| {
        Fault::invalid("the upload ended before its last piece", "set `last` on the last piece")
    })
}

fn append(mut file: &File, data: &[u8]) -> Result<(), Fault> {
    let shortage = |why: &dyn std::fmt::Display| {
        let hint = "release handles that you no longer need, or send the data in parts";
        Fault::exhausted(Reason::HostMemory, format!("cannot store the upload: {why}"), hint)
    };
    if host::memory().is_some_and(|memory| memory.free < SPARE_BYTES + data.len() as u64) {
        return Err(shortage(&"host memory has run out"));
    }
    file.write_all(data).map_err(|error| shortage(&error))
}

fn read(memfd: &OwnedFd, at: u64) -> io::Result<Vec<u8>> {
    let mut data = vec![0; CHUNK_BYTES];
    match rustix::io::pread(memfd, &mut data, at)? {
        0 => return Err(io::ErrorKind::UnexpectedEof.into()),
        length => data.truncate(length),
    }
    Ok(data)
}
