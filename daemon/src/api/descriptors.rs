//! Serves the requests that pass file descriptors, which gRPC cannot carry.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use gpud_proto::{Fault, v1 as pb};
use gpud_wire::messages::DescriptorRequest;
use gpud_wire::{AsyncChannel, Channel};

use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use crate::access::{Caller, Right};
use crate::api::claims::Claim;
use crate::api::service::{Service, store_handle};
use crate::api::snapshots;
use crate::base::{UntrustedFds, is_immutable};

use crate::supervisor::SupervisorHandle;

/// What each request on an open channel counts for in the rate limit. A training loop makes one for
/// each handle in each call, and it costs the daemon little.
const FURTHER_REQUEST: f64 = 0.05;

/// A request that keeps its channel to itself.
pub enum Last {
    Claim(Claim),
    Snapshot(snapshots::Request),
}

/// Answers one request after another, until the channel closes or brings its last.
pub async fn serve(
    mut stream: UnixStream,
    caller: Result<Caller, Fault>,
    service: Service,
) -> io::Result<Option<Last>> {
    stream.read_u8().await?;
    // The daemon makes the channel, so that it never waits on a descriptor of the client's choosing.
    let (channel, theirs) = AsyncChannel::pair()?;
    Channel::from(OwnedFd::from(stream.into_std()?)).send(&0, &[theirs.as_fd()])?;
    drop(theirs);
    // Read nothing from a refused caller.
    let caller = match caller {
        Ok(caller) => caller,
        Err(fault) => {
            // Closing the channel closes any descriptors that the caller has sent, which can block.
            let _last = UntrustedFds(vec![channel.as_fd().try_clone_to_owned()?]);
            channel.send(&Err::<(), _>(fault), &[]).await?;
            // Stay open for a moment: a caller whose own send fails never reads the refusal.
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            drop(channel);
            return Ok(None);
        }
    };
    while let Some((request, fds)) = channel.recv_short().await? {
        let fds = UntrustedFds(fds);
        let caller = caller.peer.authorise(&service.context.policy(), FURTHER_REQUEST);
        let answer = match (request, caller) {
            (_, Err(fault)) => Err(fault),
            (DescriptorRequest::Claim { learner, is_fixed }, Ok(caller)) => {
                return Ok(Some(Last::Claim(Claim { channel, learner, is_fixed, caller })));
            }
            (DescriptorRequest::Snapshot { is_for_recovery }, Ok(caller)) => {
                let request = snapshots::Request { channel, is_for_recovery, caller };
                return Ok(Some(Last::Snapshot(request)));
            }
            (request, Ok(caller)) => answer(request, fds, caller, &service.supervisor).await,
        };
        match answer {
            Ok((handle, fd)) => {
                let fd = fd.as_ref().map(AsFd::as_fd);
                channel.send(&Ok::<_, Fault>(handle), fd.as_slice()).await?
            }
            Err(fault) => channel.send(&Err::<(), _>(fault), &[]).await?,
        }
    }
    Ok(None)
}

async fn answer(
    request: DescriptorRequest,
    mut fds: UntrustedFds,
    caller: Caller,
    supervisor: &SupervisorHandle,
) -> Result<(Option<pb::Handle>, Option<Arc<OwnedFd>>), Fault> {
    let uid = caller.uid;
    match request {
        DescriptorRequest::StoreHandle { session, label } => {
            let memfd = fds.0.pop_if(|fd| is_immutable(fd));
            Ok((Some(store_handle(supervisor, memfd, session, label, uid).await?), None))
        }
        DescriptorRequest::LendStreams { session } => {
            let refusal = Fault::invalid(
                "streams are lent as three descriptors, to an open session that can end",
                "send standard output, error and input",
            );
            let streams = Some(fds).filter(|fds| fds.0.len() == 3).ok_or(refusal.clone())?;
            let lent = supervisor.ask(move |supervisor| {
                supervisor.ledger.check_session(&session, uid)?;
                *supervisor.lent_streams(&session).ok_or(refusal)? = Some(streams);
                Ok((None, None))
            });
            lent.await
        }
        DescriptorRequest::OpenHandle { handle } => {
            let (handle, memfd) = supervisor.use_handle(handle, caller).await?;
            Ok((Some(handle), Some(memfd)))
        }
        DescriptorRequest::Claim { .. } | DescriptorRequest::Snapshot { .. } => {
            Err(Fault::invalid("this request has its own channel", ""))
        }
        DescriptorRequest::Connect { learner } => {
            let gone = Fault::precondition(
                format!("learner {learner} is not running"),
                "create a new learner",
            );
            let socket = supervisor.ask(move |supervisor| {
                let id = supervisor.watch(&learner, &caller, Right::Use)?.borrow().id.clone();
                match supervisor.worker(&id).ok_or_else(|| gone.clone())?.connect() {
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(gone),
                    socket => socket.map_err(|error| Fault::system("reach the learner", error)),
                }
            });
            Ok((None, Some(Arc::new(socket.await?))))
        }
    }
}
