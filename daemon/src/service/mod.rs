//! `gpud.v1.Gpud`: turns calls into errands for the supervisor, and waits for their results.

mod create;
mod sessions;

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use gpud_proto::v1::gpud_server::Gpud;
use gpud_proto::v1::{self as pb, Cause, EventKind};
use gpud_proto::{Code, Fault, PROTOCOL, VERSION};
use tokio::sync::{Notify, watch};
use tokio_stream::wrappers::BroadcastStream;
use tokio_stream::{Stream, StreamExt};
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Response, Status};

use crate::devices::{Survey, report};
use crate::ledger::Event;
use crate::supervisor::Remote;
use crate::workers::Context;

/// The oldest protocol revision that this daemon serves.
const OLDEST_PROTOCOL: u32 = 1;
/// How long a question waits for the driver before it is answered without it.
const DRIVER_PATIENCE: Duration = Duration::from_secs(5);

type Reply<T> = Result<Response<T>, Status>;

pub struct Service {
    pub daemon: pb::Daemon,
    pub context: Arc<Context>,
    pub supervisor: Remote,
    pub stopped: Arc<Notify>,
}

/// The peer of a call, which the interceptor has authorised.
#[derive(Clone, Copy)]
struct Caller {
    uid: u32,
    pid: Option<u32>,
}

fn caller<T>(request: &Request<T>) -> Result<Caller, Fault> {
    let credentials = request.extensions().get::<UdsConnectInfo>().and_then(|info| info.peer_cred);
    let credentials = credentials
        .ok_or_else(|| Fault::new(Code::Unauthenticated, "the caller is unknown", ""))?;
    // The kernel reports 0 for a process in a pid namespace that we cannot see.
    Ok(Caller {
        uid: credentials.uid(),
        pid: credentials.pid().filter(|&pid| pid > 0).map(|pid| pid as u32),
    })
}

pub fn intercept(request: Request<()>) -> Result<Request<()>, Status> {
    crate::listener::authorise(caller(&request)?.uid)?;
    Ok(request)
}

/// Shortens text that is only for display.
pub fn label(text: String) -> String {
    text.chars().take(200).collect()
}

async fn until(
    mut view: watch::Receiver<pb::Learner>,
    reached: impl Fn(&pb::Learner) -> bool,
) -> Result<pb::Learner, Fault> {
    let learner = view.wait_for(|learner| reached(learner)).await;
    learner.map(|learner| learner.clone()).map_err(|_| Fault::unavailable("the daemon is stopping"))
}

async fn ended(view: watch::Receiver<pb::Learner>) -> Result<pb::Learner, Fault> {
    until(view, |learner| learner.receipt.is_some()).await
}

/// Destroys every learner and waits for the receipts.
pub async fn stop(supervisor: &Remote) -> Result<Vec<pb::Learner>, Fault> {
    let views = supervisor.ask(|supervisor| Ok(supervisor.end_many(Event::Stop, |_| true))).await?;
    try_join_all(views.into_iter().map(ended)).await
}

impl Service {
    async fn devices(&self, survey: &Survey) -> Result<Vec<pb::Device>, Fault> {
        let survey = survey.clone();
        let devices = self.supervisor.ask(move |supervisor| {
            let workers = supervisor.sight().into_iter().filter_map(|(_, worker)| worker);
            let mut devices =
                report::devices(&survey, &workers.map(|worker| worker.tree.keeper_pid()).collect());
            for device in &mut devices {
                device.unreclaimed_bytes = supervisor.ledger.unreclaimed(&device.id);
            }
            Ok(devices)
        });
        devices.await
    }

    async fn learners(
        &self,
        wanted: impl Fn(&pb::Learner) -> bool,
    ) -> Result<Vec<pb::Learner>, Fault> {
        let asked = Instant::now();
        let mut sightings = self.supervisor.ask(|supervisor| Ok(supervisor.sight())).await?;
        sightings.retain(|(learner, _)| wanted(learner));
        self.context.refresh(&sightings, DRIVER_PATIENCE).await;
        Ok(self.context.measure(sightings, asked).await)
    }

    async fn find(&self, wanted: String) -> Result<pb::Learner, Fault> {
        self.supervisor.ask(move |supervisor| supervisor.ledger.find(&wanted)).await
    }
}

#[tonic::async_trait]
impl Gpud for Service {
    async fn hello(&self, request: Request<pb::HelloRequest>) -> Reply<pb::Daemon> {
        let pb::HelloRequest { protocol, version } = request.into_inner();
        if protocol == 0 || (OLDEST_PROTOCOL..=PROTOCOL).contains(&protocol) {
            return Ok(Response::new(self.daemon.clone()));
        }
        let message = format!(
            "this client (gpud {}, protocol {protocol}) and the daemon on {} (gpud {VERSION}, protocol {PROTOCOL}) are incompatible",
            label(version),
            self.daemon.socket,
        );
        let hint = match protocol > PROTOCOL {
            true => {
                "run `gpud stop` once its learners are finished; a current daemon then starts by itself"
            }
            false => "upgrade the client: `pip install --upgrade gpud`",
        };
        Err(Fault::precondition(message, hint).into())
    }

    async fn get_status(&self, _: Request<pb::GetStatusRequest>) -> Reply<pb::Status> {
        let asked = Instant::now();
        let survey = self.context.monitor.read(None, DRIVER_PATIENCE).await;
        let driver_error = survey.as_ref().err().map(|fault| format!("{fault}; {}", fault.hint));
        let survey = survey.unwrap_or_else(|fault| {
            // The GPUs are still there, but their last figures are no longer true.
            let mut known = Survey::clone(&self.context.monitor.latest());
            known.gpus.iter_mut().for_each(|gpu| gpu.reading = Err(fault.message.clone()));
            Arc::new(known)
        });
        let (sightings, handles, sessions) = (self.supervisor)
            .ask(|s| {
                Ok((
                    s.sight(),
                    s.ledger.handles().cloned().collect(),
                    s.ledger.sessions().cloned().collect(),
                ))
            })
            .await?;
        Ok(Response::new(pb::Status {
            daemon: Some(self.daemon.clone()),
            driver_version: survey.driver_version.clone(),
            driver_error,
            devices: self.devices(&survey).await?,
            learners: self.context.measure(sightings, asked).await,
            handles,
            sessions,
        }))
    }

    async fn list_devices(
        &self,
        _: Request<pb::ListDevicesRequest>,
    ) -> Reply<pb::ListDevicesResponse> {
        let survey = self.context.monitor.read(None, DRIVER_PATIENCE).await?;
        Ok(Response::new(pb::ListDevicesResponse { devices: self.devices(&survey).await? }))
    }

    async fn open_session(&self, request: Request<pb::OpenSessionRequest>) -> Reply<pb::Session> {
        let caller = caller(&request)?;
        Ok(Response::new(self.open(request.into_inner(), caller).await?))
    }

    async fn close_session(
        &self,
        request: Request<pb::CloseSessionRequest>,
    ) -> Reply<pb::EndedLearners> {
        let id = request.into_inner().session;
        let views = self.supervisor.ask(move |supervisor| {
            Ok(supervisor.end_many(Event::EndSession(id.clone()), |learner| learner.session == id))
        });
        let learners = try_join_all(views.await?.into_iter().map(ended)).await?;
        Ok(Response::new(pb::EndedLearners { learners }))
    }

    async fn create_learner(
        &self,
        request: Request<pb::CreateLearnerRequest>,
    ) -> Reply<pb::Learner> {
        let uid = caller(&request)?.uid;
        Ok(Response::new(self.create(request.into_inner(), uid).await?))
    }

    async fn get_learner(&self, request: Request<pb::LearnerRequest>) -> Reply<pb::Learner> {
        let id = self.find(request.into_inner().learner).await?.id;
        match self.learners(|learner| learner.id == id).await?.pop() {
            Some(live) => Ok(Response::new(live)),
            None => Ok(Response::new(self.find(id).await?)),
        }
    }

    async fn list_learners(
        &self,
        request: Request<pb::ListLearnersRequest>,
    ) -> Reply<pb::ListLearnersResponse> {
        let session = request.into_inner().session;
        let learners = self
            .learners(|learner| session.as_ref().is_none_or(|id| *id == learner.session))
            .await?;
        Ok(Response::new(pb::ListLearnersResponse { learners }))
    }

    async fn wait_learner(&self, request: Request<pb::LearnerRequest>) -> Reply<pb::Learner> {
        let view = self
            .supervisor
            .ask(move |supervisor| supervisor.watch(&request.get_ref().learner))
            .await?;
        Ok(Response::new(ended(view).await?))
    }

    async fn destroy_learner(&self, request: Request<pb::LearnerRequest>) -> Reply<pb::Learner> {
        let view = self.supervisor.ask(move |supervisor| {
            let view = supervisor.watch(&request.get_ref().learner)?;
            let id = view.borrow().id.clone();
            supervisor
                .report(Event::End { id, end: pb::End::new(Cause::Destroyed, "it was destroyed") });
            Ok(view)
        });
        Ok(Response::new(ended(view.await?).await?))
    }

    async fn list_handles(
        &self,
        request: Request<pb::ListHandlesRequest>,
    ) -> Reply<pb::ListHandlesResponse> {
        let session = request.into_inner().session;
        let wanted =
            move |handle: &&pb::Handle| session.as_ref().is_none_or(|id| *id == handle.session);
        let handles = self
            .supervisor
            .ask(|s| Ok(s.ledger.handles().filter(wanted).cloned().collect()))
            .await?;
        Ok(Response::new(pb::ListHandlesResponse { handles }))
    }

    async fn release_handle(
        &self,
        request: Request<pb::ReleaseHandleRequest>,
    ) -> Reply<pb::ReleaseHandleResponse> {
        let id = request.into_inner().handle;
        let released = self.supervisor.ask(|supervisor| {
            let existed = supervisor.ledger.handle(&id).is_some();
            supervisor.report(Event::ReleaseHandle(id));
            Ok(existed)
        });
        Ok(Response::new(pb::ReleaseHandleResponse { released: released.await? }))
    }

    type WatchEventsStream = Pin<Box<dyn Stream<Item = Result<pb::Event, Status>> + Send>>;

    async fn watch_events(
        &self,
        _: Request<pb::WatchEventsRequest>,
    ) -> Reply<Self::WatchEventsStream> {
        let events = self.supervisor.ask(|supervisor| Ok(supervisor.subscribe())).await?;
        let first = pb::Event {
            kind: EventKind::Watching.into(),
            time: crate::now(),
            ..Default::default()
        };
        let lost = |_| {
            Fault::new(
                Code::DataLoss,
                "events were lost: the reader fell behind",
                "read the status, then watch again",
            )
        };
        let rest = BroadcastStream::new(events).map(move |event| Ok(event.map_err(lost)?));
        Ok(Response::new(Box::pin(tokio_stream::once(Ok(first)).chain(rest))))
    }

    async fn stop(&self, _: Request<pb::StopRequest>) -> Reply<pb::EndedLearners> {
        let views =
            self.supervisor.ask(|supervisor| Ok(supervisor.end_many(Event::Stop, |_| true)));
        // The errand is queued first, and the daemon exits even if this caller hangs up.
        let (views, ()) = tokio::join!(biased; views, async { self.stopped.notify_one() });
        let learners = try_join_all(views?.into_iter().map(ended)).await?;
        Ok(Response::new(pb::EndedLearners { learners }))
    }
}
