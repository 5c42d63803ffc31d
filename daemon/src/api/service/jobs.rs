//! Hands a worker one job with the handles that it names, and hears how the job goes.
//!
//! Each job has a channel of its own, so dropping a [`Job`] cancels that job and no other.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use gpud_proto::v1::{self as pb, Cause, State};
use gpud_proto::{Code, Fault};
use gpud_wire::messages::ToWorker;
use serde::Serialize;
use tokio::sync::watch;

use super::handles::Heavy;
use super::reports::Reports;
use super::{Service, until};
use crate::access::{Caller, Right};
use crate::supervisor::{InUse, Remote};
use crate::workers::orders::{JobChannel, Report, garbled};

/// A job that has not been sent yet. Its handles stay readable even if they are released.
pub struct Order {
    message: ToWorker,
    memfds: Heavy<Vec<Arc<OwnedFd>>>,
    in_use: Vec<InUse>,
}

pub struct Job {
    channel: JobChannel,
    view: watch::Receiver<pb::Learner>,
    supervisor: Remote,
    _in_use: Vec<InUse>,
}

impl Service {
    pub(super) async fn order(
        &self,
        kind: &str,
        request: &impl Serialize,
        ids: Vec<String>,
        caller: &Caller,
    ) -> Result<Order, Fault> {
        let (kind, request, caller) = (kind.into(), serde_json::json!(request), caller.clone());
        let order = self.supervisor.ask(move |supervisor| {
            let (mut handles, mut memfds, mut in_use) = (Vec::new(), Vec::new(), Vec::new());
            for id in ids {
                let (handle, memfd) = supervisor.open_handle(&id, &caller, Right::Use)?;
                in_use.extend(supervisor.use_session(&handle.session));
                handles.push((handle.id, handle.label));
                memfds.push(memfd);
            }
            let message = ToWorker::Job { kind, request, handles };
            Ok(Order { message, memfds: Heavy::new(memfds), in_use })
        });
        order.await
    }

    /// Brings the learner back first if it is parked.
    pub(super) async fn start(
        &self,
        learner: String,
        order: Order,
        caller: &Caller,
    ) -> Result<Job, Fault> {
        let Order { message, memfds, mut in_use } = order;
        let view = self.follow(learner, caller, Right::Use).await?;
        let session = view.borrow().session.clone();
        in_use.extend(self.hold(Some(session)).await?);
        let order = Arc::new((message, memfds));
        loop {
            if self.awake(&view, &Reports::default()).await?.end.is_some() {
                return Err(why_ended(view, Code::FailedPrecondition).await);
            }
            let (order, now) = (order.clone(), view.clone());
            // In one errand with the look at its state, so that no parking comes between.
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
                let handles: Vec<_> = order.1.get().iter().map(AsFd::as_fd).collect();
                worker.order(&order.0, &handles).map(Some)
            });
            if let Some(channel) = sent.await? {
                return Ok(Job {
                    channel,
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
            report => drop(report?),
        }
        // A worker that lives on has dropped an order that it does not know.
        let ending = until(self.view.clone(), |learner| learner.end.is_some());
        match tokio::time::timeout(std::time::Duration::from_secs(30), ending).await {
            Ok(_) => Err(why_ended(self.view.clone(), Code::Aborted).await),
            Err(_) => Err(garbled("it hung up")),
        }
    }

    /// The worker has named its own largest holders, and cannot see the others on its devices.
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

/// Waits for the learner to end, and says why it did.
async fn why_ended(view: watch::Receiver<pb::Learner>, code: Code) -> Fault {
    let end = match super::ended(view).await {
        Ok(learner) => learner.end.unwrap_or_default(),
        Err(fault) => return fault,
    };
    let tail = if end.cause() == Cause::Died { end.stderr_tail.as_str() } else { "" };
    let message = format!("the learner has ended: {}\n{tail}", end.message);
    Fault::new(code, message.trim_end(), "create a new learner; handles are not affected")
}
