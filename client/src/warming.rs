//! Has a fork server started ahead of need, with a daemon on standby if none is running.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;
use std::{env, fs};

use gpud_proto::{Code, Fault, v1 as pb};
use gpud_wire::{Allowance, mounts};
use rustix::process::{getegid, getgroups};
use tokio::time::{sleep, timeout};

use crate::{Client, Target};

/// Prefixes of the variables that a daemon reads, or the libraries that it loads.
const READ_BY_A_DAEMON: [&str; 5] = ["CUDA_MPS_", "GPUD_", "HOME", "LD_", "XDG_"];
/// `gpud.hide_gpus` sets this after the import, and it means nothing to a daemon.
const HIDDEN: &str = "GPUD_VISIBLE_DEVICES";
/// The lines of `/proc/self/status` that a daemon inherits, and passes on to every worker.
const INHERITED: [&str; 6] =
    ["Umask:", "Cap", "NoNewPrivs:", "Seccomp", "Cpus_allowed:", "Mems_allowed:"];
/// A daemon on standby has nothing else to do, so it answers as soon as it has started.
const STANDBY_PATIENCE: Duration = Duration::from_secs(5);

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

    /// For a socket that a daemon holds: ends that daemon if it was started only by
    /// [`Client::warm_up`], and says whether to try for the socket again.
    pub async fn dismiss_standby(target: &Target) -> bool {
        let answer = timeout(STANDBY_PATIENCE, Self::greet(target, Some("by hand".into()))).await;
        let may_leave = match answer {
            // One that is starting or exiting has the lock, and does not listen.
            Ok(Ok(client)) => client.is_none(),
            Ok(Err(refusal)) => refusal.code() == Code::Unavailable,
            Err(_) => false,
        };
        if may_leave {
            sleep(Duration::from_millis(20)).await;
        }
        may_leave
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
        let namespaces = ["mnt", "net", "pid", "user", "ipc"].map(mounts::namespace);
        let place = (fs::read("/proc/self/cgroup").ok(), namespaces);
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let is_inherited = |line: &&str| INHERITED.iter().any(|name| line.starts_with(name));
        let inherited: Vec<_> = status.lines().filter(is_inherited).collect();
        let rights = format!("{:?}", (Allowance::of(std::process::id()), getegid(), getgroups()));
        let mut hasher = DefaultHasher::new();
        (variables, &self.program, installed, place, inherited, rights).hash(&mut hasher);
        format!("{:016x}", hasher.finish())
    }
}
