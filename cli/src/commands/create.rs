//! `gpud create`: makes a kept learner from a model's source file.

use std::path::PathBuf;
use std::process::ExitCode;

use gpud_client::{Client, Error, Fault, Session, v1 as pb};

use crate::context::admission::note;
use crate::context::data::{self, Argument};
use crate::context::files::Scratch;
use crate::context::python::{interpreter, split_model};
use crate::output::render::{self, say};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Options {
    /// The learner's name
    name: String,
    /// Python source, and the function in it that returns an nn.Module [default entry: build]
    #[arg(long, value_name = "FILE|ID[:ENTRY]")]
    model: String,
    /// An argument for that function. It can be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = data::argument)]
    arg: Vec<Argument>,
    /// A safetensors, .pt or .npz file; one that has optimiser state resumes exactly
    #[arg(long, value_name = "FILE|ID")]
    weights: Option<PathBuf>,
    /// Load only the weights whose names and shapes match, and name the rest
    #[arg(long, requires = "weights")]
    partial_weights: bool,
    /// cross-entropy, mse, bce, or a function in the source [default: the model's own loss, else
    /// cross-entropy]
    #[arg(long)]
    loss: Option<String>,
    /// The optimiser [default: adam]
    #[arg(long, ignore_case = true, value_parser = ["sgd", "adam", "adamw"])]
    optimizer: Option<String>,
    /// The learning rate [default: 0.001]
    #[arg(long, value_name = "X")]
    lr: Option<f64>,
    /// The weight decay [default: 0, or 0.01 for adamw]
    #[arg(long, value_name = "X")]
    weight_decay: Option<f64>,
    /// For sgd: the momentum [default: 0]
    #[arg(long, value_name = "X")]
    momentum: Option<f64>,
    /// For sgd: use Nesterov's momentum
    #[arg(long)]
    nesterov: bool,
    /// For adam and adamw: the decay of the mean gradient [default: 0.9]
    #[arg(long, value_name = "X")]
    beta1: Option<f64>,
    /// For adam and adamw: the decay of the mean squared gradient [default: 0.999]
    #[arg(long, value_name = "X")]
    beta2: Option<f64>,
    /// For adam and adamw: the term that is added to the denominator [default: 1e-8]
    #[arg(long, value_name = "X")]
    eps: Option<f64>,
    /// The precision of the forward pass [default: fp32]
    #[arg(long, ignore_case = true, value_parser = ["fp32", "bf16", "fp16"])]
    precision: Option<String>,
    /// Seeds the first weights, dropout and shuffling
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// An interpreter with gpud, torch and numpy [default: the python3 beside gpud, else on PATH]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// cpu, cuda, cuda:N or a UUID [default: the GPU with the most free memory, or cpu]
    #[arg(long)]
    device: Option<String>,
    #[command(flatten)]
    admission: crate::context::admission::Flags,
    /// Come back from a crash at a snapshot that is renewed this often, such as 5m or 0
    #[arg(long, value_name = "DURATION")]
    recover: Option<String>,
    /// Replace the learner that has this name, once the new one is built
    #[arg(long)]
    replace: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(scratch: &Scratch, options: Options) -> Result<ExitCode, Fault> {
    let python = interpreter(options.python.as_deref())?;
    let (file, entry) = split_model(&options.model);
    let source = scratch.handle(file).await?;
    let weights = match &options.weights {
        Some(weights) => Some(scratch.handle(weights).await?.id().into()),
        None => None,
    };
    let named = |prefix: &str, word: Option<String>| {
        format!("{prefix}_{}", word.unwrap_or_default().to_uppercase())
    };
    let kind = pb::OptimizerKind::from_str_name(&named("OPTIMIZER_KIND", options.optimizer));
    let precision = pb::Precision::from_str_name(&named("PRECISION", options.precision));
    let Options { lr, weight_decay, momentum, beta1, beta2, eps, .. } = options;
    let (kind, nesterov) = (kind.unwrap_or_default().into(), options.nesterov.then_some(true));
    let model = pb::Model {
        weights,
        loss: options.loss,
        optimizer: Some(pb::Optimizer {
            kind,
            lr,
            weight_decay,
            momentum,
            nesterov,
            beta1,
            beta2,
            eps,
        }),
        precision: precision.unwrap_or_default().into(),
        seed: options.seed,
        import_path: data::import_path(file),
        args: data::arguments(&options.arg),
        partial_weights: options.partial_weights,
        ..source.model(entry)
    };
    let request = pb::CreateLearnerRequest {
        name: Some(options.name),
        label: format!("{}:{entry}", source.info().label),
        device: options.device,
        python: Some(pb::Python { executable: python, ..Default::default() }),
        model: Some(model),
        keep: true,
        recover: options.recover,
        replace: options.replace,
        ..options.admission.request()
    };
    keep(&scratch.client, &scratch.session, request, options.json).await
}

/// Makes a kept learner, and says where it is.
pub async fn keep(
    client: &Client,
    session: &Session,
    request: pb::CreateLearnerRequest,
    json: bool,
) -> Result<ExitCode, Fault> {
    let learner = session.create_with(request).await.map_err(|error| match error {
        Error::AlreadyExists(mut fault) => {
            fault.hint = "pass --replace to replace it, or choose another name".into();
            fault
        }
        other => other.into(),
    })?;
    let learner = learner.info();
    if let Some(warning) = &learner.logout_warning {
        note(warning.clone());
    }
    for id in &learner.replacing {
        let end = client.learner(id).await.ok().and_then(|old| old.end);
        let how = match end.and_then(|end| end.unfinished) {
            Some(why) => format!("has ended: {why}"),
            None => format!("is still finishing its work; `gpud destroy {id}` ends it now"),
        };
        note(format!("the replaced learner {id} {how}"));
    }
    learner.unmatched.iter().for_each(name_unmatched);
    let devices: Vec<_> = learner.devices.iter().map(|device| device.name.as_str()).collect();
    say(match json {
        true => render::json(learner),
        false => format!("{}: ready on {}", render::title(learner), devices.join(", ")),
    });
    Ok(ExitCode::SUCCESS)
}

fn name_unmatched(unmatched: &pb::Unmatched) {
    for (names, what) in [
        (&unmatched.missing, "not loaded, since the file lacks them"),
        (&unmatched.mismatched, "not loaded, since their shapes differ"),
        (&unmatched.unused, "not used, since the model lacks them"),
    ] {
        if !names.is_empty() {
            note(format!("{what}: {}", names.join(", ")));
        }
    }
}
