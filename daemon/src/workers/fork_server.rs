//! Runs one fork server: a Python process that has imported the heavy modules and never used CUDA.
//!
//! Its task keeps trees forked ahead of need, and ends when the server has been unused for a
//! while, dies, or is retired. Trees that it has handed out do not depend on it.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::select_all;
use futures_util::stream::FuturesUnordered;
use gpud_proto::v1 as pb;
use gpud_wire::messages::{Env, FromWorker, ToWorker};
use gpud_wire::{AsyncChannel, RunAs};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::spawning::Spawned;
use super::tree::{PendingTree, Tree, TreeMaker};

/// Importing torch from a cold network file system can take minutes.
const IMPORT_TIMEOUT: Duration = Duration::from_secs(600);
/// A bound on the variables that the imports may report reading, since each start searches them.
const MOST_READS: usize = 10_000;
/// How many trees are forked ahead of need. With two, one can be forked while the other is moved
/// into its cgroup.
const SPARES: usize = 2;
const IDLE_EXIT: Duration = Duration::from_secs(30 * 60);
/// The same for a server that no learner has used yet.
pub const UNUSED_EXIT: Duration = Duration::from_secs(5 * 60);
/// How long a failure is remembered, so that each learner does not pay for finding it again.
const FAILURE_MEMORY: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Debug, PartialEq)]
pub enum Condition {
    Importing,
    Ready(Arc<Imports>),
    Unusable(String),
}

/// The environment variables that a server's imports read, and those that they set.
#[derive(Debug, PartialEq)]
pub struct Imports {
    pub reads: Vec<String>,
    pub exported: Env,
}

pub type TreeRequest = oneshot::Sender<Tree>;

pub struct ForkServer {
    pub tree_maker: Arc<TreeMaker>,
    pub run_as: RunAs,
    pub python: pb::Python,
    pub env: Env,
    pub condition: watch::Sender<Condition>,
    /// Closing it retires the server.
    pub requests: mpsc::UnboundedReceiver<TreeRequest>,
}

impl ForkServer {
    pub async fn run(mut self) {
        let Ok((channel, theirs)) = AsyncChannel::pair() else { return };
        let spawned = self.tree_maker.spawn("launch", &self.run_as, &channel, theirs, None).await;
        let server = match spawned {
            Ok(server) => server,
            Err(error) => {
                self.condition.send_replace(Condition::Unusable(error.to_string()));
                return;
            }
        };
        let argv = super::python_argv(&self.python, "fork_server");
        let env = super::environment::of_interpreter(&self.env);
        let imports = import(&channel, argv, env, self.python.preload.clone());
        let imported = tokio::select! {
            imported = timeout(IMPORT_TIMEOUT, imports) => imported.unwrap_or(Err("its imports hang".into())),
            None = self.requests.recv() => Err("it was retired".into()),
        };
        // A system daemon's log gets no text of a user's.
        let is_own = self.run_as.user.is_none();
        let failed = match imported {
            Ok(imports) => {
                let preload = is_own.then(|| self.python.preload.join(","));
                tracing::info!(pid = server.child.process.pid(), preload, "fork server ready");
                self.condition.send_replace(Condition::Ready(Arc::new(imports)));
                self.serve(&channel, &server).await;
                false
            }
            Err(_) if self.requests.is_closed() => false,
            Err(reason) => {
                tracing::warn!(
                    reason = is_own.then_some(&reason),
                    "no fork server, so workers start cold"
                );
                self.condition.send_replace(Condition::Unusable(reason));
                true
            }
        };
        server.child.process.kill();
        let _ = timeout(Duration::from_secs(10), server.child.process.exited()).await;
        drop((channel, server));
        if failed {
            let _ = timeout(FAILURE_MEMORY, self.requests.recv()).await;
        }
    }

    async fn serve(&mut self, channel: &AsyncChannel, server: &Spawned) {
        let (mut coming, mut spares) = (FuturesUnordered::new(), VecDeque::<Tree>::new());
        let mut idle_exit = UNUSED_EXIT;
        loop {
            while coming.len() + spares.len() < SPARES {
                coming.push(fork(&self.tree_maker, channel, server));
            }
            let any_ending = async {
                select_all(spares.iter().map(|spare| Box::pin(spare.ending()))).await;
            };
            let (forked, request) = tokio::select! {
                Some(forked) = coming.next() => (Some(forked), None),
                request = self.requests.recv(), if !spares.is_empty() => (None, request),
                () = sleep(idle_exit) => break,
                () = server.child.process.exited() => break,
                () = any_ending, if !spares.is_empty() => break,
            };
            match (forked, request) {
                (Some(Ok(spare)), _) => spares.push_back(spare),
                (Some(Err(error)), _) => {
                    tracing::warn!(%error, "the fork server cannot fork");
                    break;
                }
                (None, Some(request)) => {
                    match spares.pop_front().and_then(|spare| request.send(spare).err()) {
                        Some(unwanted) => spares.push_back(unwanted),
                        None => idle_exit = IDLE_EXIT,
                    }
                }
                (None, None) => break,
            }
        }
        // Those who wait for this server go to another.
        self.requests.close();
        while self.requests.try_recv().is_ok() {}
        while let Some(forked) = coming.next().await {
            spares.extend(forked);
        }
        for spare in spares {
            spare.discard(&self.tree_maker.children).await;
        }
    }
}

async fn import(
    channel: &AsyncChannel,
    argv: Vec<String>,
    env: Env,
    modules: Vec<String>,
) -> Result<Imports, String> {
    let launch = ToWorker::Launch { argv, env, cwd: "/".into(), keep_channel: true, umask: None };
    for request in [launch, ToWorker::Preload { modules }] {
        // If this fails the process has gone, and may have said why.
        let _ = channel.send(&request, &[]).await;
    }
    match channel.recv_within(super::MOST_WORKER_BYTES).await {
        Ok(Some((FromWorker::Ready { reads, exported }, _))) if reads.len() <= MOST_READS => {
            Ok(Imports { reads, exported })
        }
        Ok(Some((FromWorker::Failed { reason, .. }, _))) => {
            Err(gpud_proto::clip(&reason, super::MOST_TEXT))
        }
        _ => Err("the fork server died while it was importing".into()),
    }
}

async fn fork(
    tree_maker: &TreeMaker,
    channel: &AsyncChannel,
    server: &Spawned,
) -> io::Result<Tree> {
    let (pending, [keepers, workers]) = PendingTree::new()?;
    let executable = File::open("/proc/self/exe")?;
    channel.send(&ToWorker::Fork, &[keepers.as_fd(), workers.as_fd(), executable.as_fd()]).await?;
    drop((keepers, workers));
    tree_maker.greet(pending, server.child.process.pid(), server.cgroups.as_ref()).await
}
