//! `gpud config`: checks a config file, or prints a sample.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use gpud_client::{Fault, units};
use gpud_daemon::config::policy::Quota;
use gpud_daemon::config::{self, Config, Source};
use nix::unistd::Group;

use crate::output::render::{self, say};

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

fn settings(Config { policy, daemon, disk, metrics, usage }: &Config) -> Vec<(String, String)> {
    let timeout = |time: Option<Duration>| or(time.map(units::format_duration), "never");
    let group = |gid: u32| {
        Group::from_gid(gid.into()).ok().flatten().map_or(gid.to_string(), |group| group.name)
    };
    let general = [
        ("access.group", or(policy.group.map(group), "(everyone)")),
        ("access.admin_group", or(policy.admin_group.map(group), "(only root)")),
        ("access.allow_other_namespaces", policy.allow_other_namespaces.to_string()),
        ("idle.timeout", timeout(policy.idle_timeout)),
        ("idle.timeout_when_wanted", timeout(policy.idle_timeout_when_wanted)),
        ("idle.park_with_loss", policy.park_with_loss.to_string()),
        ("admission.default_memory", or(policy.default_memory, "unlimited")),
        ("admission.queue_timeout", timeout(policy.queue_timeout)),
        ("disk.enabled", disk.enabled.to_string()),
        ("disk.directory", or(disk.directory.as_deref().map(Path::display), "(default)")),
        ("metrics.listen", or(*metrics, "off")),
        ("usage.enabled", usage.enabled.to_string()),
        ("usage.directory", or(usage.directory.as_deref().map(Path::display), "(default)")),
        ("usage.max_size", units::format_bytes(usage.max_bytes)),
        ("daemon.idle_exit", or(daemon.idle_exit.map(timeout), "(default)")),
        ("daemon.reclaim_timeout", or(daemon.reclaim_timeout.map(Some).map(timeout), "(default)")),
        ("daemon.cgroups", daemon.cgroups.unwrap_or(true).to_string()),
    ];
    let mut rows: Vec<_> = general.map(|(key, value)| (key.into(), value)).into();
    rows.extend(quota("quota", &policy.quota));
    for (&uid, personal) in &policy.quotas {
        rows.extend(quota(&format!("quota.users.{}", render::user(uid)), personal));
    }
    rows
}

fn quota(section: &str, quota: &Quota) -> [(String, String); 4] {
    [
        (format!("{section}.device_memory"), or(quota.device_memory, "unlimited")),
        (format!("{section}.learners"), or(quota.learners, "unlimited")),
        (format!("{section}.handle_bytes"), or(quota.handle_bytes, "unlimited")),
        (format!("{section}.disk_bytes"), or(quota.disk_bytes, "unlimited")),
    ]
}

fn or(value: Option<impl Display>, absent: &str) -> String {
    value.map_or(absent.into(), |value| value.to_string())
}
