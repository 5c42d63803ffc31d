//! Gives a child of the daemon its caller's limits, and switches it from root to its user for good.
//!
//! Nothing that the user has named is read, entered or run before this has succeeded.

use std::os::fd::AsFd;
use std::{fs, io};

use gpud_wire::{Allowance, Channel, Credentials, RUN_AS, RunAs};
use nix::libc;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid, setuid};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

/// Takes on the limits and the user that the daemon has named. Call it before opening anything.
pub fn assume() -> io::Result<()> {
    let Some(given) = std::env::var_os(RUN_AS) else { return Ok(()) };
    let RunAs { user, allowance } = serde_json::from_slice(given.as_encoded_bytes())?;
    // The daemon first moves this process into its user's slice.
    let placed = Channel::from(io::stdin().as_fd().try_clone_to_owned()?).recv::<()>()?;
    placed.ok_or(io::ErrorKind::BrokenPipe)?;
    // Limits are lowered only after the switch, or a user could make root crash and dump core.
    allowance.iter().for_each(Allowance::make_room);
    user.map_or(Ok(()), switch_to)?;
    allowance.iter().try_for_each(Allowance::apply)?;
    // `ulimit -f` covers memfds too, and must not kill a keeper. `launch` unblocks this again.
    Ok(SigSet::from(Signal::SIGXFSZ).thread_block()?)
}

fn switch_to(Credentials { uid, gid, groups }: Credentials) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));

    // Whatever started the daemon may have left it descriptors, and a driver opens its own.
    close_inherited()?;
    // A unit may shield the daemon from the OOM killer. Only root can make this the least.
    let _ = fs::write("/proc/self/oom_score_adj", "0");
    umask(Mode::from_bits_truncate(0o022));
    // Done twice: as root, where the user's key quota cannot make it fail, and again below, so that
    // the new keyring is the user's.
    leave_keyring();
    // The groups first, since changing them takes the privileges that the uid gives up.
    setgroups(&groups.into_iter().map(Gid::from_raw).collect::<Vec<_>>())?;
    setresgid(gid, gid, gid)?;
    setresuid(uid, uid, uid)?;
    leave_keyring();
    if !uid.is_root() {
        // A change of uid leaves the inheritable set, and with some securebits the others too.
        let none = CapabilitySet::empty();
        set_capabilities(
            None,
            CapabilitySets { effective: none, permitted: none, inheritable: none },
        )?;
        if setuid(Uid::from_raw(0)).is_ok() {
            return Err(io::Error::other("root's privileges could not be given up"));
        }
    }
    Ok(())
}

#[allow(unsafe_code)]
fn close_inherited() -> io::Result<()> {
    let open = fs::read_dir("/proc/self/fd")?.flatten();
    let open: Vec<i32> = open.filter_map(|fd| fd.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|&fd| fd > 2) {
        // SAFETY: this process has one thread, and owns no descriptor above the standard three.
        unsafe { libc::close(fd) };
    }
    Ok(())
}

/// A session keyring survives a change of uid, and root's may hold root's keys.
#[allow(unsafe_code)]
fn leave_keyring() {
    // SAFETY: a null name asks for a new keyring, and no memory is read. Without keyrings it fails.
    unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0_usize) };
}
