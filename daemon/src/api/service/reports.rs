//! Streams a learner's place in the queue to its caller, and then the outcome.

use gpud_proto::{Fault, v1 as pb};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::ReplyStream;

/// Where reports go. The default is nowhere.
#[derive(Default)]
pub struct WaitReports(Option<mpsc::Sender<Result<pb::Learner, Status>>>);

impl WaitReports {
    /// Runs `work` for as long as the stream has a reader.
    pub fn stream<F>(work: impl FnOnce(Self) -> F) -> ReplyStream<pb::Learner>
    where
        F: Future<Output = Result<pb::Learner, Fault>> + Send + 'static,
    {
        let (reader, reports) = mpsc::channel(4);
        let work = work(Self(Some(reader.clone())));
        tokio::spawn(async move {
            tokio::select! {
                outcome = work => {
                    // Readers know the last message by that, and a running learner's claim may wait.
                    let outcome = outcome.map(|learner| pb::Learner { wait: None, ..learner });
                    drop(reader.send(outcome.map_err(Into::into)).await)
                }
                () = reader.closed() => {}
            }
        });
        Box::pin(ReceiverStream::new(reports))
    }

    /// Waits for a state, and reports each wait on the way. A slow reader misses some.
    pub async fn until(
        &self,
        view: watch::Receiver<pb::Learner>,
        reached: impl Fn(&pb::Learner) -> bool,
    ) -> Result<pb::Learner, Fault> {
        super::until(view, |learner| {
            if let Some(reader) = self.0.as_ref().filter(|_| learner.wait.is_some()) {
                let _ = reader.try_send(Ok(learner.clone()));
            }
            reached(learner)
        })
        .await
    }
}
