//! Serves the calls on a learner's model. Requests are checked here, and files in the worker.

use std::path::Path;

use gpud_proto::training::{Content, Request};
use gpud_proto::units::format_bytes;
use gpud_proto::v1::{self as pb, OptimizerKind};
use gpud_proto::{Fault, Reason};
use gpud_wire::paths;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::copies::Discard;
use super::jobs::{Job, PreparedJob, RECIPES};
use super::{ReplyStream, Service};
use crate::access::privacy::Visible;
use crate::access::{Caller, Right};
use crate::config::policy::Policy;
use crate::workers::jobs::{Report, parse};

/// How many reports wait for a slow reader. Once half are in use, only the ends of epochs and
/// checkpoints are added.
const BACKLOG: usize = 8192;
/// Each is a process, so a slip such as 4000 must not reach the machine.
const MOST_LOADING_WORKERS: u32 = 256;

/// Checks a request for a model, and fills in the interpreter and environment that it leaves out.
pub fn complete(request: &mut pb::CreateLearnerRequest, policy: &Policy) -> Result<(), Fault> {
    let Some(model) = request.model.as_ref().filter(|_| request.command.is_empty()) else {
        return if request.restore.is_some() { complete_python(request, policy) } else { Ok(()) };
    };
    if model.source.is_empty() {
        let hint = "upload the model's Python source, and give that handle's id as `source`";
        return Err(Fault::invalid("the model has no source", hint));
    }
    if pb::Precision::try_from(model.precision).is_err() {
        return Err(Fault::invalid("the precision is unknown", "use FP32, BF16 or FP16"));
    }
    if model.partial_weights && model.weights.is_none() {
        return Err(Fault::invalid("there are no weights to load a part of", "give `weights`"));
    }
    model.optimizer.as_ref().map(check_optimizer).transpose()?;
    complete_python(request, policy)
}

fn complete_python(request: &mut pb::CreateLearnerRequest, policy: &Policy) -> Result<(), Fault> {
    // The Python package says which modules it wants ahead, even if that is none.
    let has_chosen = request.python.iter().any(|python| !python.library_path.is_empty());
    let python = request.python.get_or_insert_default();
    if python.executable.is_empty() {
        let found = paths::default_python(&std::env::current_exe().unwrap_or_default());
        let hint = "name an interpreter that has gpud, torch and numpy";
        let found =
            found.ok_or_else(|| Fault::precondition("the daemon finds no python3", hint))?;
        python.executable = found.to_string_lossy().into();
    }
    if python.preload.is_empty() && !(has_chosen && request.restore.is_some()) {
        python.preload = vec!["numpy".into(), "torch".into()];
    }
    if request.env.is_empty() && !policy.system {
        request.env = gpud_wire::own_environment();
    }
    Ok(())
}

fn check_optimizer(optimizer: &pb::Optimizer) -> Result<(), Fault> {
    if OptimizerKind::try_from(optimizer.kind).is_err() {
        return Err(Fault::invalid("the optimiser is unknown", "use SGD, Adam or AdamW"));
    }
    let &pb::Optimizer { lr, weight_decay, momentum, beta1, beta2, eps, .. } = optimizer;
    let open = [("lr", lr), ("weight_decay", weight_decay), ("momentum", momentum), ("eps", eps)];
    let open = open.map(|(name, value)| (name, value, f64::INFINITY, "a finite number, 0 or more"));
    let betas = [("beta1", beta1), ("beta2", beta2)];
    let betas = betas.map(|(name, value)| (name, value, 1.0, "at least 0 and less than 1"));
    for (name, value, limit, allowed) in open.into_iter().chain(betas) {
        if let Some(value) = value.filter(|value| !(0.0..limit).contains(value)) {
            return Err(Fault::invalid(
                format!("{name} cannot be {value}"),
                format!("give {allowed}"),
            ));
        }
    }
    Ok(())
}

pub fn handles(model: &pb::Model) -> Vec<String> {
    [model.source.clone()].into_iter().chain(model.weights.clone()).collect()
}

fn data_handles(data: Option<&pb::Data>) -> Result<Vec<String>, Fault> {
    let hint = "upload an .npz, .npy or safetensors file, and give its id as the data's `handle`";
    let data = data.filter(|data| !data.handle.is_empty());
    let data = data.ok_or_else(|| Fault::invalid("the request names no data", hint))?;
    if let Some(function) = &data.function {
        if data.targets_handle.is_some() {
            let hint = "return each example with its target";
            return Err(Fault::invalid("data from a function takes no file of targets", hint));
        }
        if let Some(workers) = function.workers.filter(|&count| count > MOST_LOADING_WORKERS) {
            let hint = format!("give at most {MOST_LOADING_WORKERS}");
            return Err(Fault::invalid(format!("there cannot be {workers} workers"), hint));
        }
    }
    Ok([data.handle.clone()].into_iter().chain(data.targets_handle.clone()).collect())
}

fn check_count(name: &str, count: Option<impl Into<u64>>) -> Result<(), Fault> {
    match count.map(Into::into) {
        Some(0) => Err(Fault::invalid(format!("{name} cannot be 0"), "give 1 or more")),
        Some(count) if count > u32::MAX.into() => {
            Err(Fault::invalid(format!("{name} cannot be {count}"), "give less than 2^32"))
        }
        _ => Ok(()),
    }
}

fn check_recipe(recipe: &pb::Recipe, has_validation: bool) -> Result<(), Fault> {
    let refuse = |message: &str, hint: &str| Err(Fault::invalid(message, hint));
    if pb::Schedule::try_from(recipe.schedule).is_err() {
        return refuse("the schedule is unknown", "use CONSTANT, COSINE, LINEAR or ONE_CYCLE");
    }
    check_count("the warm-up", recipe.warmup_steps.filter(|&steps| steps > 0))?;
    check_count("the schedule's length", recipe.schedule_steps)?;
    check_count("the number of batches in a step", recipe.accumulate)?;
    check_count("the number of steps between checkpoints", recipe.checkpoint_steps)?;
    if let Some(clip) = recipe.clip.filter(|clip| !(clip.is_finite() && *clip > 0.0)) {
        return refuse(&format!("clip cannot be {clip}"), "give a finite number above 0");
    }
    if !has_validation && (recipe.best.is_some() || !recipe.metrics.is_empty()) {
        return refuse("metrics and the best weights need validation data", "give some");
    }
    if recipe.checkpoint.is_none() && recipe.checkpoint_steps.is_some() {
        return refuse("there is no file for the checkpoints", "give its path as `checkpoint`");
    }
    if recipe.best.is_none() && recipe.best_by.is_some() {
        return refuse("there is no file for the best weights", "give its path as `best`");
    }
    // Only the names are looked at. The worker opens the files, as their owner.
    for (path, content) in
        [(&recipe.checkpoint, Content::Checkpoint), (&recipe.best, Content::Weights)]
    {
        let Some(path) = path.as_deref().map(Path::new) else { continue };
        if !path.is_absolute() {
            return refuse(&format!("the path {path:?} is not absolute"), "begin it with /");
        }
        content.format_of(path)?;
    }
    Ok(())
}

/// The label of a new handle, with the suffix of its format.
fn file_name(stem: &str, format: pb::Format, usual: pb::Format) -> String {
    format!("{stem}.{}", if format == pb::Format::Unspecified { usual } else { format })
}

impl Service {
    /// A worker of the first release would ignore the newer fields, but refuses a kind of job that
    /// it does not know.
    pub(super) async fn prepare_typed(
        &self,
        kind: &str,
        request: &(impl Request + serde::Serialize),
        ids: Vec<String>,
        caller: &Caller,
    ) -> Result<PreparedJob, Fault> {
        let mark = if request.needs_recipes() { RECIPES } else { "" };
        self.prepare_job(&format!("{kind}{mark}"), request, ids, caller).await
    }

    pub(super) async fn train_model(
        &self,
        request: pb::TrainRequest,
        caller: &Caller,
    ) -> Result<ReplyStream<pb::Progress>, Fault> {
        if request.steps.is_some() && request.epochs.is_some() {
            return Err(Fault::invalid("both steps and epochs are given", "give one of them"));
        }
        check_count("the number of steps", request.steps)?;
        check_count("the number of epochs", request.epochs)?;
        check_count("the batch size", request.batch_size)?;
        if let Some(recipe) = &request.recipe {
            check_recipe(recipe, request.validation.is_some())?;
        }
        let mut ids = data_handles(request.data.as_ref())?;
        if request.validation.is_some() {
            ids.extend(data_handles(request.validation.as_ref())?);
        }
        let prepared = self.prepare_typed("train", &request, ids, caller).await?;
        let job = self.start(request.learner, prepared, caller).await?;
        let (reader, reports) = mpsc::channel(BACKLOG);
        tokio::spawn(async move {
            let last = tokio::select! {
                last = relay(job, &reader) => last,
                () = reader.closed() => return,
            };
            if let Some(last) = last.transpose() {
                let _ = reader.send(last.map_err(Into::into)).await;
            }
        });
        Ok(Box::pin(ReceiverStream::new(reports)))
    }

    pub(super) async fn evaluate_model(
        &self,
        request: pb::EvaluateRequest,
        caller: &Caller,
    ) -> Result<pb::Metrics, Fault> {
        check_count("the batch size", request.batch_size)?;
        let prepared = self
            .prepare_typed("evaluate", &request, data_handles(request.data.as_ref())?, caller)
            .await?;
        parse(self.start(request.learner, prepared, caller).await?.finish().await?.0)
    }

    pub(super) async fn predict_with_model(
        &self,
        request: pb::PredictRequest,
        caller: &Caller,
    ) -> Result<pb::Handle, Fault> {
        check_count("the batch size", request.batch_size)?;
        let label =
            file_name("predictions", Content::Predictions.check(request.format)?, pb::Format::Npy);
        let prepared = self
            .prepare_typed("predict", &request, data_handles(request.data.as_ref())?, caller)
            .await?;
        self.produce(request.learner, prepared, request.session, &label, caller).await
    }

    pub(super) async fn export_model(
        &self,
        request: pb::ExportRequest,
        caller: &Caller,
    ) -> Result<pb::Handle, Fault> {
        let format = Content::of_export(request.optimizer_state).check(request.format)?;
        let label = file_name("weights", format, pb::Format::Safetensors);
        let export = async |learner: &str| {
            let prepared = self.prepare_typed("export", &request, Vec::new(), caller).await?;
            let session = request.session.clone();
            self.produce(learner.into(), prepared, session, &label, caller).await
        };
        match export(&request.learner).await {
            Err(fault) if fault.reason() == Reason::NotAdmitted => {
                let original = self.find(request.learner.clone(), caller, Right::Use).await?;
                let copy = self.copy(original.id, original.session, caller).await?;
                let copy = Discard(&self.supervisor, copy.id);
                export(&copy.1).await
            }
            exported => exported,
        }
    }

    pub(super) async fn memory(
        &self,
        request: pb::MemoryRequest,
        caller: &Caller,
    ) -> Result<pb::MemoryReport, Fault> {
        let learner = self.find(request.learner, caller, Right::Use).await?;
        if learner.state() == pb::State::Parked {
            let held = format_bytes(learner.parking.map_or(0, |parking| parking.snapshot_bytes));
            let place =
                if learner.disk.is_some_and(|it| it.offloaded) { "disk" } else { "host memory" };
            let message =
                format!("this learner is parked: it holds no device memory, and {held} of {place}");
            return Err(Fault::precondition(message, "use it to bring it back, and ask again"));
        }
        let status = self.status().await?.seen_by(caller.viewer());
        let request =
            serde_json::json!({"learner": learner.id, "top": request.top, "status": status});
        let prepared = self.prepare_job("memory", &request, Vec::new(), caller).await?;
        parse(self.start(learner.id, prepared, caller).await?.finish().await?.0)
    }

    /// Runs a job that makes a file, and stores that as a handle.
    async fn produce(
        &self,
        learner: String,
        prepared: PreparedJob,
        session: Option<String>,
        label: &str,
        caller: &Caller,
    ) -> Result<pb::Handle, Fault> {
        let learner = self.find(learner, caller, Right::Use).await?;
        let session = session.unwrap_or(learner.session);
        let _in_use = self.hold_for_storing(session.clone(), learner.uid).await?;
        let (_, memfd) = self.start(learner.id, prepared, caller).await?.finish().await?;
        super::store_handle(&self.supervisor, memfd, session, label.into(), learner.uid).await
    }
}

/// Passes reports on without ever waiting for the reader, and returns the last one, which must
/// not be dropped and must not arrive before the job is done.
async fn relay(
    job: Job,
    reader: &mpsc::Sender<Result<pb::Progress, Status>>,
) -> Result<Option<pb::Progress>, Fault> {
    let mut last = None;
    while let Report::Progress(steps) = job.next().await? {
        for progress in parse::<Vec<pb::Progress>>(steps)? {
            if progress.steps_done == progress.steps_total {
                last = Some(progress);
            } else if progress.epoch_loss.is_some()
                || progress.wrote_checkpoint
                || reader.capacity() > BACKLOG / 2
            {
                let _ = reader.try_send(Ok(progress));
            }
        }
    }
    Ok(last)
}
