//! The requests that pass a descriptor, which gRPC cannot do. One connection carries one request.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use gpud_proto::{Fault, v1 as pb};
use gpud_wire::messages::DescriptorRequest;
use gpud_wire::{AsyncChannel, Channel};
use rustix::fs::SealFlags;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use crate::supervisor::Remote;

pub async fn serve(mut stream: UnixStream, supervisor: Remote) -> io::Result<()> {
    let uid = stream.peer_cred()?.uid();
    stream.read_u8().await?;
    // The daemon makes the channel, so that it never waits on a descriptor of the client's choosing.
    let (channel, theirs) = AsyncChannel::pair()?;
    Channel::from(OwnedFd::from(stream.into_std()?)).send(&0, &[theirs.as_fd()])?;
    drop(theirs);
    let Some((request, fds)) = channel.recv().await? else { return Ok(()) };
    match answer(request, fds, uid, &supervisor).await {
        Ok((handle, fd)) => {
            channel.send(&Ok::<_, Fault>(handle), fd.as_ref().map(AsFd::as_fd).as_slice()).await
        }
        Err(fault) => channel.send(&Err::<(), _>(fault), &[]).await,
    }
}

async fn answer(
    request: DescriptorRequest,
    mut fds: Vec<OwnedFd>,
    uid: u32,
    supervisor: &Remote,
) -> Result<(Option<pb::Handle>, Option<Arc<OwnedFd>>), Fault> {
    crate::listener::authorise(uid)?;
    match request {
        DescriptorRequest::StoreHandle { session, label } => {
            let unsealed = || {
                Fault::invalid(
                    "a handle must be a sealed memfd",
                    "seal it against writing and resizing",
                )
            };
            let memfd = fds.pop().filter(is_immutable).ok_or_else(unsealed)?;
            let nbytes = rustix::fs::fstat(&memfd)
                .map_err(|error| Fault::system("read a handle", error))?
                .st_size;
            let label = crate::service::label(label);
            let handle =
                pb::Handle { id: crate::new_id('h'), session, nbytes: nbytes as u64, label, uid };
            let stored = handle.clone();
            supervisor.ask(|supervisor| supervisor.store_handle(stored, Arc::new(memfd))).await?;
            Ok((Some(handle), None))
        }
        DescriptorRequest::OpenHandle { handle } => {
            let (handle, memfd) =
                supervisor.ask(move |supervisor| supervisor.open_handle(&handle)).await?;
            Ok((Some(handle), Some(memfd)))
        }
        DescriptorRequest::Connect { learner } => {
            let gone = Fault::precondition(
                format!("learner {learner} is not running"),
                "create a new learner",
            );
            let socket = supervisor.ask(move |supervisor| {
                supervisor.worker(&learner).and_then(|worker| worker.connect().ok()).ok_or(gone)
            });
            Ok((None, Some(Arc::new(socket.await?))))
        }
    }
}

fn is_immutable(memfd: &OwnedFd) -> bool {
    let needed = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK;
    rustix::fs::fcntl_get_seals(memfd).is_ok_and(|seals| seals.contains(needed))
}
