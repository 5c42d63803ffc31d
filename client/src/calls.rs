//! The gRPC calls. `proto/gpud/v1/gpud.proto` describes each in full.

use gpud_proto::training::Request;
use gpud_proto::{Fault, v1 as pb};
use gpud_wire::paths;

use crate::Client;

fn learner(id_or_name: &str) -> pb::LearnerRequest {
    pb::LearnerRequest { learner: id_or_name.into(), ..Default::default() }
}

impl Client {
    /// Refuses a request of which an older daemon would ignore a part.
    pub(crate) fn check_understood(&self, request: &impl Request) -> Result<(), Fault> {
        match request.needs_recipes() && !self.daemon().knows_recipes {
            true => Err(Fault::precondition(
                "the running daemon is of an older release, which would ignore a part of this request",
                "restart it with SIGTERM, which keeps its learners, or ask its admin to",
            )),
            false => Ok(()),
        }
    }

    /// Devices, learners, handles and sessions.
    pub async fn status(&self) -> Result<pb::Status, Fault> {
        Ok(self.grpc.clone().get_status(pb::GetStatusRequest {}).await?.into_inner())
    }

    /// Opens a session, which ends with this process unless the request says otherwise.
    pub async fn open_session(
        &self,
        request: pb::OpenSessionRequest,
    ) -> Result<pb::Session, Fault> {
        Ok(self.grpc.clone().open_session(request).await?.into_inner())
    }

    /// Ends a session, and returns its learners with their receipts.
    pub async fn close_session(&self, session: &str) -> Result<Vec<pb::Learner>, Fault> {
        let request = pb::CloseSessionRequest { session: session.into(), finish: false };
        Ok(self.grpc.clone().close_session(request).await?.into_inner().learners)
    }

    /// The same, once each learner has finished its work.
    pub async fn finish_session(&self, session: &str) -> Result<Vec<pb::Learner>, Fault> {
        let request = pb::CloseSessionRequest { session: session.into(), finish: true };
        Ok(self.grpc.clone().close_session(request).await?.into_inner().learners)
    }

    /// Starts a learner and waits until it is ready. Dropping the future destroys it.
    pub async fn create_learner(
        &self,
        request: pb::CreateLearnerRequest,
    ) -> Result<pb::Learner, Fault> {
        let is_new = request.restore.is_some() || request.recover.is_some();
        if is_new && !self.daemon().recovers {
            let message = "the daemon is of an older release, with no checkpoints or recovery";
            return Err(Fault::precondition(message, "restart it, which keeps every learner"));
        }
        self.admitted(self.grpc.clone().start_learner(request).await?.into_inner()).await
    }

    /// Says that a `provisional` learner has been built.
    pub async fn confirm_learner(&self, id: &str) -> Result<pb::Learner, Fault> {
        Ok(self.grpc.clone().confirm_learner(learner(id)).await?.into_inner())
    }

    /// One learner, with its present memory use.
    pub async fn learner(&self, id_or_name: &str) -> Result<pb::Learner, Fault> {
        Ok(self.grpc.clone().get_learner(learner(id_or_name)).await?.into_inner())
    }

    /// The learners that have not ended.
    pub async fn learners(&self) -> Result<Vec<pb::Learner>, Fault> {
        Ok(self
            .grpc
            .clone()
            .list_learners(pb::ListLearnersRequest::default())
            .await?
            .into_inner()
            .learners)
    }

    /// This user's kept learner of this name.
    pub async fn kept_learner(&self, name: &str) -> Result<pb::Learner, Fault> {
        let mut kept = self.learners().await?;
        kept.retain(|each| each.kept && each.uid == paths::own_uid() && each.end.is_none());
        if let Some(found) = kept.iter().find(|each| each.name() == name) {
            return Ok(found.clone());
        }
        let lost = self.learner(name).await.ok().and_then(|learner| learner.end);
        if let Some(end) = lost.filter(|end| end.cause() == pb::Cause::NotSaved) {
            let message = format!("the kept learner {name:?} has ended: {}", end.message);
            return Err(Fault::not_found(message, "create it again"));
        }
        let names: Vec<_> = kept.iter().map(|each| format!("{:?}", each.name())).collect();
        let hint = match names.is_empty() {
            true => "there are no kept learners".into(),
            false => format!("the kept learners are {}", names.join(", ")),
        };
        Err(Fault::not_found(format!("no kept learner is named {name:?}"), hint))
    }

    /// Waits until a learner has ended.
    pub async fn wait_learner(&self, id_or_name: &str) -> Result<pb::Learner, Fault> {
        Ok(self.grpc.clone().wait_learner(learner(id_or_name)).await?.into_inner())
    }

    /// Destroys a learner, and returns it with its receipt.
    pub async fn destroy_learner(&self, id_or_name: &str) -> Result<pb::Learner, Fault> {
        self.destroy_learner_because(id_or_name, None).await
    }

    /// The same, with a reason that its owner sees.
    pub async fn destroy_learner_because(
        &self,
        id_or_name: &str,
        reason: Option<String>,
    ) -> Result<pb::Learner, Fault> {
        let request = pb::LearnerRequest { reason, ..learner(id_or_name) };
        Ok(self.grpc.clone().destroy_learner(request).await?.into_inner())
    }

    /// Ends a learner once its worker has finished its work, as Python does at its exit.
    pub async fn finish_learner(&self, id_or_name: &str) -> Result<pb::Learner, Fault> {
        let request = pb::LearnerRequest { finish: true, ..learner(id_or_name) };
        Ok(self.grpc.clone().destroy_learner(request).await?.into_inner())
    }

    /// A learner now, and after each change until it has ended.
    pub async fn watch_learner(
        &self,
        id_or_name: &str,
    ) -> Result<tonic::Streaming<pb::Learner>, Fault> {
        Ok(self.grpc.clone().watch_learner(learner(id_or_name)).await?.into_inner())
    }

    /// Copies a learner to host memory and ends its worker. The receipt is in its `parking`.
    pub async fn park_learner(&self, request: pb::ParkRequest) -> Result<pb::Learner, Fault> {
        Ok(self.grpc.clone().park_learner(request).await?.into_inner())
    }

    /// Brings a parked learner back. Calls that need its worker do this by themselves.
    pub async fn resume_learner(&self, id_or_name: &str) -> Result<pb::Learner, Fault> {
        self.admitted(self.grpc.clone().resume_learner(learner(id_or_name)).await?.into_inner())
            .await
    }

    /// Stops or restarts the admission of learners.
    pub async fn drain(&self, request: pb::DrainRequest) -> Result<pb::Daemon, Fault> {
        Ok(self.grpc.clone().drain(request).await?.into_inner())
    }

    /// The handles of one session, or of all.
    pub async fn handles(&self, session: Option<&str>) -> Result<Vec<pb::Handle>, Fault> {
        let request = pb::ListHandlesRequest { session: session.map(Into::into) };
        Ok(self.grpc.clone().list_handles(request).await?.into_inner().handles)
    }

    /// Drops a handle, and returns whether it existed.
    pub async fn release_handle(&self, handle: &str) -> Result<bool, Fault> {
        let request = pb::ReleaseHandleRequest { handle: handle.into() };
        Ok(self.grpc.clone().release_handle(request).await?.into_inner().released)
    }

    /// Every change from now on.
    pub async fn events(&self) -> Result<tonic::Streaming<pb::Event>, Fault> {
        Ok(self.grpc.clone().watch_events(pb::WatchEventsRequest {}).await?.into_inner())
    }

    /// What holds a learner's memory, with its `top` largest tensors.
    pub async fn memory(
        &self,
        id_or_name: &str,
        top: Option<u32>,
    ) -> Result<pb::MemoryReport, Fault> {
        let request = pb::MemoryRequest { learner: id_or_name.into(), top };
        Ok(self.grpc.clone().report_memory(request).await?.into_inner())
    }

    /// The memory that each user has held over a period.
    pub async fn usage(&self, period: pb::UsageRequest) -> Result<pb::Usage, Fault> {
        Ok(self.grpc.clone().get_usage(period).await?.into_inner())
    }

    /// Destroys every learner, and makes the daemon exit. It is refused while a learner is kept.
    pub async fn stop(&self) -> Result<Vec<pb::Learner>, Fault> {
        self.stop_with(pb::StopRequest::default()).await
    }

    /// The same, with options such as `force`.
    pub async fn stop_with(&self, request: pb::StopRequest) -> Result<Vec<pb::Learner>, Fault> {
        Ok(self.grpc.clone().stop(request).await?.into_inner().learners)
    }
}
