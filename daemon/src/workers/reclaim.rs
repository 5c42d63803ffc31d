//! Kills a process tree, waits until its memory is back, and writes the receipt.
//!
//! Memory that is not freed keeps its reservation until it returns. After a restart of the daemon
//! it counts as a stranger's.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use gpud_proto::CPU;
use gpud_proto::v1::{self as pb, Outcome};
use tokio::time::{sleep, timeout_at};

use super::Context;
use super::worker::Worker;
use crate::base::lock;
use crate::devices::Reading;
use crate::devices::meter::{Meter, Verdict};
use crate::ledger::Want;

/// How long the kill is held back to see what the tree holds. A driver that is already hanging
/// does not delay it at all.
const LAST_LOOK: Duration = Duration::from_millis(250);
/// How long to wait where the driver gives no figures. It proves nothing, but makes it likelier
/// that the next learner finds the memory free.
const BLIND_WAIT: Duration = Duration::from_secs(2);
const UNMEASURED: &str = "it could not be measured just before it ended";

/// The meters of the trees that are being reclaimed, by GPU and keeper.
#[derive(Default)]
pub struct Reclaiming(Mutex<BTreeMap<(String, u32), Meter>>);

impl Reclaiming {
    pub fn held_on(&self, gpu: &str) -> u64 {
        lock(&self.0)
            .iter()
            .filter(|((id, _), _)| id == gpu)
            .filter_map(|(_, meter)| meter.bytes())
            .sum()
    }

    pub fn has(&self, worker: &Worker) -> bool {
        lock(&self.0).keys().any(|(_, keeper)| *keeper == worker.tree.keeper_pid())
    }

    fn enter(&self, worker: &Worker) {
        let mut reclaiming = lock(&self.0);
        for (gpu, meter) in lock(&worker.meters).iter_mut() {
            // This tree's floor may include another dying tree's memory. Take the lower floor, so
            // that the return of that memory is not mistaken for the return of this tree's.
            let floors =
                reclaiming.iter().filter(|((id, _), _)| id == gpu).map(|(_, other)| other.floor);
            meter.floor = floors.fold(meter.floor, u64::min);
            reclaiming.insert((gpu.clone(), worker.tree.keeper_pid()), meter.clone());
        }
    }

    fn leave(&self, worker: &Worker) {
        lock(&self.0).retain(|(_, keeper), _| *keeper != worker.tree.keeper_pid());
    }
}

fn line(device: &pb::Assignment, outcome: Outcome) -> pb::DeviceReceipt {
    let (device, id) = (device.name.clone(), device.id.clone());
    pb::DeviceReceipt { device, id, outcome: outcome.into(), ..Default::default() }
}

/// The receipt of a learner that never had a process.
pub fn nothing(devices: &[pb::Assignment]) -> pb::Receipt {
    let empty = |device| pb::DeviceReceipt {
        freed_bytes: Some(0),
        residual_bytes: Some(0),
        processes: Some(0),
        ..line(device, Outcome::Verified)
    };
    total(devices.iter().map(empty).collect(), 0)
}

pub async fn reclaim(context: &Context, worker: &Worker, learner: &pb::Learner) -> pb::Receipt {
    let asked = Instant::now();
    if !worker.gpus().is_empty()
        && !worker.tree.worker.has_exited()
        && let Ok(survey) = context.monitor.read(Some(worker.gpus()), LAST_LOOK).await
    {
        worker.observe(&survey, context);
    }
    let mut devices = [&learner.devices[..], &learner.offered].concat();
    // A learner that has kept off the GPUs that it was offered has held only host memory.
    if learner.devices.is_empty() && !worker.is_on_a_gpu() {
        lock(&worker.meters).clear();
        devices = Want::cpu().among().1.to_vec();
    }
    let gpus = worker.gpus();
    let host_bytes = if gpus.is_empty() { worker.host_bytes(LAST_LOOK).await } else { None };
    let members = worker.tree.members().len() as u32;
    context.reclaiming.enter(worker);
    let survey = context.monitor.latest();
    if gpus.iter().any(|gpu| survey.reading(gpu).is_ok_and(Reading::has_mps)) {
        worker.tree.leave_mps().await;
    }
    worker.tree.kill();
    let killed = Instant::now();
    let deadline = killed + context.reclaim_timeout;

    let swept = timeout_at(deadline.into(), worker.tree.gone(&context.tree_maker.children)).await;
    let survivors = if swept.is_ok() { 0 } else { worker.tree.members().len().max(1) as u32 };
    let processes = swept.unwrap_or(None).unwrap_or(0).max(members.saturating_sub(survivors));
    let lines = devices.iter().map(|device| async move {
        let mut line = match device.id.as_str() {
            CPU if survivors == 0 => pb::DeviceReceipt {
                freed_bytes: host_bytes,
                residual_bytes: Some(0),
                processes: Some(processes),
                reason: host_bytes.is_none().then(|| UNMEASURED.into()),
                ..line(device, Outcome::Verified)
            },
            CPU => pb::DeviceReceipt {
                residual_bytes: worker.host_bytes(LAST_LOOK).await,
                ..line(device, Outcome::NotFreed)
            },
            _ => check_gpu(context, worker, device, asked, killed).await,
        };
        if survivors > 0 {
            line.set_outcome(Outcome::NotFreed);
            line.reason =
                Some(format!("{survivors} of its processes have not exited after SIGKILL"));
        }
        pb::DeviceReceipt { seconds: asked.elapsed().as_secs_f64(), ..line }
    });
    let lines = join_all(lines).await;
    context.reclaiming.leave(worker);
    total(lines, processes)
}

async fn judge(
    context: &Context,
    worker: &Worker,
    gpu: &str,
    is_fresh: bool,
    patience: Duration,
) -> Verdict {
    let unknown = |reason, settled| Verdict::Unknown { reason, settled };
    match context.monitor.read(Some(vec![gpu.into()]), patience).await {
        Err(fault) => unknown(fault.message, false),
        Ok(survey) => match survey.reading(gpu) {
            Ok(reading) => {
                lock(&worker.meters)[gpu].judge(reading, worker.tree.keeper_pid(), is_fresh)
            }
            Err(error) => unknown(format!("the device cannot be read: {error}"), true),
        },
    }
}

async fn check_gpu(
    context: &Context,
    worker: &Worker,
    device: &pb::Assignment,
    asked: Instant,
    killed: Instant,
) -> pb::DeviceReceipt {
    let meter = lock(&worker.meters)[&device.id].clone();
    let held = meter.bytes().filter(|_| meter.taken >= Some(asked));
    let patience = if meter.bytes().is_some() {
        context.reclaim_timeout
    } else {
        BLIND_WAIT.min(context.reclaim_timeout)
    };
    let mut pause = Duration::from_millis(5);
    let verdict = loop {
        let left = patience.saturating_sub(killed.elapsed());
        let verdict = judge(context, worker, &device.id, held.is_some(), left.max(LAST_LOOK)).await;
        if matches!(verdict, Verdict::Freed { .. } | Verdict::Unknown { settled: true, .. })
            || (verdict == Verdict::Cached && killed.elapsed() >= BLIND_WAIT)
            || killed.elapsed() >= patience
        {
            break verdict;
        }
        sleep(pause).await;
        pause = Duration::from_millis(50).min(pause * 2);
    };
    let (outcome, residual, reason) = match verdict {
        Verdict::Freed { residual } => {
            (Outcome::Verified, Some(residual), held.is_none().then(|| UNMEASURED.into()))
        }
        Verdict::Unknown { reason, .. } => (Outcome::Unknown, None, Some(reason)),
        Verdict::Cached => {
            let reason =
                "this GPU is a NUMA node, where pages that are free to reuse count as used";
            (Outcome::Unknown, None, Some(reason.into()))
        }
        Verdict::Pending { residual, listed } => {
            let what = if listed {
                "the driver still lists its processes"
            } else {
                "the driver has not released its memory"
            };
            (
                Outcome::NotFreed,
                Some(residual),
                Some(format!("{what} after {:.0} s", patience.as_secs_f64())),
            )
        }
    };
    // Whatever exceeds what the tree held is someone else's.
    let residual_bytes = residual.map(|residual| residual.min(held.unwrap_or(u64::MAX)));
    pb::DeviceReceipt {
        freed_bytes: held.zip(residual_bytes).map(|(held, residual)| held - residual),
        residual_bytes,
        processes: held.map(|_| meter.pids.len() as u32),
        reason,
        ..line(device, outcome)
    }
}

/// Waits, for as long as it takes, until what a receipt called "not freed" has come back.
pub async fn recovered(context: &Context, worker: &Worker) {
    worker.tree.gone(&context.tree_maker.children).await;
    for gpu in worker.gpus() {
        let mut pause = Duration::from_millis(100);
        while !matches!(
            judge(context, worker, &gpu, true, context.reclaim_timeout).await,
            Verdict::Freed { .. } | Verdict::Cached | Verdict::Unknown { settled: true, .. }
        ) {
            sleep(pause).await;
            pause = Duration::from_secs(10).min(pause * 2);
        }
    }
}

fn total(devices: Vec<pb::DeviceReceipt>, processes: u32) -> pb::Receipt {
    let worst = [Outcome::NotFreed, Outcome::Unknown]
        .into_iter()
        .find(|&bad| devices.iter().any(|line| line.outcome() == bad));
    let outcome = worst.unwrap_or(Outcome::Verified);
    pb::Receipt {
        outcome: outcome.into(),
        reason: devices
            .iter()
            .filter(|line| line.outcome() == outcome)
            .find_map(|line| line.reason.clone()),
        freed_bytes: devices.iter().map(|line| line.freed_bytes).sum(),
        residual_bytes: devices.iter().map(|line| line.residual_bytes).sum(),
        processes,
        seconds: devices.iter().map(|line| line.seconds).fold(0.0, f64::max),
        devices,
    }
}
