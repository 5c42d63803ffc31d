//! The daemon's connection to the holder: copies records to it, and replaces it if it dies.

use std::collections::BTreeMap;
use std::io::ErrorKind::{ConnectionRefused, NotFound, UnexpectedEof};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use gpud_wire::{AsyncChannel, Identity, Process, beacon, paths};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::{Message, with_address};
use crate::workers::children::{Children, KnownChild};

const PATIENCE: Duration = Duration::from_secs(10);

/// Something whose descriptors the holder keeps copies of.
pub trait HasFds: Send + Sync {
    fn fds(&self) -> Vec<BorrowedFd<'_>>;
}

impl HasFds for OwnedFd {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.as_fd()]
    }
}

type Entry = (Message, Option<Arc<dyn HasFds>>);
/// The records that an earlier daemon left.
pub type OldRecords = Vec<(serde_json::Value, Vec<OwnedFd>)>;

#[derive(Clone)]
pub struct Link(mpsc::UnboundedSender<Step>);

enum Step {
    Send(Entry),
    Confirm(oneshot::Sender<()>),
    RestoreSocket,
    Leave,
}

struct Connection {
    channel: AsyncChannel,
    holder: KnownChild,
}

impl Link {
    /// Connects to the holder of the daemon on `socket`, starting one if there is none.
    /// The task ends after [`Self::close`], once the holder has been told everything.
    pub async fn open(
        socket: &Path,
        children: Children,
    ) -> io::Result<(Self, OldRecords, JoinHandle<()>)> {
        let (connection, old_records) = match Connection::to_running(socket, &children).await? {
            Some(found) => found,
            None => (Connection::to_new(socket, &children).await?, Vec::new()),
        };
        let (sender, inbox) = mpsc::unbounded_channel();
        Ok((
            Self(sender),
            old_records,
            tokio::spawn(mirror(connection, inbox, socket.into(), children)),
        ))
    }

    pub fn put(
        &self,
        key: &str,
        owner: Option<Identity>,
        record: serde_json::Value,
        kept: Option<Arc<dyn HasFds>>,
    ) {
        let owner = owner.or(crate::platform::scheduler::anchor());
        let _ = self.0.send(Step::Send((Message::Put { key: key.into(), owner, record }, kept)));
    }

    pub fn forget(&self, key: &str) {
        let _ = self.0.send(Step::Send((Message::Drop { key: key.into() }, None)));
    }

    /// Resolves once the holder has all earlier changes, and fails if it cannot get them.
    pub fn flush(&self) -> oneshot::Receiver<()> {
        let (confirm, confirmed) = oneshot::channel();
        let _ = self.0.send(Step::Confirm(confirm));
        confirmed
    }

    /// If the holder's socket has been removed, replaces the holder with one that has a socket.
    pub fn restore_socket(&self) {
        let _ = self.0.send(Step::RestoreSocket);
    }

    /// Leaves the holder to the next daemon, or tells it to exit.
    pub fn close(&self, keep_holder: bool) {
        let _ =
            self.0.send(if keep_holder { Step::Leave } else { Step::Send((Message::Quit, None)) });
    }
}

impl Connection {
    /// `None` only if no holder listens. Replacing one that lives would strand its learners.
    async fn to_running(
        daemon: &Path,
        children: &Children,
    ) -> io::Result<Option<(Self, OldRecords)>> {
        let began = Instant::now();
        loop {
            let channel = match connect(&paths::holder(daemon)) {
                Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => {
                    match beacon::dial(&paths::holder(daemon), SocketType::SEQPACKET) {
                        Some(socket) => AsyncChannel::new(socket)?,
                        None => return Ok(None),
                    }
                }
                channel => channel?,
            };
            match Self::greet(channel, daemon, children).await {
                // It may be exiting, which the next connection shows.
                Err(error) if error.kind() == UnexpectedEof && began.elapsed() < PATIENCE => {
                    tokio::time::sleep(Duration::from_millis(10)).await
                }
                greeted => return greeted.map(Some),
            }
        }
    }

    async fn to_new(daemon: &Path, children: &Children) -> io::Result<Self> {
        let (listener, path) = (socket()?, &paths::holder(daemon));
        unlink(path);
        with_address(path, |address| net::bind(&listener, address))?;
        let mut beacon = None;
        if !paths::is_abstract(path) {
            fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
            beacon = beacon::listen(path, SocketType::SEQPACKET).ok();
        }
        net::listen(&listener, 8)?;
        let channel = connect(path)?;
        let _claim = children.spawn("holder", None, listener, beacon)?;
        Ok(Self::greet(channel, daemon, children).await?.0)
    }

    async fn greet(
        channel: AsyncChannel,
        daemon: &Path,
        children: &Children,
    ) -> io::Result<(Self, OldRecords)> {
        let hung_up = || io::Error::new(UnexpectedEof, "the holder hung up");
        let mut old_records = Vec::new();
        loop {
            match timeout(PATIENCE, channel.recv()).await?? {
                Some((Message::Put { record, .. }, fds)) => old_records.push((record, fds)),
                Some((Message::Done { holder }, _)) => {
                    crate::platform::listener::add_witness(daemon, holder);
                    let holder =
                        Process::open(holder).map_err(|error| {
                            match Errno::from_io_error(&error) {
                                Some(Errno::SRCH) => hung_up(),
                                _ => error,
                            }
                        })?;
                    return Ok((Self { channel, holder: children.claim(holder) }, old_records));
                }
                _ => return Err(hung_up()),
            }
        }
    }

    /// Returns whether the holder will get it.
    async fn send(&self, (message, kept): &Entry) -> bool {
        let fds = kept.as_ref().map(|kept| kept.fds()).unwrap_or_default();
        let is_sent =
            matches!(timeout(PATIENCE, self.channel.send(message, &fds)).await, Ok(Ok(())));
        if !is_sent {
            // The holder now lacks a record. Kill it, since its replacement is sent them all.
            self.holder.process.kill();
        }
        is_sent
    }
}

fn unlink(path: &Path) {
    if !gpud_wire::paths::is_abstract(path) {
        let _ = fs::remove_file(path);
    }
}

fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

fn connect(path: &Path) -> io::Result<AsyncChannel> {
    let socket = socket()?;
    with_address(path, |address| net::connect(&socket, address))?;
    if net::sockopt::socket_peercred(&socket)?.uid.as_raw() != gpud_wire::paths::own_uid() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    AsyncChannel::new(socket)
}

/// Starts a holder in place of one that has exited, and returns whether it has every record.
async fn replace(
    connection: &mut Connection,
    entries: &BTreeMap<String, Entry>,
    daemon: &Path,
    children: &Children,
) -> bool {
    let mut has_all =
        Connection::to_new(daemon, children).await.map(|new| *connection = new).is_ok();
    for entry in entries.values() {
        has_all = has_all && connection.send(entry).await;
    }
    has_all
}

async fn mirror(
    mut connection: Connection,
    mut inbox: mpsc::UnboundedReceiver<Step>,
    daemon: PathBuf,
    children: Children,
) {
    let mut entries = BTreeMap::<String, Entry>::new();
    // Whether the holder has every record, and who waits to hear that it does.
    let (mut has_all, mut waiting) = (true, Vec::<oneshot::Sender<()>>::new());
    loop {
        if has_all {
            waiting.drain(..).for_each(|confirm| confirm.send(()).unwrap_or(()));
        }
        let step = tokio::select! {
            biased;
            step = inbox.recv() => step,
            () = connection.holder.process.exited() => {
                tracing::warn!("the holder died; starting another");
                has_all = replace(&mut connection, &entries, &daemon, &children).await;
                if !has_all {
                    waiting.clear();
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                continue;
            }
        };
        let entry = match step {
            Some(Step::Send(entry)) => entry,
            Some(Step::Confirm(confirm)) => {
                waiting.push(confirm);
                continue;
            }
            Some(Step::RestoreSocket) => {
                let path = paths::holder(&daemon);
                if !paths::is_abstract(&path) && !path.exists() {
                    connection.holder.process.kill();
                    connection.holder.process.exited().await;
                    has_all = replace(&mut connection, &entries, &daemon, &children).await;
                }
                continue;
            }
            Some(Step::Leave) | None => return,
        };
        has_all &= connection.send(&entry).await;
        match &entry.0 {
            Message::Put { key, .. } => drop(entries.insert(key.clone(), entry)),
            Message::Drop { key } => {
                if let Some((_, Some(kept))) = entries.remove(key) {
                    crate::base::close_in_background(kept);
                }
            }
            Message::Quit | Message::Done { .. } => {
                unlink(&paths::holder(&daemon));
                let _ = timeout(PATIENCE, connection.holder.process.exited()).await;
                return;
            }
        }
    }
}
