//! Charges each learner's memory to its owner, once a second while there are learners.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpud_proto::v1::{self as pb, State};
use gpud_proto::{CPU, Fault};
use tokio::sync::watch;

use super::History;
use super::rows::Row;
use crate::devices::Survey;
use crate::supervisor::{Load, SupervisorHandle};
use crate::workers::Context;

const STEP: Duration = Duration::from_secs(1);
/// The most that a SIGKILL of the daemon can lose.
const WRITE_EVERY: Duration = Duration::from_secs(60);
/// Host memory is measured by walking page tables, so an old or idle learner's is measured seldom.
const HOST_EVERY: Duration = Duration::from_secs(15);
const GIB: f64 = (1_u64 << 30) as f64;

/// A learner's last known use, which is charged until there is a new figure.
struct Gauge {
    bytes: u64,
    first_seen: Instant,
    due: Instant,
}

pub async fn record(
    history: History,
    context: Arc<Context>,
    supervisor: SupervisorHandle,
    mut load: watch::Receiver<Load>,
) -> Result<(), Fault> {
    while load.wait_for(|load| *load == Load::Learners).await.is_ok() {
        let (mut charged, mut written) = (Instant::now(), Instant::now());
        let mut gauges = BTreeMap::new();
        loop {
            tokio::time::sleep(STEP).await;
            let learners = match history.is_enabled() {
                true => measure(&context, &supervisor, &mut gauges).await?,
                false => Vec::new(),
            };
            let seconds = std::mem::replace(&mut charged, Instant::now()).elapsed().as_secs_f64();
            let (end, survey) = (crate::base::now(), context.monitor.latest());
            history.add(learners.iter().filter_map(|each| charge(each, &survey, end, seconds)));

            let is_last = *load.borrow() != Load::Learners;
            if is_last || written.elapsed() >= WRITE_EVERY {
                written = Instant::now();
                let history = history.clone();
                tokio::spawn(async move { history.flush().await });
            }
            if is_last {
                break;
            }
        }
    }
    Ok(())
}

/// It asks nothing of the driver: the supervisor's own tick reads the GPUs that have learners.
async fn measure(
    context: &Context,
    supervisor: &SupervisorHandle,
    gauges: &mut BTreeMap<String, Gauge>,
) -> Result<Vec<pb::Learner>, Fault> {
    let now = Instant::now();
    let fresh: BTreeSet<_> =
        gauges.iter().filter(|(_, gauge)| gauge.due > now).map(|(id, _)| id.clone()).collect();
    let (mut learners, with_workers) = (supervisor.ask(move |supervisor| {
        let learners = supervisor.ledger.learners();
        let due = learners.iter().filter(|learner| !fresh.contains(&learner.id));
        let with_workers = due.map(|learner| supervisor.with_worker(learner.clone())).collect();
        Ok((learners, with_workers))
    }))
    .await?;
    let holders: BTreeSet<_> = learners.iter().filter(|l| holds_memory(l)).map(|l| &l.id).collect();
    gauges.retain(|id, _| holders.contains(id));
    for learner in context.measure(with_workers, now.checked_sub(5 * STEP).unwrap_or(now)).await {
        let new = Gauge { bytes: 0, first_seen: now, due: now };
        let gauge = gauges.entry(learner.id.clone()).or_insert(new);
        gauge.bytes = learner.used_bytes.unwrap_or(gauge.bytes);
        if is_on_cpu(&learner) {
            let idle = Duration::from_secs_f64(learner.idle_seconds());
            gauge.due = now + HOST_EVERY.min((gauge.first_seen.elapsed() / 8).max(4 * idle));
        }
    }
    for learner in &mut learners {
        learner.used_bytes = gauges.get(&learner.id).map(|gauge| gauge.bytes);
    }
    Ok(learners)
}

pub fn holds_memory(learner: &pb::Learner) -> bool {
    !matches!(learner.state(), State::Queued | State::Parked | State::Ended)
}

pub fn is_on_cpu(learner: &pb::Learner) -> bool {
    learner.devices.iter().all(|device| device.id == CPU)
}

/// The memory that a learner keeps from others on one device, whether or not it uses it.
pub fn reserved(learner: &pb::Learner, device: &pb::Assignment, capacity: Option<u64>) -> u64 {
    capacity.filter(|_| learner.exclusive && device.id != CPU).or(device.limit_bytes).unwrap_or(0)
}

pub(super) fn charge(
    learner: &pb::Learner,
    survey: &Survey,
    end: f64,
    seconds: f64,
) -> Option<Row> {
    let capacity = |id| Some(survey.reading(id).ok()?.memory?.total);
    let reserved = learner.devices.iter().map(|each| reserved(learner, each, capacity(&each.id)));
    let bytes = reserved.sum::<u64>().max(learner.used_bytes.unwrap_or(0));
    let amount = bytes as f64 / GIB * seconds;
    let row = Row { uid: learner.uid, start: end - seconds, end, ..Row::default() };
    (holds_memory(learner) && bytes > 0).then(|| match (is_on_cpu(learner), learner.state()) {
        (true, _) => Row { cpu: amount, ..row },
        (false, State::Ready) => Row { gpu: amount, idle_gpu: amount, ..row },
        (false, _) => Row { gpu: amount, ..row },
    })
}
