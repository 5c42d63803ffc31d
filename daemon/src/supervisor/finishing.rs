//! Has a worker finish its work at a normal end, and removes what an ended learner leaves behind.
//!
//! Meanwhile the learner is busy and not draining, so a thread that never ends is still charged and
//! limited.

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
use crate::ledger::{self, Event};
use crate::store::records::Finalisers;
use crate::workers::jobs::{JobChannel, Report};
use crate::workers::worker::Worker;

/// How long a worker may take to begin: if it is in a call, which no one is left to wait for, and
/// otherwise. Once it has begun there is no limit.
const IN_A_CALL: Duration = Duration::from_secs(2);
const TO_BEGIN: Duration = Duration::from_secs(15);
/// How long a parked learner waits for room in which to run its finalisers.
const FOR_ROOM: Duration = Duration::from_secs(5);
const TO_MEASURE: Duration = Duration::from_millis(250);
/// The byte of the activity page in which a worker that is being parked says which finalisers it has.
const FINALISERS: u64 = 7;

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
        slot.view.send_modify(|view| view.finishing = Some(end.clone()));
        let (supervisor, view) = (self.own_handle.clone(), slot.view.subscribe());
        let (own_id, gives_way) = (id.clone(), ledger::gives_way(&end));
        slot.finishing = Some(Task::spawn(async move {
            let outcome = finish(&supervisor, view, gives_way).await;
            let end = pb::End { unfinished: outcome.as_ref().err().cloned(), ..end };
            supervisor.send(Event::End { id: own_id, end });
            // A worker exits when its job is closed, and could then not be measured.
            std::future::pending().await
        }));
        self.keep(&id);
        // So that the next daemon goes on with this.
        self.worker(&id).into_iter().for_each(|worker| self.record_worker(&id, worker));
    }
}

pub(super) fn finalisers(worker: &Worker) -> Finalisers {
    let mut bits = [0];
    if let Some(page) = &worker.activity {
        let _ = page.read_exact_at(&mut bits, FINALISERS);
    }
    Finalisers { any: bits[0] & 1 != 0, of_files: bits[0] & 2 != 0 }
}

/// Returns when there is nothing more to wait for: with the worker's job, or with what was cut short.
async fn finish(
    supervisor: &SupervisorHandle,
    mut view: View,
    gives_way: bool,
) -> Result<Option<JobChannel>, String> {
    let id = view.borrow().id.clone();
    loop {
        let Some(worker) = running_worker(supervisor, &mut view, gives_way).await? else {
            return Ok(None);
        };
        let parkings = view.borrow().parkings;
        if worker.gpus().is_empty() {
            let host_bytes = worker.host_bytes(TO_MEASURE).await;
            supervisor.send(Event::BeforeFinishing { id: id.clone(), host_bytes });
        }
        let request = serde_json::json!({"gives_way": gives_way});
        let order = ToWorker::Job { kind: "finish".into(), request, handles: vec![] };
        let Ok(job) = worker.send_job(&order, &[]) else { return Ok(None) };
        let is_parked = |now: &pb::Learner| now.parkings > parkings;
        let outcome = tokio::select! {
            outcome = until_done(&worker, &job) => outcome,
            _ = view.wait_for(is_parked) => continue,
        };
        if !is_parked(&view.borrow()) {
            return outcome.map(|()| Some(job));
        }
    }
}

/// The learner's worker. A parked learner gets one only if it has finalisers to run.
async fn running_worker(
    supervisor: &SupervisorHandle,
    view: &mut View,
    gives_way: bool,
) -> Result<Option<Arc<Worker>>, String> {
    let id = view.borrow().id.clone();
    // Its snapshot may still fail, or wait for the same threads.
    let _ = view.wait_for(|now| now.state() != State::Parking).await;
    if !is_running(view) {
        let id = id.clone();
        let held = supervisor.ask(move |s| Ok(s.slots.get(&id).map(|slot| slot.finalisers)));
        let held = held.await.ok().flatten().unwrap_or_default();
        if !(if gives_way { held.of_files } else { held.any }) {
            return Ok(None);
        }
        if bring_back(supervisor, view, false).await.is_err() {
            bring_back(supervisor, view, true).await.map_err(|fault| {
                format!("it was parked, and its finalisers were skipped: {}", fault.message)
            })?;
        }
    }
    Ok(supervisor.ask(move |s| Ok(s.worker(&id))).await.ok().flatten())
}

fn is_running(view: &View) -> bool {
    matches!(view.borrow().state(), State::Ready | State::Busy)
}

async fn bring_back(
    supervisor: &SupervisorHandle,
    view: &mut View,
    on_cpu: bool,
) -> Result<(), Fault> {
    let id = view.borrow().id.clone();
    let waking = supervisor.ask({
        let id = id.clone();
        move |s| {
            if on_cpu {
                s.report(Event::FinishOnCpu(id.clone()));
            }
            s.wake(&id)
        }
    });
    let waking = waking.await?;
    let waits = |now: &pb::Learner| now.state() == State::Queued || now.wait.is_some();
    let is_changing = |now: &pb::Learner| matches!(now.state(), State::Starting | State::Parking);
    // One that starts with no GPU may wait for it later, as it loads its snapshot.
    while view.wait_for(|now| waits(now) || !is_changing(now)).await.is_ok_and(|now| waits(&now)) {
        if timeout(FOR_ROOM, view.wait_for(|now| !waits(now))).await.is_err() {
            break;
        }
    }
    drop(waking);
    let _ = view.wait_for(|now| !is_changing(now)).await;
    if is_running(view) {
        return Ok(());
    }
    let failure = supervisor.ask(move |s| Ok(s.resume_error(&id))).await?;
    Err(failure.unwrap_or_else(|| Fault::precondition("there was no room for it", "")))
}

/// Fails if the worker does not begin. One that dies is reported by its own task.
async fn until_done(worker: &Worker, job: &JobChannel) -> Result<(), String> {
    let killed = |why| Err(format!("{why}, so it was killed without finishing its work"));
    let mut asked = Instant::now();
    let begun = loop {
        match timeout(IN_A_CALL, job.next()).await {
            Ok(report) => break report,
            // An earlier daemon may have told it to finish.
            Err(_) if worker.is_saving() || worker.is_finishing() => asked = Instant::now(),
            Err(_) if worker.is_busy() => return killed("it was still in a call"),
            Err(_) if asked.elapsed() > TO_BEGIN => return killed("it did not answer"),
            Err(_) => {}
        }
    };
    if matches!(begun, Ok(Some(Report::Progress(_)))) {
        let _ = job.outcome().await;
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
