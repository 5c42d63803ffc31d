//! Puts a system daemon's processes into their user's slice, so that its limits cover them too.
//!
//! Only systemd may make a cgroup in a slice, so each user gets a delegated scope there. One scope
//! serves for as long as it has a process: making one takes a while, and is impossible once the
//! machine is shutting down, when parking still needs trial workers. Scopes outlive the daemon, and
//! are found again by their names.
//!
//! Assumed: before systemd 240, logind stops a user's slice at their last logout, as systemd's pull
//! request 9824 says.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io};

use gpud_wire::Process;
use tokio::time::timeout;

use super::children::Children;
use super::tools::Tool;
use crate::base::lock;
use crate::platform::control_groups::{self, Membership};

/// The cgroup in a scope for keepers and fork servers. Each worker has one beside it.
const KEEPERS: &str = "keepers";
/// How long a new scope is kept for its user's next command, even if it has no other process.
const HOLD: Duration = Duration::from_secs(5 * 60);
/// How long a process waits for its user's earlier ones to be placed.
const TURN: Duration = Duration::from_secs(60);
/// Before it, logind stops a user's slice at their last logout, which would end kept learners.
const OLDEST_SYSTEMD: u32 = 240;

pub struct Slices {
    /// The directory of `user.slice` in each hierarchy, and whether that is v2.
    roots: Arc<Vec<(PathBuf, bool)>>,
    /// What the names of this daemon's scopes begin with.
    prefix: String,
    /// The daemon's own unit, if it has one.
    service: Option<String>,
    /// A user's processes are placed one at a time.
    turns: Mutex<BTreeMap<u32, Arc<tokio::sync::Mutex<()>>>>,
}

/// A scope's directory in each hierarchy that has it, and whether that is v2.
struct Scope(Vec<(PathBuf, bool)>);

impl Slices {
    /// `None` unless systemd runs this machine, and is recent enough.
    pub async fn find(children: &Children, prefix: String) -> Option<Self> {
        // systemd's own cgroup is at the top of its tree, which in a container need not be the root.
        let top = |Membership { directory, is_v2, .. }| match directory.ends_with("init.scope") {
            true => (directory.with_file_name("user.slice"), is_v2),
            false => (directory.join("user.slice"), is_v2),
        };
        let first = control_groups::of(1);
        let is_systemd = Path::new("/run/systemd/system").exists()
            && first.iter().any(|each| each.name.ends_with("init.scope"));
        if !is_systemd {
            return None;
        }
        let about = Tool::ask(children, "systemctl", &["--version"]).await.unwrap_or_default();
        let version = about.split_whitespace().nth(1).and_then(|word| word.parse::<u32>().ok());
        if version.is_some_and(|version| version < OLDEST_SYSTEMD) {
            tracing::warn!(
                "workers stay out of users' slices, which needs systemd {OLDEST_SYSTEMD}"
            );
            return None;
        }
        Some(Self {
            roots: Arc::new(first.into_iter().map(top).collect()),
            prefix: prefix + "-",
            service: control_groups::units_of(std::process::id())
                .into_iter()
                .find(|it| it.ends_with(".service")),
            turns: Mutex::default(),
        })
    }

    /// The directory below which workers run, in cgroup v2.
    pub fn directory(&self) -> Option<&Path> {
        self.roots.iter().find(|(_, is_v2)| *is_v2).map(|(root, _)| root.as_path())
    }

    /// Moves a child that has not forked into its user's scope. Returns that scope's directory, if
    /// workers can have cgroups in it.
    pub async fn place(
        &self,
        children: &Children,
        uid: u32,
        child: &Process,
    ) -> io::Result<Option<PathBuf>> {
        let turn = lock(&self.turns).entry(uid).or_default().clone();
        let slice = format!("user-{uid}.slice");
        let placed = async {
            // While systemd hangs, each who is ahead would take its own time to fail.
            let late = |_| io::Error::other("systemd does not answer");
            let _turn = timeout(TURN, turn.lock()).await.map_err(late)?;
            let scope = match self.join(&slice, child.pid()).await? {
                Some(scope) => scope,
                None => {
                    self.make_scope(children, &slice).await?;
                    let vanished = || io::Error::other("its scope ended at once");
                    self.join(&slice, child.pid()).await?.ok_or_else(vanished)?
                }
            };
            let mut directories = scope.0.into_iter().map(|(directory, _)| directory);
            io::Result::Ok(directories.find(|directory| directory.join("cgroup.kill").exists()))
        };
        match placed.await {
            // A learner that began under an older release has no scope, and must still be parked.
            Err(_) if is_shutting_down(children).await => Ok(None),
            Err(error) => Err(io::Error::other(format!(
                "cannot enter {slice}: {error}; if that lasts, the administrator can set \
                 daemon.cgroups = false, which leaves workers outside the slice's limits"
            ))),
            placed => placed,
        }
    }

    /// Moves a process into a scope that is alive, if there is one.
    async fn join(&self, slice: &str, pid: u32) -> io::Result<Option<Scope>> {
        let (roots, prefix, slice) = (self.roots.clone(), self.prefix.clone(), slice.to_owned());
        // A move waits for an RCU grace period.
        let joined = tokio::task::spawn_blocking(move || {
            let slices = roots.iter().flat_map(|(root, _)| fs::read_dir(root.join(&slice)));
            let names = slices.flatten().flatten().flat_map(|it| it.file_name().into_string());
            let mut names: Vec<_> = names.filter(|name| name.starts_with(&prefix)).collect();
            names.sort();
            names.dedup();
            // systemd removes a scope that it has seen empty. A process that is there after the
            // move was there before it, so the scope has not been empty.
            let has_joined = |scope: &Scope| {
                scope.has_other_than(pid) && scope.enter(pid).is_ok() && scope.has_other_than(pid)
            };
            names.iter().map(|name| Scope::find(&roots, &slice, name)).find(has_joined)
        });
        Ok(joined.await?)
    }

    /// A scope cannot be empty, so `cat` holds it for a while.
    async fn make_scope(&self, children: &Children, slice: &str) -> io::Result<()> {
        let name = format!("{}{:08x}.scope", self.prefix, fastrand::u32(..));
        let mut words = vec![format!("--unit={name}"), format!("--slice={slice}")];
        // So that a shutdown stops the daemon first, which parks what it can.
        words.extend(self.service.iter().map(|service| format!("--property=Before={service}")));
        let fixed = [
            "--scope",
            "--quiet",
            "--collect",
            "--description=gpud workers",
            "--property=Delegate=yes",
            "--property=TasksMax=infinity",
            "cat",
        ];
        words.extend(fixed.map(String::from));
        let mut cat = Tool::start(children, "systemd-run", &words)?;
        cat.echo().await?;
        let (scope, pid) = (Scope::find(&self.roots, slice, &name), cat.pid());
        tokio::task::spawn_blocking(move || scope.furnish(pid)).await??;
        tokio::spawn(async move {
            tokio::time::sleep(HOLD).await;
            drop(cat);
        });
        Ok(())
    }
}

impl Scope {
    fn find(roots: &[(PathBuf, bool)], slice: &str, name: &str) -> Self {
        let all = roots.iter().map(|(root, is_v2)| (root.join(slice).join(name), *is_v2));
        Self(all.filter(|(directory, _)| directory.exists()).collect())
    }

    /// Makes a new scope ready for workers. `first` is its only process.
    fn furnish(&self, first: u32) -> io::Result<()> {
        for (directory, _) in self.0.iter().filter(|(_, is_v2)| *is_v2) {
            fs::create_dir(directory.join(KEEPERS))?;
            fs::write(directory.join(KEEPERS).join("cgroup.procs"), first.to_string())?;
            // Each worker then has its own count of OOM kills, if this hierarchy has the controller.
            let _ = fs::write(directory.join("cgroup.subtree_control"), "+memory");
        }
        Ok(())
    }

    fn lists(&self) -> impl Iterator<Item = PathBuf> {
        self.0.iter().map(|(directory, is_v2)| match is_v2 {
            true => directory.join(KEEPERS).join("cgroup.procs"),
            false => directory.join("cgroup.procs"),
        })
    }

    fn enter(&self, pid: u32) -> io::Result<()> {
        self.lists().try_for_each(|list| fs::write(list, pid.to_string()))
    }

    fn has_other_than(&self, pid: u32) -> bool {
        let mut lists = self.lists().flat_map(fs::read_to_string);
        lists.any(|list| list.lines().any(|line| line.parse() != Ok(pid)))
    }
}

async fn is_shutting_down(children: &Children) -> bool {
    let state = Tool::ask(children, "systemctl", &["is-system-running"]).await;
    state.is_ok_and(|state| state.trim() == "stopping")
}
