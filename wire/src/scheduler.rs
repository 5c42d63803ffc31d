//! The scheduler's job that this process runs in, which has a daemon of its own.
//!
//! The unit is one Slurm task or one Ray worker process, since that is what gets GPUs and a cgroup.
//! Variables alone prove nothing, because they are inherited by `salloc` shells, containers and the
//! jobs that a job submits. So a job is known by its first process, the anchor.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{env, fmt, fs};

use serde::{Deserialize, Serialize};

use crate::{Identity, Process, parent, paths};

const SLURM_JOB: &str = "SLURM_JOB_ID";
const SLURM_TASK: &str = "SLURM_TASK_PID";
/// `salloc` sets the other two, but only a compute node sets this.
const SLURM_NODE: &str = "SLURMD_NODENAME";
const RAYLET: &str = "RAY_RAYLET_PID";
const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
const MOST_ANCESTORS: usize = 256;

/// One Slurm task or Ray worker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    /// Who started it.
    pub scheduler: Scheduler,
    /// The process whose exit is the end of the job.
    pub anchor: Identity,
    /// The process whose first environment holds what came from outside the job.
    origin: u32,
}

/// Who started a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scheduler {
    /// Slurm, which assigns GPUs once.
    Slurm {
        /// Each element of an array has its own.
        id: u32,
        /// The task's GPUs, as in `CUDA_VISIBLE_DEVICES`.
        gpus: String,
    },
    /// Ray, which assigns GPUs anew for each task that the worker runs.
    Ray,
}

impl Job {
    /// The innermost job around this process, unless `GPUD_JOB` is `off`.
    pub fn find() -> Option<Self> {
        let is_off = env::var("GPUD_JOB").is_ok_and(|value| matches!(&*value, "off" | "0"));
        let id = number(SLURM_JOB).filter(|_| env::var_os(SLURM_NODE).is_some());
        let (task, raylet) = (id.and(number(SLURM_TASK)), number(RAYLET));
        if is_off || (id.is_none() && raylet.is_none()) {
            return None;
        }
        let line = std::iter::successors(Some(std::process::id()), |&pid| parent(pid));
        let line: Vec<u32> = line.take(MOST_ANCESTORS).filter(|&pid| pid != 0).collect();
        for (at, &pid) in line.iter().enumerate() {
            if let Some(raylet) = raylet.filter(|raylet| line.get(at + 1) == Some(raylet)) {
                // A worker's title overwrites its first environment.
                return Self::new(Scheduler::Ray, pid, raylet);
            }
            if task == Some(pid) {
                return Self::slurm(id?, pid);
            }
        }
        // A worker of a job's daemon is told where that is.
        if env::var_os("GPUD_SOCKET").is_some_and(|socket| paths::is_abstract(socket.as_ref())) {
            return None;
        }
        // Orphaned, or in a container where the scheduler's pids mean nothing.
        let shares = |pid: u32, name| first_value(pid, name) == env::var_os(name);
        let eldest = |name| line.iter().copied().rfind(|&pid| shares(pid, name));
        let eldest = |name| eldest(name).unwrap_or(std::process::id());
        match id {
            Some(id) => {
                let task = task.filter(|&pid| shares(pid, SLURM_TASK) && shares(pid, SLURM_JOB));
                Self::slurm(id, task.unwrap_or_else(|| eldest(SLURM_JOB)))
            }
            None => Self::new(Scheduler::Ray, eldest(RAYLET), eldest(RAYLET)),
        }
    }

    fn slurm(id: u32, task: u32) -> Option<Self> {
        // The job may have changed its own copy, unless the task's has been overwritten.
        let assigned = match first_value(task, SLURM_JOB) {
            Some(_) => first_value(task, VISIBLE),
            None => env::var_os("GPUD_VISIBLE_DEVICES")
                .filter(|hidden| hidden != "all")
                .or(env::var_os(VISIBLE)),
        };
        let gpus = env::var_os("GPUD_JOB_GPUS").or(assigned).unwrap_or_default();
        Self::new(Scheduler::Slurm { id, gpus: gpus.to_string_lossy().into() }, task, task)
    }

    fn new(scheduler: Scheduler, anchor: u32, origin: u32) -> Option<Self> {
        Some(Self { scheduler, anchor: Process::open(anchor).ok()?.identity(), origin })
    }

    /// Its daemon's socket. It is abstract, so that a SIGKILL of the whole job leaves no file.
    pub fn socket(&self) -> PathBuf {
        let kind = match self.scheduler {
            Scheduler::Slurm { id, .. } => format!("slurm-{id}"),
            Scheduler::Ray => "ray".into(),
        };
        // A container shares abstract sockets with its host, but its workers need its own files.
        let mounts = fs::metadata("/proc/self/ns/mnt").map_or(0, |meta| meta.ino());
        let (uid, Identity { pid, started }) = (paths::own_uid(), self.anchor);
        format!("@gpud-supervisor-{kind}-{pid}-{uid:x}.{started:x}.{mounts:x}").into()
    }

    /// Whether this process's value of a variable came from outside the job, or may have.
    pub fn has_inherited(&self, name: &str) -> bool {
        let is_intact = match self.scheduler {
            Scheduler::Slurm { .. } => first_value(self.origin, SLURM_JOB).is_some(),
            Scheduler::Ray => first_environment(self.origin).len() > 1,
        };
        !is_intact || first_value(self.origin, name) == env::var_os(name)
    }
}

impl fmt::Display for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.scheduler {
            Scheduler::Slurm { id, .. } => write!(formatter, "Slurm job {id}"),
            Scheduler::Ray => write!(formatter, "Ray worker {}", self.anchor.pid),
        }
    }
}

fn number(name: &str) -> Option<u32> {
    env::var(name).ok()?.parse().ok()
}

/// The environment with which a process's program was started.
fn first_environment(pid: u32) -> Vec<Vec<u8>> {
    let bytes = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    bytes.split(|&byte| byte == 0).map(Vec::from).collect()
}

fn first_value(pid: u32, name: &str) -> Option<OsString> {
    first_environment(pid).iter().find_map(|entry| {
        let value = entry.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?;
        Some(OsString::from_vec(value.into()))
    })
}
