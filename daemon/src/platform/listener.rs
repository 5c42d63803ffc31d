//! Binds the daemon's socket, and holds the lock that keeps a second daemon off it.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net as blocking;
use std::path::{Path, PathBuf};

use gpud_proto::{Code, Fault};
use gpud_wire::{beacon, mounts, paths};
use rustix::net::SocketType;
use tokio::net::{UnixListener, UnixStream};

/// The right to serve on a path. Of two daemons that start together, only one gets the lock. A lock
/// ends with its process, so a socket file that the new owner finds is stale.
pub struct SocketClaim {
    socket: PathBuf,
    /// The socket file that this daemon made. One of systemd's stays when the daemon exits.
    inode: Option<u64>,
    /// An abstract socket needs none, since only one process can bind it.
    lock: Option<File>,
    /// Where clients come if the socket has been removed.
    beacon: Option<UnixListener>,
    by_hand: bool,
    shared: bool,
}

impl SocketClaim {
    /// Binds the socket, for every user if it is `shared`.
    pub fn take(socket: &Path, by_hand: bool, shared: bool) -> Result<(Self, UnixListener), Fault> {
        let mut claim = Self::empty(socket);
        (claim.by_hand, claim.shared) = (by_hand, shared);
        if paths::is_abstract(socket) {
            return match UnixListener::bind(paths::address(socket)) {
                Ok(bound) => Ok((claim, bound)),
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(taken(socket)),
                Err(error) => Err(refusal(socket, error)),
            };
        }
        match beacon::listen(socket, SocketType::STREAM) {
            Ok(bound) => claim.beacon = blocking::UnixListener::from(bound).try_into().ok(),
            // A daemon whose lock file is gone is still the one for this socket.
            Err(_) if beacon::dial(socket, SocketType::STREAM).is_some() => {
                return Err(taken(socket));
            }
            Err(error) => {
                tracing::warn!(%error, "clients will not find this daemon if its socket is removed")
            }
        }
        claim.bind().map(|listener| (claim, listener))
    }

    fn empty(socket: &Path) -> Self {
        let socket = socket.into();
        Self { socket, inode: None, lock: None, beacon: None, by_hand: false, shared: false }
    }

    /// Waits for a client of this user's that has found the socket removed.
    pub async fn accept_by_beacon(&self) -> UnixStream {
        let Some(beacon) = &self.beacon else { return std::future::pending().await };
        loop {
            match beacon.accept().await {
                Ok((client, _))
                    if client.peer_cred().is_ok_and(|peer| peer.uid() == paths::own_uid()) =>
                {
                    return client;
                }
                // The pause keeps strangers, or a lack of descriptors, from taking the processor.
                _ => tokio::time::sleep(std::time::Duration::from_millis(10)).await,
            }
        }
    }

    /// Makes the socket and the lock file again, if the socket has been removed. That fails until
    /// logind has made the runtime directory again, at the user's next login.
    pub fn restore(&mut self) -> Option<UnixListener> {
        if inode(&self.socket).is_some() {
            return None;
        }
        if let Some(directory) = self.socket.parent().filter(|_| !self.shared) {
            let _ = fs::DirBuilder::new().mode(0o700).create(directory);
        }
        (self.inode, self.lock) = (None, None);
        self.bind().ok()
    }

    fn bind(&mut self) -> Result<UnixListener, Fault> {
        let (socket, shared) = (self.socket.as_path(), self.shared);
        let refuse = |error| refusal(socket, error);
        if fs::symlink_metadata(socket).is_ok_and(|meta| !meta.file_type().is_socket()) {
            return Err(refuse(io::Error::other("it exists and is not a socket")));
        }
        if let Some(directory) = socket.parent().filter(|path| shared && !path.exists()) {
            fs::create_dir(directory).map_err(refuse)?;
            fs::set_permissions(directory, fs::Permissions::from_mode(0o755)).map_err(refuse)?;
        }
        let lock = lock(socket)?;
        // Another program's socket, or that of a daemon whose lock file was cleaned away.
        if blocking::UnixStream::connect(socket).is_ok() {
            return Err(taken(socket));
        }
        sign(&lock, self.by_hand).map_err(refuse)?;
        let _ = fs::remove_file(socket);
        let listener = UnixListener::bind(socket).map_err(refuse)?;
        // A shared daemon checks each peer itself, so that it can say why it refuses one.
        let mode = if shared { 0o666 } else { 0o600 };
        fs::set_permissions(socket, fs::Permissions::from_mode(mode)).map_err(refuse)?;
        (self.inode, self.lock) = (inode(socket), Some(lock));
        Ok(listener)
    }

    /// Serves on a socket that systemd has bound.
    pub fn inherit(
        socket: &Path,
        listener: blocking::UnixListener,
    ) -> Result<(Self, UnixListener), Fault> {
        let lock = lock(socket)?;
        sign(&lock, false).map_err(|error| refusal(socket, error))?;
        let mut claim = Self::empty(socket);
        claim.lock = Some(lock);
        let listener = listener.set_nonblocking(true).and_then(|()| listener.try_into());
        Ok((claim, listener.map_err(|error| refusal(socket, error))?))
    }
}

impl Drop for SocketClaim {
    fn drop(&mut self) {
        // A socket unit may have taken the path over meanwhile.
        if self.inode.is_some() && self.inode == inode(&self.socket) {
            let _ = fs::remove_file(&self.socket);
        }
    }
}

fn lock(socket: &Path) -> Result<File, Fault> {
    let mut options = File::options();
    options.write(true).create(true).mode(0o600).custom_flags(nix::libc::O_NOFOLLOW);
    let lock = options.open(paths::lock(socket)).map_err(|error| refusal(socket, error))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(taken(socket)),
        Err(TryLockError::Error(error)) => Err(refusal(socket, error)),
    }
}

/// Writes into the lock file whether clients may start the next daemon, and which mounts this one
/// sees.
fn sign(mut lock: &File, by_hand: bool) -> io::Result<()> {
    let note = if by_hand { paths::STARTED_BY_HAND } else { "" };
    lock.set_len(0)?;
    lock.write_all((note.to_owned() + &mounts::signature(std::process::id())).as_bytes())
}

/// Adds the holder's mounts to the lock file, so that clients have a live process to compare theirs
/// with after the daemon has died.
pub fn add_witness(socket: &Path, holder: u32) {
    let mut options = File::options();
    options.append(true).custom_flags(nix::libc::O_NOFOLLOW);
    // A job's daemon has no lock file.
    if let Ok(mut lock) = options.open(paths::lock(socket)) {
        let _ = lock.write_all(mounts::signature(holder).as_bytes());
    }
}

fn inode(path: &Path) -> Option<u64> {
    fs::symlink_metadata(path).ok().map(|meta| meta.ino())
}

fn refusal(socket: &Path, error: io::Error) -> Fault {
    let hint = "choose a path in a directory that you can write, with --socket or GPUD_SOCKET";
    Fault::precondition(format!("cannot serve on {}: {error}", socket.display()), hint)
}

fn taken(socket: &Path) -> Fault {
    let message = format!("a daemon is already serving on {}", socket.display());
    Fault::new(Code::AlreadyExists, message, "use it, or end it with `gpud stop`")
}
