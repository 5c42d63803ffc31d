//! `gpud keeper`: the small resident parent of one worker.
//!
//! It is the subreaper of the worker's tree, so nothing in the tree can leave it. It ends the tree
//! when the worker dies, the daemon says so, or the owner exits. A command's output filters may
//! finish first. It does not end the tree when the daemon dies: training goes on, and the next
//! daemon takes over the same channel.

use std::io;
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::time::Duration;

use gpud_wire::messages::{CommandFacts, FromKeeper, ToKeeper, Why};
use gpud_wire::mps::Mps;
use gpud_wire::{Channel, Process, paths, shared_memory};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, WaitId, WaitIdOptions, WaitOptions, waitid, waitpid};

use crate::filters::{self, Filters};
use crate::output::{Output, is_readable};
use crate::sweep::sweep;

struct Keeper {
    worker: u32,
    daemon: Option<Channel>,
    assigned: bool,
    owner: Option<Process>,
    mps: Option<Mps>,
    shared_memory: Option<String>,
    command: Option<CommandFacts>,
    signals: SignalFd,
    output: Output,
}

/// Keeps `worker`, a child that a fork server made before it became this program. With none, it
/// starts `gpud launch` on the channel that is its standard output.
pub fn run(worker: Option<u32>) -> io::Result<()> {
    let daemon = Channel::from_stdin()?;
    let _ = rustix::process::setsid();
    prctl::set_name(c"gpud-keeper")?;
    prctl::set_child_subreaper(true)?;
    let worker = worker.map_or_else(spawn_launcher, Ok)?;

    let heard =
        SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    heard.thread_block()?;
    let signals = SignalFd::with_flags(&heard, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    let output = Output::default();
    let mut keeper = Keeper {
        worker,
        daemon: Some(daemon),
        assigned: false,
        owner: None,
        mps: None,
        shared_memory: None,
        command: None,
        signals,
        output,
    };
    keeper.tell(&FromKeeper::Hello { keeper: std::process::id(), worker });

    let why = keeper.watch();
    let (why, filters) = keeper.wait_for_filters(why);
    let cut_short = filters.as_ref().is_some_and(Filters::are_cut_short);
    let unfinished = filters.and_then(|filters| filters.unfinished);
    let stderr_tail = keeper.output.stderr_tail();
    // Before `Ending` is sent, since the daemon then kills the tree too.
    keeper.mps.iter().for_each(crate::mps::terminate_clients);
    let output = keeper.owner.is_none().then(|| keeper.output.history().sealed().ok()).flatten();
    let ending = FromKeeper::Ending { why, stderr_tail, unfinished, cut_short };
    if let Some(daemon) = &keeper.daemon {
        let _ = daemon.send(&ending, output.as_ref().map(AsFd::as_fd).as_slice());
    }
    let reaped = sweep(worker, &keeper.signals);
    shared_memory::remove_named_after(&reaped);
    // Otherwise the daemon does this, since only it knows an end from a parking.
    if let Some(list) = keeper.shared_memory.as_ref().filter(|_| why == Why::OwnerGone) {
        shared_memory::remove(list, paths::own_uid());
    }
    keeper.tell(&FromKeeper::Swept { processes: reaped.len() as u32 });
    // Wait for a crash's last output to be read, but do not hold up a destroy for it.
    let crashed = matches!(why, Why::Exited(_) | Why::Killed(_));
    keeper.output.finish(Duration::from_millis(if crashed { 2000 } else { 100 }));
    Ok(())
}

fn spawn_launcher() -> io::Result<u32> {
    use std::os::unix::process::CommandExt;
    let channel = io::stdout().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdout(std::fs::File::options().write(true).open("/dev/null")?)?;
    let mut command = Command::new("/proc/self/exe");
    Ok(command
        .arg0("gpud")
        .arg("launch")
        .env_clear()
        .stdin(channel)
        .stdout(Stdio::null())
        .spawn()?
        .id())
}

impl Keeper {
    fn tell(&self, message: &FromKeeper) {
        if let Some(daemon) = &self.daemon {
            let _ = daemon.send(message, &[]);
        }
    }

    fn watch(&mut self) -> Why {
        // The worker may have died before signals were blocked, so look once without one.
        let mut why = self.reap();
        loop {
            if let Some(why) = why {
                return why;
            }
            self.wait(None);
            // Orders come first: a destroy also kills the worker, which is then not a crash.
            why = self.hear_daemon().or_else(|| self.hear_signals()).or_else(|| self.hear_owner());
            self.output.step();
        }
    }

    /// Lets a command's filters finish once it has ended by itself, unless the tree must end sooner.
    /// Also says which of them did not.
    fn wait_for_filters(&mut self, why: Why) -> (Why, Option<Filters>) {
        let is_own_end = |why| matches!(why, Why::Exited(_) | Why::Killed(_));
        let Some(command) = self.command.filter(|_| is_own_end(why)) else { return (why, None) };
        let mut filters = Filters::new(command.input);
        while filters.are_working(|| self.mps.take().iter().for_each(crate::mps::terminate_clients))
        {
            self.wait(Some(filters::POLL));
            self.output.step();
            let signalled = self.hear_signals().filter(|heard| !is_own_end(*heard));
            if let Some(why) = self.hear_daemon().or(signalled).or(self.hear_owner()) {
                return (why, None);
            }
        }
        (why, Some(filters))
    }

    fn hear_owner(&self) -> Option<Why> {
        self.owner.as_ref().is_some_and(Process::has_exited).then_some(Why::OwnerGone)
    }

    fn wait(&self, most: Option<Duration>) {
        let owner = self.owner.as_ref().map(Process::pidfd);
        let own =
            [Some(self.signals.as_fd()), self.daemon.as_ref().map(AsFd::as_fd), owner.flatten()];
        let own = own.into_iter().flatten().map(|fd| (fd, PollFlags::IN));
        let all = own.chain(self.output.interests());
        let mut fds: Vec<_> = all.map(|(fd, flags)| PollFd::from_borrowed_fd(fd, flags)).collect();
        let most = most.or(matches!(owner, Some(None)).then_some(Process::POLL));
        let timeout = most.and_then(|most| Timespec::try_from(most).ok());
        let _ = poll(&mut fds, timeout.as_ref());
    }

    fn hear_daemon(&mut self) -> Option<Why> {
        while let Some(daemon) = self.daemon.as_ref().filter(|daemon| is_readable(daemon.as_fd())) {
            match daemon.recv() {
                Ok(Some((ToKeeper::Assign { owner, mps, shared_memory, command }, fds))) => {
                    (self.shared_memory, self.command) = (shared_memory, command);
                    (self.assigned, self.mps) = (true, mps);
                    self.owner = owner.map(Process::reopen);
                    match fds.try_into() {
                        Ok(fds) => self.output.assign(fds),
                        Err(_) => return Some(Why::Ordered),
                    }
                }
                Ok(Some((ToKeeper::Listen, mut fds))) => self.output.set_sink(fds.pop()),
                Ok(Some((ToKeeper::Watch { follow, from }, fds))) => {
                    fds.into_iter().for_each(|each| self.output.history().watch(each, follow, from))
                }
                Ok(Some((ToKeeper::LastLine, mut fds))) => {
                    let line = self.output.history().last_line();
                    let _ = fds.pop().map(|asker| Channel::from(asker).send(&line, &[]));
                }
                Ok(Some((ToKeeper::Kill, _))) => return Some(Why::Ordered),
                // A message from a later release, which this keeper predates.
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {}
                Ok(None) | Err(_) if self.assigned => self.daemon = None,
                Ok(None) | Err(_) => return Some(Why::Ordered),
            }
        }
        None
    }

    fn hear_signals(&self) -> Option<Why> {
        let mut child_changed = false;
        while let Ok(Some(signal)) = self.signals.read_signal() {
            if signal.ssi_signo != Signal::SIGCHLD as u32 {
                return Some(Why::Signalled(signal.ssi_signo as i32));
            }
            child_changed = true;
        }
        child_changed.then(|| self.reap()).flatten()
    }

    /// Reaps orphans, and says how the worker ended if it has. The worker is left for the sweep.
    fn reap(&self) -> Option<Why> {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        if let Ok(Some(status)) = waitid(WaitId::Pid(Pid::from_raw(self.worker as i32)?), peek) {
            let killed = status.terminating_signal().map(Why::Killed);
            return killed.or(status.exit_status().map(Why::Exited));
        }
        for orphan in gpud_wire::children(std::process::id()) {
            if orphan != self.worker {
                let _ = waitpid(Some(Pid::from_raw(orphan as i32)?), WaitOptions::NOHANG);
            }
        }
        None
    }
}
