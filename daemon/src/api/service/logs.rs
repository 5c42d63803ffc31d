//! Serves `ReadLogs`, from the copy of a learner's output that its keeper has.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use gpud_proto::{Fault, v1 as pb};
use gpud_wire::Channel;
use gpud_wire::messages::{ToKeeper, stream};
use gpud_wire::pieces::Piece;
use tokio::io::Interest;
use tokio::net::UnixStream;

use super::{ReplyStream, Service, until};
use crate::access::Caller;
use crate::workers::worker::Worker;

/// More than a keeper puts into one datagram.
const DATAGRAM_BYTES: usize = 64 << 10;

impl Service {
    pub(super) async fn logs(
        &self,
        request: pb::ReadLogsRequest,
        caller: &Caller,
    ) -> Result<ReplyStream<pb::Output>, Fault> {
        let view = self.follow_kept_first(request.learner, caller).await?;
        let learner = until(view, |learner| {
            learner.pid.is_some() || learner.end.is_some() || learner.parkings > 0
        })
        .await?;
        if learner.pid.is_none() && learner.end.is_none() {
            let message = "this learner is parked, and its output went with its worker";
            return Err(Fault::precondition(message, "use it to bring it back"));
        }
        let (id, uid) = (learner.id.clone(), learner.uid);
        let remains = self.supervisor.ask(move |s| Ok(s.remains_of(&id, uid))).await?;
        if let Some(remains) = remains.filter(|_| learner.end.is_some()) {
            let outputs = remains.output().into_iter().scan(0, |next, piece| {
                let after_gap = piece.at > std::mem::replace(next, piece.end());
                let stderr = piece.stream == stream::STDERR;
                Some(Ok(pb::Output { data: piece.bytes, stderr, after_gap }))
            });
            return Ok(Box::pin(tokio_stream::iter(outputs)));
        }
        let in_use = self.hold(Some(learner.session)).await?;
        let worker = self.supervisor.ask(move |s| Ok(s.worker(&learner.id))).await?;
        let Some(worker) = worker.filter(|_| learner.end.is_none()) else {
            // The keeper is gone, and only the tail of standard error is left.
            let data = learner.end.unwrap_or_default().stderr_tail.into_bytes();
            let tail = pb::Output { data, stderr: true, after_gap: true };
            return Ok(Box::pin(tokio_stream::once(Ok(tail))));
        };
        if worker.has_lent_streams {
            return Err(Fault::precondition(
                "this command writes straight to the streams of its `gpud run`, so there is no log",
                "to keep its output, redirect that: `gpud run -- COMMAND 2>&1 | tee FILE`",
            ));
        }
        let socket = Watcher::open(&worker, request.follow, None).await;
        let socket = socket.map_err(|error| Fault::system("reach the keeper", error))?;
        let outputs = futures_util::stream::unfold((socket, in_use), |state| async {
            Some((Ok(state.0.next().await?), state))
        });
        Ok(Box::pin(outputs))
    }
}

/// Receives a copy of a worker's output from its keeper.
pub(super) struct Watcher(UnixStream);

impl Watcher {
    /// With `from`, read it by [`Self::next_piece`].
    pub async fn open(worker: &Worker, follow: bool, from: Option<u64>) -> io::Result<Self> {
        let (ours, keepers) = Channel::pair()?;
        worker.tree.to_keeper.send(&ToKeeper::Watch { follow, from }, &[keepers.as_fd()]).await?;
        let ours = std::os::unix::net::UnixStream::from(OwnedFd::from(ours));
        ours.set_nonblocking(true)?;
        UnixStream::from_std(ours).map(Self)
    }

    /// Has the keeper send what there is by now, and then close.
    pub fn stop_following(&self) {
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Write);
    }

    async fn next(&self) -> Option<pb::Output> {
        let datagram = self.receive().await?;
        let (kind, data) = datagram.split_first()?;
        Some(pb::Output {
            data: data.into(),
            stderr: kind & !stream::AFTER_GAP == stream::STDERR,
            after_gap: kind & stream::AFTER_GAP != 0,
        })
    }

    /// An older keeper gives no places, and its output is taken to be at the `expected` one.
    pub async fn next_piece(&self, expected: u64) -> Option<Piece> {
        let datagram = self.receive().await?;
        match datagram.split_first()? {
            (kind, _) if kind & stream::PLACED != 0 => Piece::decode(&datagram).next(),
            (kind, bytes) => {
                Some(Piece { at: expected, stream: kind & !stream::AFTER_GAP, bytes: bytes.into() })
            }
        }
    }

    async fn receive(&self) -> Option<Vec<u8>> {
        let mut datagram = vec![0; DATAGRAM_BYTES];
        let read = || Ok(rustix::io::read(&self.0, &mut datagram)?);
        let length = self.0.async_io(Interest::READABLE, read).await.ok()?;
        datagram.truncate(length);
        Some(datagram)
    }
}
