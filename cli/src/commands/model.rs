//! The commands on a learner's model: `train`, `evaluate`, `predict` and `export`.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use futures_util::TryStreamExt;
use gpud_client::training::Content;
use gpud_client::{Fault, Handle, Learner, Length, Plan, Reason, v1 as pb};

use crate::commands::recipe;
use crate::context::data::{self, Argument};
use crate::context::destination::Destination;
use crate::context::files::{self, Scratch};
use crate::output::progress::{self, Display};
use crate::output::render::{self, say};

#[derive(clap::Args)]
pub struct Inputs {
    /// The learner's name or id
    #[arg(value_name = "NAME")]
    learner: String,
    /// An .npz, .npy or safetensors file, or FILE.py:ENTRY, a function that returns a Dataset, a
    /// DataLoader or a list
    #[arg(long, value_name = "FILE|ID[:ENTRY]")]
    data: PathBuf,
    /// An argument for that function. It can be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = data::argument)]
    data_arg: Vec<Argument>,
    /// Processes that load a function's data [default: a DataLoader's own, else 0]
    #[arg(long, value_name = "N")]
    workers: Option<u32>,
    /// The array of inputs [default: x]; for a function, a dict's keys or a number of parts
    #[arg(long, value_name = "ARRAY|KEYS|N")]
    inputs: Option<String>,
    /// Examples in a batch [default: a DataLoader's own, else 32]
    #[arg(long, value_name = "N")]
    batch_size: Option<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Examples {
    #[command(flatten)]
    inputs: Inputs,
    /// The array of targets [default: y], or their key in a function's dicts
    #[arg(long, value_name = "ARRAY|KEY")]
    targets: Option<String>,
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
    /// Take the examples in the data's order
    #[arg(long)]
    no_shuffle: bool,
    /// Leave out an epoch's last batch if it is smaller
    #[arg(long)]
    drop_last: bool,
    /// Data to evaluate after each epoch and at the end
    #[arg(long, value_name = "FILE|ID[:ENTRY]")]
    valid: Option<PathBuf>,
    /// An argument for the function of --valid. It can be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = data::argument, requires = "valid")]
    valid_arg: Vec<Argument>,
    /// A second file that has the targets of --valid
    #[arg(long, value_name = "FILE|ID", requires = "valid")]
    valid_targets_from: Option<PathBuf>,
    /// Return once it has begun, and let it go on; `gpud wait` follows it
    #[arg(long)]
    detach: bool,
    #[command(flatten)]
    recipe: recipe::Flags,
}

#[derive(clap::Args)]
pub struct Evaluate {
    #[command(flatten)]
    examples: Examples,
    /// A function f(outputs, targets) in the model's source. It can be repeated
    #[arg(long, value_name = "FUNCTION")]
    metric: Vec<String>,
}

#[derive(clap::Args)]
pub struct Output {
    /// The file to write, in the format of its suffix, or - [default: keep it as a handle, and
    /// print the id]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The format, if no suffix says [default: npy or npz to predict, safetensors to export]
    #[arg(long, ignore_case = true, value_parser = ["npy", "npz", "safetensors", "pt", "csv"])]
    format: Option<String>,
}

#[derive(clap::Args)]
pub struct Predict {
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub struct Export {
    /// The learner's name or id
    #[arg(value_name = "NAME")]
    learner: String,
    #[command(flatten)]
    output: Output,
    /// Add all that `gpud create --weights` needs to resume exactly
    #[arg(long)]
    optimizer_state: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Inputs {
    async fn learner(&self, scratch: &Scratch) -> Result<Learner, Fault> {
        let learner = crate::context::admission::awake(&scratch.client, &self.learner).await?;
        Ok(self.batch_size.into_iter().fold(learner, Learner::with_batch_size))
    }

    async fn data(
        &self,
        scratch: &Scratch,
        named: &Path,
        args: &[Argument],
    ) -> Result<pb::Data, Fault> {
        let (file, entry) = data::split(named)?;
        if entry.is_none() && !args.is_empty() {
            let message = format!("{} is not a function, so it takes no arguments", file.display());
            return Err(Fault::invalid(message, "name one as FILE.py:ENTRY"));
        }
        let here = std::env::current_dir().unwrap_or_default();
        let function = entry.map(|entry| pb::DataFunction {
            entry,
            args: data::arguments(args),
            workers: self.workers,
            import_path: data::import_path(&file),
            cwd: here.to_string_lossy().into(),
        });
        let inputs = self.inputs.clone().unwrap_or_default();
        Ok(pb::Data { inputs, function, ..scratch.handle(&file).await?.data() })
    }
}

impl Examples {
    async fn data(
        &self,
        scratch: &Scratch,
        named: &Path,
        args: &[Argument],
        second: Option<&Path>,
    ) -> Result<pb::Data, Fault> {
        let mut data = self.inputs.data(scratch, named, args).await?;
        data.targets = self.targets.clone().unwrap_or_default();
        if let Some(second) = second {
            data.targets_handle = Some(scratch.handle(second).await?.id().into());
        }
        Ok(data)
    }

    async fn open(&self, scratch: &Scratch) -> Result<(Learner, pb::Data), Fault> {
        let Inputs { data, data_arg, .. } = &self.inputs;
        let learner = self.inputs.learner(scratch).await?;
        Ok((learner, self.data(scratch, data, data_arg, self.targets_from.as_deref()).await?))
    }
}

impl Output {
    /// Checks the name and the place, so that a slip is found before the work and not after it.
    fn open(
        &self,
        content: Content,
        json: bool,
    ) -> Result<(pb::Format, Option<Destination>), Fault> {
        let word = self.format.as_deref().unwrap_or_default().to_uppercase();
        let asked = pb::Format::from_str_name(&format!("FORMAT_{word}")).unwrap_or_default();
        let asked = content.check(asked.into())?;
        let Some(path) = &self.output else { return Ok((asked, None)) };
        let format = match content.format_of(path)? {
            pb::Format::Unspecified => asked,
            named if self.format.is_none() || named == asked => named,
            named => {
                let message = format!("{} names the format {named}, not {asked}", path.display());
                return Err(Fault::invalid(message, "leave out --format, or change the suffix"));
            }
        };
        Ok((format, Some(Destination::at(path, json)?)))
    }
}

pub async fn train(scratch: &Scratch, options: Train) -> Result<ExitCode, Fault> {
    let (examples, recipe) = (&options.examples, options.recipe.recipe()?);
    let (learner, data) = examples.open(scratch).await?;
    let validation = match &options.valid {
        Some(named) => {
            let second = options.valid_targets_from.as_deref();
            Some(examples.data(scratch, named, &options.valid_arg, second).await?)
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
        recipe,
    };
    if options.detach {
        return crate::context::work::detach_training(learner, plan, examples.inputs.json).await;
    }
    let mut training = learner.train(plan).await?;
    let mut display = Display::new(examples.inputs.json);
    while let Some(progress) = training.try_next().await? {
        let shown = display.show(&progress);
        if progress.steps_done == progress.steps_total {
            render::check_written(shown);
            super::checkpoints::warn_if_unprotected(&scratch.client, &learner).await;
            return Ok(ExitCode::SUCCESS);
        }
        if let Err(error) = shown {
            let pb::Progress { steps_done, steps_total, .. } = progress;
            let why = match error.kind() {
                ErrorKind::BrokenPipe => "its output was closed".into(),
                _ => format!("its output cannot be written: {error}"),
            };
            let of = if steps_total == 0 { String::new() } else { format!(" of {steps_total}") };
            let message = format!("training was stopped near step {steps_done}{of}, since {why}");
            return Err(Fault::precondition(
                message,
                "the learner keeps those steps; train again to go on",
            ));
        }
    }
    Err(Fault::unavailable("training was stopped before its last step"))
}

pub async fn evaluate(
    scratch: &Scratch,
    Evaluate { examples: options, metric }: Evaluate,
) -> Result<ExitCode, Fault> {
    let (learner, data) = options.open(scratch).await?;
    let metrics = learner.evaluate_with(data, metric).await?;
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
    let (format, destination) = output.open(Content::Predictions, inputs.json)?;
    let learner = inputs.learner(scratch).await?.with_format(format);
    let make = async |learner: Learner| {
        Ok(learner.predict(inputs.data(scratch, &inputs.data, &inputs.data_arg).await?).await?)
    };
    produce(scratch, learner, destination, inputs.json, make).await
}

pub async fn export(scratch: &Scratch, options: Export) -> Result<ExitCode, Fault> {
    let content = Content::of_export(options.optimizer_state);
    let (format, destination) = options.output.open(content, options.json)?;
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
    produce(scratch, learner.with_format(format), destination, options.json, make).await
}

/// Makes a result, and writes it to the destination or keeps it.
async fn produce(
    scratch: &Scratch,
    learner: Learner,
    destination: Option<Destination>,
    json: bool,
    make: impl AsyncFnOnce(Learner) -> Result<Handle, Fault>,
) -> Result<ExitCode, Fault> {
    let Some(destination) = destination else {
        let kept = scratch.client.kept_session().await?;
        return Ok(files::announce(&make(learner.with_results_in(&kept)).await?, json));
    };
    destination.deliver(&make(learner.with_results_in(&scratch.session)).await?, json).await
}
