//! Adapts a daemon that serves one job of Slurm, Ray, PBS, LSF or Grid Engine.
//!
//! Such a daemon has only the job's GPUs, writes no file, and ends with the job.

use std::path::PathBuf;
use std::sync::OnceLock;

use gpud_wire::messages::Env;
use gpud_wire::scheduler::{Job, Scheduler};
use gpud_wire::{Identity, Process};

/// The job and the daemon's socket. Neither changes while the process lives.
static JOB: OnceLock<(Job, PathBuf)> = OnceLock::new();

/// Makes this the job's daemon.
pub fn enter(job: Job, socket: PathBuf) {
    let _ = JOB.set((job, socket));
}

/// The job that this daemon serves, if any.
pub fn job() -> Option<&'static Job> {
    JOB.get().map(|(job, _)| job)
}

/// The job's first process. Records and workers that have no other owner are tied to it, so that
/// they end with the job even if the daemon has died.
pub fn anchor() -> Option<Identity> {
    job().map(|job| job.anchor)
}

/// Waits for the end of the job. A scheduler that goes by process groups never signals the daemon.
pub async fn ended() {
    match anchor() {
        Some(anchor) => Process::reopen(anchor).exited().await,
        None => std::future::pending().await,
    }
}

/// Tells a worker where its daemon is, since it need not descend from the job's first process.
pub fn set_socket_variable(env: &mut Env) {
    if let Some((_, socket)) = JOB.get() {
        env.insert("GPUD_SOCKET".into(), socket.to_string_lossy().into());
    }
}

/// What a request without `CUDA_VISIBLE_DEVICES` sees. Slurm and Ray leave it unset for a job
/// that has no GPU, to which CUDA would show them all. The others may never set it.
pub fn default_gpus() -> Option<&'static str> {
    job().and_then(|job| match &job.scheduler {
        Scheduler::Slurm { gpus, .. } => Some(gpus.as_str()),
        Scheduler::Ray => Some(""),
        Scheduler::Batch { .. } => None,
    })
}
