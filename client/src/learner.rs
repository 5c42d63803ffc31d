//! A learner, and the calls on its model.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::{Stream, StreamExt};
use gpud_proto::{Code, Fault, v1 as pb};

use crate::{Client, Error, Handle, Result, Session};

/// A model with its optimiser, in a worker. It stays until it is destroyed or its session ends.
#[derive(Clone, Debug)]
pub struct Learner {
    pub(crate) client: Client,
    info: pb::Learner,
    /// Where its predictions and exports go, if not into its own session.
    results: Option<String>,
    batch_size: Option<u32>,
    format: pb::Format,
    pub(crate) is_detached: bool,
}

/// How long to train.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    /// This many steps.
    Steps(u64),
    /// Until this many epochs have ended, counting one that an earlier call began.
    Epochs(u64),
}

/// What to train on, and how.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The training data.
    pub data: pb::Data,
    /// How long to train.
    pub length: Length,
    /// Whether each epoch has a new order.
    pub shuffle: bool,
    /// Whether to leave out an epoch's last batch if it is smaller.
    pub drop_last: bool,
    /// Data that is evaluated after each epoch, and after the last step.
    pub validation: Option<pb::Data>,
    /// The schedule, clipping, accumulation, metrics and checkpoints.
    pub recipe: pb::Recipe,
}

impl Plan {
    /// Shuffled, at a constant learning rate, and with no validation.
    pub fn new(data: pb::Data, length: Length) -> Self {
        Self {
            data,
            length,
            shuffle: true,
            drop_last: false,
            validation: None,
            recipe: pb::Recipe::default(),
        }
    }
}

/// The reports of one training call. Dropping it stops training at a step boundary.
///
/// ```no_run
/// # async fn example(learner: gpud_client::Learner, data: gpud_client::Handle) -> gpud_client::Result<()> {
/// use futures_util::TryStreamExt;
/// use gpud_client::{Length, Plan};
///
/// let mut training = learner.train(Plan::new(data.data(), Length::Epochs(100))).await?;
/// while let Some(progress) = training.try_next().await? {
///     if progress.epoch_loss.is_some_and(|loss| loss < 0.01) {
///         break;
///     }
/// }
/// drop(training);
/// let weights = learner.export().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
#[must_use = "dropping it stops the training"]
pub struct Training(tonic::Streaming<pb::Progress>);

impl Stream for Training {
    type Item = Result<pb::Progress>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context).map_err(Error::from)
    }
}

impl Training {
    /// Waits for the last step, and returns its report.
    pub async fn finish(mut self) -> Result<pb::Progress> {
        while let Some(progress) = self.next().await.transpose()? {
            if progress.steps_done == progress.steps_total {
                return Ok(progress);
            }
        }
        Err(Fault::unavailable("the reports ended before the last step").into())
    }
}

impl Client {
    /// This user's kept learner of this name, else any learner with this id or unambiguous name.
    pub async fn find_learner(&self, id_or_name: &str) -> Result<Learner> {
        let found = match self.kept_learner(id_or_name).await {
            Err(fault) if fault.code() == Code::NotFound => self.learner(id_or_name).await,
            found => found,
        };
        Ok(Learner::new(self, found?))
    }
}

impl Learner {
    pub(crate) fn new(client: &Client, info: pb::Learner) -> Self {
        Self {
            client: client.clone(),
            info,
            results: None,
            batch_size: None,
            format: pb::Format::Unspecified,
            is_detached: false,
        }
    }

    /// Its id.
    pub fn id(&self) -> &str {
        &self.info.id
    }

    /// What was true of it when it was made or found.
    pub fn info(&self) -> &pb::Learner {
        &self.info
    }

    /// The same learner, with this many examples in a batch instead of 32.
    pub fn with_batch_size(self, batch_size: u32) -> Self {
        Self { batch_size: Some(batch_size), ..self }
    }

    /// The same learner, whose predictions and exports have this format.
    pub fn with_format(self, format: pb::Format) -> Self {
        Self { format, ..self }
    }

    /// The same learner, whose predictions and exports go into this session instead of its own.
    pub fn with_results_in(self, session: &Session) -> Self {
        Self { results: Some(session.id().into()), ..self }
    }

    /// Starts training, from where the last call stopped.
    pub async fn train(&self, plan: Plan) -> Result<Training> {
        let (steps, epochs) = match plan.length {
            Length::Steps(steps) => (Some(steps), None),
            Length::Epochs(epochs) => (None, Some(epochs)),
        };
        let request = pb::TrainRequest {
            learner: self.id().into(),
            data: Some(plan.data),
            steps,
            epochs,
            batch_size: self.batch_size,
            shuffle: Some(plan.shuffle),
            drop_last: plan.drop_last,
            validation: plan.validation,
            recipe: Some(plan.recipe),
            detach: self.is_detached,
        };
        self.client.check_understood(&request)?;
        Ok(Training(self.client.grpc.clone().train(request).await?.into_inner()))
    }

    /// The loss and accuracy on some data.
    pub async fn evaluate(&self, data: pb::Data) -> Result<pb::Metrics> {
        self.evaluate_with(data, Vec::new()).await
    }

    /// The same, and the values of these functions in the model's source.
    pub async fn evaluate_with(&self, data: pb::Data, metrics: Vec<String>) -> Result<pb::Metrics> {
        let (learner, batch_size) = (self.id().into(), self.batch_size);
        let request = pb::EvaluateRequest { learner, data: Some(data), batch_size, metrics };
        self.client.check_understood(&request)?;
        Ok(self.client.grpc.clone().evaluate(request).await?.into_inner())
    }

    /// The model's outputs, by default as an `.npy` file.
    pub async fn predict(&self, data: pb::Data) -> Result<Handle> {
        let (learner, batch_size, session) =
            (self.id().into(), self.batch_size, self.results.clone());
        let request = pb::PredictRequest {
            learner,
            data: Some(data),
            batch_size,
            session,
            format: self.format.into(),
        };
        self.client.check_understood(&request)?;
        Ok(Handle::new(&self.client, self.client.grpc.clone().predict(request).await?.into_inner()))
    }

    /// The weights, by default as a safetensors file.
    pub async fn export(&self) -> Result<Handle> {
        self.export_with(false).await
    }

    /// The weights and all else from which a new learner resumes exactly.
    ///
    /// ```no_run
    /// # use gpud_client::{Handle, Learner, Session, v1};
    /// # async fn example(session: Session, learner: Learner, source: Handle) -> gpud_client::Result<()> {
    /// let weights = Some(learner.checkpoint().await?.id().into());
    /// learner.destroy().await?;
    /// let learner = session.create("resumed", v1::Model { weights, ..source.model("build") }).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn checkpoint(&self) -> Result<Handle> {
        self.export_with(true).await
    }

    async fn export_with(&self, optimizer_state: bool) -> Result<Handle> {
        let (learner, session) = (self.id().into(), self.results.clone());
        let request =
            pb::ExportRequest { learner, optimizer_state, session, format: self.format.into() };
        self.client.check_understood(&request)?;
        Ok(Handle::new(&self.client, self.client.grpc.clone().export(request).await?.into_inner()))
    }

    /// Its recent output and, with `follow`, all that comes until it ends.
    pub async fn logs(
        &self,
        follow: bool,
    ) -> Result<impl Stream<Item = Result<pb::Output>> + use<>> {
        self.client.logs(self.id(), follow).await
    }

    /// Frees its device memory and keeps its state. Its next call brings it back.
    pub async fn park(&self) -> Result<pb::Receipt> {
        let request = pb::ParkRequest { learner: self.id().into(), ..Default::default() };
        let parking = self.client.park_learner(request).await?.parking;
        Ok(parking.and_then(|parking| parking.receipt).unwrap_or_default())
    }

    /// Ends its worker, and returns the proof of what that freed.
    pub async fn destroy(self) -> Result<pb::Receipt> {
        Ok(self.client.destroy_learner(self.id()).await?.receipt.unwrap_or_default())
    }
}
