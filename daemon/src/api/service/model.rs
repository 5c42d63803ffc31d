//! Serves the calls on a learner's model. Requests are checked here, and files in the worker.

use gpud_proto::units::format_bytes;
use gpud_proto::v1::{self as pb, OptimizerKind};
use gpud_proto::{Fault, Reason};
use gpud_wire::paths;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::copies::Discard;
use super::jobs::{Job, PreparedJob};
use super::{ReplyStream, Service};
use crate::access::privacy::Visible;
use crate::access::{Caller, Right};
use crate::config::policy::Policy;
use crate::workers::jobs::{Report, parse};

/// How many reports wait for a slow reader. Once half are in use, only the ends of epochs are
/// added.
const BACKLOG: usize = 8192;

/// Checks a request for a model, and fills in the interpreter and environment that it leaves out.
pub fn complete(request: &mut pb::CreateLearnerRequest, policy: &Policy) -> Result<(), Fault> {
    let Some(model) = request.model.as_ref().filter(|_| request.command.is_empty()) else {
        return Ok(());
    };
    if model.source.is_empty() {
        let hint = "upload the model's Python source, and give that handle's id as `source`";
        return Err(Fault::invalid("the model has no source", hint));
    }
    if pb::Precision::try_from(model.precision).is_err() {
        return Err(Fault::invalid("the precision is unknown", "use FP32, BF16 or FP16"));
    }
    model.optimizer.as_ref().map(check_optimizer).transpose()?;
    let python = request.python.get_or_insert_default();
    if python.executable.is_empty() {
        let found = paths::default_python(&std::env::current_exe().unwrap_or_default());
        let hint = "name an interpreter that has gpud, torch and numpy";
        let found =
            found.ok_or_else(|| Fault::precondition("the daemon finds no python3", hint))?;
        python.executable = found.to_string_lossy().into();
    }
    if python.preload.is_empty() {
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

impl Service {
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
        let mut ids = data_handles(request.data.as_ref())?;
        if request.validation.is_some() {
            ids.extend(data_handles(request.validation.as_ref())?);
        }
        let prepared = self.prepare_job("train", &request, ids, caller).await?;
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
            .prepare_job("evaluate", &request, data_handles(request.data.as_ref())?, caller)
            .await?;
        parse(self.start(request.learner, prepared, caller).await?.finish().await?.0)
    }

    pub(super) async fn predict_with_model(
        &self,
        request: pb::PredictRequest,
        caller: &Caller,
    ) -> Result<pb::Handle, Fault> {
        check_count("the batch size", request.batch_size)?;
        let prepared = self
            .prepare_job("predict", &request, data_handles(request.data.as_ref())?, caller)
            .await?;
        self.produce(request.learner, prepared, request.session, "predictions.npy", caller).await
    }

    pub(super) async fn export_model(
        &self,
        request: pb::ExportRequest,
        caller: &Caller,
    ) -> Result<pb::Handle, Fault> {
        let export = async |learner: &str| {
            let prepared = self.prepare_job("export", &request, Vec::new(), caller).await?;
            let session = request.session.clone();
            self.produce(learner.into(), prepared, session, "weights.safetensors", caller).await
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
            let message = format!(
                "this learner is parked: it holds no device memory, and {held} of host memory"
            );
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
            } else if progress.epoch_loss.is_some() || reader.capacity() > BACKLOG / 2 {
                let _ = reader.try_send(Ok(progress));
            }
        }
    }
    Ok(last)
}
