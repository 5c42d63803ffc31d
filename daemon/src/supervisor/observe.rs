//! Looks at running workers: on request, and once a second while there are any.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use gpud_proto::{Fault, v1 as pb};
use tokio::sync::watch;

use super::{Load, Remote, Supervisor};
use crate::ledger::Event;
use crate::lock;
use crate::workers::Context;
use crate::workers::worker::Worker;

const TICK: Duration = Duration::from_secs(1);

pub type Sighting = (pb::Learner, Option<Arc<Worker>>);

impl Supervisor {
    /// The live learners, with ready and busy brought up to date.
    pub fn sight(&mut self) -> Vec<Sighting> {
        let workers = self
            .posts
            .iter()
            .filter_map(|(id, post)| Some((id.clone(), post.worker.as_ref()?.is_busy())));
        for (id, busy) in workers.collect::<Vec<_>>() {
            self.report(Event::Activity { id, busy });
        }
        let sighting = |learner: pb::Learner| {
            let worker = self.worker(&learner.id);
            let idle = worker.as_ref().map(|worker| worker.idle_for().as_secs_f64());
            let idle_seconds = idle.filter(|_| learner.state() == pb::State::Ready);
            (pb::Learner { idle_seconds, ..learner }, worker)
        };
        self.ledger.learners().into_iter().map(sighting).collect()
    }
}

impl Context {
    /// Reads the GPUs that these learners are on, if any.
    pub async fn refresh(&self, sightings: &[Sighting], patience: Duration) {
        let gpus: BTreeSet<_> = sightings
            .iter()
            .flat_map(|(_, worker)| worker)
            .flat_map(|worker| worker.gpus())
            .collect();
        if !gpus.is_empty() {
            let _ = self.monitor.read(Some(gpus.into_iter().collect()), patience).await;
        }
    }

    /// Fills in `used_bytes`, from GPU readings no older than `since`.
    pub async fn measure(&self, sightings: Vec<Sighting>, since: Instant) -> Vec<pb::Learner> {
        self.observe(&sightings);
        let measured = sightings.into_iter().map(|(learner, worker)| async move {
            let used_bytes = match worker.filter(|_| learner.end.is_none()) {
                Some(worker) if worker.gpus().is_empty() => worker.host_bytes(TICK).await,
                Some(worker) => worker.gpu_bytes(since),
                None => learner.used_bytes,
            };
            pb::Learner { used_bytes, ..learner }
        });
        join_all(measured).await
    }

    fn observe(&self, sightings: &[Sighting]) {
        let survey = self.monitor.latest();
        let running = sightings.iter().filter(|(learner, _)| learner.end.is_none());
        running.flat_map(|(_, worker)| worker).for_each(|worker| worker.observe(&survey, self));
    }
}

/// Keeps the figures from which a crash is judged recent. It sleeps while there is no learner.
pub async fn tick(
    context: Arc<Context>,
    supervisor: Remote,
    mut load: watch::Receiver<Load>,
) -> Result<(), Fault> {
    while load.wait_for(|load| *load == Load::Learners).await.is_ok() {
        tokio::time::sleep(TICK).await;
        lock(&context.oom).sample();
        let sightings = supervisor.ask(|supervisor| Ok(supervisor.sight())).await?;
        context.refresh(&sightings, TICK).await;
        context.observe(&sightings);
    }
    Ok(())
}
