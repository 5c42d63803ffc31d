//! The flags of `gpud train` that make its recipe.

use std::path::{Path, PathBuf};

use gpud_client::training::Content;
use gpud_client::{Fault, v1 as pb};

#[derive(clap::Args)]
#[command(next_help_heading = "Recipe")]
pub struct Flags {
    /// How the learning rate changes [default: an unfinished schedule, else constant]
    #[arg(long, ignore_case = true, value_parser = ["constant", "cosine", "linear", "one-cycle"])]
    schedule: Option<String>,
    /// Raise the learning rate over this many steps first
    #[arg(long, value_name = "N")]
    warmup: Option<u64>,
    /// The schedule's length, over any number of commands [default: this one's steps]
    #[arg(long, value_name = "N")]
    schedule_steps: Option<u64>,
    /// Clip the norm of all gradients to this
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    clip: Option<f64>,
    /// Add up the gradients of this many batches for each step [default: 1]
    #[arg(long, value_name = "N")]
    accumulate: Option<u32>,
    /// A function f(outputs, targets) in the model's source, for --valid. It can be repeated
    #[arg(long, value_name = "FUNCTION", requires = "valid")]
    metric: Vec<String>,
    /// Write all that `gpud create --weights` needs to resume, after each epoch and at the end
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Write the checkpoint every N steps instead of after each epoch
    #[arg(long, value_name = "N", requires = "checkpoint")]
    checkpoint_every: Option<u64>,
    /// Keep the weights that do best on --valid in this file
    #[arg(long, value_name = "FILE", requires = "valid")]
    best: Option<PathBuf>,
    /// loss, accuracy, max:METRIC or min:METRIC [default: loss]
    #[arg(long, value_name = "FIGURE", requires = "best")]
    best_by: Option<String>,
    /// Give up an unfinished epoch, and with --schedule an unfinished schedule
    #[arg(long)]
    restart: bool,
}

impl Flags {
    pub fn recipe(&self) -> Result<pb::Recipe, Fault> {
        let word = self.schedule.as_deref().unwrap_or_default().to_uppercase().replace('-', "_");
        let schedule = pb::Schedule::from_str_name(&format!("SCHEDULE_{word}"));
        Ok(pb::Recipe {
            schedule: schedule.unwrap_or_default().into(),
            warmup_steps: self.warmup,
            schedule_steps: self.schedule_steps,
            clip: self.clip,
            accumulate: self.accumulate,
            metrics: self.metric.clone(),
            checkpoint: for_worker(self.checkpoint.as_deref(), Content::Checkpoint)?,
            checkpoint_steps: self.checkpoint_every,
            best: for_worker(self.best.as_deref(), Content::Weights)?,
            best_by: self.best_by.clone(),
            restart: self.restart,
        })
    }
}

/// The worker writes the file, and it has a directory and standard streams of its own.
fn for_worker(path: Option<&Path>, content: Content) -> Result<Option<String>, Fault> {
    let Some(path) = path else { return Ok(None) };
    content.format_of(path)?;
    let is_stream =
        path == Path::new("-") || path.starts_with("/dev/fd") || path.starts_with("/proc");
    let is_stream = is_stream || path.parent() == Some(Path::new("/dev"));
    let whole = std::path::absolute(path).ok().filter(|_| !is_stream);
    match whole.and_then(|whole| whole.into_os_string().into_string().ok()) {
        Some(whole) => Ok(Some(whole)),
        None => Err(Fault::invalid(
            format!("the learner cannot write {}", path.display()),
            "name a plain file, whose path is UTF-8",
        )),
    }
}
