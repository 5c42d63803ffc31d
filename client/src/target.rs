//! Chooses the daemon that a client talks to, and decides whether the client may start it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use gpud_proto::{Fault, PROTOCOL};
use gpud_wire::scheduler::Job;
use gpud_wire::{beacon, paths};

/// A daemon's socket, and how to reach it.
#[derive(Clone, Debug)]
pub struct Target {
    socket: PathBuf,
    is_default: bool,
    pub(crate) job: Option<Job>,
    pub(crate) program: Option<PathBuf>,
    pub(crate) protocol: u32,
    /// Whether the client only warms a fork server, and so claims no daemon.
    pub(crate) is_warming: bool,
}

impl Target {
    /// `GPUD_SOCKET` if it is set, else the socket of the scheduler's job that this process
    /// is in, else the system daemon's, else this user's own.
    pub fn from_env() -> Result<Self, Fault> {
        match Self::chosen() {
            Some(target) => target,
            None if Path::new(paths::SYSTEM_SOCKET).exists() => Self::at(paths::SYSTEM_SOCKET),
            None => Self::per_user(),
        }
    }

    /// The daemon that `GPUD_SOCKET` or a job calls for. A `GPUD_SOCKET` that a job has inherited
    /// was meant for the shell that submitted it, and would take its workers out of the job.
    pub fn chosen() -> Option<Result<Self, Fault>> {
        let named = env::var_os("GPUD_SOCKET").filter(|path| !path.is_empty());
        let job = Job::find().filter(|job| named.is_none() || job.has_inherited("GPUD_SOCKET"));
        // Where the scheduler hands out no GPUs, only a common daemon keeps jobs apart.
        let common = Path::new(named.as_deref().unwrap_or(paths::SYSTEM_SOCKET.as_ref()));
        match job.filter(|job| !(job.shares_gpus() && is_standing(common))) {
            Some(job) => Some(Self::at(job.socket())),
            None => named.map(Self::at),
        }
    }

    /// This user's own daemon, among those of its host and containers.
    pub fn per_user() -> Result<Self, Fault> {
        let hint = "set XDG_RUNTIME_DIR or GPUD_SOCKET to a place of your own";
        let socket = paths::user_socket_here()
            .map_err(|error| Fault::precondition(error.to_string(), hint))?;
        Ok(Self { is_default: true, ..Self::at(socket)? })
    }

    /// The same target, with the socket that it has now. Another container's daemon may have taken
    /// a default socket since it was chosen.
    pub(crate) fn current(&self) -> Self {
        let socket = self.is_default.then(paths::user_socket_here).and_then(Result::ok);
        Self { socket: socket.unwrap_or_else(|| self.socket.clone()), ..self.clone() }
    }

    /// The daemon on this socket. A job's is written `@name`.
    pub fn at(socket: impl AsRef<Path>) -> Result<Self, Fault> {
        let hint = "set GPUD_SOCKET or --socket to a shorter path, such as one in /tmp";
        let socket = socket.as_ref();
        let (socket, job) = if paths::is_abstract(socket) {
            (socket.to_owned(), Job::find().filter(|job| job.socket() == socket))
        } else {
            let bad = |error| Fault::invalid(format!("bad socket path: {error}"), hint);
            (std::path::absolute(socket).map_err(bad)?, None)
        };
        let (length, most) = (socket.as_os_str().len(), paths::MAX_SOCKET_BYTES);
        if length > most {
            let message = format!(
                "the socket path {} is too long: {length} bytes, and Linux allows {most}",
                socket.display()
            );
            return Err(Fault::invalid(message, hint));
        }
        Ok(Self {
            socket,
            is_default: false,
            job,
            program: None,
            protocol: PROTOCOL,
            is_warming: false,
        })
    }

    /// The `gpud` executable with which to start a daemon. The default is `GPUD_BINARY`, else the
    /// first `gpud` on `PATH` that is this product's.
    pub fn with_program(self, program: impl Into<PathBuf>) -> Self {
        Self { program: Some(program.into()), ..self }
    }

    pub(crate) fn program(&self) -> Result<PathBuf, Fault> {
        let named = env::var_os("GPUD_BINARY").filter(|path| !path.is_empty()).map(PathBuf::from);
        let on_path =
            || paths::path_directories().map(|each| each.join("gpud")).find(|it| is_ours(it));
        self.program.clone().or(named).or_else(on_path).ok_or_else(|| {
            Fault::precondition(
                "no daemon is running, and PATH has no gpud executable that can start one",
                "run `pip install` with the path of gpud's wheel or source, or set GPUD_BINARY to the executable",
            )
        })
    }

    /// The protocol revision to ask for, when speaking for another client.
    pub fn with_protocol(self, protocol: u32) -> Self {
        Self { protocol, ..self }
    }

    /// The same target, for a client that only warms a fork server.
    pub(crate) fn for_warming(&self) -> Self {
        Self { is_warming: true, ..self.clone() }
    }

    /// The job around this process, if this is its daemon.
    pub fn job(&self) -> Option<&Job> {
        self.job.as_ref()
    }

    /// The socket's absolute path, or `@name`.
    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// Whether a daemon here has died and left learners or handles that a new one would adopt.
    pub fn has_orphans(&self) -> bool {
        let holder = paths::holder(&self.current().socket);
        paths::socket_exists(&holder) || paths::socket_exists(&beacon::name(&holder))
    }

    /// Refuses to start a daemon where someone else normally does, since ours would have default
    /// settings.
    pub(crate) fn may_start(&self) -> Result<(), Fault> {
        let shown = self.socket.display();
        let by_hand = was_started_by_hand(&self.socket);
        let hint = if self.is_default || self.job.is_some() {
            return Ok(());
        } else if paths::is_abstract(&self.socket) {
            "a job's daemon starts only in that job, and ends with it; unset GPUD_SOCKET, and leave out --socket".into()
        } else if self.socket == Path::new(paths::SYSTEM_SOCKET) {
            "ask the administrator to start the system daemon, or set GPUD_SOCKET to a path of your own".into()
        } else if !self.socket.parent().is_some_and(paths::is_own_directory) {
            format!(
                "one starts by itself only in a directory that you own; run `gpud serve --socket {shown}`, or unset GPUD_SOCKET"
            )
        } else if by_hand {
            format!(
                "the last one there was started by hand; run `gpud serve --socket {shown}` again, or unset GPUD_SOCKET"
            )
        } else {
            return Ok(());
        };
        Err(Fault::precondition(format!("no daemon is listening on {shown}"), hint))
    }
}

/// An unrelated product has an executable named `gpud` too, and must not be run to find that out.
/// Every release of ours contains the path of the system daemon's socket.
fn is_ours(program: &Path) -> bool {
    let mark = paths::SYSTEM_SOCKET.as_bytes();
    let has_mark = |bytes: Vec<u8>| bytes.windows(mark.len()).any(|part| part == mark);
    program.is_file() && fs::read(program).is_ok_and(has_mark)
}

/// Whether this socket is the system daemon's, another user's, or that of one started by hand.
fn is_standing(socket: &Path) -> bool {
    let is_anothers = |meta: fs::Metadata| meta.uid() != paths::own_uid();
    (socket == Path::new(paths::SYSTEM_SOCKET) && socket.exists())
        || fs::metadata(socket).is_ok_and(is_anothers)
        || was_started_by_hand(socket)
}

fn was_started_by_hand(socket: &Path) -> bool {
    fs::read_to_string(paths::lock(socket))
        .is_ok_and(|note| note.starts_with(paths::STARTED_BY_HAND))
}
