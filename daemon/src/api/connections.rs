//! Accepts connections, identifies their peers, and routes each to gRPC or to `descriptors`.

use std::convert::Infallible;
use std::io;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use gpud_wire::messages::DESCRIPTOR_GREETING;
use rustix::net::RecvFlags;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::unix::UCred;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Sleep, sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::Connected;

use crate::access::Peer;
use crate::access::limits::{self, ConnectionLimits, Limiter};
use crate::access::reserve::Reserve;
use crate::api::descriptors::{self, Last};
use crate::api::metering;
use crate::api::service::Service;

/// A gRPC connection, which gives its peer to each request on it.
struct Connection {
    stream: UnixStream,
    peer: Arc<Peer>,
    /// For a connection that is over a limit: when it is closed.
    deadline: Option<Pin<Box<Sleep>>>,
}

/// How long a client has to say what it wants, or to hear that it has too many connections.
const PATIENCE: Duration = Duration::from_secs(60);
const REFUSAL_PATIENCE: Duration = Duration::from_secs(5);
/// Less than the 10 s after which tokio ends an idle thread.
const THREAD_PULSE: Duration = Duration::from_secs(4);

/// Clients that came by the beacon, each with the new socket if one was made for it.
type Arrivals = mpsc::UnboundedReceiver<(UnixStream, Option<UnixListener>)>;
type Connections = mpsc::Sender<io::Result<Connection>>;

/// Serves until `closed` is dropped, and then until the replies under way have left.
pub async fn serve(
    listener: UnixListener,
    arrivals: Arrivals,
    service: Service,
    closed: oneshot::Receiver<()>,
) {
    let (connections, incoming) = mpsc::channel(16);
    let accepting = tokio::spawn(accept(listener, arrivals, connections, service.clone()));
    tokio::spawn(keep_a_thread());
    let closed = async {
        drop(closed.await);
        accepting.abort();
    };
    let (context, routes) = (service.context.clone(), service.routes().await.prepare());
    let answer = tower::service_fn(move |request| {
        let reply = metering::answer(request, context.policy(), routes.clone());
        async { Ok::<_, Infallible>(reply.await) }
    });
    let _ = tonic::transport::Server::builder()
        .max_concurrent_streams(limits::CONNECTION_CALLS)
        // The default of 20 would close a connection whose client cancels many calls at once.
        .http2_max_pending_accept_reset_streams(Some(limits::CONNECTION_CALLS as usize))
        .serve_with_incoming_shutdown(answer, ReceiverStream::new(incoming), closed)
        .await;
}

/// Keeps one blocking thread alive. If the system refuses tokio a new thread, it queues the work
/// provided that it has one already, and otherwise panics.
async fn keep_a_thread() {
    loop {
        let _ = tokio::task::spawn_blocking(|| ()).await;
        sleep(THREAD_PULSE).await;
    }
}

async fn accept(
    mut listener: UnixListener,
    mut arrivals: Arrivals,
    grpc: Connections,
    service: Service,
) {
    let (mut limiter, mut reserve) = (Limiter::default(), Reserve::new());
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted.map(|(stream, _)| stream),
            Some((stream, restored)) = arrivals.recv() => {
                listener = restored.unwrap_or(listener);
                Ok(stream)
            }
        };
        match accepted.and_then(|stream| Ok((stream.peer_cred()?, stream))) {
            Ok((credentials, stream)) => {
                if let Some(mut limits) = limiter.connect(credentials.uid(), pid(&credentials)) {
                    limits.shortage = reserve.refill().err();
                    tokio::spawn(route(stream, credentials, limits, grpc.clone(), service.clone()));
                }
            }
            // Out of descriptors, most likely.
            Err(error) if reserve.spend(&error) => {}
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

/// The kernel reports 0 for a process in a pid namespace that we cannot see.
fn pid(credentials: &UCred) -> Option<u32> {
    credentials.pid().filter(|&pid| pid > 0).map(|pid| pid as u32)
}

async fn route(
    stream: UnixStream,
    credentials: UCred,
    limits: ConnectionLimits,
    grpc: Connections,
    service: Service,
) -> io::Result<()> {
    let is_refused = limits.refusal.is_some() || limits.shortage.is_some();
    let patience = if is_refused { REFUSAL_PATIENCE } else { PATIENCE };
    let (uid, gid) = (credentials.uid(), credentials.gid());
    let name = crate::platform::users::cached_name(uid).await;
    let peer = Arc::new(Peer::of(stream.as_fd(), pid(&credentials), uid, gid, name, limits)?);
    let mut first = [0];
    let peek = || Ok(rustix::net::recv(&stream, &mut first, RecvFlags::PEEK)?.0);
    timeout(patience, stream.async_io(Interest::READABLE, peek)).await??;
    if first == [DESCRIPTOR_GREETING] {
        let shortage = peer.limits.shortage.clone();
        let caller = shortage.map_or_else(|| peer.authorise(&service.context.policy(), 1.0), Err);
        return match timeout(patience, descriptors::serve(stream, caller, service.clone()))
            .await??
        {
            // It may wait for as long as its learner's terms allow.
            Some(Last::Claim(claim)) => super::claims::serve(claim, &service).await,
            Some(Last::Snapshot(request)) => super::snapshots::serve(request, &service).await,
            None => Ok(()),
        };
    }
    let deadline = is_refused.then(|| Box::pin(sleep(patience)));
    let _ = grpc.send(Ok(Connection { stream, peer, deadline })).await;
    Ok(())
}

impl Connection {
    fn check(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        let is_late = self.deadline.as_mut().is_some_and(|at| at.as_mut().poll(context).is_ready());
        match is_late || self.peer.limits.slots.is_overdrawn() {
            true => Err(io::ErrorKind::ConnectionAborted.into()),
            false => Ok(()),
        }
    }
}

impl Connected for Connection {
    type ConnectInfo = Arc<Peer>;

    fn connect_info(&self) -> Arc<Peer> {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.check(context)?;
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.check(context)?;
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
