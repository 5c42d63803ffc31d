//! The daemon's end: mirrors records to the holder, and replaces a holder that dies.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use gpud_wire::{AsyncChannel, Identity, Process};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::{Message, with_address};
use crate::workers::family::{Claimed, Family};

const PATIENCE: Duration = Duration::from_secs(10);

/// Something whose descriptors the holder keeps copies of.
pub trait Kept: Send + Sync {
    fn fds(&self) -> Vec<BorrowedFd<'_>>;
}

impl Kept for OwnedFd {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.as_fd()]
    }
}

type Entry = (Message, Option<Arc<dyn Kept>>);
/// The records that an earlier daemon left.
pub type Legacy = Vec<(serde_json::Value, Vec<OwnedFd>)>;

#[derive(Clone)]
pub struct Link(mpsc::UnboundedSender<Step>);

enum Step {
    Send(Entry),
    Confirm(oneshot::Sender<()>),
    Leave,
}

struct Connection {
    channel: AsyncChannel,
    holder: Claimed,
}

impl Link {
    /// Connects to the holder at `path`, starting one if there is none.
    /// The task ends after [`Self::close`], once the holder has been told everything.
    pub async fn open(path: PathBuf, family: Family) -> io::Result<(Self, Legacy, JoinHandle<()>)> {
        let (connection, legacy) = match Connection::to_running(&path, &family).await {
            Ok(found) => found,
            // Starting afresh beside a holder that is only slow would strand its learners.
            Err(error) if error.kind() == io::ErrorKind::TimedOut => return Err(error),
            Err(_) => (Connection::to_new(&path, &family).await?, Vec::new()),
        };
        let (sender, inbox) = mpsc::unbounded_channel();
        Ok((Self(sender), legacy, tokio::spawn(mirror(connection, inbox, path, family))))
    }

    pub fn put(
        &self,
        key: &str,
        owner: Option<Identity>,
        record: serde_json::Value,
        kept: Option<Arc<dyn Kept>>,
    ) {
        let owner = owner.or(crate::job::anchor());
        let _ = self.0.send(Step::Send((Message::Put { key: key.into(), owner, record }, kept)));
    }

    pub fn forget(&self, key: &str) {
        let _ = self.0.send(Step::Send((Message::Drop { key: key.into() }, None)));
    }

    /// Says when all that came before would survive the daemon, and hangs up if it cannot.
    pub fn flush(&self) -> oneshot::Receiver<()> {
        let (confirm, confirmed) = oneshot::channel();
        let _ = self.0.send(Step::Confirm(confirm));
        confirmed
    }

    /// Leaves the holder to the next daemon, or tells it to exit.
    pub fn close(&self, keep_holder: bool) {
        let _ =
            self.0.send(if keep_holder { Step::Leave } else { Step::Send((Message::Quit, None)) });
    }
}

impl Connection {
    async fn to_running(path: &Path, family: &Family) -> io::Result<(Self, Legacy)> {
        Self::greet(connect(path)?, family).await
    }

    async fn to_new(path: &Path, family: &Family) -> io::Result<Self> {
        let listener = socket()?;
        unlink(path);
        with_address(path, |address| net::bind(&listener, address))?;
        net::listen(&listener, 8)?;
        let channel = connect(path)?;
        let _claim = family.spawn("holder", None, listener, None)?;
        Ok(Self::greet(channel, family).await?.0)
    }

    async fn greet(channel: AsyncChannel, family: &Family) -> io::Result<(Self, Legacy)> {
        let mut legacy = Vec::new();
        loop {
            match timeout(PATIENCE, channel.recv()).await?? {
                Some((Message::Put { record, .. }, fds)) => legacy.push((record, fds)),
                Some((Message::Done { holder }, _)) => {
                    return Ok((
                        Self { channel, holder: family.claim(Process::open(holder)?) },
                        legacy,
                    ));
                }
                _ => return Err(io::Error::other("the holder hung up")),
            }
        }
    }

    /// Returns whether the holder will get it.
    async fn send(&self, (message, kept): &Entry) -> bool {
        let fds = kept.as_ref().map(|kept| kept.fds()).unwrap_or_default();
        let is_sent =
            matches!(timeout(PATIENCE, self.channel.send(message, &fds)).await, Ok(Ok(())));
        if !is_sent {
            // It now lacks a record. Its replacement is sent them all.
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

async fn mirror(
    mut connection: Connection,
    mut inbox: mpsc::UnboundedReceiver<Step>,
    path: PathBuf,
    family: Family,
) {
    let mut entries = BTreeMap::<String, Entry>::new();
    // Whether the holder has every record, and who waits to hear that it does.
    let (mut is_whole, mut waiting) = (true, Vec::<oneshot::Sender<()>>::new());
    loop {
        if is_whole {
            waiting.drain(..).for_each(|confirm| confirm.send(()).unwrap_or(()));
        }
        let step = tokio::select! {
            biased;
            step = inbox.recv() => step,
            () = connection.holder.process.exited() => {
                tracing::warn!("the holder died; starting another");
                is_whole = Connection::to_new(&path, &family).await.map(|new| connection = new).is_ok();
                for entry in entries.values() {
                    is_whole = is_whole && connection.send(entry).await;
                }
                if !is_whole {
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
            Some(Step::Leave) | None => return,
        };
        is_whole &= connection.send(&entry).await;
        match &entry.0 {
            Message::Put { key, .. } => drop(entries.insert(key.clone(), entry)),
            Message::Drop { key } => {
                if let Some((_, Some(kept))) = entries.remove(key) {
                    crate::close_in_background(kept);
                }
            }
            Message::Quit | Message::Done { .. } => {
                unlink(&path);
                let _ = timeout(PATIENCE, connection.holder.process.exited()).await;
                return;
            }
        }
    }
}
