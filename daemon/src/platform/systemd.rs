//! Takes the listening socket from systemd, and reports the daemon's state to it.
//!
//! Its variables stay in this process: every child starts with an empty environment.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::time::Duration;

use gpud_proto::Fault;
use rustix::net::{SocketType, sockopt};
use sd_notify::NotifyState;

/// Where systemd's programs are. Root must not run one that it found in a user's virtualenv.
pub const TOOLS_PATH: &str = "/usr/bin:/bin:/run/current-system/sw/bin";

/// The listening socket of a socket unit, with its path. Call it once, before opening any file.
#[allow(unsafe_code)]
pub fn passed_socket() -> Result<Option<(UnixListener, PathBuf)>, Fault> {
    let refuse = |error: io::Error| {
        let message = format!("cannot use the socket that systemd passed: {error}");
        Fault::precondition(message, "give the socket unit one ListenStream=, which is a path")
    };
    // This also marks them close-on-exec, so that no worker can accept our clients.
    let fd = match sd_notify::listen_fds().map_err(refuse)?.collect::<Vec<_>>()[..] {
        [] => return Ok(None),
        [fd] => fd,
        _ => return Err(refuse(io::Error::other("there is more than one"))),
    };
    // SAFETY: it is open, since its flags could be set, and nothing else here knows of it.
    let listener = UnixListener::from(unsafe { OwnedFd::from_raw_fd(fd) });
    let listens = sockopt::socket_type(&listener) == Ok(SocketType::STREAM)
        && sockopt::socket_acceptconn(&listener) == Ok(true);
    let address = listener.local_addr().ok().filter(|_| listens);
    match address.and_then(|address| address.as_pathname().map(PathBuf::from)) {
        Some(path) => Ok(Some((listener, path))),
        None => Err(refuse(io::Error::other("it is not a stream socket that listens on a path"))),
    }
}

/// The service manager, if there is one.
#[derive(Clone, Copy)]
pub(crate) struct Manager {
    /// False for a daemon that a client started. It has inherited that client's variables, and must
    /// not report to systemd in the client's name.
    pub is_ours: bool,
}

impl Manager {
    fn tell(self, states: &[NotifyState]) {
        if self.is_ours
            && let Err(error) = sd_notify::notify(states)
        {
            tracing::warn!(%error, "cannot notify systemd");
        }
    }

    /// The status is the line that `systemctl status` shows.
    pub fn ready(self, status: &str) {
        self.tell(&[NotifyState::Ready, NotifyState::Status(&status.replace('\n', " "))]);
    }

    pub fn stopping(self, status: &str) {
        self.tell(&[NotifyState::Stopping, NotifyState::Status(status)]);
    }

    /// Keeps systemd from killing a daemon that is stopping, for this long from now.
    pub fn needs_more_time(self, time: Duration) {
        self.tell(&[NotifyState::ExtendTimeoutUsec(time.as_micros() as u32)]);
    }

    /// How long systemd waits for a sign of life before it restarts the daemon, if it does.
    pub fn watchdog_limit(self) -> Option<Duration> {
        sd_notify::watchdog_enabled().filter(|limit| self.is_ours && !limit.is_zero())
    }

    pub fn still_alive(self) {
        self.tell(&[NotifyState::Watchdog]);
    }
}
