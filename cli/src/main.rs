//! The one `gpud` binary: commands and rendering, no policy.

mod bridge;
mod commands;
mod doctor;
mod render;
mod serve;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use gpud_client::{Fault, Target};

/// Train in a worker, destroy it, and get every byte of GPU memory back.
#[derive(Parser)]
#[command(name = "gpud", version)]
struct Arguments {
    /// The daemon's socket [default: GPUD_SOCKET, else the system daemon's, else your own]
    #[arg(long, global = true, value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Show devices, learners and handles (the default)
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Destroy learners, and show what that freed
    #[command(group = clap::ArgGroup::new("which").required(true))]
    Destroy {
        /// A learner's name or id
        #[arg(group = "which", value_name = "NAME|ID")]
        learner: Option<String>,
        /// Every learner of yours
        #[arg(long, group = "which")]
        all: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print what happens, as it happens
    Events {
        /// Print one JSON object on each line
        #[arg(long)]
        json: bool,
    },
    /// Check this machine, and prove that a destroy gives memory back
    Doctor {
        /// The device to test [default: the GPU with the most free memory, or cpu]
        #[arg(long)]
        device: Option<String>,
    },
    /// Run the daemon in the foreground; clients otherwise start it by themselves
    Serve(serve::Options),
    /// Destroy every learner, release every handle, and end the daemon
    Stop,
    #[command(hide = true)]
    Bridge(bridge::Options),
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

/// The roles in which the daemon runs this binary. They come before any parsing or runtime, because
/// a keeper lives as long as its learner and should stay small.
fn helper() -> Option<std::io::Result<()>> {
    let mut words = std::env::args_os().skip(1).map(|word| word.into_string().unwrap_or_default());
    Some(match words.next()?.as_str() {
        "keeper" => gpud_worker::keeper::run(words.next().and_then(|pid| pid.parse().ok())),
        "launch" => gpud_worker::launch::run(),
        "holder" => gpud_daemon::holder::run(),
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
        Command::Status { json } => block_on(commands::status(&target()?, json)),
        Command::Destroy { learner, json, .. } => {
            block_on(commands::destroy(&target()?, learner, json))
        }
        Command::Events { json } => block_on(commands::events(&target()?, json)),
        Command::Doctor { device } => block_on(doctor::run(&target()?, device)),
        Command::Stop => block_on(commands::stop(&target()?)),
        Command::Serve(options) => serve::run(socket, &options),
        Command::Bridge(options) => block_on(bridge::run(target(), options)),
    }
}

/// This executable, by a path that works even if an upgrade has replaced the file.
fn own_path() -> PathBuf {
    std::env::current_exe()
        .ok()
        .filter(|path| path.exists())
        .unwrap_or_else(|| format!("/proc/{}/exe", std::process::id()).into())
}

fn block_on<T>(work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().max_blocking_threads(8).build();
    let runtime = runtime.map_err(|error| Fault::system("start", error))?;
    let result = runtime.block_on(work);
    // A thread that is stuck on a dying process's page tables must not hold up the exit.
    runtime.shutdown_background();
    result
}
