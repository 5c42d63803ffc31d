//! `gpud serve`: runs the daemon, in the foreground or detached from the client that started it.

mod log;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use gpud_client::{Client, Code, Fault, Target, units};
use gpud_daemon::Server;
use gpud_daemon::config::{self, Source};
use gpud_daemon::platform::systemd;
use gpud_wire::paths;

use crate::context::process::{block_on, ignore_scheduler_warnings};
use gpud_wire::scheduler::Job;

use nix::unistd::{ForkResult, fork};

/// How long a daemon that makes way may take to start and to exit.
const MAKING_WAY: Duration = Duration::from_secs(12);

/// A daemon that starts on demand takes these from its first client's environment.
#[derive(clap::Args)]
pub struct Options {
    /// Serve every user of this machine; needs root
    #[arg(long)]
    system: bool,
    /// The config file [default: gpud-supervisor/config.toml in /etc with --system, else in ~/.config]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Exit after this long with no learner and no handle [default: never, or 1h if started on demand]
    #[arg(long, env = "GPUD_IDLE_EXIT", value_name = "DURATION", value_parser = timeout)]
    idle_exit: Option<Timeout>,
    /// How long a destroy waits before it reports memory as not freed [default: 10s]
    #[arg(long, env = "GPUD_RECLAIM_TIMEOUT", value_name = "DURATION", value_parser = duration)]
    reclaim_timeout: Option<Duration>,
    /// Do not put workers into cgroups; a destroy then finds their processes by parentage alone
    #[arg(long, env = "GPUD_NO_CGROUP", value_parser = clap::builder::FalseyValueParser::new())]
    no_cgroup: bool,
    /// Detach, and report the start as JSON on standard output
    #[arg(long, hide = true)]
    on_demand: bool,
    /// The job to serve, as the client that starts the daemon found it
    #[arg(long, hide = true, value_parser = job)]
    job: Option<Job>,
    /// Start only for a fork server's sake, and stay for a client that has these settings
    #[arg(long, hide = true)]
    standby: Option<String>,
}

/// `None` is never. The name keeps clap from reading it as a flag whose value is optional.
type Timeout = Option<Duration>;

fn timeout(text: &str) -> Result<Timeout, String> {
    config::parse_timeout(text).map_err(|fault| format!("{fault}; {}", fault.hint))
}

fn job(text: &str) -> serde_json::Result<Job> {
    serde_json::from_str(text)
}

fn duration(text: &str) -> Result<Duration, String> {
    units::parse_duration(text).map_err(|fault| format!("{fault}; {}", fault.hint))
}

pub fn run(socket: Option<PathBuf>, options: &Options) -> Result<ExitCode, Fault> {
    let &Options { system, idle_exit, reclaim_timeout, no_cgroup, on_demand, .. } = options;
    if system && paths::own_uid() != 0 {
        return Err(Fault::new(
            Code::PermissionDenied,
            "only root can serve other users",
            "run it with sudo, or leave out --system for a daemon of your own",
        ));
    }
    let (passed, passed_path) = systemd::passed_socket()?.unzip();
    if let Some((named, passed)) = socket.as_ref().zip(passed_path.as_ref()).filter(|(a, b)| a != b)
    {
        let (named, passed) = (named.display(), passed.display());
        let message = format!("--socket names {named}, but systemd passed {passed}");
        return Err(Fault::invalid(message, "leave out --socket; the socket unit decides"));
    }
    let named = std::env::var_os("GPUD_SOCKET").filter(|path| !path.is_empty());
    let target = match socket.or(passed_path) {
        Some(socket) => Target::at(socket),
        None if system => Target::at(named.unwrap_or(paths::SYSTEM_SOCKET.into())),
        None => Target::chosen().unwrap_or_else(Target::per_user),
    }?;
    let socket = target.socket().to_owned();
    let job = options.job.clone().or(target.job().cloned()).filter(|_| !system);
    if paths::is_abstract(&socket) && job.is_none() {
        let message = format!("{} is a name for a job's own daemon", socket.display());
        return Err(Fault::invalid(message, "give --socket or GPUD_SOCKET the path of a file"));
    }
    if job.is_some() {
        ignore_scheduler_warnings();
    }
    let source = Source::new(options.config.clone(), system);
    let failed = |error| Fault::system("start the daemon", error);
    if on_demand && !detach(job.is_none()).map_err(failed)? {
        return Ok(ExitCode::SUCCESS);
    }
    let to_journal = log::start();
    let flags = config::Daemon { idle_exit, reclaim_timeout, cgroups: no_cgroup.then_some(false) };
    let (is_by_hand, mut passed) = (!on_demand && passed.is_none(), passed);
    let mut bind = || {
        Server::bind(gpud_daemon::Options {
            socket: socket.clone(),
            passed: passed.take(),
            on_demand,
            standby: options.standby.clone(),
            job: job.clone(),
            source: source.clone(),
            flags,
        })
    };
    block_on(async {
        let (mut server, began) = (bind().await, Instant::now());
        // The program that runs this may have just imported gpud, and so started a daemon too.
        while is_by_hand
            && server.as_ref().is_err_and(|fault| fault.code() == Code::AlreadyExists)
            && began.elapsed() < MAKING_WAY
            && Client::dismiss_standby(&target).await
        {
            server = bind().await;
        }
        if on_demand {
            let _ = serde_json::to_writer(io::stdout(), &server.as_ref().map(drop));
            let _ = io::stdout().flush();
            if server.is_ok() {
                let _ = release_starter(&socket);
            }
        }
        match server {
            Ok(server) => server.run().await,
            Err(fault) if to_journal => {
                tracing::error!("{fault}; {}", fault.hint);
                return Ok(ExitCode::FAILURE);
            }
            Err(fault) => return Err(fault),
        }
        Ok(ExitCode::SUCCESS)
    })
}

/// Leaves the starter's session and descriptors. Returns false in the parent.
///
/// A job's daemon does not leave the process tree, by which a scheduler may do its accounting.
#[allow(unsafe_code)]
fn detach(leaves_tree: bool) -> io::Result<bool> {
    // SAFETY: this process has one thread, and owns no descriptor above the standard three.
    // Inherited ones would keep a pipe of the starter's open for the life of the daemon.
    unsafe {
        if leaves_tree && let ForkResult::Parent { .. } = fork()? {
            return Ok(false);
        }
        let open = std::fs::read_dir("/proc/self/fd")?.flatten();
        let open: Vec<i32> =
            open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        for fd in open.into_iter().filter(|&fd| fd > 2) {
            nix::libc::close(fd);
        }
    }
    rustix::process::setsid()?;
    std::env::set_current_dir("/")?;
    Ok(true)
}

/// Earlier daemons' lines are kept up to this size, since one of them may have crashed.
const KEPT_LOG_BYTES: u64 = 1 << 20;

/// Closes the pipes on which the starter waits, and logs to a file from now on, or in a job nowhere.
fn release_starter(socket: &Path) -> io::Result<()> {
    let mut options = File::options();
    options.append(true).create(true).mode(0o600).custom_flags(nix::libc::O_NOFOLLOW);
    let log = (!paths::is_abstract(socket)).then(|| options.open(paths::log(socket)).ok());
    let log = log.flatten().map_or_else(|| File::options().write(true).open("/dev/null"), Ok)?;
    if log.metadata()?.len() > KEPT_LOG_BYTES {
        log.set_len(0)?;
    }
    rustix::stdio::dup2_stdout(&log)?;
    Ok(rustix::stdio::dup2_stderr(&log)?)
}
