//! Finds the scheduler's job that this process runs in. Each job has a daemon of its own.
//!
//! The unit is one Slurm task, one Ray worker process, or one job of PBS, LSF or Grid Engine, since
//! that is what gets GPUs and a cgroup.
//!
//! Variables alone prove nothing, because they are inherited by `salloc` shells, containers and the
//! jobs that a job submits. So a job is known by its first process, the anchor.
//!
//! A Slurm task's GPUs are read from the environment with which its program started. So a wrapper
//! that changes `CUDA_VISIBLE_DEVICES` and then calls `exec` is believed: the check catches
//! mistakes, and only a device cgroup enforces it.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::{env, fmt, fs};

use serde::{Deserialize, Serialize};

use crate::{Identity, Process, mounts, parent, paths};

const SLURM_JOB: &str = "SLURM_JOB_ID";
const SLURM_TASK: &str = "SLURM_TASK_PID";
/// `salloc` sets the other two, but only a compute node sets this.
const SLURM_NODE: &str = "SLURMD_NODENAME";
const RAYLET: &str = "RAY_RAYLET_PID";
/// Each further scheduler, a variable that only its jobs have, and the one with the job's number.
const BATCH: [(&str, &str, &str); 3] = [
    ("PBS", "PBS_JOBID", "PBS_JOBID"),
    ("LSF", "LSB_JOBID", "LSB_JOBID"),
    ("SGE", "SGE_JOB_SPOOL_DIR", "JOB_ID"),
];
const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
const MOST_ANCESTORS: usize = 256;

/// One Slurm task, Ray worker or batch job.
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
    /// PBS, LSF or Grid Engine. Whether they assign GPUs, and how, is up to each site.
    Batch {
        /// Which of them.
        name: String,
        /// The number with which its id begins.
        id: u64,
    },
}

impl Scheduler {
    fn socket_prefix(&self) -> String {
        let kind = match self {
            Self::Slurm { id, .. } => format!("slurm-{id}"),
            Self::Ray => "ray".into(),
            Self::Batch { name, id } => format!("{}-{id}", name.to_lowercase()),
        };
        format!("@gpud-supervisor-{kind}-")
    }
}

impl Job {
    /// The innermost job around this process, unless `GPUD_JOB` is `off`.
    pub fn find() -> Option<Self> {
        let is_off = env::var("GPUD_JOB").is_ok_and(|value| matches!(&*value, "off" | "0"));
        let id = number(SLURM_JOB).filter(|_| env::var_os(SLURM_NODE).is_some());
        let (task, raylet) = (id.and(number(SLURM_TASK)), number(RAYLET));
        // Slurm's scripts often set PBS's variables too, for programs that know only those.
        let batch = batch().filter(|_| id.is_none());
        if is_off || (id.is_none() && raylet.is_none() && batch.is_none()) {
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
        let shares = |pid: u32, name| first_value(pid, name) == env::var_os(name);
        let eldest = |name| line.iter().copied().rfind(|&pid| shares(pid, name));
        let eldest = |name| eldest(name).unwrap_or(std::process::id());
        if let Some((scheduler, mark)) = batch {
            // A worker has its job's variables, and stays with the daemon that started it.
            let is_worker = line.iter().copied().any(is_keeper);
            return Self::new(scheduler, eldest(mark), eldest(mark)).filter(|_| !is_worker);
        }
        // A worker of a job's daemon is told where that is.
        if env::var_os("GPUD_SOCKET").is_some_and(|told| paths::is_abstract(told.as_ref())) {
            return None;
        }
        // Orphaned, or in a container where the scheduler's pids mean nothing.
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
        let prefix = self.scheduler.socket_prefix();
        // A container shares abstract sockets with its host, but its workers need its own files.
        let mounts = mounts::namespace("mnt");
        let (uid, Identity { pid, started }) = (paths::own_uid(), self.anchor);
        format!("{prefix}{pid}-{uid:x}.{started:x}.{mounts:x}").into()
    }

    /// Whether the scheduler leaves the node's GPUs for its jobs to share.
    pub fn shares_gpus(&self) -> bool {
        matches!(self.scheduler, Scheduler::Batch { .. })
            && first_value(self.origin, VISIBLE).is_none()
    }

    /// Whether this process's value of a variable came from outside the job, or may have.
    pub fn has_inherited(&self, name: &str) -> bool {
        let is_intact = match self.scheduler {
            Scheduler::Slurm { .. } => first_value(self.origin, SLURM_JOB).is_some(),
            Scheduler::Ray | Scheduler::Batch { .. } => first_environment(self.origin).len() > 1,
        };
        !is_intact || first_value(self.origin, name) == env::var_os(name)
    }
}

impl fmt::Display for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.scheduler {
            Scheduler::Batch { name, id } => write!(formatter, "{name} job {id}"),
            Scheduler::Slurm { id, .. } => write!(formatter, "Slurm job {id}"),
            Scheduler::Ray => write!(formatter, "Ray worker {}", self.anchor.pid),
        }
    }
}

/// The batch job that this process's variables name, and the variable that marks its processes.
fn batch() -> Option<(Scheduler, &'static str)> {
    BATCH.into_iter().find_map(|(name, mark, id)| {
        env::var_os(mark)?;
        // PBS writes `12[3].server`.
        let id = env::var(id).ok()?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
        Some((Scheduler::Batch { name: name.into(), id }, mark))
    })
}

/// Whether this process is a worker's keeper.
pub fn is_keeper(pid: u32) -> bool {
    fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"gpud-keeper\n")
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
