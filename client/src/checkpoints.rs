//! Writes a whole learner to a file, and makes a learner of such a file.

use std::path::Path;

use gpud_proto::{Fault, v1 as pb};

use crate::{Client, Error, Learner, Result, Session};

impl Client {
    /// Writes a learner to a file, whole or not at all. The learner goes on.
    pub async fn checkpoint_learner(
        &self,
        request: pb::CheckpointRequest,
    ) -> Result<pb::Checkpoint, Fault> {
        Ok(self.grpc.clone().checkpoint_learner(request).await?.into_inner())
    }

    /// Says that the owner knows of a learner's last crash, so that its next call does not fail.
    pub async fn acknowledge_crash(&self, id_or_name: &str) -> Result<pb::Learner, Fault> {
        let request = pb::LearnerRequest { learner: id_or_name.into(), ..Default::default() };
        Ok(self.grpc.clone().acknowledge_crash(request).await?.into_inner())
    }
}

impl Learner {
    /// Writes all of it to a file, from which [`Session::restore`] makes a learner again.
    ///
    /// ```no_run
    /// # async fn example(session: gpud_client::Session, learner: gpud_client::Learner) -> gpud_client::Result<()> {
    /// learner.checkpoint_to("run.gpud").await?;
    /// learner.destroy().await?;
    /// let learner = session.restore("again", "run.gpud").await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn checkpoint_to(&self, path: impl AsRef<Path>) -> Result<pb::Checkpoint> {
        let (learner, path) = (self.id().into(), full_path(path.as_ref())?);
        let request = pb::CheckpointRequest { learner, path, with_loss: false };
        Ok(self.client.checkpoint_learner(request).await?)
    }
}

impl Session {
    /// Starts a learner from a checkpoint, on the best device. Like any pickle, the file runs code.
    pub async fn restore(&self, name: &str, path: impl AsRef<Path>) -> Result<Learner> {
        let restore = pb::Restore { path: full_path(path.as_ref())?, any_libraries: false };
        let (name, restore) = (Some(name.into()), Some(restore));
        self.create_with(pb::CreateLearnerRequest { name, restore, ..Default::default() }).await
    }
}

/// A checkpoint's path as a request takes it: absolute, and in UTF-8.
pub fn full_path(path: &Path) -> Result<String> {
    let full = std::path::absolute(path).map_err(Error::io(format!("find {path:?}")))?;
    let not_text = |_| Fault::invalid(format!("{path:?} is not UTF-8"), "choose another path");
    Ok(full.into_os_string().into_string().map_err(not_text)?)
}
