//! Finds the daemon's socket, the files beside it, and programs on `PATH`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use rustix::fs::{Access, access};
use rustix::net::SocketType;

use crate::{beacon, mounts};

/// The system daemon's socket. Another project owns the plain name `gpud` in system directories.
pub const SYSTEM_SOCKET: &str = "/run/gpud-supervisor/gpud.sock";
/// The longest path that a Unix socket can have.
pub const MAX_SOCKET_BYTES: usize = 107;
/// What the lock file begins with if the last daemon on its socket was started by hand.
pub const STARTED_BY_HAND: &str = "started by hand\n";
/// The folder of a user's daemon in their runtime directory, and the socket in it.
const IN_RUNTIME: &str = "gpud-supervisor";
const SOCKET_NAME: &str = "gpud.sock";
/// The prefix of the sockets of a user's daemons in other containers.
const OTHER: &str = "mounts-";

/// This user's id.
pub fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Whether a directory exists and belongs to this user.
pub fn is_own_directory(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|meta| meta.is_dir() && meta.uid() == own_uid())
}

/// The per-user daemon's socket, in a private directory that this creates if need be.
pub fn user_socket() -> io::Result<PathBuf> {
    // `su` keeps the previous user's XDG_RUNTIME_DIR, and a sandbox may make it read-only.
    let is_usable = |path: &PathBuf| {
        path.is_absolute() && is_own_directory(path) && access(path, Access::WRITE_OK).is_ok()
    };
    let runtime = env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
    let directory = match runtime.filter(is_usable) {
        Some(runtime) => runtime.join(IN_RUNTIME),
        None => PathBuf::from(format!("/tmp/gpud-supervisor-{}", own_uid())),
    };
    let explain = |error| io::Error::other(format!("cannot use {}: {error}", directory.display()));
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&directory).map_err(explain)?;
    let meta = fs::symlink_metadata(&directory).map_err(explain)?;
    if !meta.is_dir() || meta.uid() != own_uid() || meta.mode() & 0o022 != 0 {
        return Err(explain(io::Error::other("it is not a directory that only you can write")));
    }
    Ok(directory.join(SOCKET_NAME))
}

/// The socket of this user's daemon for this process's mounts. That is [`user_socket`], unless the
/// daemon of a container or host that shares the directory was there first.
pub fn user_socket_here() -> io::Result<PathBuf> {
    // A process that has outlived its user's last login keeps to the daemon that it had.
    let removed = env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).filter(|path| !path.exists());
    let removed = removed.map(|runtime| runtime.join(IN_RUNTIME).join(SOCKET_NAME));
    if let Some(socket) = removed.filter(|it| beacon::dial(it, SocketType::STREAM).is_some()) {
        return Ok(socket);
    }
    let usual = user_socket()?;
    let is_foreign = |socket: &Path| {
        mounts::is_foreign_signature(&fs::read_to_string(lock(socket)).unwrap_or_default())
    };
    let entries = fs::read_dir(usual.with_file_name(""))?.flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    // Find the other sockets by their holders' files, which remain while a crashed daemon is away.
    let others = names.filter_map(|name| {
        Some(usual.with_file_name(name.strip_suffix(".hold").filter(|n| n.starts_with(OTHER))?))
    });
    let found = others.filter(|socket| has_holder(socket) && !is_foreign(socket)).min();
    Ok(found.unwrap_or_else(|| match is_foreign(&usual) && has_holder(&usual) {
        true => usual.with_file_name(format!("{OTHER}{}.sock", mounts::own_name())),
        false => usual,
    }))
}

/// Whether this is the socket that [`user_socket_here`] has made up for a container.
pub fn is_of_other_mounts(socket: &Path) -> bool {
    let is = |path: &Path, prefix: &str| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    };
    is(socket, OTHER) && socket.parent().is_some_and(|directory| is(directory, IN_RUNTIME))
}

/// Whether a daemon runs on this socket, or has left something for the next one.
pub fn has_holder(socket: &Path) -> bool {
    // The holder's socket is of another type, so this does not disturb it.
    let answer = UnixStream::connect(holder(socket)).map_err(|error| error.kind());
    !matches!(answer, Err(io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused))
}

/// The interpreter that this `gpud` executable was installed for, else the one on `PATH`.
pub fn default_python(gpud: &Path) -> Option<PathBuf> {
    let beside = gpud.parent().filter(|directory| directory.is_absolute()).map(Path::to_owned);
    let directories = beside.into_iter().chain(path_directories());
    directories.map(|directory| directory.join("python3")).find(|python| python.is_file())
}

/// Where a shell would find this program. Links are kept, since a virtualenv is told by them.
pub fn find_program(program: &Path) -> Option<PathBuf> {
    let found = match program.as_os_str().as_encoded_bytes().contains(&b'/') {
        true => Some(program.to_owned()),
        false => path_directories().map(|each| each.join(program)).find(|each| each.is_file()),
    };
    std::path::absolute(found.filter(|path| path.is_file())?).ok()
}

/// The directories of `PATH`, as absolute paths.
pub fn path_directories() -> impl Iterator<Item = PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).flat_map(std::path::absolute).collect::<Vec<_>>().into_iter()
}

/// The name of a socket that is written `@name`: one in the abstract namespace, which has no file.
pub fn abstract_name(socket: &Path) -> Option<&[u8]> {
    socket.as_os_str().as_encoded_bytes().strip_prefix(b"@")
}

/// Whether a socket is written `@name`.
pub fn is_abstract(socket: &Path) -> bool {
    abstract_name(socket).is_some()
}

/// A socket as tokio takes it, where an abstract name starts with a zero byte.
pub fn address(socket: &Path) -> PathBuf {
    abstract_name(socket)
        .map_or_else(|| socket.into(), |name| OsString::from_vec([b"\0", name].concat()).into())
}

/// Whether a socket is there, without connecting to it.
pub fn socket_exists(socket: &Path) -> bool {
    if !is_abstract(socket) {
        return socket.exists();
    }
    let ending = [b" ", socket.as_os_str().as_encoded_bytes()].concat();
    let table = fs::read("/proc/self/net/unix").unwrap_or_default();
    table.split(|&byte| byte == b'\n').any(|row| row.ends_with(&ending))
}

/// The file that a running daemon keeps locked.
pub fn lock(socket: &Path) -> PathBuf {
    beside(socket, ".lock")
}

/// The log of a daemon that was started on demand.
pub fn log(socket: &Path) -> PathBuf {
    beside(socket, ".log")
}

/// The holder's socket. It exists while a daemon runs, or has left something to adopt.
pub fn holder(socket: &Path) -> PathBuf {
    beside(socket, ".hold")
}

fn beside(socket: &Path, suffix: &str) -> PathBuf {
    let mut path = socket.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}
