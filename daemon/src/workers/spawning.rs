//! Starts a keeper or a fork server under its user's rules, which all that it forks inherits.

use std::io;
use std::os::fd::OwnedFd;

use gpud_wire::{AsyncChannel, RunAs};

use super::cgroup::Cgroups;
use super::children::KnownChild;
use super::tree::TreeMaker;

pub struct Spawned {
    pub child: KnownChild,
    /// Where the workers below it get their cgroups, if anywhere.
    pub cgroups: Option<Cgroups>,
}

impl TreeMaker {
    /// `stdin` is the other end of `channel`.
    pub async fn spawn(
        &self,
        role: &str,
        run_as: &RunAs,
        channel: &AsyncChannel,
        stdin: OwnedFd,
        stdout: Option<OwnedFd>,
    ) -> io::Result<Spawned> {
        let child = self.children.spawn(role, Some(run_as), stdin, stdout)?;
        let cgroups = match self.slices.as_ref().zip(run_as.user.as_ref()) {
            Some((slices, user)) => {
                slices.place(&self.children, user.uid, &child.process).await?.map(Cgroups)
            }
            None => self.cgroups.clone().ok(),
        };
        // It waits for this, so that it forks only where the slice's limit on tasks counts.
        channel.send(&(), &[]).await?;
        Ok(Spawned { child, cgroups })
    }

    /// The directory below which workers run, or why they have no cgroups.
    pub fn cgroup(&self) -> Result<String, String> {
        let own = self.cgroups.clone()?.0;
        let users = self.slices.as_ref().and_then(|slices| slices.directory());
        Ok(users.unwrap_or(&own).to_string_lossy().into())
    }
}
