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
use crate::supervisor::{Load, SupervisorHandle, next_tick};
use crate::workers::Context;

/// How old a reading of a GPU may be.
const GPU_WITHIN: Duration = Duration::from_secs(5);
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
    /// Its charge for one second.
    rate: Option<Row>,
}

/// A gauge for each learner that holds memory.
#[derive(Default)]
struct Gauges {
    by_id: BTreeMap<String, Gauge>,
    /// The supervisor's count of changes when all of the learners were last read.
    as_of: Option<u64>,
    /// When all are next due. Measuring them together costs less than a few in each second.
    next_round: Option<Instant>,
}

pub async fn record(
    history: History,
    context: Arc<Context>,
    supervisor: SupervisorHandle,
    mut load: watch::Receiver<Load>,
) -> Result<(), Fault> {
    while load.wait_for(|load| *load == Load::Learners).await.is_ok() {
        let (mut charged, mut written) = (Instant::now(), Instant::now());
        let mut gauges = Gauges::default();
        loop {
            next_tick().await;
            match history.is_enabled() {
                true => gauges.update(&context, &supervisor).await?,
                false => gauges = Gauges::default(),
            }
            let seconds = std::mem::replace(&mut charged, Instant::now()).elapsed().as_secs_f64();
            let end = crate::base::now();
            let rates = gauges.by_id.values().filter_map(|gauge| gauge.rate.as_ref());
            history.add(rates.map(|rate| lasting(rate, seconds, end)));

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

impl Gauges {
    /// Measures the learners that are due. The others are read only if something has changed.
    ///
    /// It asks nothing of the driver: the supervisor's own tick reads the GPUs that have learners.
    async fn update(
        &mut self,
        context: &Context,
        supervisor: &SupervisorHandle,
    ) -> Result<(), Fault> {
        let (now, as_of) = (Instant::now(), self.as_of);
        self.next_round.take_if(|round| *round <= now);
        // Early by half a tick, so that it is never just missed.
        let next_round =
            *self.next_round.get_or_insert(now + HOST_EVERY - Duration::from_millis(500));
        let due = self.by_id.iter().filter(|(_, gauge)| gauge.due <= now);
        let due: Vec<_> = due.map(|(id, _)| id.clone()).collect();
        let (changes, learners) = (supervisor.ask(move |supervisor| {
            let learners = match as_of == Some(supervisor.changes) {
                true => due.iter().filter_map(|id| supervisor.learner(id)).collect(),
                false => supervisor.ledger.learners(),
            };
            let holders = learners.into_iter().filter(holds_memory);
            let holders: Vec<_> = holders.map(|learner| supervisor.with_worker(learner)).collect();
            Ok((supervisor.changes, holders))
        }))
        .await?;
        if self.as_of.replace(changes) != Some(changes) {
            let holders: BTreeSet<_> = learners.iter().map(|(learner, _)| &learner.id).collect();
            self.by_id.retain(|id, _| holders.contains(id));
        }
        if learners.is_empty() {
            return Ok(());
        }
        let (due, fresh): (Vec<_>, Vec<_>) = learners.into_iter().partition(|(learner, _)| {
            self.by_id.get(&learner.id).is_none_or(|gauge| gauge.due <= now)
        });
        let measured = context.measure(due, now.checked_sub(GPU_WITHIN).unwrap_or(now)).await;
        let survey = context.monitor.latest();
        for learner in measured.into_iter().chain(fresh.into_iter().map(|(learner, _)| learner)) {
            let new = Gauge { bytes: 0, first_seen: now, due: now, rate: None };
            let gauge = self.by_id.entry(learner.id.clone()).or_insert(new);
            if gauge.due <= now {
                gauge.bytes = learner.used_bytes.unwrap_or(gauge.bytes);
                if is_on_cpu(&learner) {
                    let idle = Duration::from_secs_f64(learner.idle_seconds());
                    let pause = (gauge.first_seen.elapsed() / 8).max(4 * idle);
                    gauge.due = next_round.min(now + pause.min(HOST_EVERY));
                }
            }
            gauge.rate = charge(&pb::Learner { used_bytes: Some(gauge.bytes), ..learner }, &survey);
        }
        Ok(())
    }
}

/// The row for `seconds` up to `end`, from the charge for one second.
fn lasting(rate: &Row, seconds: f64, end: f64) -> Row {
    let [gpu, idle_gpu, cpu] = [rate.gpu, rate.idle_gpu, rate.cpu].map(|each| each * seconds);
    Row { uid: rate.uid, start: end - seconds, end, gpu, idle_gpu, cpu }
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

/// What a learner is charged for one second.
pub(super) fn charge(learner: &pb::Learner, survey: &Survey) -> Option<Row> {
    let capacity = |id| Some(survey.reading(id).ok()?.memory?.total);
    let reserved = learner.devices.iter().map(|each| reserved(learner, each, capacity(&each.id)));
    let bytes = reserved.sum::<u64>().max(learner.used_bytes.unwrap_or(0));
    let amount = bytes as f64 / GIB;
    let row = Row { uid: learner.uid, ..Row::default() };
    (holds_memory(learner) && bytes > 0).then(|| match (is_on_cpu(learner), learner.state()) {
        (true, _) => Row { cpu: amount, ..row },
        (false, State::Ready) => Row { gpu: amount, idle_gpu: amount, ..row },
        (false, _) => Row { gpu: amount, ..row },
    })
}
