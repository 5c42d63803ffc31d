//! Names the sockets by which a daemon and its holder are found once their files have gone.
//!
//! logind removes a user's runtime directory at their last logout, and cleaners remove old files
//! from `/tmp`, while the processes live on. An abstract socket lasts as long as its process. Anyone
//! can bind or dial one, so both ends check who the other is.

use std::hash::Hasher;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use siphasher::sip::SipHasher13;

use crate::{mounts, paths};

/// The beacon of this socket file, written `@name`. It must be the same in every release.
pub fn name(socket: &Path) -> PathBuf {
    let mut hasher = SipHasher13::new();
    // Containers that share the network may each have a socket at this path.
    hasher.write(mounts::own_name().as_bytes());
    hasher.write(socket.as_os_str().as_encoded_bytes());
    format!("@gpud-supervisor-beacon-{}-{:016x}", paths::own_uid(), hasher.finish()).into()
}

/// Listens on the beacon of this socket file.
pub fn listen(socket: &Path, kind: SocketType) -> io::Result<OwnedFd> {
    let (listener, address) = open(socket, kind)?;
    net::bind(&listener, &address)?;
    net::listen(&listener, 128)?;
    Ok(listener)
}

/// Connects to the beacon of this socket file, if a process of this user's listens there.
pub fn dial(socket: &Path, kind: SocketType) -> Option<OwnedFd> {
    let (stream, address) = open(socket, kind).ok()?;
    net::connect(&stream, &address).ok()?;
    let peer = net::sockopt::socket_peercred(&stream).ok()?;
    (peer.uid.as_raw() == paths::own_uid()).then_some(stream)
}

fn open(socket: &Path, kind: SocketType) -> io::Result<(OwnedFd, SocketAddrUnix)> {
    let name = name(socket);
    let address = SocketAddrUnix::new_abstract_name(paths::abstract_name(&name).unwrap_or(b""))?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok((net::socket_with(AddressFamily::UNIX, kind, flags, None)?, address))
}
