//! Puts each process tree into a cgroup of its own, where the daemon may make them.
//!
//! A tree that forks cannot escape `cgroup.kill`, which works even if the keeper is gone. gpud
//! touches only directories that it made.
//!
//! Assumed: `cgroup.kill` needs Linux 5.14, as runc's issue 3135 says.
//!
//! Assumed: a unit fails to restart beside surviving workers if controllers are enabled below it,
//! as systemd's issue 24064 reports. So gpud enables none below its service.

use std::fs;
use std::hash::Hasher;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use rustix::fs::Access;
use siphasher::sip::SipHasher13;

use crate::platform::control_groups;

/// A directory that holds workers' cgroups: the daemon's own, or a user's scope.
#[derive(Clone)]
pub struct Cgroups(pub PathBuf);

/// Once it is dropped, its directory goes with its last process.
pub struct Cgroup(pub PathBuf);

impl Cgroups {
    /// Makes the directory below the daemon's own cgroup, or says why it cannot.
    pub fn create(socket: &Path) -> Result<Self, String> {
        let own = control_groups::v2_of(std::process::id()).ok_or("cgroup v2 is not mounted")?;
        let refuse = |error: std::io::Error| format!("{} is not writable: {error}", own.display());
        // Moving a process takes write access to the cgroup that holds both its old and new ones.
        rustix::fs::access(own.join("cgroup.procs"), Access::WRITE_OK)
            .map_err(|e| refuse(e.into()))?;
        let root = Self(own.join(directory_name(socket)));
        fs::create_dir_all(&root.0).map_err(refuse)?;
        root.tidy();
        if !root.0.join("cgroup.kill").exists() {
            root.remove();
            return Err("this kernel has no cgroup.kill, which came with Linux 5.14".into());
        }
        Ok(root)
    }

    /// Puts a process that has not forked yet into a new cgroup.
    pub async fn enclose(&self, pid: u32) -> Option<Cgroup> {
        let path = self.0.join(crate::base::new_id('w'));
        // The move waits for an RCU grace period, which can take tens of milliseconds.
        let moved = tokio::task::spawn_blocking(move || {
            let cgroup = Cgroup(path);
            let result = fs::create_dir(&cgroup.0)
                .and_then(|()| fs::write(cgroup.0.join("cgroup.procs"), pid.to_string()));
            if let Err(error) = &result {
                tracing::warn!(pid, %error, "the worker runs without a cgroup");
            }
            result.ok().map(|()| cgroup)
        });
        moved.await.ok().flatten()
    }

    /// Removes the cgroups that are empty. The kernel refuses to remove the others.
    fn tidy(&self) {
        subdirectories(&self.0).for_each(|path| remove(&path));
    }

    pub fn remove(&self) {
        self.tidy();
        let _ = fs::remove_dir(&self.0);
    }
}

impl Cgroup {
    pub fn kill(&self) {
        let _ = fs::write(self.0.join("cgroup.kill"), "1");
    }

    /// Waits until it is empty, and removes it.
    pub async fn remove(&self) {
        remove_when_empty(self.0.clone()).await;
    }

    /// How many of its processes the OOM killer has ended, if the memory controller is on.
    pub fn oom_kills(&self) -> Option<u64> {
        let events = fs::read_to_string(self.0.join("memory.events")).ok()?;
        events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    }
}

impl Drop for Cgroup {
    /// A start that is abandoned drops its tree, whose keeper then ends it.
    fn drop(&mut self) {
        if self.0.exists()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(remove_when_empty(self.0.clone()));
        }
    }
}

fn is_populated(path: &Path) -> bool {
    let events = fs::read_to_string(path.join("cgroup.events")).unwrap_or_default();
    events.lines().any(|line| line == "populated 1")
}

async fn remove_when_empty(path: PathBuf) {
    let mut pause = Duration::from_millis(1);
    while is_populated(&path) {
        tokio::time::sleep(pause).await;
        pause = Duration::from_millis(100).min(pause * 2);
    }
    remove(&path);
}

/// Removes a cgroup if it is empty, with any that the worker made inside it.
fn remove(path: &Path) {
    if !is_populated(path) {
        subdirectories(path).for_each(|inner| remove(&inner));
        let _ = fs::remove_dir(path);
    }
}

/// Named after the socket, so that a restarted daemon finds what its predecessor left.
///
/// The name must be the same in every release. The hash is the one that Rust 1.95's
/// `DefaultHasher` gives a `Path`, written out because Rust is free to change it.
pub fn directory_name(socket: &Path) -> String {
    let (mut hasher, mut lengths) = (SipHasher13::new(), 0_u64);
    for part in socket.components().filter(|part| *part != Component::RootDir) {
        let bytes = part.as_os_str().as_encoded_bytes();
        hasher.write(bytes);
        lengths = lengths.wrapping_add(bytes.len() as u64).rotate_right(2);
    }
    hasher.write(&lengths.to_le_bytes());
    format!("gpud-supervisor-{:016x}", hasher.finish())
}

fn subdirectories(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_dropped_cgroup_goes_with_its_last_process() {
        let Ok(root) = Cgroups::create(crate::base::new_id('t').as_ref()) else {
            return eprintln!("skipped: this user cannot make cgroups");
        };
        let mut command = std::process::Command::new("cat");
        let mut child = command.stdin(std::process::Stdio::piped()).spawn().unwrap();
        let path = root.enclose(child.id()).await.unwrap().0.clone();
        tokio::task::yield_now().await;
        assert!(is_populated(&path));
        child.wait().unwrap();
        let gone = async {
            while path.exists() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        let outcome = tokio::time::timeout(Duration::from_secs(30), gone).await;
        root.remove();
        outcome.expect("the cgroup was left behind");
    }

    #[test]
    fn directories_keep_the_names_that_the_first_release_gave_them() {
        for (socket, hash) in [
            ("/run/gpud-supervisor/gpud.sock", "7bb9aae3435f58b0"),
            ("/run/user/1000/gpud-supervisor/gpud.sock", "76663692f78b7171"),
            ("/tmp//a/./b/../s", "8cfca2d39d32b8af"),
        ] {
            assert_eq!(directory_name(socket.as_ref()), format!("gpud-supervisor-{hash}"));
        }
    }
}
