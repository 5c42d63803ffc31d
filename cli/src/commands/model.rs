//! The commands on a learner's model: `train`, `evaluate`, `predict` and `export`.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use futures_util::TryStreamExt;
use gpud_client::{Fault, Handle, Learner, Length, Plan, Reason, v1 as pb};

use crate::context::destination::Destination;
use crate::context::files::{self, Scratch};
use crate::output::progress::{self, Display};
use crate::output::render::{self, say};

#[derive(clap::Args)]
pub struct Inputs {
    /// The learner's name or id
    #[arg(value_name = "NAME")]
    learner: String,
    /// An .npz, .npy or safetensors file
    #[arg(long, value_name = "FILE|ID")]
    data: PathBuf,
    /// The array of inputs
    #[arg(long, value_name = "ARRAY", default_value = "x")]
    inputs: String,
    /// Examples in a batch
    #[arg(long, value_name = "N", default_value_t = 32)]
    batch_size: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Examples {
    #[command(flatten)]
    inputs: Inputs,
    /// The array of targets
    #[arg(long, value_name = "ARRAY", default_value = "y")]
    targets: String,
    /// A second file that has the targets, as .npy inputs need
    #[arg(long, value_name = "FILE|ID")]
    targets_from: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Train {
    #[command(flatten)]
    examples: Examples,
    /// Train until this many epochs have ended
    #[arg(long, value_name = "N", default_value_t = 1)]
    epochs: u64,
    /// Take this many steps instead
    #[arg(long, value_name = "N", conflicts_with = "epochs")]
    steps: Option<u64>,
    /// Take the examples in the file's order
    #[arg(long)]
    no_shuffle: bool,
    /// Leave out an epoch's last batch if it is smaller
    #[arg(long)]
    drop_last: bool,
    /// Data to evaluate after each epoch and at the end
    #[arg(long, value_name = "FILE|ID")]
    valid: Option<PathBuf>,
    /// A second file that has the targets of --valid
    #[arg(long, value_name = "FILE|ID", requires = "valid")]
    valid_targets_from: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Predict {
    #[command(flatten)]
    inputs: Inputs,
    /// The .npy file to write, or - [default: keep it as a handle, and print the id]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Export {
    /// The learner's name or id
    #[arg(value_name = "NAME")]
    learner: String,
    /// The safetensors file to write, or - [default: keep it as a handle, and print the id]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Add all that `gpud create --weights` needs to resume exactly
    #[arg(long)]
    optimizer_state: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Inputs {
    async fn learner(&self, scratch: &Scratch) -> Result<Learner, Fault> {
        Ok(crate::context::admission::awake(&scratch.client, &self.learner)
            .await?
            .with_batch_size(self.batch_size))
    }

    async fn data(&self, scratch: &Scratch, file: &Path) -> Result<pb::Data, Fault> {
        Ok(pb::Data { inputs: self.inputs.clone(), ..scratch.handle(file).await?.data() })
    }
}

impl Examples {
    async fn data(
        &self,
        scratch: &Scratch,
        file: &Path,
        second: Option<&Path>,
    ) -> Result<pb::Data, Fault> {
        let mut data = self.inputs.data(scratch, file).await?;
        data.targets = self.targets.clone();
        if let Some(second) = second {
            data.targets_handle = Some(scratch.handle(second).await?.id().into());
        }
        Ok(data)
    }

    async fn open(&self, scratch: &Scratch) -> Result<(Learner, pb::Data), Fault> {
        let learner = self.inputs.learner(scratch).await?;
        Ok((learner, self.data(scratch, &self.inputs.data, self.targets_from.as_deref()).await?))
    }
}

pub async fn train(scratch: &Scratch, options: Train) -> Result<ExitCode, Fault> {
    let examples = &options.examples;
    let (learner, data) = examples.open(scratch).await?;
    let validation = match &options.valid {
        Some(file) => {
            Some(examples.data(scratch, file, options.valid_targets_from.as_deref()).await?)
        }
        None => None,
    };
    let length = options.steps.map_or(Length::Epochs(options.epochs), Length::Steps);
    let plan = Plan {
        data,
        length,
        shuffle: !options.no_shuffle,
        drop_last: options.drop_last,
        validation,
        recipe: Default::default(),
    };
    let mut training = learner.train(plan).await?;
    let mut display = Display::new(examples.inputs.json);
    while let Some(progress) = training.try_next().await? {
        let shown = display.show(&progress);
        if progress.steps_done == progress.steps_total {
            render::check_written(shown);
            return Ok(ExitCode::SUCCESS);
        }
        if let Err(error) = shown {
            let pb::Progress { steps_done, steps_total, .. } = progress;
            let why = match error.kind() {
                ErrorKind::BrokenPipe => "its output was closed".into(),
                _ => format!("its output cannot be written: {error}"),
            };
            let message = format!(
                "training was stopped near step {steps_done} of {steps_total}, since {why}"
            );
            return Err(Fault::precondition(
                message,
                "the learner keeps those steps; train again to go on",
            ));
        }
    }
    Err(Fault::unavailable("training was stopped before its last step"))
}

pub async fn evaluate(scratch: &Scratch, options: Examples) -> Result<ExitCode, Fault> {
    let (learner, data) = options.open(scratch).await?;
    let metrics = learner.evaluate(data).await?;
    say(match options.inputs.json {
        true => render::json(&metrics),
        false => format!("{}, on {} examples", progress::metrics(&metrics), metrics.examples),
    });
    Ok(ExitCode::SUCCESS)
}

pub async fn predict(
    scratch: &Scratch,
    Predict { inputs, output }: Predict,
) -> Result<ExitCode, Fault> {
    let learner = inputs.learner(scratch).await?;
    let make = async |learner: Learner| {
        Ok(learner.predict(inputs.data(scratch, &inputs.data).await?).await?)
    };
    produce(scratch, learner, output, inputs.json, make).await
}

pub async fn export(scratch: &Scratch, options: Export) -> Result<ExitCode, Fault> {
    let learner = match crate::context::admission::awake(&scratch.client, &options.learner).await {
        // The daemon then exports from a copy.
        Err(fault) if fault.reason() == Reason::NotAdmitted => {
            scratch.client.find_learner(&options.learner).await?
        }
        learner => learner?,
    };
    let make = async |learner: Learner| match options.optimizer_state {
        true => Ok(learner.checkpoint().await?),
        false => Ok(learner.export().await?),
    };
    produce(scratch, learner, options.output.clone(), options.json, make).await
}

/// Makes a result, and writes it to `output` or keeps it.
async fn produce(
    scratch: &Scratch,
    learner: Learner,
    output: Option<PathBuf>,
    json: bool,
    make: impl AsyncFnOnce(Learner) -> Result<Handle, Fault>,
) -> Result<ExitCode, Fault> {
    let Some(output) = output else {
        let kept = scratch.client.kept_session().await?;
        return Ok(files::announce(&make(learner.with_results_in(&kept)).await?, json));
    };
    let destination = Destination::at(&output, json)?;
    destination.deliver(&make(learner.with_results_in(&scratch.session)).await?, json).await
}
