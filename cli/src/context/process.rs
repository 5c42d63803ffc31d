//! This process: its executable, its async runtime, and how it answers signals.

use std::path::PathBuf;
use std::process::ExitCode;

use gpud_client::Fault;
use nix::sys::signal::{SigSet, Signal};
use tokio::signal::unix::{SignalKind, signal};

/// This executable, by a path that works even if an upgrade has replaced the file.
pub fn own_path() -> PathBuf {
    std::env::current_exe()
        .ok()
        .filter(|path| path.exists())
        .unwrap_or_else(|| format!("/proc/{}/exe", std::process::id()).into())
}

/// Runs work that must clean up, such as a temporary file or the terminal. On SIGINT or SIGTERM the
/// work is dropped, and only then does the process die of the signal.
pub fn until_signalled(
    work: impl Future<Output = Result<ExitCode, Fault>>,
) -> Result<ExitCode, Fault> {
    let heard = block_on(async {
        let listen = |kind| signal(kind).map_err(|error| Fault::system("start", error));
        let (mut interrupt, mut terminate) =
            (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
        tokio::select! {
            done = work => done.map(Ok),
            _ = interrupt.recv() => Ok(Err(SignalKind::interrupt())),
            _ = terminate.recv() => Ok(Err(SignalKind::terminate())),
        }
    })?;
    Ok(heard.unwrap_or_else(|kind| die_of(kind.as_raw_value())))
}

/// Ends this process by a signal. After Ctrl-C, a shell stops its loop or script only if the
/// command died that way.
#[allow(unsafe_code)]
pub fn die_of(signal: i32) -> ExitCode {
    // SAFETY: the default disposition runs no code in this process.
    unsafe {
        nix::libc::signal(signal, nix::libc::SIG_DFL);
        nix::libc::raise(signal);
    }
    ExitCode::from(128 + signal as u8)
}

pub fn block_on<T>(work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().max_blocking_threads(8).build();
    let runtime = runtime.map_err(|error| Fault::system("start", error))?;
    let result = runtime.block_on(work);
    // A thread that is stuck on a dying process's page tables must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// Blocks SIGUSR1 and SIGUSR2. Slurm's `--signal` sends them to every process of a step, but they
/// are meant for the user's code.
pub fn ignore_scheduler_warnings() {
    let _ = SigSet::from_iter([Signal::SIGUSR1, Signal::SIGUSR2]).thread_block();
}
