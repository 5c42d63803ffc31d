//! Turns a request's `device`, `gpus` and `CUDA_VISIBLE_DEVICES` into the devices that it may have.
//!
//! Assumed: CUDA numbers GPUs fastest first and NVML by bus, as the CUDA programming guide says.
//! `cuda:N` follows NVML, so with mixed GPUs it can differ from a local program's numbering.
//!
//! Assumed: in a device cgroup, Slurm and `nvidia-smi` number a job's GPUs from 0, as Slurm's GRES
//! guide says. So GPUs are counted among those that open. Without such a cgroup, the job's numbers
//! are those of `nvidia-smi`, and the status lists the whole node.

use gpud_proto::{CPU, Code, Fault, v1 as pb};
use gpud_wire::scheduler::Scheduler;

use super::{Gpu, Survey};
use crate::ledger::Want;
use crate::platform::scheduler;

pub const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
const FORMS: &str =
    "use \"cpu\", \"cuda\", \"cuda:N\" or a GPU's UUID; `gpud status` lists the devices";

/// What a request asks for, before the driver is consulted.
#[derive(Debug, PartialEq)]
pub enum Choice {
    Cpu,
    /// The best `count` GPUs. With `or_cpu`, a machine with none will do.
    Best {
        count: usize,
        or_cpu: bool,
    },
    Named(Vec<String>),
}

impl Choice {
    pub fn parse(device: Option<&str>, gpus: Option<u32>) -> Result<Self, Fault> {
        let count = gpus.unwrap_or(1) as usize;
        let conflict = |device| {
            let message = format!("device={device:?} does not go with gpus={count}");
            Err(Fault::invalid(message, "name every device, or leave `device` out"))
        };
        let Some(device) = device.map(str::trim) else {
            return Ok(if count == 0 {
                Self::Cpu
            } else {
                Self::Best { count, or_cpu: count == 1 }
            });
        };
        match device.to_lowercase().as_str() {
            CPU | "cpu:0" if count <= 1 => Ok(Self::Cpu),
            "cuda" | "gpu" if count >= 1 => Ok(Self::Best { count, or_cpu: false }),
            CPU | "cpu:0" | "cuda" | "gpu" => conflict(device),
            _ => {
                let names: Vec<String> = device.split(',').map(|name| name.trim().into()).collect();
                if let Some(bad) =
                    names.iter().find(|name| ordinal(name).is_none() && !is_uuid(name))
                {
                    return Err(Fault::invalid(format!("unknown device {bad:?}"), FORMS));
                }
                if count == 1 || count == names.len() {
                    Ok(Self::Named(names))
                } else {
                    conflict(device)
                }
            }
        }
    }

    /// `visible` is the caller's `CUDA_VISIBLE_DEVICES`.
    pub fn resolve(&self, survey: &Survey, visible: Option<&str>) -> Result<Want, Fault> {
        let gpus = visible_gpus(survey, visible)?;
        let assignment = |at: usize| pb::Assignment {
            id: gpus[at].uuid.clone(),
            name: format!("cuda:{at}"),
            limit_bytes: None,
        };
        let broken = |at: usize| {
            let message = format!("cuda:{at} cannot be used: {}", gpus[at].reading.as_ref().err()?);
            Some(Fault::precondition(message, "choose another device, and check `nvidia-smi`"))
        };
        let lacking = |what: String| {
            let why = match (visible, gpus.len()) {
                _ if survey.gpus.is_empty() => "this machine has no NVIDIA GPU".into(),
                (Some(visible), count) => format!("{VISIBLE}={visible:?} leaves {count} visible"),
                (None, count) => format!("this machine has {count}"),
            };
            Fault::invalid(format!("{what}: {why}"), FORMS)
        };
        match self {
            Self::Cpu => Ok(Want::cpu()),
            Self::Best { or_cpu: true, .. } if gpus.is_empty() => Ok(Want::cpu()),
            Self::Best { count, .. } => {
                let usable: Vec<_> = (0..gpus.len()).filter(|&at| broken(at).is_none()).collect();
                if usable.len() >= *count {
                    return Ok(Want::Best(*count, usable.into_iter().map(assignment).collect()));
                }
                let plural = if *count == 1 { "" } else { "s" };
                let too_few = || lacking(format!("cannot give the learner {count} GPU{plural}"));
                Err((0..gpus.len()).find_map(broken).unwrap_or_else(too_few))
            }
            Self::Named(names) => {
                let mut chosen = Vec::new();
                for name in names {
                    let at = position(&gpus, name)
                        .ok_or_else(|| lacking(format!("there is no GPU {name:?}")))?;
                    if let Some(fault) = broken(at) {
                        return Err(fault);
                    }
                    if chosen.contains(&assignment(at)) {
                        return Err(Fault::invalid(
                            format!("{name:?} is named twice"),
                            "name each GPU once",
                        ));
                    }
                    chosen.push(assignment(at));
                }
                Ok(Want::Exactly(chosen))
            }
        }
    }
}

fn ordinal(name: &str) -> Option<usize> {
    name.to_lowercase().trim_start_matches("cuda:").parse().ok()
}

fn is_uuid(name: &str) -> bool {
    name.starts_with("GPU-")
}

/// Where a number, a UUID or a unique prefix of one stands in `gpus`.
fn position(gpus: &[&Gpu], name: &str) -> Option<usize> {
    if !is_uuid(name) {
        return ordinal(name).filter(|&at| at < gpus.len());
    }
    let mut matches = (0..gpus.len()).filter(|&at| gpus[at].uuid.starts_with(name));
    matches.next().filter(|_| matches.next().is_none())
}

/// The same for a list with commas. As in CUDA, it ends at the first entry that names no GPU.
fn positions(gpus: &[&Gpu], list: &str) -> Vec<usize> {
    list.split(',').map_while(|entry| position(gpus, entry.trim())).collect()
}

/// Refuses a `CUDA_VISIBLE_DEVICES` that names a GPU outside this daemon's Slurm job.
/// Where Slurm uses no device cgroups, nothing else would.
pub fn check_within_job(survey: &Survey, visible: Option<&str>) -> Result<(), Fault> {
    let Some((job, visible)) = scheduler::job().zip(visible) else { return Ok(()) };
    let Scheduler::Slurm { gpus, .. } = &job.scheduler else { return Ok(()) };
    let all: Vec<_> = survey.gpus.iter().collect();
    let assigned = positions(&all, gpus);
    if positions(&all, visible).iter().all(|at| assigned.contains(at)) {
        return Ok(());
    }
    let (given, hint) = match assigned.is_empty() {
        true => (
            "none".into(),
            "ask for one with --gpus; where Slurm does not hand out GPUs, list yours in GPUD_JOB_GPUS at the top of the job",
        ),
        false => (format!("{gpus:?}"), "leave it as Slurm set it, and choose with `device`"),
    };
    let message = format!("{VISIBLE}={visible:?} names a GPU outside {job}, which has {given}");
    Err(Fault::new(Code::PermissionDenied, message, hint))
}

/// The GPUs that CUDA would show, in its order.
fn visible_gpus<'a>(survey: &'a Survey, visible: Option<&str>) -> Result<Vec<&'a Gpu>, Fault> {
    let all: Vec<_> = survey.gpus.iter().collect();
    let Some(visible) = visible.filter(|_| !all.is_empty()) else { return Ok(all) };
    let first = visible.split(',').next().unwrap_or_default().trim();
    let mut found: Vec<usize> = Vec::new();
    for at in positions(&all, visible) {
        if found.contains(&at) {
            return Err(Fault::invalid(
                format!("{VISIBLE}={visible:?} names a GPU twice"),
                "name each once",
            ));
        }
        found.push(at);
    }
    // Otherwise CUDA would show no GPU, and training would silently run on the CPU.
    if found.is_empty() && !matches!(first, "" | "-1" | "none" | "void" | "NoDevFiles") {
        let message = match first.starts_with("MIG-") {
            true => {
                format!("{VISIBLE}={visible:?} names a MIG instance, and gpud needs a whole GPU")
            }
            false => {
                format!("{VISIBLE}={visible:?} names none of this machine's {} GPUs", all.len())
            }
        };
        return Err(Fault::invalid(message, "correct it, or make it empty to run on `cpu`"));
    }
    Ok(found.into_iter().map(|at| all[at]).collect())
}
