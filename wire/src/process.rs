//! Watches and signals processes, without mistaking a reused pid for the process that had it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;
use std::{fs, io};

use procfs::ProcError;
use procfs::process::Stat;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags, Signal};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;

/// Identifies a process in a record, so that it can be found again later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// Its id.
    pub pid: u32,
    /// When it started, in clock ticks since boot.
    pub started: u64,
}

/// A handle on one process: a pidfd, or `/proc` where there are none (gVisor, Linux before 5.3).
#[derive(Debug)]
pub struct Process {
    identity: Identity,
    pidfd: Option<OwnedFd>,
}

impl Process {
    /// How often to look at a process that has no pidfd.
    pub const POLL: Duration = Duration::from_millis(100);

    /// The process that has this id now.
    pub fn open(pid: u32) -> io::Result<Self> {
        let pidfd = match process::pidfd_open(as_pid(pid)?, PidfdFlags::empty()) {
            Ok(fd) => Some(fd),
            // Seccomp profiles answer EPERM for calls that they do not know.
            Err(Errno::NOSYS | Errno::PERM) => None,
            Err(error) => return Err(error.into()),
        };
        let started = match read_stat(pid) {
            Ok(stat) => stat.starttime,
            // Such as a lack of descriptors, which does not mean that the process has gone.
            Err(ProcError::Io(error, _)) => return Err(error),
            Err(_) => return Err(Errno::SRCH.into()),
        };
        Ok(Self { identity: Identity { pid, started }, pidfd })
    }

    /// The process with this identity. If it has gone, the handle says that it has exited.
    pub fn reopen(identity: Identity) -> Self {
        let found = Self::open(identity.pid).ok().filter(|found| found.identity == identity);
        found.unwrap_or(Self { identity, pidfd: None })
    }

    /// Its id.
    pub fn pid(&self) -> u32 {
        self.identity.pid
    }

    /// Its identity, for [`Self::reopen`].
    pub fn identity(&self) -> Identity {
        self.identity
    }

    /// A descriptor that is readable once it has exited. Without one, poll [`Self::has_exited`].
    pub fn pidfd(&self) -> Option<BorrowedFd<'_>> {
        self.pidfd.as_ref().map(AsFd::as_fd)
    }

    /// Whether its last thread has gone. A zombie's other threads can still hold its memory.
    pub fn has_exited(&self) -> bool {
        match &self.pidfd {
            Some(fd) => {
                poll(&mut [PollFd::new(fd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
            }
            None => stat(self.pid()).is_none_or(|stat| {
                stat.starttime != self.identity.started
                    || (stat.state == 'Z' && stat.num_threads <= 1)
            }),
        }
    }

    /// Waits until it has exited.
    pub async fn exited(&self) {
        // A copy, because epoll takes each descriptor once and there may be several waiters.
        let copy = self.pidfd.as_ref().and_then(|fd| fd.try_clone().ok());
        if let Some(Ok(fd)) = copy.map(|fd| crate::channel::register(fd, Interest::READABLE))
            && fd.readable().await.is_ok()
        {
            return;
        }
        let mut pause = Duration::from_millis(1);
        while !self.has_exited() {
            tokio::time::sleep(pause).await;
            pause = Self::POLL.min(pause * 2);
        }
    }

    /// Sends a signal, unless it has gone.
    pub fn signal(&self, signal: Signal) {
        let _ = match (&self.pidfd, as_pid(self.pid())) {
            (Some(fd), _) => process::pidfd_send_signal(fd, signal),
            (None, Ok(pid)) if !self.has_exited() => process::kill_process(pid, signal),
            (None, _) => Ok(()),
        };
    }

    /// Sends SIGKILL, unless it has gone.
    pub fn kill(&self) {
        self.signal(Signal::KILL);
    }
}

fn as_pid(pid: u32) -> Result<Pid, Errno> {
    i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(Errno::SRCH)
}

fn read_stat(pid: u32) -> Result<Stat, ProcError> {
    procfs::FromRead::from_file(format!("/proc/{pid}/stat"))
}

fn stat(pid: u32) -> Option<Stat> {
    read_stat(pid).ok()
}

fn numbered_entries(directory: &str) -> impl Iterator<Item = u32> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// This process's environment, without the variables that are not UTF-8, which gRPC cannot carry.
pub fn own_environment() -> crate::messages::Env {
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        name.into_string().ok().zip(value.into_string().ok())
    };
    std::env::vars_os().filter_map(text).collect()
}

/// A process's parent, if the process is visible.
pub fn parent(pid: u32) -> Option<u32> {
    stat(pid).map(|stat| stat.ppid as u32)
}

/// The processor time that a process and its reaped children have used. `None` once it has exited.
pub fn cpu_ticks(pid: u32) -> Option<u64> {
    let stat = stat(pid).filter(|stat| stat.state != 'Z' || stat.num_threads > 1)?;
    Some((stat.utime + stat.stime).saturating_add_signed(stat.cutime + stat.cstime))
}

/// The bytes that a process and its reaped children have read and written.
pub fn io_bytes(pid: u32) -> Option<u64> {
    let io = procfs::process::Process::new(pid as i32).ok()?.io().ok()?;
    Some(io.rchar + io.wchar)
}

/// Whether a process is running or about to, as against asleep, stopped or gone.
pub fn is_runnable(pid: u32) -> bool {
    stat(pid).is_some_and(|stat| matches!(stat.state, 'R' | 'D'))
}

/// A process's children, zombies included. One that is being forked may be missed.
pub fn children(pid: u32) -> Vec<u32> {
    let own = std::process::id();
    if !fs::exists(format!("/proc/{own}/task/{own}/children")).unwrap_or(false) {
        return numbered_entries("/proc").filter(|&other| parent(other) == Some(pid)).collect();
    }
    let mut found = Vec::new();
    for task in numbered_entries(&format!("/proc/{pid}/task")) {
        let list = fs::read_to_string(format!("/proc/{pid}/task/{task}/children"));
        found.extend(list.unwrap_or_default().split_whitespace().flat_map(str::parse::<u32>));
    }
    found
}

/// Every process below this one, parents first.
pub fn descendants(pid: u32) -> Vec<u32> {
    // A tree that forks faster than it is read must not keep the reader here.
    const MOST: usize = 4096;
    let mut found = children(pid);
    let mut next = 0;
    while next < found.len().min(MOST) {
        found.extend(children(found[next]));
        next += 1;
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_pid_counts_as_exited_and_is_not_signalled() {
        let own = Process::open(std::process::id()).unwrap();
        assert!(!Process::reopen(own.identity()).has_exited());
        let earlier =
            Process::reopen(Identity { pid: own.pid(), started: own.identity.started + 1 });
        assert!(earlier.has_exited());
        earlier.kill();
    }
}
