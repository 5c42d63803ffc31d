//! Describes the machine, the daemon and the settings, each in a line.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use gpud_client::{Fault, v1 as pb};
use gpud_daemon::config::{self, Config, Source};
use gpud_wire::paths;

use crate::output::render::bytes;
use crate::output::settings::settings;

/// The variables whose values are shown. Any other may hold a secret, whatever its name begins with.
const VARIABLES: &str = "GPUD_BINARY GPUD_IDLE_EXIT GPUD_MEMORY_LIMIT GPUD_NO_CGROUP GPUD_PRELOAD \
    GPUD_RECLAIM_TIMEOUT GPUD_RECOVER GPUD_SOCKET GPUD_WARM CUDA_DEVICE_ORDER CUDA_LAUNCH_BLOCKING \
    CUDA_MODULE_LOADING CUDA_MPS_PIPE_DIRECTORY CUDA_VISIBLE_DEVICES NVIDIA_VISIBLE_DEVICES \
    PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_NO_CUDA_MEMORY_CACHING LD_LIBRARY_PATH \
    LD_PRELOAD XDG_RUNTIME_DIR";

pub fn system() -> String {
    let release = ["/etc/os-release", "/usr/lib/os-release"].map(fs::read_to_string);
    let release = release.into_iter().flatten().next().unwrap_or_default();
    let name = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    let kernel = rustix::system::uname();
    let mut parts = vec![
        name.unwrap_or("an unknown distribution").trim_matches('"').into(),
        format!("Linux {}", kernel.release().to_string_lossy()),
        kernel.machine().to_string_lossy().into(),
        c_library(),
        cgroup_mode().into(),
    ];
    let marks = [
        ("/run/systemd/system", "systemd"),
        ("/.dockerenv", "in Docker"),
        ("/run/.containerenv", "in Podman"),
        ("/.singularity.d", "in Apptainer"),
    ];
    parts.extend(marks.iter().filter(|(path, _)| Path::new(path).exists()).map(|it| it.1.into()));
    parts.push(if paths::own_uid() == 0 { "as root" } else { "not as root" }.into());
    parts.join(", ")
}

#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
fn c_library() -> String {
    // SAFETY: glibc returns a constant string.
    let version = unsafe { std::ffi::CStr::from_ptr(nix::libc::gnu_get_libc_version()) };
    format!("glibc {}", version.to_string_lossy())
}

#[cfg(not(target_env = "gnu"))]
fn c_library() -> String {
    "no glibc".into()
}

fn cgroup_mode() -> &'static str {
    let has = |name| Path::new("/sys/fs/cgroup").join(name).exists();
    match (has("cgroup.controllers"), has("unified"), has("memory")) {
        (true, ..) => "cgroup v2",
        (_, true, _) => "cgroup v1 and v2",
        (.., true) => "cgroup v1",
        _ => "no cgroups",
    }
}

pub fn variables() -> Vec<String> {
    let shown = |name| Some(format!("{name}={}", env::var_os(name)?.to_string_lossy()));
    VARIABLES.split_whitespace().filter_map(shown).collect()
}

/// The default config file of this kind of daemon, with the settings that it changes.
pub fn config(system: bool) -> Result<String, Fault> {
    let source = Source::new(None, system);
    let Some(path) = source.path() else { return Ok("no file".into()) };
    let config = config::read(path, system).map_err(|fault| match system {
        // The error may name a user.
        true => Fault::precondition(
            format!("{} cannot be used", path.display()),
            "`gpud config check --system` says why",
        ),
        false => fault,
    })?;
    Ok(format!("{}: {}", path.display(), changes(&config, system)))
}

/// It names no user and no group.
fn changes(config: &Config, system: bool) -> String {
    let defaults = settings(&Config::defaults(system));
    let changed = settings(config).into_iter().filter(|row| !defaults.contains(row));
    let general = changed.filter(|(key, _)| !key.starts_with("quota.users."));
    let mut parts: Vec<_> = general
        .map(|(key, value)| match key.ends_with("group") || key == "metrics.listen" {
            true => format!("{key} is set"),
            false => format!("{key} = {value}"),
        })
        .collect();
    if let count @ 1.. = config.policy.quotas.len() {
        parts.push(format!("users with quotas of their own: {count}"));
    }
    if parts.is_empty() { "only defaults".into() } else { parts.join(", ") }
}

pub fn daemon(daemon: &pb::Daemon) -> String {
    format!("gpud {}, pid {}, on {}", daemon.version, daemon.pid, daemon.socket)
}

pub fn cgroup(daemon: &pb::Daemon) -> String {
    match &daemon.cgroup {
        Some(path) => format!("workers run below {path}"),
        None => format!("none, so keepers alone end workers: {}", daemon.no_cgroup_reason()),
    }
}

pub fn driver(status: &pb::Status) -> String {
    match (&status.driver_error, &status.driver_version) {
        (Some(error), _) => error.clone(),
        (None, Some(version)) => format!("NVIDIA {version}"),
        (None, None) => "no NVIDIA driver, so the device is cpu".into(),
    }
}

/// The version of NVIDIA's kernel module, which is known without a daemon or a working NVML.
pub fn kernel_module() -> Option<String> {
    let version = fs::read_to_string("/sys/module/nvidia/version").ok()?;
    Some(format!("NVIDIA's kernel module is {}", version.trim()))
}

pub fn device(device: &pb::Device) -> String {
    let figures = format!("{} free of {}", bytes(device.free_bytes), bytes(device.total_bytes));
    format!("{}: {}, {}", device.name, device.model, device.error.as_ref().unwrap_or(&figures))
}

/// What is held on a device, without saying by whom.
pub fn holdings(device: &pb::Device) -> String {
    let amounts = [("reserved", device.reserved_bytes), ("not freed", device.unreclaimed_bytes)];
    let amounts = amounts.into_iter().filter(|(_, count)| *count > 0);
    let amounts = amounts.map(|(what, count)| format!(", {} {what}", bytes(Some(count))));
    let others = Some(device.unmanaged.len()).filter(|count| *count > 0);
    amounts.chain(others.map(|count| format!(", unmanaged processes: {count}"))).collect()
}

/// Counts the caller's own learners and handles. An admin's status has everyone's.
pub fn own_work(status: &pb::Status) -> String {
    let uid = paths::own_uid();
    let mut counts = BTreeMap::new();
    for learner in status.learners.iter().filter(|learner| learner.uid == uid) {
        *counts.entry(learner.state().to_string()).or_insert(0) += 1;
    }
    let states: Vec<_> = counts.iter().map(|(state, count)| format!("{count} {state}")).collect();
    format!(
        "learners: {}; handles: {}; lost from the disk: {}",
        if states.is_empty() { "0".into() } else { states.join(", ") },
        status.handles.iter().filter(|handle| handle.uid == uid).count(),
        status.lost.iter().filter(|lost| lost.uid == uid).count(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_name_no_user_and_no_group() {
        let text =
            "[access]\ngroup = 4242\n[idle]\ntimeout = \"7m\"\n[quota.users.4343]\nlearners = 2";
        assert_eq!(
            changes(&config::parse(text.as_bytes(), true).unwrap(), true),
            "access.group is set, idle.timeout = 7m, users with quotas of their own: 1"
        );
    }

    #[test]
    fn other_users_work_is_not_counted() {
        let of = |uid| pb::Learner { uid, state: pb::State::Ready.into(), ..Default::default() };
        let learners = vec![of(paths::own_uid()), of(paths::own_uid() + 1)];
        let status = pb::Status { learners, ..Default::default() };
        assert!(own_work(&status).starts_with("learners: 1 ready;"));
    }
}
