//! Makes and kills a process tree: a keeper, its worker, and all that the worker starts.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gpud_wire::messages::{FromKeeper, ToKeeper, Why};
use gpud_wire::{AsyncChannel, Process, RunAs};
use rustix::process::Signal;

use super::cgroup::{Cgroup, Cgroups};
use super::children::{self, Children, KnownChild};
use super::logout::Logout;
use super::slices::Slices;
use crate::base::{UntrustedFds, is_immutable, lock};

const HELLO_TIMEOUT: Duration = Duration::from_secs(30);

/// Makes trees, each in a cgroup if there are cgroups.
pub struct TreeMaker {
    pub children: Children,
    pub cgroups: Result<Cgroups, String>,
    /// For a system daemon under systemd. Trees then run there, and not in `cgroups`.
    pub slices: Option<Slices>,
    /// Which logout ends the trees.
    pub logout: Logout,
    /// Whether a kept learner's tree leaves the daemon's scope, so that a shutdown can park it.
    pub shelters: bool,
}

/// The channels of a tree that does not exist yet.
pub struct PendingTree {
    to_keeper: AsyncChannel,
    to_worker: AsyncChannel,
}

pub struct Tree {
    pub keeper: KnownChild,
    pub worker: Process,
    pub cgroup: Option<Cgroup>,
    pub to_keeper: AsyncChannel,
    pub to_worker: AsyncChannel,
    pub reports: Mutex<KeeperReports>,
}

/// What the keeper has said so far.
#[derive(Default)]
pub struct KeeperReports {
    ending: Option<(Why, String)>,
    unfinished: Option<String>,
    cut_short: bool,
    swept: Option<u32>,
    output: Option<Arc<OwnedFd>>,
}

impl PendingTree {
    /// Also returns the keeper's and the worker's ends.
    pub fn new() -> io::Result<(Self, [OwnedFd; 2])> {
        let (to_keeper, keepers) = AsyncChannel::pair()?;
        let (to_worker, workers) = AsyncChannel::pair()?;
        Ok((Self { to_keeper, to_worker }, [keepers, workers]))
    }
}

impl TreeMaker {
    /// A tree whose worker is `gpud launch`.
    pub async fn cold(&self, run_as: &RunAs) -> io::Result<Tree> {
        let (pending, [keepers, workers]) = PendingTree::new()?;
        let keeper =
            self.spawn("keeper", run_as, &pending.to_keeper, keepers, Some(workers)).await?;
        self.greet(pending, std::process::id(), keeper.cgroups.as_ref()).await
    }

    /// Waits for a new keeper, a child of `parent`, and puts its worker into a cgroup.
    ///
    /// The keeper stays outside, so that it survives `cgroup.kill` to reap and to report.
    pub async fn greet(
        &self,
        pending: PendingTree,
        parent: u32,
        cgroups: Option<&Cgroups>,
    ) -> io::Result<Tree> {
        let PendingTree { to_keeper, to_worker } = pending;
        let hello = tokio::time::timeout(HELLO_TIMEOUT, to_keeper.recv_short()).await??;
        let Some((FromKeeper::Hello { keeper, worker }, _)) = hello else {
            return Err(io::Error::other(
                "the keeper did not start; you may have reached your limit on processes",
            ));
        };
        let (keeper, worker) = (Process::open(keeper)?, Process::open(worker)?);
        // The pids came from outside the daemon, which signals only what descends from it.
        if gpud_wire::parent(keeper.pid()) != Some(parent)
            || gpud_wire::parent(worker.pid()) != Some(keeper.pid())
        {
            return Err(io::Error::other("the keeper named processes that are not its own"));
        }
        let keeper = self.children.claim(keeper);
        let cgroup = match cgroups {
            Some(cgroups) => cgroups.enclose(worker.pid()).await,
            None => None,
        };
        Ok(Tree { keeper, worker, cgroup, to_keeper, to_worker, reports: Mutex::default() })
    }
}

impl Tree {
    pub fn keeper_pid(&self) -> u32 {
        self.keeper.process.pid()
    }

    /// The tree's processes, without the keeper.
    pub fn members(&self) -> Vec<u32> {
        match (self.keeper.process.has_exited(), self.worker.has_exited()) {
            (false, _) => gpud_wire::descendants(self.keeper_pid()),
            (true, false) => {
                [vec![self.worker.pid()], gpud_wire::descendants(self.worker.pid())].concat()
            }
            (true, true) => Vec::new(),
        }
    }

    /// Waits until the keeper says why the tree is ending, with the tail of standard error, or dies.
    pub async fn ending(&self) -> Option<(Why, String)> {
        while lock(&self.reports).ending.is_none() && self.hear_keeper().await {}
        lock(&self.reports).ending.clone()
    }

    async fn hear_keeper(&self) -> bool {
        let Ok(Some((report, fds))) = self.to_keeper.recv_short().await else { return false };
        let mut fds = UntrustedFds(fds);
        match report {
            FromKeeper::Ending { why, stderr_tail, unfinished, cut_short } => {
                let mut reports = lock(&self.reports);
                (reports.ending, reports.unfinished) = (Some((why, stderr_tail)), unfinished);
                reports.cut_short = cut_short;
                reports.output = fds.0.pop_if(|fd| is_immutable(fd)).map(Arc::new);
            }
            FromKeeper::Swept { processes } => lock(&self.reports).swept = Some(processes),
            FromKeeper::Hello { .. } => {}
        }
        true
    }

    /// The filters that the keeper did not wait for, once it has reported the ending.
    pub fn unfinished(&self) -> Option<String> {
        lock(&self.reports)
            .unfinished
            .as_deref()
            .map(|text| gpud_proto::clip(text, super::MOST_TEXT))
    }

    /// The recent output, if the keeper has passed it on with the ending.
    pub fn last_output(&self) -> Option<Arc<OwnedFd>> {
        lock(&self.reports).output.clone()
    }

    /// Whether those filters were still at work.
    pub fn cut_short(&self) -> bool {
        lock(&self.reports).cut_short
    }

    /// Lets the keeper terminate the tree's MPS clients, which must come before any kill.
    pub async fn leave_mps(&self) {
        if self.to_keeper.try_send(&ToKeeper::Kill, &[]).is_ok() {
            self.keeper.process.signal(Signal::CONT);
            let patience = gpud_wire::mps::PATIENCE + Duration::from_secs(1);
            let _ = tokio::time::timeout(patience, self.ending()).await;
        }
    }

    /// Starts killing everything. This never waits.
    pub fn kill(&self) {
        if self.to_keeper.try_send(&ToKeeper::Kill, &[]).is_err() {
            // There is no keeper to sweep. Find the children while they still have a parent.
            self.members().into_iter().flat_map(Process::open).for_each(|member| member.kill());
        }
        self.cgroup.iter().for_each(Cgroup::kill);
        self.worker.kill();
        self.keeper.process.signal(Signal::CONT);
    }

    /// Waits, after [`Self::kill`], until no process is left. Returns how many the keeper reaped.
    pub async fn gone(&self, children: &Children) -> Option<u32> {
        while self.hear_keeper().await {}
        self.keeper.process.exited().await;
        self.worker.exited().await;
        let swept = lock(&self.reports).swept;
        if swept.is_none() {
            children.sweep_orphans().await;
        }
        if let Some(cgroup) = &self.cgroup {
            cgroup.remove().await;
        }
        children::reap();
        swept
    }

    /// Ends a tree that never held a learner.
    pub async fn discard(&self, children: &Children) {
        self.kill();
        let _ = tokio::time::timeout(Duration::from_secs(10), self.gone(children)).await;
    }
}
