//! Has a fork server started ahead of need, with a daemon on standby if none is running.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;
use std::{env, fs};

use gpud_proto::{Code, Fault, v1 as pb};
use gpud_wire::{Allowance, Process, mounts};
use rustix::process::{getegid, getgroups};
use tokio::time::timeout;

use crate::connect::PATIENCE;
use crate::{Client, Target};

/// Prefixes of the variables that a daemon reads, or the libraries that it loads.
const READ_BY_A_DAEMON: [&str; 5] = ["CUDA_MPS_", "GPUD_", "HOME", "LD_", "XDG_"];
/// `gpud.hide_gpus` sets this after the import, and it means nothing to a daemon.
const HIDDEN: &str = "GPUD_VISIBLE_DEVICES";
/// A daemon on standby has nothing else to do, so it answers at once.
const STANDBY_PATIENCE: Duration = Duration::from_secs(2);

impl Client {
    /// Starts the fork server for this request, and does not wait for its imports.
    ///
    /// A daemon that this starts leaves unless [`Client::connect`] soon finds it as it would have
    /// started it.
    pub async fn warm_up(target: &Target, request: pb::CreateLearnerRequest) -> Result<(), Fault> {
        let mut client = Self::connect(&target.for_warming()).await?;
        client.grpc.warm_up(request).await?;
        Ok(())
    }

    /// Ends the daemon on this socket if it was started only by [`Client::warm_up`].
    pub async fn dismiss_standby(target: &Target) {
        let leaving = async {
            let daemon = Process::open(Self::greet(target, None).await.ok()??.daemon().pid).ok()?;
            let refusal = Self::greet(target, Some("by hand".into())).await.err()?;
            (refusal.code() == Code::Unavailable).then_some(daemon)
        };
        if let Ok(Some(daemon)) = timeout(STANDBY_PATIENCE, leaving).await {
            let _ = timeout(PATIENCE, daemon.exited()).await;
        }
    }
}

impl Target {
    /// A digest of what a daemon would take from this process.
    pub(crate) fn settings(&self) -> String {
        let is_read = |name: &str| {
            name != HIDDEN && READ_BY_A_DAEMON.iter().any(|prefix| name.starts_with(prefix))
        };
        let mut variables: Vec<_> =
            env::vars_os().filter(|(name, _)| is_read(&name.to_string_lossy())).collect();
        variables.sort();
        let installed = self.program.as_ref().and_then(|it| fs::metadata(it).ok()?.modified().ok());
        let place = (fs::read("/proc/self/cgroup").ok(), ["mnt", "net"].map(mounts::namespace));
        let rights = format!("{:?}", (Allowance::of(std::process::id()), getegid(), getgroups()));
        let mut hasher = DefaultHasher::new();
        (variables, &self.program, installed, place, rights).hash(&mut hasher);
        format!("{:016x}", hasher.finish())
    }
}
