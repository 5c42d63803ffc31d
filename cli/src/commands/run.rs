//! `gpud run`: runs any command as a learner.
//!
//! The command gets this process's own standard streams, so a terminal stays a terminal and no
//! output is copied. It is in a session of its own, so the terminal's signals are passed on to it.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, Stream, StreamExt};
use gpud_client::{Client, Code, Fault, Reason, Target, v1 as pb};
use gpud_wire::messages::CANNOT_RUN;
use gpud_wire::{Process, paths};
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;
use tokio::signal::unix::SignalKind;
use tokio::sync::Notify;

use crate::context::admission;
use crate::context::process::die_of;
use crate::context::work::{self, report_end};
use crate::output::render;

/// A terminal sends these to a whole process group.
const FOR_THE_GROUP: [Signal; 6] = [
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGHUP,
    Signal::SIGWINCH,
    Signal::SIGTSTP,
    Signal::SIGCONT,
];
const FOR_THE_COMMAND: [Signal; 3] = [Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2];
const FINAL: [Signal; 4] = [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGHUP, Signal::SIGTERM];
/// Keeps a script that sets `CUDA_VISIBLE_DEVICES` on the GPUs that it was given.
const GUARD: &str = include_str!("../../../python/gpud/_startup/sitecustomize.py");
const QUIET_WAIT: Duration = Duration::from_secs(5);
/// What a shell returns for a command that it cannot find.
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
pub struct Options {
    /// The learner's name
    #[arg(long)]
    name: Option<String>,
    /// cpu, cuda, cuda:N or a UUID, or several joined by commas [default: the freest GPU, or cpu]
    #[arg(long)]
    device: Option<String>,
    /// How many GPUs to choose [default: 1]
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    #[command(flatten)]
    admission: admission::Flags,
    /// Return once it has started, and let it go on; `gpud wait` follows it
    #[arg(long)]
    detach: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

pub async fn run(target: &Target, options: Options) -> Result<ExitCode, Fault> {
    let Options { name, device, gpus, admission, detach, command } = options;
    if paths::find_program(Path::new(&command[0])).is_none() {
        let message = format!("there is no program {:?}", command[0]);
        render::fail(&Fault::invalid(message, "check its name and PATH"));
        return Ok(NOT_FOUND.into());
    }
    let request = pb::CreateLearnerRequest {
        name,
        label: command.join(" "),
        device,
        gpus,
        command,
        lent_streams: !detach,
        keep: detach,
        env: guarded_environment().map_err(|error| Fault::system("prepare the command", error))?,
        ..admission.request()
    };
    let ran =
        if detach { run_detached(target, request).await } else { run_here(target, request).await };
    match ran {
        Err(mut fault) if fault.reason() == Reason::CannotRun => {
            fault.hint = "check that it is executable, and that its interpreter exists".into();
            render::fail(&fault);
            Ok(CANNOT_RUN.into())
        }
        ran => ran,
    }
}

async fn run_detached(
    target: &Target,
    mut request: pb::CreateLearnerRequest,
) -> Result<ExitCode, Fault> {
    let client = admission::connect(target).await?;
    client.check_detaches()?;
    // A kept learner needs a name. This one is new, so that no earlier run's end is forgotten.
    let program = Path::new(&request.command[0]).file_name().unwrap_or_default().to_string_lossy();
    let default =
        format!("{}-{}", program.chars().take(40).collect::<String>(), std::process::id());
    request.name.get_or_insert(default);
    match client.kept_session().await?.create_with(request).await.map_err(Fault::from) {
        Ok(learner) => Ok(work::tell_of_detached(learner.info(), false)),
        Err(fault) if fault.code() == Code::AlreadyExists => {
            Err(Fault::new(fault.code(), fault.message, "give another --name, or destroy that one"))
        }
        Err(fault) => Err(fault),
    }
}

async fn run_here(target: &Target, request: pb::CreateLearnerRequest) -> Result<ExitCode, Fault> {
    let queued = Arc::new(Notify::new());
    let theirs = queued.clone();
    let client = Client::connect(target).await?.on_wait(move |line| {
        theirs.notify_one();
        admission::note(line);
    });
    let session = client.session("gpud run").await?;
    let (stdout, stderr, stdin) = (io::stdout(), io::stderr(), io::stdin());
    client.lend_streams(session.id(), [stdout.as_fd(), stderr.as_fd(), stdin.as_fd()]).await?;
    // Listen before the command starts, so that an early signal is passed on once it has.
    let mut signals = signals().map_err(|error| Fault::system("listen for signals", error))?;
    let is_final = |signal: &Signal| std::future::ready(FINAL.contains(signal));
    let mut early = signals.by_ref().filter(is_final);
    let learner = tokio::select! {
        biased;
        created = session.create_with(request) => created?,
        // It may be in the queue for hours. Its session ends with this process.
        Some(signal) = async { queued.notified().await; early.next().await } => return Ok(die_of(signal as i32)),
    };
    let process = learner.info().pid.and_then(|pid| Process::open(pid).ok());
    let mut ended = std::pin::pin!(wait(target, client, learner.id()));
    let mut filtering = std::pin::pin!(tell_of_filters(process.as_ref()));
    loop {
        tokio::select! {
            ended = &mut ended => return Ok(report_end(&ended?)),
            () = &mut filtering => {}
            Some(signal) = signals.next() => match process.as_ref().filter(|p| !p.has_exited()) {
                Some(process) => pass_on(signal, process),
                // Only its output filters are left, and they end with this process.
                None if FINAL.contains(&signal) => return Ok(die_of(signal as i32)),
                None => {}
            },
        }
    }
}

/// Says why this process stays after its command has exited. It never returns.
async fn tell_of_filters(command: Option<&Process>) {
    if let Some(command) = command {
        command.exited().await;
        tokio::time::sleep(QUIET_WAIT).await;
        let line = "the command has exited; waiting for what it left running, which Ctrl-C ends";
        admission::note(line.into());
    }
    std::future::pending().await
}

/// This process's environment, in which any Python starts by importing [`GUARD`].
fn guarded_environment() -> io::Result<BTreeMap<String, String>> {
    let folder = paths::user_socket()?.with_file_name("startup");
    fs::create_dir_all(&folder)?;
    // Whole or not at all, since another command may be starting.
    let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
    draft.write_all(GUARD.as_bytes())?;
    draft.persist(folder.join("sitecustomize.py"))?;
    let mut env = gpud_wire::own_environment();
    let rest = env.remove("PYTHONPATH").filter(|rest| !rest.is_empty());
    let folders: Vec<_> = [folder.to_string_lossy().into()].into_iter().chain(rest).collect();
    env.insert("PYTHONPATH".into(), folders.join(":"));
    Ok(env)
}

fn signals() -> io::Result<impl Stream<Item = Signal> + Unpin> {
    // Under nohup, or in a script's background, some are meant to be ignored.
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
    let listen = |signal: Signal| {
        let mut heard = tokio::signal::unix::signal(SignalKind::from_raw(signal as i32))?;
        Ok(stream::poll_fn(move |context| heard.poll_recv(context)).map(move |()| signal))
    };
    let wanted = FOR_THE_GROUP.into_iter().chain(FOR_THE_COMMAND);
    let wanted = wanted.filter(|&signal| ignored >> (signal as i32 - 1) & 1 == 0);
    Ok(stream::select_all(wanted.map(listen).collect::<io::Result<Vec<_>>>()?))
}

fn pass_on(signal: Signal, process: &Process) {
    let pid = Pid::from_raw(process.pid() as i32);
    let _ = match signal {
        // The kernel discards SIGTSTP for a group that has no parent in its session.
        Signal::SIGTSTP => signal::killpg(pid, Signal::SIGSTOP).and(signal::raise(Signal::SIGSTOP)),
        _ if FOR_THE_GROUP.contains(&signal) => signal::killpg(pid, signal),
        _ => signal::kill(pid, signal),
    };
}

/// Waits for the command to end. This process's exit would end it too, so it reconnects if the
/// daemon restarts.
async fn wait(target: &Target, mut client: Client, id: &str) -> Result<pb::Learner, Fault> {
    loop {
        match client.wait_learner(id).await {
            Err(fault) if fault.code() == Code::Unavailable => {}
            ended => return ended,
        }
        client = work::reconnect(target).await?;
    }
}
