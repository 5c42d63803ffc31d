//! Spawns and reaps the daemon's child processes, and kills the orphans that it inherits.
//!
//! The daemon is a subreaper, so when a keeper is killed its tree comes here instead of escaping.
//! Any child that has not been claimed is such an orphan, and may be killed.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gpud_wire::{Process, RUN_AS, RunAs};
use rustix::process::{WaitOptions, wait};
use tokio::signal::unix::{SignalKind, signal};

use crate::base::lock;

#[derive(Clone, Default)]
pub struct Children(Arc<Mutex<Vec<u32>>>);

/// A child that is not killed as an orphan for as long as this is held.
pub struct KnownChild {
    pub process: Process,
    children: Children,
}

impl Children {
    pub fn become_subreaper() -> io::Result<Self> {
        nix::sys::prctl::set_child_subreaper(true)?;
        let mut exits = signal(SignalKind::child())?;
        tokio::spawn(async move {
            while exits.recv().await.is_some() {
                reap();
            }
        });
        Ok(Self::default())
    }

    pub fn claim(&self, process: Process) -> KnownChild {
        lock(&self.0).push(process.pid());
        KnownChild { process, children: self.clone() }
    }

    /// Runs one of this binary's own subcommands. /proc/self/exe still works after an upgrade.
    pub fn spawn(
        &self,
        role: &str,
        run_as: Option<&RunAs>,
        stdin: OwnedFd,
        stdout: Option<OwnedFd>,
    ) -> io::Result<KnownChild> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("gpud").arg(role).env_clear().current_dir("/").stdin(stdin);
        if let Some(run_as) = run_as {
            command.env(RUN_AS, serde_json::to_string(run_as)?);
        }
        command.stdout(stdout.map_or_else(Stdio::null, Stdio::from)).stderr(Stdio::null());
        Ok(self.claim(Process::open(command.spawn()?.id())?))
    }

    /// Kills orphans, and theirs, until none is left.
    pub async fn sweep_orphans(&self) {
        loop {
            reap();
            let mut orphans = gpud_wire::children(std::process::id());
            orphans.retain(|pid| !lock(&self.0).contains(pid));
            if orphans.is_empty() {
                return;
            }
            orphans.into_iter().flat_map(Process::open).for_each(|orphan| orphan.kill());
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

impl Drop for KnownChild {
    fn drop(&mut self) {
        let mut claims = lock(&self.children.0);
        if let Some(at) = claims.iter().position(|&pid| pid == self.process.pid()) {
            claims.swap_remove(at);
        }
    }
}

pub fn reap() {
    while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
}
