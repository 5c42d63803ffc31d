//! Has a worker finish its work at a normal end, and removes what an ended learner leaves behind.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use gpud_proto::Fault;
use gpud_proto::v1::{self as pb, Cause, State};
use gpud_wire::messages::ToWorker;
use gpud_wire::{paths, shared_memory};
use nix::unistd::{Uid, setfsuid};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::{Supervisor, SupervisorHandle, Task};
use crate::ledger::Event;
use crate::workers::jobs::{JobChannel, Report};
use crate::workers::worker::Worker;

/// How long a worker may take to begin: if it is in a call, which no one is left to wait for, and
/// otherwise. Once it has begun there is no limit.
const IN_A_CALL: Duration = Duration::from_secs(2);
const TO_BEGIN: Duration = Duration::from_secs(15);
/// How long a parked learner waits for room in which to run its finalisers.
const FOR_ROOM: Duration = Duration::from_secs(5);
const TO_MEASURE: Duration = Duration::from_millis(250);
/// The byte of the activity page in which a worker that is being parked says that it has finalisers.
const HAS_FINALISERS: u64 = 7;

type View = watch::Receiver<pb::Learner>;

impl Supervisor {
    /// Lets each learner of a session finish, and follows them.
    pub fn finish_session(&mut self, session: &str) -> Vec<View> {
        let views = self.slots.values().map(|slot| slot.view.subscribe());
        let views: Vec<_> = views.filter(|view| view.borrow().session == session).collect();
        for view in &views {
            let id = view.borrow().id.clone();
            let end = pb::End::new(Cause::SessionEnded, "its session ended");
            self.report(Event::Finish { id, end });
        }
        views
    }

    pub(super) fn finish(&mut self, id: String, end: pb::End) {
        let Some(slot) = self.slots.get_mut(&id) else { return };
        let (supervisor, view) = (self.own_handle.clone(), slot.view.subscribe());
        slot.finishing = Some(Task::spawn(async move {
            let _job = finish(&supervisor, view).await;
            supervisor.send(Event::End { id, end });
            // A worker exits when its job is closed, and could then not be measured.
            std::future::pending().await
        }));
    }
}

pub(super) fn has_finalisers(worker: &Worker) -> bool {
    let mut flag = [0];
    let read = |page: &std::fs::File| page.read_exact_at(&mut flag, HAS_FINALISERS).is_ok();
    worker.activity.as_ref().is_some_and(read) && flag == [1]
}

/// Returns when there is nothing more to wait for, with the job if the worker has done it.
async fn finish(supervisor: &SupervisorHandle, mut view: View) -> Option<JobChannel> {
    let id = view.borrow().id.clone();
    loop {
        let worker = running_worker(supervisor, &mut view).await?;
        let parkings = view.borrow().parkings;
        if worker.gpus().is_empty() {
            let host_bytes = worker.host_bytes(TO_MEASURE).await;
            supervisor.send(Event::BeforeFinishing { id: id.clone(), host_bytes });
        }
        let request = serde_json::json!({});
        let order = ToWorker::Job { kind: "finish".into(), request, handles: vec![] };
        let job = worker.send_job(&order, &[]).ok()?;
        let is_parked = |now: &pb::Learner| now.parkings > parkings;
        let report = tokio::select! {
            report = until_done(&worker, &job) => report,
            _ = view.wait_for(is_parked) => continue,
        };
        if !is_parked(&view.borrow()) {
            return report.is_ok().then_some(job);
        }
    }
}

/// The learner's worker. A parked learner gets one only if it has finalisers to run.
async fn running_worker(supervisor: &SupervisorHandle, view: &mut View) -> Option<Arc<Worker>> {
    let id = view.borrow().id.clone();
    // Its snapshot may still fail, or wait for the same threads.
    let state = view.wait_for(|now| now.state() != State::Parking).await.ok()?.state();
    let _waking = match state {
        State::Ready | State::Busy => None,
        _ => {
            let id = id.clone();
            let waking = supervisor.ask(move |s| match s.slots.get(&id) {
                Some(slot) if slot.has_finalisers => s.wake(&id),
                _ => Ok(None),
            });
            let waking = waking.await.ok()??;
            let admitted = view.wait_for(|now| now.state() != State::Queued);
            timeout(FOR_ROOM, admitted).await.ok()?.ok()?;
            view.wait_for(|now| now.state() != State::Starting).await.ok()?;
            Some(waking)
        }
    };
    let view = view.clone();
    let is_back = move || !matches!(view.borrow().state(), State::Parked | State::Draining);
    supervisor.ask(move |s| Ok(s.worker(&id).filter(|_| is_back()))).await.ok()?
}

async fn until_done(worker: &Worker, job: &JobChannel) -> Result<(), Fault> {
    let mut asked = Instant::now();
    let begun = loop {
        match timeout(IN_A_CALL, job.next()).await {
            Ok(report) => break report?,
            Err(_) if worker.is_saving() => asked = Instant::now(),
            Err(_) if worker.is_busy() || asked.elapsed() > TO_BEGIN => return Ok(()),
            Err(_) => {}
        }
    };
    if matches!(begun, Some(Report::Progress(_))) {
        job.outcome().await?;
    }
    Ok(())
}

/// Publishes a learner's end, once its named shared memory has gone.
pub(super) fn publish_end(view: watch::Sender<pb::Learner>, learner: pb::Learner) {
    let list = shared_memory::list_of(&learner.id);
    if std::fs::symlink_metadata(&list).is_err() {
        return drop(view.send_replace(learner));
    }
    let (theirs, ended) = (view.clone(), learner.clone());
    // On a thread of its own, which has no more right to remove a file than the learner's owner.
    let remove = std::thread::Builder::new().spawn(move || {
        let owner = Uid::from_raw(ended.uid);
        let become_owner = || (setfsuid(owner), setfsuid(owner)).1 == owner;
        if ended.uid == paths::own_uid() || become_owner() {
            shared_memory::remove(&list, ended.uid);
        }
        theirs.send_replace(ended);
    });
    if remove.is_err() {
        view.send_replace(learner);
    }
}
