//! Tells the user why a learner is waiting, without flooding them.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpud_proto::{Fault, v1 as pb};

use crate::Client;

/// How often a wait is reported again if its position has changed, and if only its reason has.
const MOVED: Duration = Duration::from_secs(2);
const REWORDED: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub struct OnWait(Option<Arc<dyn Fn(String) + Send + Sync>>);

impl fmt::Debug for OnWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OnWait")
    }
}

impl Client {
    /// The same connection, on which `report` gets a line now and then while a learner that is being
    /// created or resumed waits in the queue.
    pub fn on_wait(mut self, report: impl Fn(String) + Send + Sync + 'static) -> Self {
        self.on_wait = OnWait(Some(Arc::new(report)));
        self
    }

    /// Reports each wait in the stream, and returns the learner once it has been admitted.
    pub(crate) async fn admitted(
        &self,
        mut reports: tonic::Streaming<pb::Learner>,
    ) -> Result<pb::Learner, Fault> {
        let mut last: Option<(u32, Instant)> = None;
        while let Some(learner) = reports.message().await? {
            let Some(pb::Wait { position, reason }) = learner.wait else { return Ok(learner) };
            let is_due = |(before, at): (u32, Instant)| {
                at.elapsed() >= if before == position { REWORDED } else { MOVED }
            };
            if let Some(report) = self.on_wait.0.as_ref().filter(|_| last.is_none_or(is_due)) {
                report(format!("waiting, number {position} in the queue: {reason}"));
                last = Some((position, Instant::now()));
            }
        }
        Err(Fault::unavailable("the daemon hung up before the learner was ready"))
    }
}
