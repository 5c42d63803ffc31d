//! `gpud launch`: waits for the daemon to name a program, and then executes it.
//!
//! The daemon only ever spawns its own binary. So it can put this process into a cgroup before any
//! of the user's code runs, and a path on a hung file system stalls this process, not the daemon.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use gpud_wire::Channel;
use gpud_wire::messages::{CANNOT_RUN, FromWorker, ToWorker};
use nix::sys::signal::{self, SigHandler, SigSet, Signal};

/// If the program cannot be started, this tells the daemon why and exits.
pub fn run() -> io::Result<()> {
    let channel = Channel::from_stdin()?;
    // Its own session keeps a terminal's Ctrl-C away, and keeps `killpg(0)` away from the keeper.
    let _ = rustix::process::setsid();
    let Some((ToWorker::Launch { argv, env, cwd, keep_channel, umask }, streams)) =
        channel.recv()?
    else {
        return Ok(());
    };
    let (program, arguments) = argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    if let [stdout, stderr, stdin @ ..] = &streams[..] {
        rustix::stdio::dup2_stdout(stdout)?;
        rustix::stdio::dup2_stderr(stderr)?;
        stdin.iter().try_for_each(rustix::stdio::dup2_stdin)?;
    }
    if keep_channel {
        rustix::stdio::dup2_stdin(&channel)?;
    }
    reset_signals()?;
    umask.map(|mask| nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(mask)));
    let (reason, code) = match std::env::set_current_dir(&cwd) {
        Err(error) => (format!("cannot enter the working directory {cwd}: {error}"), 1),
        Ok(()) => {
            let error = Command::new(program).args(arguments).env_clear().envs(env).exec();
            (format!("cannot run {program}: {error}"), CANNOT_RUN)
        }
    };
    channel.send(&FromWorker::Failed { reason, exit_code: Some(code) }, &[])?;
    std::process::exit(code.into())
}

/// Ignored and blocked signals survive exec, and the daemon may have been started under `nohup`.
#[allow(unsafe_code)]
fn reset_signals() -> io::Result<()> {
    for each in Signal::iterator().filter(|each| !matches!(each, Signal::SIGKILL | Signal::SIGSTOP))
    {
        // SAFETY: the default disposition runs no code in this process.
        unsafe { signal::signal(each, SigHandler::SigDfl) }?;
    }
    Ok(SigSet::empty().thread_set_mask()?)
}
