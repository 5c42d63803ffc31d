//! JSON messages with descriptors, on a `SOCK_SEQPACKET` socket.
//!
//! A message is one datagram, so a sender that dies or is interrupted never leaves half of one.
//! A long message travels in a memfd, as the last descriptor of the datagram `*`.
//! `python/gpud/_wire/channel.py` is the other implementation.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const INLINE_BYTES: usize = 32 << 10;
const MAX_BYTES: u64 = 16 << 20;
const MAX_FDS: usize = 16;
const SPILLED: &[u8] = b"*";

/// A message and its descriptors, or `None` once the other end has closed.
pub type Received<T> = io::Result<Option<(T, Vec<OwnedFd>)>>;

/// One end of a channel, with blocking calls.
#[derive(Debug)]
pub struct Channel(OwnedFd);

impl Channel {
    /// Both ends of a new channel.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (family, kind) = (net::AddressFamily::UNIX, net::SocketType::SEQPACKET);
        let (a, b) = net::socketpair(family, kind, net::SocketFlags::CLOEXEC, None)?;
        Ok((Self(a), Self(b)))
    }

    /// The channel that this process was given as its standard input.
    pub fn from_stdin() -> io::Result<Self> {
        let channel = Self(io::stdin().as_fd().try_clone_to_owned()?);
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        Ok(channel)
    }

    /// Sends one message.
    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
        self.send_with(message, fds, SendFlags::empty())
    }

    /// Waits for one message.
    pub fn recv<T: DeserializeOwned>(&self) -> Received<T> {
        self.recv_with(RecvFlags::empty(), MAX_BYTES)
    }

    /// Waits for one message from a sender that is not trusted and has little to say.
    /// Parsing a long one can take thirty times its length in memory.
    pub fn recv_short<T: DeserializeOwned>(&self) -> Received<T> {
        self.recv_with(RecvFlags::empty(), INLINE_BYTES as u64)
    }

    fn send_with(
        &self,
        message: &impl Serialize,
        fds: &[BorrowedFd],
        flags: SendFlags,
    ) -> io::Result<()> {
        let bytes = serde_json::to_vec(message)?;
        if bytes.len() <= INLINE_BYTES {
            return self.send_datagram(&bytes, fds, flags);
        }
        let mut spill =
            File::from(rustix::fs::memfd_create("gpud", rustix::fs::MemfdFlags::CLOEXEC)?);
        spill.write_all(&bytes)?;
        self.send_datagram(SPILLED, &[fds, &[spill.as_fd()]].concat(), flags)
    }

    fn send_datagram(&self, bytes: &[u8], fds: &[BorrowedFd], flags: SendFlags) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = net::SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(net::SendAncillaryMessage::ScmRights(fds)) {
            return Err(io::Error::other("too many descriptors for one message"));
        }
        let flags = flags | SendFlags::NOSIGNAL;
        retry_on_intr(|| net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, flags))?;
        Ok(())
    }

    fn recv_with<T: DeserializeOwned>(&self, flags: RecvFlags, most: u64) -> Received<T> {
        let mut bytes = vec![0; INLINE_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = net::RecvAncillaryBuffer::new(&mut space);
        let flags = flags | RecvFlags::CMSG_CLOEXEC;
        let received = loop {
            match net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags) {
                // A peer that exits with unread messages causes one reset, before its last
                // messages.
                Err(Errno::INTR | Errno::CONNRESET) => continue,
                result => break result?,
            }
        };
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        if received.flags.intersects(ReturnFlags::TRUNC | ReturnFlags::CTRUNC) {
            return Err(io::Error::other("a message was too long, or descriptors ran out"));
        }
        bytes.truncate(received.bytes);
        if bytes.is_empty() {
            return Ok(None);
        }
        if bytes == SPILLED {
            bytes = read_spill(fds.pop().ok_or(io::ErrorKind::InvalidData)?, most)?;
        }
        Ok(Some((serde_json::from_slice(&bytes)?, fds)))
    }
}

fn read_spill(fd: OwnedFd, most: u64) -> io::Result<Vec<u8>> {
    // Only memory-backed files have seals, so reading this one cannot block on a disk or a pipe.
    rustix::fs::fcntl_get_seals(&fd)?;
    let file = File::from(fd);
    let length = file.metadata()?.len();
    if length > most {
        return Err(io::Error::other(format!("a message is longer than {most} bytes")));
    }
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}

impl From<OwnedFd> for Channel {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// Hands any descriptor to tokio's reactor.
#[allow(unsafe_code)]
pub(crate) fn register(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<Channel>> {
    // SAFETY: a `Channel` owns its descriptor, and never closes or replaces it before it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(Channel(fd), interest) }?)
}

/// One end of a channel, for tokio. Its calls are safe to cancel.
#[derive(Debug)]
pub struct AsyncChannel(AsyncFd<Channel>);

impl AsyncChannel {
    /// Takes over a channel's socket.
    pub fn new(fd: impl Into<OwnedFd>) -> io::Result<Self> {
        register(fd.into(), Interest::READABLE | Interest::WRITABLE).map(Self)
    }

    /// A new channel: this process's end, and the one to give away.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = Channel::pair()?;
        Ok((Self::new(ours)?, theirs.into()))
    }

    /// Sends one message.
    pub async fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        match self.try_send(message, fds) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.0.async_io(Interest::WRITABLE, |_| self.try_send(message, fds)).await
            }
            result => result,
        }
    }

    /// Sends one message if there is room for it now.
    pub fn try_send(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
        self.0.get_ref().send_with(message, fds, SendFlags::DONTWAIT)
    }

    /// Waits for one message.
    pub async fn recv<T: DeserializeOwned>(&self) -> Received<T> {
        self.0.async_io(Interest::READABLE, |_| self.try_recv()).await
    }

    /// As [`Channel::recv_short`].
    pub async fn recv_short<T: DeserializeOwned>(&self) -> Received<T> {
        self.recv_within(INLINE_BYTES as u64).await
    }

    /// The same for a sender that may need more than a datagram.
    pub async fn recv_within<T: DeserializeOwned>(&self, most: u64) -> Received<T> {
        let take = |channel: &Channel| channel.recv_with(RecvFlags::DONTWAIT, most);
        self.0.async_io(Interest::READABLE, take).await
    }

    /// Takes one message if it has arrived, and fails with `WouldBlock` if not.
    pub fn try_recv<T: DeserializeOwned>(&self) -> Received<T> {
        self.0.get_ref().recv_with(RecvFlags::DONTWAIT, MAX_BYTES)
    }
}

impl AsFd for AsyncChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_ref().as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_of_any_length_arrive_with_their_descriptors() {
        let (a, b) = Channel::pair().unwrap();
        for length in [0, INLINE_BYTES - 2, INLINE_BYTES - 1, 3 << 20] {
            let text = "x".repeat(length);
            a.send(&text, &[a.as_fd()]).unwrap();
            let (got, fds) = b.recv::<String>().unwrap().unwrap();
            assert_eq!((got, fds.len()), (text, 1));
        }
    }

    #[test]
    fn last_words_survive_a_peer_that_left_messages_unread() {
        let (a, b) = Channel::pair().unwrap();
        a.send(&"unread", &[]).unwrap();
        b.send(&"last words", &[]).unwrap();
        drop(b);
        assert_eq!(a.recv::<String>().unwrap().unwrap().0, "last words");
        assert!(a.recv::<String>().unwrap().is_none());
    }

    #[test]
    fn a_spill_that_could_block_is_refused() {
        let (a, b) = Channel::pair().unwrap();
        let (pipe, _writer) = io::pipe().unwrap();
        a.send_datagram(SPILLED, &[pipe.as_fd()], SendFlags::empty()).unwrap();
        assert!(b.recv::<String>().is_err());
    }
}
