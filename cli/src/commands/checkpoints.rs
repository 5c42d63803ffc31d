//! `gpud checkpoint` and `gpud restore`, which write a whole learner to a file and read it back.

use std::path::PathBuf;
use std::process::ExitCode;

use gpud_client::{Client, Fault, Learner, Target, full_path, v1 as pb};

use super::create;
use crate::context::admission::{self, awake, connect};
use crate::context::python::interpreter;
use crate::output::render::{self, say};

#[derive(clap::Args)]
pub struct Checkpoint {
    /// The learner's name or id
    #[arg(value_name = "NAME")]
    learner: String,
    /// The file to write
    file: PathBuf,
    /// Go ahead even if the file would lack its threads, child processes or some random state
    #[arg(long)]
    with_loss: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Restore {
    /// A checkpoint. Like any pickle it runs code, so give only one that you trust
    file: PathBuf,
    /// The learner's name [default: the file's, without its extension]
    #[arg(long)]
    name: Option<String>,
    /// An interpreter with gpud and the learner's libraries [default: the python3 beside gpud]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// Go ahead even if the libraries have other versions than those that wrote it
    #[arg(long)]
    any_libraries: bool,
    /// cpu, cuda, cuda:N, a UUID, or several [default: the GPU with the most free memory, or cpu]
    #[arg(long)]
    device: Option<String>,
    #[command(flatten)]
    admission: admission::Flags,
    /// Come back from a crash at a snapshot that is renewed this often, such as 5m or 0
    #[arg(long, value_name = "DURATION")]
    recover: Option<String>,
    /// Replace the learner that has this name, once the new one is restored
    #[arg(long)]
    replace: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// For the end of a command that has changed a learner.
pub async fn warn_if_unprotected(client: &Client, learner: &Learner) {
    if learner.info().recovery.is_some()
        && let Ok(now) = client.learner(learner.id()).await
    {
        render::unprotected(&now).into_iter().for_each(admission::note);
    }
}

pub async fn checkpoint(target: &Target, options: Checkpoint) -> Result<ExitCode, Fault> {
    let Checkpoint { learner, file, with_loss, json } = options;
    let (path, client) = (full_path(&file)?, connect(target).await?);
    let learner = awake(&client, &learner).await?;
    let request = pb::CheckpointRequest { learner: learner.id().into(), path, with_loss };
    let written = client.checkpoint_learner(request).await?;
    let (title, size) = (render::title(learner.info()), render::bytes(Some(written.nbytes)));
    say(match json {
        true => render::json(&written),
        false => render::plain(&format!("{title}: wrote {size} to {}", file.display())),
    });
    Ok(ExitCode::SUCCESS)
}

pub async fn restore(target: &Target, options: Restore) -> Result<ExitCode, Fault> {
    let Restore { file, any_libraries, device, recover, replace, .. } = options;
    // The worker checks what it holds, but a slip in the path should not wait in the queue.
    std::fs::metadata(&file).map_err(|error| {
        Fault::invalid(format!("cannot read {}: {error}", file.display()), "check the path")
    })?;
    let text = |part: Option<&std::ffi::OsStr>| part.unwrap_or_default().to_string_lossy().into();
    let executable = interpreter(options.python.as_deref())?;
    let request = pb::CreateLearnerRequest {
        name: options.name.or_else(|| Some(text(file.file_stem()))),
        label: text(file.file_name()),
        python: Some(pb::Python { executable, ..Default::default() }),
        restore: Some(pb::Restore { path: full_path(&file)?, any_libraries }),
        keep: true,
        device,
        recover,
        replace,
        ..options.admission.request()
    };
    let client = connect(target).await?;
    create::keep(&client, &client.kept_session().await?, request, options.json).await
}
