//! The gRPC service `gpud.v1.Gpud`. It hands each call to the supervisor, and waits for the result.

mod calls;
mod checkpoints;
mod copies;
mod create;
mod handles;
mod jobs;
mod logs;
mod model;
mod parking;
mod recovery;
mod reports;
mod sessions;
mod warming;
mod work;

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use gpud_proto::v1::gpud_server::GpudServer;
use gpud_proto::{Code, Fault, v1 as pb};
use tokio::sync::{Notify, watch};
use tokio_stream::{Stream, StreamExt};
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use crate::access::privacy::{Viewer, Visible};
use crate::access::{Caller, Right};
use crate::api::metering::MOST_PIECE_BYTES;
use crate::api::standby::Standby;
use crate::devices::monitor::WAKING;
use crate::devices::{Survey, report};
use crate::ledger::Event;
use crate::supervisor::{InUse, SupervisorHandle};
use crate::workers::Context;
pub use create::check_options;
pub use handles::store_handle;

/// How long a question waits for the driver before it is answered without it.
pub const DRIVER_PATIENCE: Duration = Duration::from_secs(5);

type Reply<T> = Result<Response<T>, Status>;
type ReplyStream<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

#[derive(Clone)]
pub struct Service {
    pub daemon: pb::Daemon,
    pub context: Arc<Context>,
    pub supervisor: SupervisorHandle,
    pub stopped: Arc<Notify>,
    pub standby: Standby,
    pub usage: crate::telemetry::usage::History,
}

/// Splits a request into its caller, whom `metering` has authorised, and its message.
fn with_caller<T>(request: Request<T>) -> Result<(Caller, T), Fault> {
    let unknown = || Fault::new(Code::Unauthenticated, "the caller is unknown", "");
    let caller = request.extensions().get::<Caller>().cloned().ok_or_else(unknown)?;
    Ok((caller, request.into_inner()))
}

/// The only way to answer a call.
#[allow(clippy::disallowed_methods)]
fn reply<T: Visible>(viewer: Viewer, message: T) -> Reply<T> {
    Ok(Response::new(message.seen_by(viewer)))
}

impl<T: Visible + 'static> Visible for ReplyStream<T> {
    fn seen_by(self, viewer: Viewer) -> Self {
        Box::pin(self.map(move |item| Ok(item?.seen_by(viewer))))
    }
}

/// Keeps `held` for as long as a stream lasts.
fn holding<T: 'static>(held: impl Send + 'static, replies: ReplyStream<T>) -> ReplyStream<T> {
    Box::pin(replies.map(move |item| {
        let _held = &held;
        item
    }))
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
pub async fn stop(supervisor: &SupervisorHandle) -> Result<Vec<pb::Learner>, Fault> {
    let views = supervisor.ask(|supervisor| Ok(supervisor.end_many(Event::Stop, |_| true))).await?;
    try_join_all(views.into_iter().map(ended)).await
}

impl Service {
    /// This service, with gRPC health and both versions of server reflection.
    pub async fn routes(self) -> Routes {
        let (reporter, health) = tonic_health::server::health_reporter();
        reporter.set_serving::<GpudServer<Self>>().await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(gpud_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let built_in = "the schema is compiled into this binary";
        Routes::new(GpudServer::new(self).max_decoding_message_size(MOST_PIECE_BYTES))
            .add_service(health)
            .add_service(reflection().build_v1().expect(built_in))
            .add_service(reflection().build_v1alpha().expect(built_in))
    }

    /// Everything about the machine, freshly measured.
    pub async fn status(&self) -> Result<pb::Status, Fault> {
        let asked = Instant::now();
        // Until a first survey there is not even a list of GPUs to answer with.
        let is_first = self.context.monitor.latest().gpus.is_empty();
        let patience = if is_first { WAKING } else { DRIVER_PATIENCE };
        let survey = self.context.monitor.read(None, patience).await;
        let driver_error = survey.as_ref().err().map(|fault| format!("{fault}; {}", fault.hint));
        let survey = survey.unwrap_or_else(|fault| {
            // The GPUs are still there, but their last figures are no longer true.
            let mut known = Survey::clone(&self.context.monitor.latest());
            known.gpus.iter_mut().for_each(|gpu| gpu.reading = Err(fault.message.clone()));
            Arc::new(known)
        });
        let (with_workers, handles, sessions, lost, disk_warnings) = (self.supervisor)
            .ask(|s| {
                Ok((
                    s.learners_with_workers(),
                    s.ledger.handles().cloned().collect(),
                    s.ledger.sessions().cloned().collect(),
                    s.lost(),
                    s.keeping.warnings(),
                ))
            })
            .await?;
        Ok(pb::Status {
            daemon: Some(self.describe().await?),
            driver_version: survey.driver_version.clone(),
            driver_error,
            devices: self.devices(&survey).await?,
            learners: self.context.measure(with_workers, asked).await,
            handles,
            sessions,
            lost,
            disk_warnings,
        })
    }

    /// Renews a session's lease, if it is this user's.
    async fn renew(&self, session: Option<String>, uid: u32) -> Result<(), Fault> {
        let own = move |s: &crate::supervisor::Supervisor| {
            session.filter(|id| s.ledger.check_session(id, uid).is_ok())
        };
        self.supervisor.ask(|s| Ok(own(s).and_then(|id| s.use_session(&id)))).await.map(drop)
    }

    /// Keeps a session's lease from running while a call lasts.
    async fn hold(&self, session: Option<String>) -> Result<Option<InUse>, Fault> {
        self.supervisor.ask(|s| Ok(session.and_then(|id| s.use_session(&id)))).await
    }

    /// The same for a learner's session, if it is the caller's.
    async fn hold_for(
        &self,
        view: &watch::Receiver<pb::Learner>,
        caller: &Caller,
    ) -> Result<Option<InUse>, Fault> {
        let pb::Learner { uid, session, .. } = view.borrow().clone();
        self.hold(Some(session).filter(|_| uid == caller.uid)).await
    }

    async fn devices(&self, survey: &Survey) -> Result<Vec<pb::Device>, Fault> {
        let survey = survey.clone();
        let devices = self.supervisor.ask(move |supervisor| {
            supervisor.measure_if_owed();
            let mut devices = report::devices(&survey, &supervisor.keepers());
            for device in &mut devices {
                device.reserved_bytes = supervisor.ledger.reserved(&device.id);
                device.whole_bytes = supervisor.ledger.whole(&device.id);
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
        let mut with_workers =
            self.supervisor.ask(|supervisor| Ok(supervisor.learners_with_workers())).await?;
        with_workers.retain(|(learner, _)| wanted(learner));
        self.context.refresh(&with_workers, DRIVER_PATIENCE).await;
        Ok(self.context.measure(with_workers, asked).await)
    }

    async fn describe(&self) -> Result<pb::Daemon, Fault> {
        let drain_reason = self.supervisor.ask(|s| Ok(s.ledger.drain_reason().cloned())).await?;
        Ok(pb::Daemon { drain_reason, ..self.daemon.clone() })
    }

    /// The changes of the learner with this id or name.
    async fn follow(
        &self,
        wanted: String,
        caller: &Caller,
        right: Right,
    ) -> Result<watch::Receiver<pb::Learner>, Fault> {
        let caller = caller.clone();
        self.supervisor.ask(move |supervisor| supervisor.watch(&wanted, &caller, right)).await
    }

    async fn find(
        &self,
        wanted: String,
        caller: &Caller,
        right: Right,
    ) -> Result<pb::Learner, Fault> {
        Ok(self.follow(wanted, caller, right).await?.borrow().clone())
    }
}
