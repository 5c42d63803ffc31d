//! Identifies callers and decides what they may do. Identity comes from the kernel, never from a
//! request.
//!
//! Python's peer is its bridge, which does not follow the program's later changes of `nice` and
//! `ulimit`s. So those are read from the session's process, and cut to what the peer had. A caller
//! that the daemon cannot see, which only `allow_other_namespaces` admits, gets the daemon's own.

pub mod call;
pub mod limits;
pub mod privacy;
pub mod reserve;
pub mod slots;

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::{fs, io};

use gpud_proto::{Code, Fault};
use gpud_wire::{Allowance, Credentials, mounts, paths};
use nix::libc;
use nix::unistd::{Gid, Group};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::OwnedSemaphorePermit;

use crate::access::limits::ConnectionLimits;
use crate::access::privacy::Viewer;
use crate::config::policy::Policy;

/// The process at the other end of a connection, as it was when it connected.
#[derive(Debug)]
pub struct Peer {
    pub credentials: Credentials,
    /// None if it is in a pid namespace that the daemon cannot see.
    pub pid: Option<u32>,
    /// Its user's name, or the number.
    pub name: String,
    pub umask: Option<u32>,
    allowance: Option<Allowance>,
    pub limits: ConnectionLimits,
    /// How its view of the machine differs from the daemon's, if it does.
    foreign: Option<&'static str>,
}

/// A peer that the present policy lets in.
#[derive(Clone, Debug)]
pub struct Caller {
    pub uid: u32,
    pub is_admin: bool,
    pub peer: Arc<Peer>,
    /// Counts this call against its user's limit until the last copy is dropped.
    #[allow(dead_code)]
    pub place: Option<Arc<OwnedSemaphorePermit>>,
}

/// What a caller wants with a learner, handle or session.
#[derive(Clone, Copy, PartialEq)]
pub enum Right {
    /// Its usage, which anyone may see.
    See,
    /// To park or end it, which admins may too.
    Manage,
    /// To run or read what is in it, which only its owner may.
    Use,
}

impl Peer {
    pub fn of(
        socket: BorrowedFd<'_>,
        pid: Option<u32>,
        uid: u32,
        gid: u32,
        name: String,
        limits: ConnectionLimits,
    ) -> io::Result<Self> {
        let credentials = Credentials { uid, gid, groups: peer_groups(socket)? };
        let pidfd = peer_pidfd(socket);
        // Before its ids are read: the peer may become a setuid program, which raises its limits.
        let allowance = pid.and_then(Allowance::of);
        let status =
            pid.and_then(|pid| procfs::process::Process::new(pid as i32).ok()?.status().ok());
        let namespace_difference = pid.and_then(namespace_difference);
        // Checked last. If the peer has exited, what was read above may be of another process that
        // now has its pid.
        let has_gone = match &pidfd {
            Ok(fd) => {
                poll(&mut [PollFd::new(fd, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
            }
            Err(error) => error.raw_os_error() != Some(libc::ENOPROTOOPT),
        };
        let is_setuid = status.as_ref().is_some_and(|it| it.ruid == uid && it.suid != uid);
        let status = status.filter(|status| status.euid == uid && !is_setuid && !has_gone);
        let (foreign, allowance) = match status {
            Some(_) => (namespace_difference, allowance),
            None => (Some("a process that the daemon cannot see"), None),
        };
        let umask = status.and_then(|status| status.umask);
        Ok(Self { credentials, pid, name, umask, allowance, limits, foreign })
    }

    /// The `nice` and `ulimit`s of a child that `process` would start now, or else the peer. They
    /// never give more than the peer had, so naming another process gains nothing.
    pub fn allowance_like(&self, process: Option<u32>) -> Option<Allowance> {
        let ceiling = self.allowance.as_ref()?;
        let now = process.or(self.pid).and_then(Allowance::of);
        Some(now.map_or_else(|| ceiling.clone(), |now| now.within(ceiling)))
    }

    fn is_in(&self, group: u32) -> bool {
        self.credentials.gid == group || self.credentials.groups.contains(&group)
    }

    /// Checks the peer against the policy. This runs for every request, so that a reload applies at
    /// once. `weight` is what the request counts for in the limit on requests a second.
    pub fn authorise(self: &Arc<Self>, policy: &Policy, weight: f64) -> Result<Caller, Fault> {
        self.limits.admit(weight)?;
        let (uid, own) = (self.credentials.uid, paths::own_uid());
        let refuse = |message: String, hint| Err(Fault::new(Code::PermissionDenied, message, hint));
        let is_admin = uid == own || policy.admin_group.is_some_and(|group| self.is_in(group));
        if !policy.system && uid != own {
            let message = format!("this daemon serves only user {own}, and you are user {uid}");
            return refuse(message, "unset GPUD_SOCKET to get a daemon of your own");
        }
        if let Some(what) = self.foreign.filter(|_| policy.system && !policy.allow_other_namespaces)
        {
            return refuse(
                format!(
                    "this call comes from {what}, and its learners would run outside that, on the host"
                ),
                "set GPUD_SOCKET to a path of your own to get a daemon there, or ask the administrator to set allow_other_namespaces",
            );
        }
        if let Some(group) = policy.group.filter(|&group| !is_admin && !self.is_in(group)) {
            // Only if it is in /etc/group: a directory server could block the main thread.
            let name = local_group_name(group).unwrap_or(group.to_string());
            return refuse(
                format!("this daemon serves only the group {name}, and you are not in it"),
                "ask the administrator to add you, and then log in again",
            );
        }
        Ok(Caller { uid, is_admin, peer: self.clone(), place: None })
    }

    /// Refuses learners that would not see their creator's files. A user's daemon still lets such a
    /// caller watch and end what it runs; the system daemon has refused it already.
    pub fn check_mounts(&self, policy: &Policy) -> Result<(), Fault> {
        let is_foreign = || self.pid.is_none_or(|pid| mounts::are_shared_with(pid) == Some(false));
        if policy.system || policy.allow_other_namespaces || !is_foreign() {
            return Ok(());
        }
        Err(Fault::new(
            Code::PermissionDenied,
            "this daemon is in another container or sandbox than you are, or outside yours, so its learners would not see your files",
            "unset GPUD_SOCKET and leave out --socket to get a daemon where you are, or set allow_other_namespaces in its config",
        ))
    }
}

impl Caller {
    pub fn viewer(&self) -> Viewer {
        if self.is_admin { Viewer::Admin(self.uid) } else { Viewer::User(self.uid) }
    }

    pub fn check(&self, right: Right, owner: u32, what: &str) -> Result<(), Fault> {
        let hint = match right {
            _ if owner == self.uid => return Ok(()),
            Right::See => return Ok(()),
            Right::Manage if self.is_admin => return Ok(()),
            Right::Manage => "ask its owner, or an administrator",
            Right::Use => "only its owner can use it or read from it",
        };
        let message = format!("{what} belongs to user {owner}, and you are user {}", self.uid);
        Err(Fault::new(Code::PermissionDenied, message, hint))
    }

    pub fn check_admin(&self, doing: &str) -> Result<(), Fault> {
        let message = format!("only an administrator can {doing}");
        let hint = "use sudo, or be in the config's admin_group; `gpud destroy --all` ends your own learners";
        self.is_admin.then_some(()).ok_or_else(|| Fault::new(Code::PermissionDenied, message, hint))
    }

    /// Says who did what and why, such as "it was destroyed by root: the GPU is needed".
    pub fn describe_action(&self, deed: &str, owner: u32, reason: Option<String>) -> String {
        let by = if owner == self.uid { String::new() } else { format!(" by {}", self.peer.name) };
        let reason = reason.filter(|reason| !reason.trim().is_empty()).map(crate::base::label);
        format!("it was {deed}{by}{}", reason.map_or(String::new(), |reason| format!(": {reason}")))
    }
}

fn local_group_name(group: u32) -> Option<String> {
    let is_local = fs::read_to_string("/etc/group").ok()?.contains(&format!(":{group}:"));
    Some(Group::from_gid(Gid::from_raw(Some(group).filter(|_| is_local)?)).ok()??.name)
}

fn namespace_difference(pid: u32) -> Option<&'static str> {
    // Reading the links, unlike following them, cannot block on the peer's file systems.
    let link = |process: &str, name: &str| fs::read_link(format!("/proc/{process}/{name}")).ok();
    let differs = |name| link(&pid.to_string(), name) != link("self", name);
    // A unit's hardening gives the daemon a mount namespace of its own, below the host's.
    let is_the_hosts = || {
        let hosts = link("1", "ns/mnt");
        hosts.is_some() && link(&pid.to_string(), "ns/mnt") == hosts
    };
    if differs("ns/user") {
        Some("another user namespace, such as a container's")
    } else if differs("ns/mnt") && !is_the_hosts() {
        Some("another mount namespace, such as a container's")
    } else if differs("root") {
        Some("a chroot")
    } else {
        None
    }
}

/// Fills `value` with a socket option, and returns the length in bytes that it has or needs.
#[allow(unsafe_code)]
fn option(socket: BorrowedFd<'_>, name: i32, value: &mut [u32]) -> (io::Result<()>, usize) {
    let mut length = size_of_val(value) as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes, and any bytes are valid integers.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            name,
            value.as_mut_ptr().cast(),
            &mut length,
        )
    };
    (if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }, length as usize)
}

/// The groups that the process has, which may be fewer or more than the user database lists.
fn peer_groups(socket: BorrowedFd<'_>) -> io::Result<Vec<u32>> {
    let mut groups = vec![0; option(socket, libc::SO_PEERGROUPS, &mut []).1 / size_of::<u32>()];
    match option(socket, libc::SO_PEERGROUPS, &mut groups).0 {
        // As under gVisor. Too few groups is the safe mistake.
        Err(error) if error.raw_os_error() == Some(libc::ENOPROTOOPT) => Ok(Vec::new()),
        result => result.map(|()| groups),
    }
}

/// Linux 6.5 and later.
#[allow(unsafe_code)]
fn peer_pidfd(socket: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    const SO_PEERPIDFD: i32 = 77;
    let mut fd = [0];
    option(socket, SO_PEERPIDFD, &mut fd).0?;
    // SAFETY: the kernel has just made this descriptor for us.
    Ok(unsafe { OwnedFd::from_raw_fd(fd[0] as i32) })
}
