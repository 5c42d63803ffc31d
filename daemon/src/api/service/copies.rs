//! Copies a parked learner to `cpu`, so that its weights can be read while it cannot come back.

use gpud_proto::Fault;
use gpud_proto::v1::{self as pb, Cause};

use super::Service;
use crate::access::{Caller, Right};
use crate::ledger::Event;
use crate::supervisor::SupervisorHandle;

/// Destroys a copy when it is dropped.
pub(super) struct Discard<'a>(pub &'a SupervisorHandle, pub String);

impl Drop for Discard<'_> {
    fn drop(&mut self) {
        let end = pb::End::new(Cause::Destroyed, "it was a copy, and has been read");
        self.0.send(Event::End { id: std::mem::take(&mut self.1), end });
    }
}

impl Service {
    /// The copy is parked too, and shares the original's snapshot.
    pub(super) async fn copy(
        &self,
        original: String,
        session: String,
        caller: &Caller,
    ) -> Result<pb::Learner, Fault> {
        caller.peer.check_mounts(&self.context.policy())?;
        let original = self.find(original, caller, Right::Use).await?;
        self.supervisor.ask(move |supervisor| supervisor.copy(original, session)).await
    }
}
