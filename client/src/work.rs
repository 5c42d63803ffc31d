//! Waits for work that goes on without its client, and cancels it.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::{Stream, StreamExt};
use gpud_proto::{Fault, v1 as pb};

use crate::{Client, Error, Learner, Result};

/// The updates of a wait for a learner's submitted work. Dropping it stops only the wait.
///
/// ```no_run
/// # async fn example(learner: gpud_client::Learner, data: gpud_client::Handle) -> gpud_client::Result<()> {
/// use gpud_client::{Length, Plan};
///
/// learner.submit(Plan::new(data.data(), Length::Epochs(100))).await?;
/// // Later, and in any process:
/// let last = learner.wait().await?.finish().await?.training;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Waiting(tonic::Streaming<pb::WorkUpdate>);

impl Stream for Waiting {
    type Item = Result<pb::WorkUpdate>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context).map_err(Error::from)
    }
}

impl Waiting {
    /// Skips the output, and returns how the work ended.
    pub async fn finish(mut self) -> Result<pb::WorkResult> {
        while let Some(update) = self.next().await.transpose()? {
            if let Some(result) = update.result {
                return Ok(result);
            }
        }
        Err(Fault::unavailable("the updates ended before the work did").into())
    }
}

impl Client {
    /// The output, the progress and then the result of a learner's submitted work.
    pub async fn wait_work(&self, request: pb::WaitWorkRequest) -> Result<Waiting, Fault> {
        self.check_detaches()?;
        Ok(Waiting(self.grpc.clone().wait_work(request).await?.into_inner()))
    }

    /// Cancels all that has been submitted to a learner. Its `work` is what was running.
    pub async fn cancel_work(&self, id_or_name: &str) -> Result<pb::Learner, Fault> {
        self.check_detaches()?;
        let request = pb::LearnerRequest { learner: id_or_name.into(), ..Default::default() };
        Ok(self.grpc.clone().cancel_work(request).await?.into_inner())
    }

    /// As [`Learner::logs`], but also by the name of a kept learner that has ended at work.
    pub async fn logs(
        &self,
        id_or_name: &str,
        follow: bool,
    ) -> Result<impl Stream<Item = Result<pb::Output>> + use<>> {
        let request = pb::ReadLogsRequest { learner: id_or_name.into(), follow };
        let outputs = self.grpc.clone().read_logs(request).await?.into_inner();
        Ok(outputs.map(|output| Ok(output?)))
    }

    /// Fails for an older daemon, which would stop detached training with its client.
    pub fn check_detaches(&self) -> Result<(), Fault> {
        let hint = format!(
            "restart it with systemctl or `kill {}`, which keep every learner",
            self.daemon().pid
        );
        let old = Fault::precondition("the daemon is too old for work that is detached", hint);
        self.daemon().detaches.then_some(()).ok_or(old)
    }
}

impl Learner {
    /// Queues training that goes on when this process exits, and when the daemon restarts.
    ///
    /// Unless the learner is busy, this waits for the first step, and so fails for bad data.
    pub async fn submit(&self, plan: crate::Plan) -> Result<()> {
        let is_busy = self.client.learner(self.id()).await?.work.is_some();
        let mut training = self.clone().detached()?.train(plan).await?;
        if !is_busy {
            training.next().await.transpose()?;
        }
        Ok(())
    }

    /// Follows its submitted work to the end.
    pub async fn wait(&self) -> Result<Waiting> {
        let request = pb::WaitWorkRequest { learner: self.id().into(), output_from: 0 };
        Ok(self.client.wait_work(request).await?)
    }

    /// Stops its submitted work: training at a step boundary, and what is queued before it begins.
    pub async fn cancel(&self) -> Result<()> {
        Ok(self.client.cancel_work(self.id()).await.map(drop)?)
    }

    /// The same learner, whose training goes on when its [`crate::Training`] is dropped.
    pub fn detached(mut self) -> Result<Self> {
        self.client.check_detaches()?;
        self.is_detached = true;
        Ok(self)
    }
}
