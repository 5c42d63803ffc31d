//! The `gpud` executable. It parses the command line and runs one command.
//!
//! Its layers, of which each imports only earlier ones, are `output`, `context`, then `commands`
//! and `bridge` side by side, and this file.

/// What `--help` says of a command after its flags. `make reference` copies it into the manual.
macro_rules! details {
    ($command:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/help/", $command, ".txt"))
    };
}

mod bridge;
mod commands;
mod context;
mod output;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use gpud_client::{Fault, Target, v1};
use gpud_worker::privileges::assume;

use crate::commands::{
    batch_size, checkpoints, config, create, daemon, doctor, handles, install, kernel, learners,
    model, run, serve, top, usage, work,
};
use crate::context::files::Scratch;
use crate::context::process::{block_on, ignore_scheduler_warnings, own_path, until_signalled};
use crate::output::render;

/// Train in a worker, destroy it, and get every byte of GPU memory back.
#[derive(Parser)]
#[command(name = "gpud", version, after_long_help = details!("gpud"))]
struct Arguments {
    /// The daemon's socket [default: GPUD_SOCKET, else the job's, the system's or your own]
    #[arg(long, global = true, value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Show devices, learners and handles (the default)
    #[command(after_long_help = details!("status"))]
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Watch devices and learners live
    #[command(after_long_help = details!("top"))]
    Top,
    /// Store a file as a handle, and print its id
    #[command(after_long_help = details!("put"))]
    Put {
        /// The file, or - for standard input
        file: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Write a handle to a file
    #[command(after_long_help = details!("get"))]
    Get {
        /// The handle's id
        id: String,
        /// The file to write, or - for standard output
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove handles
    #[command(after_long_help = details!("rm"))]
    Rm {
        /// Their ids
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List the handles
    #[command(after_long_help = details!("handles"))]
    Handles {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Make a learner of a model; it stays until it is destroyed
    #[command(after_long_help = details!("create"))]
    Create(create::Options),
    /// Train a learner, from where it last stopped
    #[command(after_long_help = details!("train"))]
    Train(model::Train),
    /// Show a learner's loss and accuracy on some data
    #[command(after_long_help = details!("evaluate"))]
    Evaluate(model::Evaluate),
    /// Save a learner's outputs for some inputs
    #[command(after_long_help = details!("predict"))]
    Predict(model::Predict),
    /// Save a learner's weights
    #[command(after_long_help = details!("export"))]
    Export(model::Export),
    /// Write a whole learner to a file, and leave it running
    #[command(after_long_help = details!("checkpoint"))]
    Checkpoint(checkpoints::Checkpoint),
    /// Make a learner of a checkpoint; it stays until it is destroyed
    #[command(after_long_help = details!("restore"))]
    Restore(checkpoints::Restore),
    /// Run any command, and reclaim all that it started when it exits
    #[command(after_long_help = details!("run"))]
    Run(run::Options),
    /// Follow a learner's detached or submitted work to its end
    #[command(after_long_help = details!("wait"))]
    Wait(work::Options),
    /// Stop a learner's detached or submitted work, and keep the learner
    #[command(after_long_help = details!("cancel"))]
    Cancel(work::Options),
    /// Register the gpud kernel with Jupyter, or remove it
    #[command(subcommand)]
    Kernel(kernel::Action),
    /// Print a learner's recent output
    #[command(after_long_help = details!("logs"))]
    Logs {
        /// The learner's name or id
        #[arg(value_name = "NAME")]
        learner: String,
        /// Go on until the learner ends
        #[arg(short, long)]
        follow: bool,
    },
    /// Show what holds a learner's memory
    #[command(after_long_help = details!("memory"))]
    Memory {
        /// The learner's name or id
        #[arg(value_name = "NAME")]
        learner: String,
        /// How many of the largest tensors to list [default: 20]
        #[arg(long, value_name = "N")]
        top: Option<u32>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Find the largest batch size that trains
    #[command(after_long_help = details!("batch-size"))]
    BatchSize(batch_size::Options),
    /// Free a learner's device memory and keep its state; its next use brings it back
    #[command(after_long_help = details!("park"))]
    Park {
        /// The learner's name or id
        #[arg(value_name = "NAME")]
        learner: String,
        /// Why, for its owner to read
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        /// Where it is to come back [default: as it first asked]
        #[arg(long)]
        device: Option<String>,
        /// Go ahead even if that ends its threads or child processes, or loses random state
        #[arg(long)]
        with_loss: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Destroy learners, and show what that freed
    #[command(group = clap::ArgGroup::new("which").required(true))]
    #[command(after_long_help = details!("destroy"))]
    Destroy {
        /// A learner's name or id
        #[arg(group = "which", value_name = "NAME|ID")]
        learner: Option<String>,
        /// Every learner of yours
        #[arg(long, group = "which")]
        all: bool,
        /// Why, for its owner to read
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print what happens, as it happens
    #[command(after_long_help = details!("events"))]
    Events {
        /// Print one JSON object on each line
        #[arg(long)]
        json: bool,
    },
    /// Show the GiB-hours that each user has held
    #[command(after_long_help = details!("usage"))]
    Usage(usage::Options),
    /// Check this machine, and prove that a destroy gives memory back
    #[command(after_long_help = details!("doctor"))]
    Doctor {
        /// The device to test [default: the GPU with the most free memory, or cpu]
        #[arg(long)]
        device: Option<String>,
        /// Print all that a bug report needs; on a GPU, also test parking and limits
        #[arg(long)]
        report: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Run the daemon in the foreground; clients otherwise start it by themselves
    #[command(after_long_help = details!("serve"))]
    Serve(serve::Options),
    /// Admit no more learners, for maintenance; running ones go on
    #[command(after_long_help = details!("drain"))]
    Drain {
        /// Why, for those who are turned away
        #[arg(long, value_name = "TEXT", conflicts_with = "cancel")]
        reason: Option<String>,
        /// Admit learners again
        #[arg(long)]
        cancel: bool,
    },
    /// Destroy every learner, release every handle, and end the daemon
    #[command(after_long_help = details!("stop"))]
    Stop {
        /// Destroy kept learners too, instead of refusing
        #[arg(long)]
        force: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Check a config file, or print a sample
    Config(config::Options),
    /// Install the systemd service
    #[command(after_long_help = details!("install"))]
    Install(install::InstallOptions),
    /// Remove the systemd service
    #[command(after_long_help = details!("uninstall"))]
    Uninstall(install::Options),
    /// Print a shell's completion script
    #[command(after_long_help = details!("completions"))]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    #[command(hide = true)]
    Bridge(bridge::Options),
    #[command(hide = true)]
    Warm(commands::warm::Options),
}

fn main() -> ExitCode {
    if let Some(result) = helper() {
        return result.map_or_else(
            |error| render::fail(&Fault::precondition(error.to_string(), "")),
            |()| ExitCode::SUCCESS,
        );
    }
    run(Arguments::parse()).unwrap_or_else(|fault| render::fail(&fault))
}

/// Runs a hidden subcommand that the daemon starts, if this is one. These come before argument
/// parsing and the runtime, because a keeper lives as long as its learner and should stay small.
fn helper() -> Option<std::io::Result<()>> {
    let mut words = std::env::args_os().skip(1).map(|word| word.into_string().unwrap_or_default());
    Some(match words.next()?.as_str() {
        "keeper" => assume()
            .and_then(|()| gpud_worker::keeper::run(words.next().and_then(|pid| pid.parse().ok()))),
        "launch" => assume().and_then(|()| gpud_worker::launch::run()),
        "holder" => gpud_daemon::run_holder(),
        "probe" => gpud_worker::probe::run(
            std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|gpus| !gpus.is_empty()),
        ),
        _ => return None,
    })
}

fn run(Arguments { socket, command }: Arguments) -> Result<ExitCode, Fault> {
    let target =
        || Ok(socket.as_ref().map_or_else(Target::from_env, Target::at)?.with_program(own_path()));
    match command.unwrap_or(Command::Status { json: false }) {
        Command::Status { json } => block_on(daemon::status(&target()?, json)),
        Command::Destroy { learner, reason, json, .. } => {
            block_on(learners::destroy(&target()?, learner, reason, json))
        }
        Command::Park { learner, reason, device, with_loss, json } => block_on(learners::park(
            &target()?,
            v1::ParkRequest { learner, reason, device, with_loss, lossless: false },
            json,
        )),
        Command::Drain { reason, cancel } => {
            block_on(daemon::drain(&target()?, v1::DrainRequest { drain: !cancel, reason }))
        }
        Command::Events { json } => block_on(daemon::events(&target()?, json)),
        Command::Top => until_signalled(top::run(&target()?)),
        Command::Put { file, json } => block_on(handles::put(&target()?, &file, json)),
        Command::Get { id, output, json } => {
            until_signalled(handles::get(&target()?, &id, &output, json))
        }
        Command::Rm { ids, json } => block_on(handles::remove(&target()?, &ids, json)),
        Command::Handles { json } => block_on(handles::list(&target()?, json)),
        Command::Create(options) => {
            block_on(Scratch::during(&target()?, "gpud create", async |s| {
                create::run(s, options).await
            }))
        }
        Command::Train(options) => {
            until_signalled(Scratch::during(&target()?, "gpud train", async |s| {
                model::train(s, options).await
            }))
        }
        Command::Evaluate(options) => {
            block_on(Scratch::during(&target()?, "gpud evaluate", async |s| {
                model::evaluate(s, options).await
            }))
        }
        Command::Predict(options) => {
            until_signalled(Scratch::during(&target()?, "gpud predict", async |s| {
                model::predict(s, options).await
            }))
        }
        Command::Export(options) => {
            until_signalled(Scratch::during(&target()?, "gpud export", async |s| {
                model::export(s, options).await
            }))
        }
        Command::Checkpoint(options) => block_on(checkpoints::checkpoint(&target()?, options)),
        Command::Restore(options) => block_on(checkpoints::restore(&target()?, options)),
        Command::Memory { learner, top, json } => {
            block_on(learners::memory(&target()?, &learner, top, json))
        }
        Command::BatchSize(options) => batch_size::run(socket, options),
        Command::Usage(options) => block_on(usage::run(&target()?, options)),
        Command::Config(options) => config::run(options),
        Command::Install(options) => install::install(options),
        Command::Uninstall(options) => install::uninstall(options),
        Command::Kernel(action) => kernel::run(action),
        Command::Run(options) => block_on(run::run(&target()?, options)),
        Command::Wait(options) => until_signalled(work::wait(&target()?, options)),
        Command::Cancel(options) => block_on(work::cancel(&target()?, options)),
        Command::Logs { learner, follow } => block_on(learners::logs(&target()?, &learner, follow)),
        Command::Doctor { device, report: true, json } => {
            block_on(doctor::report::run(target(), device, json))
        }
        Command::Doctor { device, json, .. } => block_on(doctor::run(&target()?, device, json)),
        Command::Stop { force, json } => block_on(daemon::stop(&target()?, force, json)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "gpud", &mut script);
            render::say(String::from_utf8_lossy(&script).trim_end());
            Ok(ExitCode::SUCCESS)
        }
        Command::Serve(options) => serve::run(socket, &options),
        Command::Warm(options) => commands::warm::run(target, options),
        Command::Bridge(options) => {
            ignore_scheduler_warnings();
            block_on(bridge::run(target(), options))
        }
    }
}
