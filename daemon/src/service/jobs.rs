//! Hands a worker one job with the handles that it names, and hears how the job goes.
//!
//! Each job has a channel of its own, so dropping a [`Job`] cancels that job and no other.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use gpud_proto::v1::{self as pb, Cause};
use gpud_proto::{Code, Fault};
use gpud_wire::AsyncChannel;
use gpud_wire::messages::{FromJob, ToWorker};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::handles::Heavy;
use super::{Service, until};
use crate::supervisor::InUse;

/// A job that has not been sent yet. Its handles stay readable even if they are released.
pub struct Order {
    message: ToWorker,
    memfds: Heavy<Vec<Arc<OwnedFd>>>,
    in_use: Vec<InUse>,
}

pub struct Job {
    channel: AsyncChannel,
    view: watch::Receiver<pb::Learner>,
    _in_use: Vec<InUse>,
}

pub enum Report {
    Progress(Vec<pb::Progress>),
    Done(serde_json::Value, Option<OwnedFd>),
}

impl Service {
    pub(super) async fn order(
        &self,
        kind: &str,
        request: &impl Serialize,
        ids: Vec<String>,
    ) -> Result<Order, Fault> {
        let (kind, request) = (kind.into(), serde_json::json!(request));
        let order = self.supervisor.ask(move |supervisor| {
            let (mut handles, mut memfds, mut in_use) = (Vec::new(), Vec::new(), Vec::new());
            for id in ids {
                let (handle, memfd) = supervisor.open_handle(&id)?;
                in_use.extend(supervisor.use_session(&handle.session));
                handles.push((handle.id, handle.label));
                memfds.push(memfd);
            }
            let message = ToWorker::Job { kind, request, handles };
            Ok(Order { message, memfds: Heavy::new(memfds), in_use })
        });
        order.await
    }

    pub(super) async fn start(&self, learner: String, order: Order) -> Result<Job, Fault> {
        let Order { message, memfds, mut in_use } = order;
        let view = self.supervisor.ask(move |supervisor| supervisor.watch(&learner)).await?;
        let started = |learner: &pb::Learner| learner.pid.is_some() || learner.end.is_some();
        let learner = until(view.clone(), started).await?;
        in_use.extend(self.hold(Some(learner.session.clone())).await?);
        let id = learner.id.clone();
        let worker = self.supervisor.ask(move |supervisor| Ok(supervisor.worker(&id))).await?;
        let Some(worker) = worker.filter(|_| learner.end.is_none()) else {
            return Err(why_ended(view, Code::FailedPrecondition).await);
        };
        if worker.activity.is_none() {
            let message = "this learner runs a command, so it has no model";
            return Err(Fault::precondition(message, "create a learner from a model"));
        }
        let (channel, theirs) =
            AsyncChannel::pair().map_err(|error| Fault::system("start a job", error))?;
        let handles = memfds.get().iter().map(AsFd::as_fd);
        let fds: Vec<_> = [theirs.as_fd()].into_iter().chain(handles).collect();
        match worker.tree.to_worker.send(&message, &fds).await {
            Ok(()) => Ok(Job { channel, view, _in_use: in_use }),
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {
                Err(why_ended(view, Code::Aborted).await)
            }
            Err(error) => Err(Fault::system("start a job", error)),
        }
    }
}

impl Job {
    pub async fn next(&self) -> Result<Report, Fault> {
        let received = tokio::select! {
            biased;
            received = self.channel.recv() => received,
            // A forked child of a dead worker may hold the channel open.
            fault = why_ended(self.view.clone(), Code::Aborted) => return Err(fault),
        };
        match received.map_err(garbled)? {
            Some((FromJob::Progress { steps }, _)) => Ok(Report::Progress(parse(steps)?)),
            Some((FromJob::Done { result }, mut fds)) => Ok(Report::Done(result, fds.pop())),
            Some((FromJob::Failed { fault }, _)) => Err(parse(fault)?),
            None => {
                // A worker that lives on has dropped an order that it does not know.
                let ending = until(self.view.clone(), |learner| learner.end.is_some());
                match tokio::time::timeout(std::time::Duration::from_secs(30), ending).await {
                    Ok(_) => Err(why_ended(self.view.clone(), Code::Aborted).await),
                    Err(_) => Err(garbled("it hung up")),
                }
            }
        }
    }

    pub async fn finish(self) -> Result<(serde_json::Value, Option<OwnedFd>), Fault> {
        loop {
            if let Report::Done(result, memfd) = self.next().await? {
                return Ok((result, memfd));
            }
        }
    }
}

pub fn parse<T: DeserializeOwned>(value: serde_json::Value) -> Result<T, Fault> {
    serde_json::from_value(value).map_err(garbled)
}

fn garbled(error: impl std::fmt::Display) -> Fault {
    let hint = "install the daemon's release of gpud for the learner's interpreter";
    Fault::new(Code::Internal, format!("cannot understand the worker: {error}"), hint)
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
