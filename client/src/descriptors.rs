//! Makes the requests that pass file descriptors, which use the daemon's socket but not gRPC.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use gpud_proto::{Fault, v1 as pb};
use gpud_wire::AsyncChannel;
use gpud_wire::messages::{DESCRIPTOR_GREETING, DescriptorRequest};
use tokio::io::AsyncWriteExt;

use crate::Client;
use crate::connect::{PATIENCE, dial, silent};

/// Each exchange is a connection, and a daemon allows a process only so many.
static AT_ONCE: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(32);

type Answer = Result<Option<pb::Handle>, Fault>;

impl Client {
    /// Makes a handle of a memfd that is sealed against writing and resizing.
    pub async fn store_memfd(
        &self,
        session: &str,
        label: &str,
        memfd: BorrowedFd<'_>,
    ) -> Result<pb::Handle, Fault> {
        let request =
            DescriptorRequest::StoreHandle { session: session.into(), label: label.into() };
        self.exchange(&request, &[memfd]).await?.0.ok_or_else(incomplete)
    }

    /// A handle's memfd.
    pub async fn open_memfd(&self, handle: &str) -> Result<OwnedFd, Fault> {
        self.exchange(&DescriptorRequest::OpenHandle { handle: handle.into() }, &[])
            .await?
            .1
            .ok_or_else(incomplete)
    }

    /// A `SOCK_SEQPACKET` socket for calls to a Python learner, or with a command's output.
    pub async fn connect_to_learner(&self, id: &str) -> Result<OwnedFd, Fault> {
        self.exchange(&DescriptorRequest::Connect { learner: id.into() }, &[])
            .await?
            .1
            .ok_or_else(incomplete)
    }

    /// Gives standard output, error and input to the session's next command with `lent_streams`.
    pub async fn lend_streams(
        &self,
        session: &str,
        streams: [BorrowedFd<'_>; 3],
    ) -> Result<(), Fault> {
        let request = DescriptorRequest::LendStreams { session: session.into() };
        self.exchange(&request, &streams).await.map(drop)
    }

    async fn exchange(
        &self,
        request: &DescriptorRequest,
        fds: &[BorrowedFd<'_>],
    ) -> Result<(Option<pb::Handle>, Option<OwnedFd>), Fault> {
        let _place = AT_ONCE.acquire().await;
        let exchange = async {
            let mut stream = dial(&self.socket).await?.ok_or_else(incomplete)?;
            let asking = async {
                stream.write_u8(DESCRIPTOR_GREETING).await?;
                let greeting = AsyncChannel::new(stream.into_std()?)?.recv::<u8>().await?;
                let channel = greeting.and_then(|(_, mut fds)| fds.pop());
                let channel = AsyncChannel::new(channel.ok_or(io::ErrorKind::UnexpectedEof)?)?;
                channel.send(request, fds).await?;
                channel.recv::<Answer>().await
            };
            Ok::<_, Fault>(asking.await)
        };
        match tokio::time::timeout(PATIENCE, exchange).await.map_err(|_| silent(&self.socket))?? {
            Ok(Some((answer, mut fds))) => Ok((answer?, fds.pop())),
            Ok(None) => Err(incomplete()),
            Err(error) => Err(Fault::unavailable(format!(
                "cannot exchange descriptors with the daemon: {error}"
            ))),
        }
    }
}

fn incomplete() -> Fault {
    Fault::unavailable("the daemon hung up before it answered")
}
