//! Starts a worker: from a fork server if that makes no difference, else as a new process ("cold").
//!
//! A start is cold if the server's imports failed, initialised CUDA or left threads that a fork
//! breaks, and that is remembered for five minutes. It is also cold if the user's directory has a
//! module that the server took from elsewhere. After a package has been installed or a preloaded
//! file has changed, one start is cold, and then there is a new server.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::fchown;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpud_proto::v1::{self as pb, Cause};
use gpud_wire::messages::{CommandFacts, FromWorker, ToKeeper, ToWorker};
use gpud_wire::mps::Mps;
use gpud_wire::{Channel, Identity, RunAs};

use super::snapshot::Snapshot;
use super::tree::Tree;
use super::worker::{Worker, activity_page};
use super::{
    Context, Kind, MOST_WORKER_BYTES, Program, death, environment, python_argv, user_scopes,
};
use crate::base::pipe_identity;
use crate::devices::host;
use crate::devices::meter::Meter;

const START_TIMEOUT: Duration = Duration::from_secs(120);

/// All that is needed to start one worker.
pub struct StartRequest {
    pub program: Program,
    pub owner: Option<Identity>,
    /// The list of the learner's named shared memory.
    pub shared_memory: String,
    pub gpus: Vec<String>,
    /// What a parked learner comes back from.
    pub snapshot: Option<Arc<Snapshot>>,
    /// Whether that is older than the learner's last state.
    pub went_back: bool,
}

enum StartError {
    /// A forked worker would not behave as a new process. If `stale`, nor would its server's
    /// others.
    Unfit {
        reason: String,
        stale: bool,
    },
    Failed(pb::End),
}

impl From<io::Error> for StartError {
    fn from(error: io::Error) -> Self {
        Self::Failed(pb::End::new(
            Cause::FailedToStart,
            format!("cannot make its processes: {error}"),
        ))
    }
}

/// Starts a worker, and returns why it started cold if it did.
///
/// The worker is in `slot` from the moment that it could run anything, so that a caller who gives
/// up on this future can still reclaim it.
pub async fn start(
    context: &Context,
    request: &StartRequest,
    slot: &mut Option<Arc<Worker>>,
) -> Result<Option<String>, pb::End> {
    let Program { user, allowance, .. } = &request.program;
    let run_as = &RunAs { user: user.clone(), allowance: allowance.clone() };
    let mut cold_reason = None;
    if let Kind::Python(python) = &request.program.kind {
        match context.pool.take(run_as, python, &request.program.env).await {
            Err(reason) => cold_reason = Some(reason),
            Ok((tree, origin)) => {
                cold_reason = match begin(context, request, tree, false, slot).await {
                    Ok(()) => return Ok(None),
                    Err(StartError::Unfit { reason, stale }) => {
                        if stale {
                            context.pool.retire(&origin);
                        }
                        Some(reason)
                    }
                    // None of the user's code has run, so a cold start repeats nothing.
                    Err(StartError::Failed(end)) => {
                        Some(format!("a forked worker failed: {}", end.message))
                    }
                };
                if let Some(unfit) = slot {
                    unfit.tree.discard(&context.tree_maker.children).await;
                }
                *slot = None;
            }
        }
    }
    let cold =
        async { begin(context, request, context.tree_maker.cold(run_as).await?, true, slot).await };
    match cold.await {
        Ok(()) => Ok(cold_reason),
        Err(StartError::Failed(end)) => Err(end),
        Err(StartError::Unfit { reason, .. }) => Err(pb::End::new(Cause::FailedToStart, reason)),
    }
}

async fn begin(
    context: &Context,
    request: &StartRequest,
    mut tree: Tree,
    cold: bool,
    slot: &mut Option<Arc<Worker>>,
) -> Result<(), StartError> {
    let Program { kind, env, cwd, user, umask, streams, .. } = request.program.clone();
    // Such a learner outlives its client. A trial worker has no list of shared memory.
    let is_kept = request.owner.is_none() && !request.shared_memory.is_empty();
    if context.tree_maker.shelters && is_kept && matches!(kind, Kind::Python(_)) {
        let (keeper, worker) = (tree.keeper_pid(), tree.worker.pid());
        user_scopes::shelter(&context.tree_maker.children, keeper, worker, &mut tree.cgroup).await;
    }
    let survey = context.monitor.latest();
    let meter = |gpu| Meter::new(tree.worker.pid(), survey.reading(gpu).ok());
    let meters = request.gpus.iter().map(|gpu| (gpu.clone(), meter(gpu)));
    let worker = slot.insert(Arc::new(Worker {
        activity: matches!(kind, Kind::Python(_)).then(activity_page).transpose()?,
        meters: Mutex::new(meters.collect()),
        inherited: if cold { 0 } else { host::anonymous_bytes(tree.worker.pid()).unwrap_or(0) },
        began: Instant::now(),
        idle_reset_at: Mutex::default(),
        host_seen: Mutex::default(),
        measuring: Default::default(),
        has_lent_streams: streams.is_some(),
        tree,
    }));
    death::watch_memory(context, worker);
    let tree = &worker.tree;

    let ((stdout_reader, stdout), (stderr_reader, stderr)) = (io::pipe()?, io::pipe()?);
    if let Some(user) = &user {
        // Only a pipe's owner can open it again, as writing to /dev/stdout does.
        [&stdout, &stderr]
            .into_iter()
            .try_for_each(|pipe| fchown(pipe, Some(user.uid), Some(user.gid)))?;
    }
    let (keepers, workers) = Channel::pair()?;
    let fds = [stdout_reader.as_fd(), stderr_reader.as_fd(), keepers.as_fd()];
    let mps = (!request.gpus.is_empty()).then(|| Mps::of(&env));
    let shared_memory = request.shared_memory.clone();
    let input = streams.as_ref().and_then(|lent| pipe_identity(lent.0.get(2)?));
    let assign = ToKeeper::Assign {
        owner: request.owner,
        mps,
        shared_memory: Some(shared_memory.clone()),
        command: worker.activity.is_none().then_some(CommandFacts { input }),
    };
    tree.to_keeper.send(&assign, &fds).await?;
    if cold {
        let (argv, env, keep_channel) = match &kind {
            Kind::Python(python) => {
                (python_argv(python, "cold_worker"), environment::of_interpreter(&env), true)
            }
            Kind::Command(argv) => (argv.clone(), env.clone(), false),
        };
        let launch = ToWorker::Launch { argv, env, cwd: cwd.clone(), keep_channel, umask };
        let fds = match &streams {
            Some(lent) => lent.0.iter().map(AsFd::as_fd).collect(),
            None => vec![stdout.as_fd(), stderr.as_fd()],
        };
        tree.to_worker.send(&launch, &fds).await?;
    }
    if let (Kind::Python(python), Some(page)) = (kind, &worker.activity) {
        let fds = [stdout.as_fd(), stderr.as_fd(), workers.as_fd(), page.as_fd()];
        let start = ToWorker::Start {
            env,
            cwd,
            path: python.path,
            daemon: context.socket.clone(),
            shared_memory,
        };
        // If this fails the worker has gone, and it or its keeper says why below.
        let _ = tree.to_worker.send(&start, &fds).await;
    }
    drop((stdout, stderr, workers, stdout_reader, stderr_reader, keepers));

    let failed = |reason| StartError::Failed(pb::End::new(Cause::FailedToStart, reason));
    let answer = async {
        match tree.to_worker.recv_within(MOST_WORKER_BYTES).await {
            Ok(Some((FromWorker::Ready { .. }, _))) => Ok(()),
            Ok(Some((FromWorker::Unfit { reason, stale }, _))) => {
                Err(StartError::Unfit { reason, stale })
            }
            Ok(Some((FromWorker::Failed { reason, exit_code }, _))) => {
                let end = pb::End::new(Cause::FailedToStart, reason);
                Err(StartError::Failed(pb::End { exit_code: exit_code.map(Into::into), ..end }))
            }
            Ok(Some((FromWorker::Ruined { reason }, _))) => Err(failed(reason)),
            // A command's exec closes the channel.
            Ok(None) if worker.activity.is_none() => Ok(()),
            Ok(None) | Err(_) => {
                let end = death::wait(context, worker).await;
                Err(StartError::Failed(pb::End { cause: Cause::FailedToStart.into(), ..end }))
            }
        }
    };
    let late = format!("its worker did not answer within {} s", START_TIMEOUT.as_secs());
    tokio::time::timeout(START_TIMEOUT, answer).await.unwrap_or(Err(failed(late)))
}
