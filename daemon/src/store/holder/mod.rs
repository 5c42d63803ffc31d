//! The holder: a small process that keeps the daemon's records and descriptors for the next daemon.
//!
//! It understands nothing of what it keeps, so a holder of one release serves a daemon of another.

mod link;
mod process;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use gpud_wire::Identity;
use rustix::net::SocketAddrUnix;
use serde::{Deserialize, Serialize};

pub(crate) use link::{HasFds, Link};
pub use process::run;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
enum Message {
    /// In both directions: a record, with its descriptors. While no daemon runs, the holder drops
    /// it when `owner` exits.
    Put { key: String, owner: Option<Identity>, record: serde_json::Value },
    /// To the holder.
    Drop { key: String },
    /// To a daemon that has just connected: that was every record.
    Done { holder: u32 },
    /// To the holder: drop everything and exit.
    Quit,
}

/// Runs `call` with the address of the holder's socket.
///
/// The path may be too long for an address, so it is reached through its directory's descriptor.
fn with_address<T>(
    path: &Path,
    call: impl FnOnce(&SocketAddrUnix) -> rustix::io::Result<T>,
) -> io::Result<T> {
    if let Some(name) = gpud_wire::paths::abstract_name(path) {
        return Ok(call(&SocketAddrUnix::new_abstract_name(name)?)?);
    }
    let (directory, name) =
        path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let directory = File::open(directory)?;
    let short = Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name);
    Ok(call(&SocketAddrUnix::new(path).or_else(|_| SocketAddrUnix::new(short))?)?)
}
