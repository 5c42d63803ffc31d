//! Serves checkpoints. Only the worker opens their paths, as the user.

use gpud_proto::{Fault, v1 as pb};
use serde_json::json;

use super::Service;
use super::jobs::PreparedJob;
use crate::access::{Caller, Right};
use crate::base::label;
use crate::workers::jobs::parse;

/// Linux's `PATH_MAX`.
const MOST_PATH_BYTES: usize = 4096;

impl Service {
    pub(super) async fn checkpoint(
        &self,
        request: pb::CheckpointRequest,
        caller: &Caller,
    ) -> Result<pb::Checkpoint, Fault> {
        let pb::CheckpointRequest { learner, path, with_loss } = request;
        check_path(&path)?;
        caller.peer.check_mounts(&self.context.policy())?;
        let pb::Learner { id, label, .. } = self.find(learner, caller, Right::Use).await?;
        let terms = self.supervisor.ask({
            let id = id.clone();
            move |s| Ok(s.ledger.terms(&id).cloned())
        });
        if terms.await?.is_some_and(|terms| !terms.can_park) {
            let message = "this learner runs a command, which has no state that gpud can save";
            return Err(Fault::precondition(message, "have the command save its own"));
        }
        let request = json!({"path": path, "with_loss": with_loss, "label": label});
        let prepared = self.prepare_job("checkpoint", &request, Vec::new(), caller).await?;
        parse(self.start(id, prepared, caller).await?.finish().await?.0)
    }

    /// The job that fills a new learner from a checkpoint, if the request names one.
    pub(super) async fn prepare_load(
        &self,
        request: &pb::CreateLearnerRequest,
        caller: &Caller,
    ) -> Result<Option<PreparedJob>, Fault> {
        let Some(restore) = &request.restore else { return Ok(None) };
        if request.model.is_some() || !request.command.is_empty() {
            let message = "a learner that is restored has neither a `model` nor a `command`";
            return Err(Fault::invalid(message, "leave them unset"));
        }
        check_path(&restore.path)?;
        self.prepare_job("load", restore, Vec::new(), caller).await.map(Some)
    }
}

fn check_path(path: &str) -> Result<(), Fault> {
    if path.starts_with('/') && path.len() < MOST_PATH_BYTES && !path.contains('\0') {
        return Ok(());
    }
    let message = format!("{:?} is not the absolute path of a file", label(path.into()));
    Err(Fault::invalid(message, "give the checkpoint's full path"))
}
