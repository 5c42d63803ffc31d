//! The entry point of each gRPC call, which checks the caller's rights.

use futures_util::future::try_join_all;
use gpud_proto::v1::gpud_server::Gpud;
use gpud_proto::v1::{self as pb, Cause, EventKind};
use gpud_proto::{Code, Fault, PROTOCOL, VERSION};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{BroadcastStream, WatchStream};
use tonic::{Request, Streaming};

use super::reports::WaitReports;
use super::{DRIVER_PATIENCE, Reply, ReplyStream, Service, ended, holding, reply, with_caller};
use crate::access::Right;
use crate::base::label;
use crate::ledger::Event;
use crate::supervisor::is_kept_session;

/// The oldest protocol revision that this daemon serves.
const OLDEST_PROTOCOL: u32 = 1;

#[tonic::async_trait]
impl Gpud for Service {
    async fn hello(&self, request: Request<pb::HelloRequest>) -> Reply<pb::Daemon> {
        let (caller, pb::HelloRequest { protocol, version, settings }) = with_caller(request)?;
        if let Some(settings) = settings.filter(|_| caller.is_admin) {
            self.standby.claim(&settings)?;
        }
        if protocol == 0 || (OLDEST_PROTOCOL..=PROTOCOL).contains(&protocol) {
            return reply(caller.viewer(), self.describe().await?);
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
            false => {
                "upgrade the client: run `pip install` with the path of the daemon's wheel or source"
            }
        };
        Err(Fault::precondition(message, hint).into())
    }

    async fn get_status(&self, request: Request<pb::GetStatusRequest>) -> Reply<pb::Status> {
        let caller = with_caller(request)?.0;
        let _turn = caller.peer.limits.process.one_at_a_time.lock().await;
        reply(caller.viewer(), self.status().await?)
    }

    async fn list_devices(
        &self,
        request: Request<pb::ListDevicesRequest>,
    ) -> Reply<pb::ListDevicesResponse> {
        let caller = with_caller(request)?.0;
        let _turn = caller.peer.limits.process.one_at_a_time.lock().await;
        let survey = self.context.monitor.read(None, DRIVER_PATIENCE).await?;
        reply(caller.viewer(), pb::ListDevicesResponse { devices: self.devices(&survey).await? })
    }

    async fn open_session(&self, request: Request<pb::OpenSessionRequest>) -> Reply<pb::Session> {
        let (caller, request) = with_caller(request)?;
        let viewer = caller.viewer();
        reply(viewer, self.open(request, caller).await?)
    }

    async fn close_session(
        &self,
        request: Request<pb::CloseSessionRequest>,
    ) -> Reply<pb::EndedLearners> {
        let (caller, request) = with_caller(request)?;
        let viewer = caller.viewer();
        let id = request.session;
        let close = request.finish.then(|| Event::EndSession(id.clone()));
        let is_kept = is_kept_session(&id);
        let views = self.supervisor.ask(move |supervisor| {
            if let Some(session) = supervisor.ledger.session(&id) {
                caller.check(Right::Manage, session.uid, &format!("session {id}"))?;
            }
            Ok(match request.finish {
                true => supervisor.finish_session(&id),
                false => supervisor.end_many(Event::EndSession(id.clone()), |l| l.session == id),
            })
        });
        let learners = try_join_all(views.await?.into_iter().map(ended)).await?;
        close.into_iter().for_each(|close| self.supervisor.send(close));
        if is_kept {
            self.supervisor.until_removed(None).await;
        }
        reply(viewer, pb::EndedLearners { learners })
    }

    async fn create_learner(
        &self,
        request: Request<pb::CreateLearnerRequest>,
    ) -> Reply<pb::Learner> {
        let (caller, request) = with_caller(request)?;
        let viewer = caller.viewer();
        reply(viewer, self.create(request, caller, WaitReports::default()).await?)
    }

    type StartLearnerStream = ReplyStream<pb::Learner>;

    async fn start_learner(
        &self,
        request: Request<pb::CreateLearnerRequest>,
    ) -> Reply<ReplyStream<pb::Learner>> {
        let (caller, request) = with_caller(request)?;
        let viewer = caller.viewer();
        let service = self.clone();
        let create = |reports| async move { service.create(request, caller, reports).await };
        reply(viewer, WaitReports::stream(create))
    }

    async fn warm_up(&self, request: Request<pb::CreateLearnerRequest>) -> Reply<pb::Daemon> {
        let (caller, request) = with_caller(request)?;
        self.warm(request, &caller).await?;
        reply(caller.viewer(), self.describe().await?)
    }

    async fn confirm_learner(&self, request: Request<pb::LearnerRequest>) -> Reply<pb::Learner> {
        let (caller, request) = with_caller(request)?;
        let view = self.follow(request.learner, &caller, Right::Use).await?;
        let id = view.borrow().id.clone();
        let replacing = self.confirm(id).await?;
        reply(caller.viewer(), pb::Learner { replacing, ..view.borrow().clone() })
    }

    async fn get_learner(&self, request: Request<pb::LearnerRequest>) -> Reply<pb::Learner> {
        let (caller, request) = with_caller(request)?;
        let _turn = caller.peer.limits.process.one_at_a_time.lock().await;
        let id = self.find(request.learner, &caller, Right::See).await?.id;
        let learner = match self.learners(|learner| learner.id == id).await?.pop() {
            Some(live) => live,
            None => self.find(id, &caller, Right::See).await?,
        };
        reply(caller.viewer(), learner)
    }

    async fn list_learners(
        &self,
        request: Request<pb::ListLearnersRequest>,
    ) -> Reply<pb::ListLearnersResponse> {
        let (caller, request) = with_caller(request)?;
        let _turn = caller.peer.limits.process.one_at_a_time.lock().await;
        let session = request.session;
        self.renew(session.clone(), caller.uid).await?;
        let learners = self
            .learners(|learner| session.as_ref().is_none_or(|id| *id == learner.session))
            .await?;
        reply(caller.viewer(), pb::ListLearnersResponse { learners })
    }

    async fn wait_learner(&self, request: Request<pb::LearnerRequest>) -> Reply<pb::Learner> {
        let (caller, request) = with_caller(request)?;
        let view = self.follow(request.learner, &caller, Right::See).await?;
        let _in_use = self.hold_for(&view, &caller).await?;
        reply(caller.viewer(), ended(view).await?)
    }

    type WatchLearnerStream = ReplyStream<pb::Learner>;

    async fn watch_learner(
        &self,
        request: Request<pb::LearnerRequest>,
    ) -> Reply<ReplyStream<pb::Learner>> {
        let (caller, request) = with_caller(request)?;
        let view = self.follow(request.learner, &caller, Right::See).await?;
        let in_use = self.hold_for(&view, &caller).await?;
        let changes = Box::pin(WatchStream::new(view).map(Ok));
        reply(caller.viewer(), holding((in_use, caller.place.clone()), changes))
    }

    async fn destroy_learner(&self, request: Request<pb::LearnerRequest>) -> Reply<pb::Learner> {
        let (caller, request) = with_caller(request)?;
        let viewer = caller.viewer();
        let uid = caller.uid;
        let view = self.supervisor.ask(move |supervisor| {
            let view = supervisor.watch(&request.learner, &caller, Right::Manage)?;
            let (id, owner) = (view.borrow().id.clone(), view.borrow().uid);
            if owner != uid && request.learner != id {
                // Names are each user's own, so this one may match another's by chance.
                let (name, user) = (
                    label(request.learner),
                    supervisor.ledger.terms(&id).map(|terms| terms.user.as_str()),
                );
                let message = format!(
                    "you have no learner named {name:?}; {id} has that name, and is {}'s",
                    user.unwrap_or_default()
                );
                let hint =
                    format!("to destroy another user's learner, give its id: `gpud destroy {id}`");
                return Err(Fault::precondition(message, hint));
            }
            let end = pb::End::new(
                Cause::Destroyed,
                caller.describe_action("destroyed", owner, request.reason),
            );
            let end = pb::End { by_uid: Some(uid), ..end };
            supervisor.dismiss(&id);
            supervisor.report(match request.finish {
                true => Event::Finish { id, end },
                false => Event::End { id, end },
            });
            Ok(view)
        });
        let learner = ended(view.await?).await?;
        if learner.kept || is_kept_session(&learner.session) {
            self.supervisor.until_removed(Some(&learner.id)).await;
        }
        reply(viewer, learner)
    }

    async fn park_learner(&self, request: Request<pb::ParkRequest>) -> Reply<pb::Learner> {
        let (caller, request) = with_caller(request)?;
        let viewer = caller.viewer();
        reply(viewer, self.park(request, caller).await?)
    }

    type ResumeLearnerStream = ReplyStream<pb::Learner>;

    async fn resume_learner(
        &self,
        request: Request<pb::LearnerRequest>,
    ) -> Reply<ReplyStream<pb::Learner>> {
        let (caller, request) = with_caller(request)?;
        let viewer = caller.viewer();
        let view = self.follow(request.learner, &caller, Right::Use).await?;
        let (service, in_use) = (self.clone(), self.hold_for(&view, &caller).await?);
        let resume = |reports| async move {
            let _held = (in_use, caller);
            service.awake(&view, &reports).await
        };
        reply(viewer, WaitReports::stream(resume))
    }

    async fn checkpoint_learner(
        &self,
        request: Request<pb::CheckpointRequest>,
    ) -> Reply<pb::Checkpoint> {
        let (caller, request) = with_caller(request)?;
        reply(caller.viewer(), self.checkpoint(request, &caller).await?)
    }

    async fn acknowledge_crash(&self, request: Request<pb::LearnerRequest>) -> Reply<pb::Learner> {
        let (caller, request) = with_caller(request)?;
        let view = self.follow(request.learner, &caller, Right::Use).await?;
        let id = view.borrow().id.clone();
        self.supervisor.tell(move |supervisor| supervisor.acknowledge(&id));
        self.supervisor.until_recorded(|_| {}).await?;
        reply(caller.viewer(), view.borrow().clone())
    }

    async fn report_memory(&self, request: Request<pb::MemoryRequest>) -> Reply<pb::MemoryReport> {
        let (caller, request) = with_caller(request)?;
        reply(caller.viewer(), self.memory(request, &caller).await?)
    }

    type TrainStream = ReplyStream<pb::Progress>;

    async fn train(&self, request: Request<pb::TrainRequest>) -> Reply<Self::TrainStream> {
        let (caller, request) = with_caller(request)?;
        let place = caller.peer.limits.process.stream()?;
        reply(caller.viewer(), holding(place, self.train_model(request, &caller).await?))
    }

    async fn evaluate(&self, request: Request<pb::EvaluateRequest>) -> Reply<pb::Metrics> {
        let (caller, request) = with_caller(request)?;
        reply(caller.viewer(), self.evaluate_model(request, &caller).await?)
    }

    async fn predict(&self, request: Request<pb::PredictRequest>) -> Reply<pb::Handle> {
        let (caller, request) = with_caller(request)?;
        reply(caller.viewer(), self.predict_with_model(request, &caller).await?)
    }

    async fn export(&self, request: Request<pb::ExportRequest>) -> Reply<pb::Handle> {
        let (caller, request) = with_caller(request)?;
        reply(caller.viewer(), self.export_model(request, &caller).await?)
    }

    type ReadLogsStream = ReplyStream<pb::Output>;

    async fn read_logs(
        &self,
        request: Request<pb::ReadLogsRequest>,
    ) -> Reply<Self::ReadLogsStream> {
        let (caller, request) = with_caller(request)?;
        let place = caller.peer.limits.process.stream()?;
        reply(caller.viewer(), holding(place, self.logs(request, &caller).await?))
    }

    type WaitWorkStream = ReplyStream<pb::WorkUpdate>;

    async fn wait_work(
        &self,
        request: Request<pb::WaitWorkRequest>,
    ) -> Reply<Self::WaitWorkStream> {
        let (caller, request) = with_caller(request)?;
        let place = caller.peer.limits.process.stream()?;
        reply(caller.viewer(), holding(place, self.wait_for_work(request, caller).await?))
    }

    async fn cancel_work(&self, request: Request<pb::LearnerRequest>) -> Reply<pb::Learner> {
        let (caller, request) = with_caller(request)?;
        reply(caller.viewer(), self.cancel_submitted(request.learner, &caller).await?)
    }

    async fn upload_handle(
        &self,
        request: Request<Streaming<pb::UploadRequest>>,
    ) -> Reply<pb::Handle> {
        let (caller, request) = with_caller(request)?;
        reply(caller.viewer(), self.upload(request, caller.uid).await?)
    }

    type DownloadHandleStream = ReplyStream<pb::Chunk>;

    async fn download_handle(
        &self,
        request: Request<pb::HandleRequest>,
    ) -> Reply<Self::DownloadHandleStream> {
        let (caller, request) = with_caller(request)?;
        let viewer = caller.viewer();
        let place = caller.peer.limits.process.stream()?;
        reply(viewer, holding(place, self.download(request.handle, caller).await?))
    }

    async fn get_handle(&self, request: Request<pb::HandleRequest>) -> Reply<pb::Handle> {
        let (caller, request) = with_caller(request)?;
        let viewer = caller.viewer();
        let handle = self
            .supervisor
            .ask(move |s| Ok(s.open_handle(&request.handle, &caller, Right::See)?.0));
        reply(viewer, handle.await?)
    }

    async fn list_handles(
        &self,
        request: Request<pb::ListHandlesRequest>,
    ) -> Reply<pb::ListHandlesResponse> {
        let (caller, request) = with_caller(request)?;
        let _turn = caller.peer.limits.process.one_at_a_time.lock().await;
        let session = request.session;
        self.renew(session.clone(), caller.uid).await?;
        let wanted =
            move |handle: &&pb::Handle| session.as_ref().is_none_or(|id| *id == handle.session);
        let handles = self
            .supervisor
            .ask(|s| Ok(s.ledger.handles().filter(wanted).cloned().collect()))
            .await?;
        reply(caller.viewer(), pb::ListHandlesResponse { handles })
    }

    async fn release_handle(
        &self,
        request: Request<pb::ReleaseHandleRequest>,
    ) -> Reply<pb::ReleaseHandleResponse> {
        let (caller, request) = with_caller(request)?;
        let viewer = caller.viewer();
        let id = request.handle.clone();
        let released = self.supervisor.ask(move |supervisor| {
            match supervisor.open_handle(&request.handle, &caller, Right::Manage).map(drop) {
                Err(fault) if fault.code() == Code::NotFound => {
                    supervisor.dismiss_handle(&request.handle, &caller)
                }
                found => found
                    .and_then(|()| supervisor.apply(Event::ReleaseHandle(request.handle)))
                    .map(|()| true),
            }
        });
        let released = released.await?;
        self.supervisor.until_removed(Some(&id)).await;
        reply(viewer, pb::ReleaseHandleResponse { released })
    }

    type WatchEventsStream = ReplyStream<pb::Event>;

    async fn watch_events(
        &self,
        request: Request<pb::WatchEventsRequest>,
    ) -> Reply<Self::WatchEventsStream> {
        let caller = with_caller(request)?.0;
        let place = caller.peer.limits.process.stream()?;
        let events = self.supervisor.ask(|supervisor| Ok(supervisor.subscribe())).await?;
        let first = pb::Event {
            kind: EventKind::Watching.into(),
            time: crate::base::now(),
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
        reply(caller.viewer(), holding(place, Box::pin(tokio_stream::once(Ok(first)).chain(rest))))
    }

    async fn get_usage(&self, request: Request<pb::UsageRequest>) -> Reply<pb::Usage> {
        let (caller, request) = with_caller(request)?;
        let _turn = caller.peer.limits.process.one_at_a_time.lock().await;
        reply(caller.viewer(), self.usage.report(request).await?)
    }

    async fn drain(&self, request: Request<pb::DrainRequest>) -> Reply<pb::Daemon> {
        let (caller, request) = with_caller(request)?;
        caller.check_admin("stop or restart admission")?;
        let given = request.reason.filter(|reason| !reason.trim().is_empty());
        let reason = request.drain.then(|| label(given.unwrap_or("maintenance".into())));
        let before = self.supervisor.ask(move |supervisor| {
            let before = supervisor.ledger.drain_reason().cloned();
            supervisor.drain(reason, Some(caller.uid)).map(|()| before)
        });
        let before = before.await?;
        self.supervisor.until_recorded(|supervisor| drop(supervisor.drain(before, None))).await?;
        reply(caller.viewer(), self.describe().await?)
    }

    async fn stop(&self, request: Request<pb::StopRequest>) -> Reply<pb::EndedLearners> {
        let (caller, request) = with_caller(request)?;
        caller.check_admin("stop the daemon")?;
        let stopped = self.stopped.clone();
        let views = self.supervisor.ask(move |supervisor| {
            if !request.force {
                supervisor.ledger.check_stop()?;
            }
            // Here, so that the daemon exits even if this caller hangs up.
            stopped.notify_one();
            supervisor.dismiss_all(request.force);
            Ok(supervisor.end_many(Event::Stop, |_| true))
        });
        let learners = try_join_all(views.await?.into_iter().map(ended)).await?;
        reply(caller.viewer(), pb::EndedLearners { learners })
    }
}
