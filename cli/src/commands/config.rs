//! `gpud config`: checks a config file, or prints a sample.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use gpud_client::Fault;
use gpud_daemon::config::{self, Config, Source};

use crate::output::render::{self, say};
use crate::output::settings::settings;

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Check a config file, and show the settings that it gives
    #[command(after_long_help = details!("config-check"))]
    Check {
        /// The file [default: the one that `gpud serve` reads]
        file: Option<PathBuf>,
        /// Check it for `gpud serve --system`, which reads only a file that is root's alone
        #[arg(long)]
        system: bool,
        /// Print only errors and warnings
        #[arg(short, long)]
        quiet: bool,
    },
    /// Print a config that explains every key
    #[command(after_long_help = details!("config-sample"))]
    Sample,
}

pub fn run(options: Options) -> Result<ExitCode, Fault> {
    match options.command {
        Command::Check { file, system, quiet } => check(file, system, quiet)?,
        Command::Sample => say(config::sample(true).trim_end()),
    }
    Ok(ExitCode::SUCCESS)
}

fn check(file: Option<PathBuf>, system: bool, quiet: bool) -> Result<(), Fault> {
    let real = |path: &Path| path.canonicalize().ok();
    let installed = real(config::SYSTEM_PATH.as_ref());
    let system = system || installed.is_some() && file.as_deref().and_then(real) == installed;
    let source = Source::new(file, system);
    let config = match source.path() {
        Some(path) if system => config::read_for_root(path, system)?,
        Some(path) => config::read(path, system)?,
        None => Config::defaults(system),
    };
    for warning in config.warnings() {
        let _ = writeln!(io::stderr(), "warning: {warning}");
    }
    if !quiet {
        let daemon = if system { "the system daemon" } else { "a daemon without --system" };
        say(match source.path() {
            Some(_) => format!("the config is valid, and gives {daemon} these settings:\n"),
            None => format!("there is no config file, so {daemon} has these settings:\n"),
        });
        let rows = settings(&config).into_iter().map(|(key, value)| [key, value]);
        say(render::table(["KEY", "VALUE"], rows));
    }
    Ok(())
}
