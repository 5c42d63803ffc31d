//! Asks a user's own systemd for scopes, for a daemon that a client has started.
//!
//! Such a daemon runs in its client's scope. A shutdown signals all of a scope's processes at once,
//! so a worker there would be dead before the daemon could park it. A kept learner therefore gets
//! a scope of its own, which stops only after the daemon's.

use std::path::Path;
use std::time::Duration;

use gpud_wire::paths;

use super::cgroup::{Cgroup, Cgroups};
use super::children::Children;
use super::tools::Tool;
use crate::platform::control_groups;

/// A client waits meanwhile.
const PATIENCE: Duration = Duration::from_secs(5);
/// The kernel gives the machine's own pid namespace a fixed number.
const FIRST_PID_NAMESPACE: &str = "pid:[4026531836]";

/// The kind of unit that this daemon runs in.
pub enum Home {
    /// A login's scope. It stops before the user's systemd, which runs for as long as it does.
    Login,
    /// This unit of the user's systemd.
    Managed(String),
    Other,
}

impl Home {
    pub fn find() -> Self {
        let units = control_groups::units_of(std::process::id());
        let mut units = units.into_iter().filter(|unit| !unit.ends_with(".slice"));
        match units.next() {
            Some(unit) if unit == format!("user@{}.service", paths::own_uid()) => {
                Self::Managed(units.next().unwrap_or_default())
            }
            Some(unit) if unit.starts_with("session-") && unit.ends_with(".scope") => Self::Login,
            _ => Self::Other,
        }
    }
}

/// Gives a tree that has run nothing yet a scope of its own, and replaces its worker's cgroup.
/// It stays where it is if that fails.
pub async fn shelter(children: &Children, keeper: u32, worker: u32, cgroup: &mut Option<Cgroup>) {
    let properties = match Home::find() {
        Home::Login => Vec::new(),
        // It still ends with that scope, as it would inside it.
        Home::Managed(unit) if unit.ends_with(".scope") => {
            vec![format!("Before as 1 {unit}"), format!("PartOf as 1 {unit}")]
        }
        Home::Managed(_) | Home::Other => return,
    };
    if enter(children, &[keeper, worker], properties).await {
        let scope = control_groups::v2_of(keeper);
        *cgroup = match scope.filter(|scope| scope.join("cgroup.kill").exists()) {
            Some(scope) => Cgroups(scope).enclose(worker).await,
            None => None,
        };
    }
}

/// Moves processes into a new scope, and returns whether they are there. Each property is written
/// as `busctl` takes it.
pub async fn enter(children: &Children, pids: &[u32], mut properties: Vec<String>) -> bool {
    if !systemd_knows_our_pids() {
        return false;
    }
    let name = format!("gpud-supervisor-{:016x}.scope", fastrand::u64(..));
    let listed: Vec<_> = pids.iter().map(u32::to_string).collect();
    properties.extend([
        format!("PIDs au {} {}", pids.len(), listed.join(" ")),
        format!("TasksMax t {}", u64::MAX),
        "Delegate b true".into(),
        "CollectMode s inactive-or-failed".into(),
    ]);
    let request = format!(
        "--address=unix:path=/run/user/{}/bus call org.freedesktop.systemd1 \
         /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager StartTransientUnit \
         ssa(sv)a(sa(sv)) {name} fail {} {} 0",
        paths::own_uid(),
        properties.len(),
        properties.join(" ")
    );
    let entered = async {
        let answer = Tool::ask(children, "busctl", &request.split(' ').collect::<Vec<_>>()).await;
        // The answer is the path of a job, which then moves the processes.
        if !answer.is_ok_and(|answer| answer.starts_with("o \"")) {
            return false;
        }
        while !pids.iter().all(|&pid| control_groups::units_of(pid).contains(&name)) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        true
    };
    tokio::time::timeout(PATIENCE, entered).await == Ok(true)
}

/// In a sandbox with pids of its own, systemd would move other processes than ours.
fn systemd_knows_our_pids() -> bool {
    let namespace = std::fs::read_link("/proc/self/ns/pid");
    namespace.is_ok_and(|name| name == Path::new(FIRST_PID_NAMESPACE))
        || control_groups::units_of(1).last().is_some_and(|unit| unit == "init.scope")
}
