//! Measures running workers for the ledger: on request, and once a second while there are any.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use gpud_proto::units::Size;
use gpud_proto::{CPU, Fault, v1 as pb};
use tokio::sync::watch;

use super::{Load, Supervisor, SupervisorHandle};
use crate::base::lock;
use crate::devices::{host, space};
use crate::ledger::{Event, Measurement, Space};
use crate::workers::Context;
use crate::workers::worker::Worker;

const TICK: Duration = Duration::from_secs(1);

pub type LearnerWithWorker = (pb::Learner, Option<Arc<Worker>>);

impl Supervisor {
    /// The live learners, with ready and busy brought up to date.
    pub fn learners_with_workers(&mut self) -> Vec<LearnerWithWorker> {
        self.note_activity();
        self.ledger.learners().into_iter().map(|learner| self.with_worker(learner)).collect()
    }

    /// The live learner with this id.
    pub fn learner(&self, id: &str) -> Option<pb::Learner> {
        Some(self.slots.get(id)?.view.borrow().clone())
    }

    pub fn with_worker(&self, learner: pb::Learner) -> LearnerWithWorker {
        let worker = self.worker(&learner.id);
        let ready = worker.as_ref().filter(|_| learner.state() == pb::State::Ready);
        let idle_seconds = ready.and_then(|worker| Some(worker.idle_for()?.as_secs_f64()));
        (pb::Learner { idle_seconds, ..learner }, worker)
    }

    /// The pids from which the running learners' processes descend.
    pub fn keepers(&self) -> BTreeSet<u32> {
        let workers = self.slots.values().filter_map(|slot| slot.worker.as_ref());
        workers.map(|worker| worker.tree.keeper_pid()).collect()
    }

    fn note_activity(&mut self) {
        let changed = |(id, slot): (&String, &super::LearnerSlot)| {
            let busy = slot.worker.as_ref()?.is_busy();
            let was = if busy { pb::State::Ready } else { pb::State::Busy };
            (slot.view.borrow().state() == was).then(|| Event::Activity { id: id.clone(), busy })
        };
        for event in self.slots.iter().filter_map(changed).collect::<Vec<_>>() {
            self.report(event);
        }
    }

    /// Tells the ledger what the devices last held.
    pub(super) fn measure(&mut self) {
        self.owes_measurement = false;
        self.report(Event::Measured(self.measurement()));
    }

    /// Takes the measurement that the last tick left out, before the ledger's figures are shown.
    pub fn measure_if_owed(&mut self) {
        if self.owes_measurement {
            self.measure();
        }
    }

    /// A quota may be a share of host memory, which the ledger must then know.
    pub fn measure_for_quota(&mut self, uid: u32) {
        if matches!(self.context.policy().quota_of(uid).handle_bytes, Some(Size::Percent(_))) {
            self.measure();
        }
    }

    fn measurement(&self) -> Measurement {
        let (survey, host) = (self.context.monitor.latest(), host::memory());
        let (mut used, mut most_outside) = (BTreeMap::new(), BTreeMap::<String, u64>::new());
        // One that is starting holds nothing yet, unless it is loading a snapshot.
        for (id, slot) in self.slots.iter().filter(|(_, slot)| slot.snapshot.is_none()) {
            let learner = slot.view.borrow();
            let devices = learner.devices.iter().filter(|_| learner.state() == pb::State::Starting);
            used.extend(devices.map(|device| ((id.clone(), device.id.clone()), 0)));
        }
        for (id, worker) in
            self.slots.iter().filter_map(|(id, slot)| Some((id, slot.worker.as_ref()?)))
        {
            if self.slots[id].view.borrow().end.is_none() {
                worker.observe(&survey, &self.context);
            }
            let meters = lock(&worker.meters);
            for (gpu, meter) in meters.iter().filter(|(_, meter)| meter.charged_bytes().is_none()) {
                let least = most_outside.entry(gpu.clone()).or_insert(u64::MAX);
                *least = meter.most_outside().min(*least);
            }
            let on_gpus = meters.iter().map(|(gpu, meter)| (gpu.as_str(), meter.charged_bytes()));
            for (device, bytes) in on_gpus.chain([(CPU, *lock(&worker.host_seen))]) {
                used.extend(bytes.map(|bytes| ((id.clone(), device.into()), bytes)));
            }
        }
        let keepers = self.keepers();
        let gpus = survey.gpus.iter().filter_map(|gpu| {
            let (reading, is_all_listed) =
                (gpu.reading.as_ref().ok()?, !most_outside.contains_key(&gpu.uuid));
            Some((gpu.uuid.clone(), space::of_gpu(reading, host, &keepers, is_all_listed)))
        });
        let (mut devices, mut unmetered) = (BTreeMap::new(), BTreeSet::new());
        for (id, space) in gpus.chain([(CPU.into(), host.map(Space::from))]) {
            match space {
                Some(space) => devices.extend([(id, space)]),
                None => unmetered.extend([id]),
            }
        }
        let single_process = survey.gpus.iter().filter_map(|gpu| {
            Some((gpu.uuid.clone(), space::single_process(gpu.reading.as_ref().ok()?, &keepers)?))
        });
        let is_capped = |each: &Arc<Worker>| !lock(&each.meters).is_empty() && each.is_capped();
        let capped = self.slots.iter().filter(|(_, slot)| slot.worker.iter().any(is_capped));
        let on_gpus =
            self.slots.iter().filter(|(_, slot)| slot.worker.iter().any(|each| each.is_on_a_gpu()));
        Measurement {
            on_gpus: on_gpus.map(|(id, _)| id.clone()).collect(),
            capped: capped.map(|(id, _)| id.clone()).collect(),
            single_process: single_process.collect(),
            devices,
            unmetered,
            gpus: survey.gpus.len(),
            used,
            most_outside,
            idle: BTreeMap::new(),
            time: crate::base::now(),
        }
    }

    /// The GPUs that are held, offered or waited for, and the workers that have a limit on `cpu`.
    fn watched(&self) -> (BTreeSet<String>, Vec<Arc<Worker>>) {
        let (mut gpus, mut limited) = (BTreeSet::new(), Vec::new());
        for (id, slot) in &self.slots {
            let learner = slot.view.borrow();
            gpus.extend(learner.offered.iter().map(|device| device.id.clone()));
            let waits = learner.state() == pb::State::Queued || learner.wait.is_some();
            let terms = waits.then(|| self.ledger.terms(id)).flatten();
            for device in terms.map_or(&learner.devices[..], |terms| terms.want.among().1) {
                if device.id != CPU {
                    gpus.insert(device.id.clone());
                } else if device.limit_bytes.is_some() {
                    limited.extend(slot.worker.clone());
                }
            }
        }
        (gpus, limited)
    }

    /// Measures, and adds the idle times from which the ledger decides what to park.
    ///
    /// With nothing watched, queued or due for parking, no figure can make the ledger act. Then the
    /// measurement waits for the ledger's next event, or for someone who asks about the devices.
    fn review(&mut self, is_watching: bool) {
        self.note_activity();
        let (policy, has_queue) = (self.context.policy(), self.ledger.has_queue());
        let when_wanted = policy.idle_timeout_when_wanted.filter(|_| has_queue);
        let timeout = policy.idle_timeout.into_iter().chain(when_wanted).min();
        let idle = timeout.map(|timeout| self.idle_for_at_least(timeout)).unwrap_or_default();
        self.owes_measurement = !is_watching && !has_queue && idle.is_empty();
        if !self.owes_measurement {
            self.report(Event::Measured(Measurement { idle, ..self.measurement() }));
        }
    }

    /// The ready learners that can be parked and have had no call for so long, with their times.
    fn idle_for_at_least(&self, timeout: Duration) -> BTreeMap<String, Duration> {
        let idle = self.slots.iter().filter_map(|(id, slot)| {
            let is_ready = slot.view.borrow().state() == pb::State::Ready;
            let idle = slot.worker.as_ref().filter(|_| is_ready)?.idle_for()?;
            (idle >= timeout && self.ledger.terms(id)?.can_park).then(|| (id.clone(), idle))
        });
        idle.collect()
    }
}

impl Context {
    /// Reads the GPUs that these learners are on, if any.
    pub async fn refresh(&self, with_workers: &[LearnerWithWorker], patience: Duration) {
        let gpus: BTreeSet<_> = with_workers
            .iter()
            .flat_map(|(_, worker)| worker)
            .flat_map(|worker| worker.gpus())
            .collect();
        if !gpus.is_empty() {
            let _ = self.monitor.read(Some(gpus.into_iter().collect()), patience).await;
        }
    }

    /// Fills in `used_bytes`, from GPU readings no older than `since`.
    pub async fn measure(
        &self,
        with_workers: Vec<LearnerWithWorker>,
        since: Instant,
    ) -> Vec<pb::Learner> {
        self.observe(&with_workers);
        let measured = with_workers.into_iter().map(|(learner, worker)| async move {
            let worker = worker.filter(|_| learner.end.is_none());
            let work = async { worker.as_ref()?.work(&learner.label).await }.await;
            let used_bytes = match worker {
                Some(worker) if worker.gpus().is_empty() => worker.host_bytes(TICK).await,
                Some(worker) if learner.devices.is_empty() && !worker.is_on_a_gpu() => Some(0),
                Some(worker) => worker.gpu_bytes(since),
                None => learner.used_bytes,
            };
            pb::Learner { used_bytes, work, ..learner }
        });
        join_all(measured).await
    }

    fn observe(&self, with_workers: &[LearnerWithWorker]) {
        let survey = self.monitor.latest();
        let running = with_workers.iter().filter(|(learner, _)| learner.end.is_none());
        running.flat_map(|(_, worker)| worker).for_each(|worker| worker.observe(&survey, self));
    }
}

/// Waits for the next whole second. All that happens once a second thus shares one wake-up.
pub async fn next_tick() {
    static FIRST: LazyLock<Instant> = LazyLock::new(Instant::now);
    let next = *FIRST + Duration::from_secs(FIRST.elapsed().as_secs()) + TICK;
    tokio::time::sleep_until(next.into()).await;
}

/// Measures once a second. Limits, the queue, idle parking and the diagnosis of a crash all depend
/// on these figures. It sleeps while there is no learner, or only parked ones.
pub async fn tick(
    context: Arc<Context>,
    supervisor: SupervisorHandle,
    mut load: watch::Receiver<Load>,
) -> Result<(), Fault> {
    // The supervisor's count of changes when there was last nothing to watch.
    let mut nothing_as_of = None;
    while load.wait_for(|load| *load == Load::Learners).await.is_ok() {
        next_tick().await;
        lock(&context.oom).sample();
        let watched = supervisor.ask(move |supervisor| {
            let is_same = nothing_as_of == Some(supervisor.changes);
            let (gpus, limited) = if is_same { Default::default() } else { supervisor.watched() };
            let nothing_as_of =
                (gpus.is_empty() && limited.is_empty()).then_some(supervisor.changes);
            if nothing_as_of.is_some() {
                supervisor.review(false);
            }
            Ok((nothing_as_of, gpus, limited))
        });
        let (as_of, gpus, limited) = watched.await?;
        nothing_as_of = as_of;
        if as_of.is_none() {
            if !gpus.is_empty() {
                let _ = context.monitor.read(Some(gpus.into_iter().collect()), TICK).await;
            }
            join_all(limited.iter().map(|worker| worker.host_bytes(TICK))).await;
            supervisor.tell(|supervisor| supervisor.review(true));
        }
    }
    Ok(())
}
