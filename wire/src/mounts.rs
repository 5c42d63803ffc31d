//! Tells whether two processes see the same files.
//!
//! Workers see their daemon's files, so a container that shares `/tmp` with its host needs a daemon
//! of its own.
//!
//! That daemon's socket is named `mounts-….sock`, beside the usual one. Another mount namespace
//! with the same mounts, as some logins have, shares the usual daemon.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

/// A name for this process's mount namespace and root directory, unique while they exist.
pub fn own_name() -> String {
    let root = fs::metadata("/").map_or((0, 0), |meta| (meta.dev(), meta.ino()));
    format!("{:x}-{:x}-{:x}", namespace("mnt"), root.0, root.1)
}

/// The line by which clients later tell whether they see this process's files. `witness` is a
/// process with the same mounts, to which they can compare their own.
pub fn signature(witness: u32) -> String {
    format!("mounts {} {:x} {witness}\n", own_name(), namespace("pid"))
}

/// Whether this text has [`signature`]s, and none of them shows that this process sees those files.
pub fn is_foreign_signature(text: &str) -> bool {
    let mut lines = text.lines().filter_map(|line| line.strip_prefix("mounts ")).peekable();
    lines.peek().is_some() && lines.all(is_foreign)
}

fn is_foreign(line: &str) -> bool {
    let [name, pids, pid] = line.split(' ').collect::<Vec<_>>()[..] else { return false };
    // Some systems give each login a namespace of its own, with the same mounts in it.
    let pid = pid.parse().ok().filter(|_| pids == format!("{:x}", namespace("pid")));
    name != own_name() && pid.and_then(are_shared_with) != Some(true)
}

/// Whether a process has the same mounts as this one, if its own can be read.
pub fn are_shared_with(pid: u32) -> Option<bool> {
    let pid = pid.to_string();
    let links = |process: &str| {
        let link = |name| fs::read_link(format!("/proc/{process}/{name}")).ok();
        link("ns/mnt").zip(link("root"))
    };
    if links(&pid).is_some_and(|theirs| Some(theirs) == links("self")) {
        return Some(true);
    }
    let compare = || Some(table(&pid)? == table("self")?);
    // An automount may come between the two readings.
    Some(compare()? || compare()?)
}

/// Each mount's device, source directory, place and options, without the ids that a copy changes.
fn table(process: &str) -> Option<BTreeSet<Vec<u8>>> {
    let text = fs::read(format!("/proc/{process}/mountinfo")).ok()?;
    let fields = |row: &[u8]| {
        row.split(|&byte| byte == b' ').skip(2).take(4).collect::<Vec<_>>().join(&b' ')
    };
    Some(text.split(|&byte| byte == b'\n').map(fields).collect())
}

/// The inode of this process's namespace of a kind, such as `mnt`.
pub fn namespace(kind: &str) -> u64 {
    fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |meta| meta.ino())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pid_counts_only_in_its_own_pid_namespace() {
        let (pids, pid) = (namespace("pid"), std::process::id());
        assert!(!is_foreign_signature(&format!("started by hand\n{}", signature(pid))));
        assert!(!is_foreign_signature(&format!("mounts other {pids:x} {pid}\n")));
        assert!(is_foreign_signature(&format!("mounts other {:x} {pid}\n", pids + 1)));
        let dead = format!("mounts other {pids:x} {}\n", u32::MAX);
        assert!(is_foreign_signature(&dead));
        assert!(!is_foreign_signature(&format!("{dead}mounts other {pids:x} {pid}\n")));
        assert!(!is_foreign_signature(""));
    }
}
