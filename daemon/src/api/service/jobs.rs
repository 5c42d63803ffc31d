//! Runs one job in a learner's worker, with the handles that the job names.
//!
//! Each job has a channel of its own, so dropping a [`Job`] cancels that job and no other. A
//! request with `detach` is submitted work, and goes on.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use gpud_proto::v1::{self as pb, Cause, State};
use gpud_proto::{Code, Fault};
use gpud_wire::messages::ToWorker;
use serde::Serialize;
use tokio::sync::watch;

use super::handles::DropInBackground;
use super::reports::WaitReports;
use super::{Service, recovery, until};
use crate::access::{Caller, Right};
use crate::supervisor::{InUse, SupervisorHandle};
use crate::workers::board::monotonic_ns;
use crate::workers::jobs::{JobChannel, Report, bad_reply};

/// Ends the kind of a job whose request has fields that the first release lacks.
pub(super) const RECIPES: &str = " with recipes";

/// A job that has not been sent yet. Its handles stay readable even if they are released.
pub struct PreparedJob {
    message: ToWorker,
    memfds: DropInBackground<Vec<Arc<OwnedFd>>>,
    in_use: Vec<InUse>,
    /// Whether it goes on when its channel closes.
    is_detached: bool,
}

pub struct Job {
    channel: JobChannel,
    view: watch::Receiver<pb::Learner>,
    /// How often the learner had crashed when the job was sent.
    crashes: u32,
    supervisor: SupervisorHandle,
    _in_use: Vec<InUse>,
}

impl Service {
    pub(super) async fn prepare_job(
        &self,
        kind: &str,
        request: &impl Serialize,
        ids: Vec<String>,
        caller: &Caller,
    ) -> Result<PreparedJob, Fault> {
        let (kind, mut request, caller) = (kind.into(), serde_json::json!(request), caller.clone());
        let is_detached = request["detach"] == true;
        if is_detached {
            request["submitted"] = monotonic_ns().into();
        }
        for id in &ids {
            self.supervisor.use_handle(id.clone(), caller.clone()).await?;
        }
        let prepared = self.supervisor.ask(move |supervisor| {
            let (mut handles, mut memfds, mut in_use) = (Vec::new(), Vec::new(), Vec::new());
            for id in ids {
                let (handle, memfd) = supervisor.open_handle(&id, &caller, Right::Use)?;
                in_use.extend(supervisor.use_session(&handle.session));
                handles.push((handle.id, handle.label));
                memfds.push(memfd);
            }
            let message = ToWorker::Job { kind, request, handles };
            Ok(PreparedJob { message, memfds: DropInBackground::new(memfds), in_use, is_detached })
        });
        prepared.await
    }

    /// Brings the learner back first if it is parked.
    pub(super) async fn start(
        &self,
        learner: String,
        prepared: PreparedJob,
        caller: &Caller,
    ) -> Result<Job, Fault> {
        let PreparedJob { message, memfds, mut in_use, is_detached } = prepared;
        let view = self.follow(learner, caller, Right::Use).await?;
        let session = view.borrow().session.clone();
        in_use.extend(self.hold(Some(session)).await?);
        let prepared = Arc::new((message, memfds));
        loop {
            if self.awake(&view, &WaitReports::default()).await?.end.is_some() {
                return Err(why_ended(view, Code::FailedPrecondition).await);
            }
            let (prepared, now) = (prepared.clone(), view.clone());
            // Check the state and send the job in one action, so that no parking can come between.
            let sent = self.supervisor.ask(move |supervisor| {
                let learner = now.borrow();
                let is_awake = matches!(learner.state(), State::Ready | State::Busy);
                let Some(worker) = supervisor.worker(&learner.id).filter(|_| is_awake) else {
                    return Ok(None);
                };
                if worker.activity.is_none() {
                    let message = "this learner runs a command, so it has no model";
                    return Err(Fault::precondition(message, "create a learner from a model"));
                }
                if is_detached && worker.board().is_none() {
                    return Err(of_an_older_release());
                }
                let handles: Vec<_> = prepared.1.get().iter().map(AsFd::as_fd).collect();
                worker
                    .send_job(&prepared.0, &handles)
                    .map(|job| Some((job, recovery::crashes(&learner))))
            });
            if let Some((channel, crashes)) = sent.await? {
                return Ok(Job {
                    channel,
                    crashes,
                    view,
                    supervisor: self.supervisor.clone(),
                    _in_use: in_use,
                });
            }
        }
    }
}

impl Job {
    pub async fn next(&self) -> Result<Report, Fault> {
        let crash = || recovery::next_crash(&self.supervisor, self.view.clone(), self.crashes);
        let report = tokio::select! {
            biased;
            report = self.next_while_alive() => report,
            fault = crash() => return Err(fault),
        };
        let recovers = self.view.borrow().recovery.iter().any(|r| r.snapshot_time.is_some());
        match report {
            // Its CUDA context is ruined, and the crash follows.
            Err(fault) if fault.code() == Code::Aborted && recovers => tokio::select! {
                fault = crash() => Err(fault),
                fault = why_ended(self.view.clone(), Code::Aborted) => Err(fault),
            },
            report => report,
        }
    }

    async fn next_while_alive(&self) -> Result<Report, Fault> {
        let report = tokio::select! {
            biased;
            report = self.channel.next() => report,
            // A forked child of a dead worker may hold the channel open.
            fault = why_ended(self.view.clone(), Code::Aborted) => return Err(fault),
        };
        match report {
            Ok(Some(report)) => return Ok(report),
            Err(fault) if fault.code() == Code::ResourceExhausted => {
                return Err(self.with_neighbours(fault).await);
            }
            Err(fault) if is_refusal_of_recipes(&fault) => return Err(of_an_older_release()),
            report => drop(report?),
        }
        // The channel has closed. Either the worker is dying, or it does not know this kind of job.
        let ending = until(self.view.clone(), |learner| learner.end.is_some());
        match tokio::time::timeout(std::time::Duration::from_secs(30), ending).await {
            Ok(_) => Err(why_ended(self.view.clone(), Code::Aborted).await),
            Err(_) => Err(bad_reply("it hung up")),
        }
    }

    /// Adds to an out-of-memory fault who else is on the learner's devices, which the worker cannot
    /// see.
    async fn with_neighbours(&self, mut fault: Fault) -> Fault {
        let pb::Learner { id, devices, .. } = self.view.borrow().clone();
        let lines = self.supervisor.ask(move |supervisor| {
            let line = |device: &pb::Assignment| {
                let others = supervisor.ledger.describe_holders(&device.id, &id).join(", ");
                (!others.is_empty()).then(|| format!("\nalso on {}: {others}", device.name))
            };
            Ok(devices.iter().filter_map(line).collect::<String>())
        });
        fault.message += &lines.await.unwrap_or_default();
        fault
    }

    pub async fn finish(self) -> Result<(serde_json::Value, Option<OwnedFd>), Fault> {
        loop {
            if let Report::Done(result, memfd) = self.next().await? {
                return Ok((result, memfd));
            }
        }
    }
}

/// Whether a worker of the first release has refused a call for its [`RECIPES`]. For a new learner,
/// the worker's own hint is right.
fn is_refusal_of_recipes(fault: &Fault) -> bool {
    let job = fault.message.strip_prefix("this worker does not know the job ");
    job.and_then(|job| job.strip_suffix(RECIPES)).is_some_and(|kind| kind != "build")
}

pub(super) fn of_an_older_release() -> Fault {
    Fault::precondition(
        "this learner's worker runs an older release of gpud, which cannot do this",
        "`gpud park` it, and its next use brings it back with the installed release",
    )
}

/// Waits for the learner to end, and says why it did.
pub(super) async fn why_ended(view: watch::Receiver<pb::Learner>, code: Code) -> Fault {
    let end = match super::ended(view).await {
        Ok(learner) => learner.end.unwrap_or_default(),
        Err(fault) => return fault,
    };
    let tail = if end.cause() == Cause::Died { end.stderr_tail.as_str() } else { "" };
    let message = format!("the learner has ended: {}\n{tail}", end.message);
    Fault::new(code, message.trim_end(), "create a new learner; handles are not affected")
}
