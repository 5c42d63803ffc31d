//! Finds the cgroups that a process is in.

use std::path::{Path, PathBuf};

use procfs::process::Process;

/// A process's cgroup in one hierarchy. A machine has several if it still uses cgroup v1.
pub struct Membership {
    /// Its name, such as `/user.slice/user-1000.slice/session-3.scope`.
    pub name: PathBuf,
    /// Its directory, where the daemon has that hierarchy mounted.
    pub directory: PathBuf,
    pub is_v2: bool,
}

/// One for each hierarchy that is mounted.
pub fn of(pid: u32) -> Vec<Membership> {
    let cgroups = Process::new(pid as i32).and_then(|process| process.cgroups());
    let mounts = Process::myself().and_then(|me| me.mountinfo());
    let (Ok(cgroups), Ok(mounts)) = (cgroups, mounts) else { return Vec::new() };
    let locate = |cgroup: procfs::ProcessCGroup| {
        let (name, is_v2) = (PathBuf::from(cgroup.pathname), cgroup.hierarchy == 0);
        let directory = mounts.iter().find_map(|mount| {
            // In v1 the mount's options name the controllers, `name=systemd` included.
            let has = |controller: &String| match controller.split_once('=') {
                Some((key, value)) => mount.super_options.get(key) == Some(&Some(value.into())),
                None => mount.super_options.contains_key(controller),
            };
            let is_it = match is_v2 {
                true => mount.fs_type == "cgroup2",
                false => mount.fs_type == "cgroup" && cgroup.controllers.iter().all(has),
            };
            let below = name.strip_prefix(&mount.root).ok().filter(|_| is_it)?;
            Some(mount.mount_point.join(below))
        })?;
        Some(Membership { name, directory, is_v2 })
    };
    cgroups.into_iter().filter_map(locate).collect()
}

/// The directory of a process's cgroup in cgroup v2.
pub fn v2_of(pid: u32) -> Option<PathBuf> {
    of(pid).into_iter().find(|each| each.is_v2).map(|each| each.directory)
}

/// The systemd units that a process is in, outermost first, with any cgroups inside them.
pub fn units_of(pid: u32) -> Vec<String> {
    let all = of(pid);
    // systemd names a process's units in v2, and where that is missing in a hierarchy of its own.
    let is_systemds = |each: &&Membership| {
        each.is_v2 || each.directory.starts_with(Path::new("/sys/fs/cgroup/systemd"))
    };
    let name = all.iter().find(is_systemds).map(|each| each.name.to_string_lossy());
    name.unwrap_or_default().split('/').filter(|part| !part.is_empty()).map(String::from).collect()
}
