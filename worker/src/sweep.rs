//! Ends every process below a subreaper.

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{WaitOptions, wait};

/// Kills and reaps until there is no child, and returns their ids.
///
/// `worker` must not have been reaped, so that its id still names its process group. Beyond that
/// group only direct children are signalled, since their pids cannot be reused before we reap them;
/// their own children come to us as they die. One pass is not enough against a tree that forks.
pub fn sweep(worker: u32, signals: &SignalFd) -> Vec<u32> {
    let _ = killpg(Pid::from_raw(worker as i32), Signal::SIGKILL);
    let mut reaped = Vec::new();
    loop {
        for child in gpud_wire::children(std::process::id()) {
            let _ = kill(Pid::from_raw(child as i32), Signal::SIGKILL);
        }
        let before = reaped.len();
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, _))) => reaped.push(pid.as_raw_nonzero().get() as u32),
                Err(error) if error.raw_os_error() == Errno::ECHILD as i32 => return reaped,
                _ => break,
            }
        }
        if reaped.len() == before {
            // Inheriting a grandchild raises no signal, so look again soon in any case.
            let soon = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
            let _ = poll(&mut [PollFd::new(signals, PollFlags::IN)], Some(&soon));
            while let Ok(Some(_)) = signals.read_signal() {}
        }
    }
}
