//! Lists the settings that a config gives, by their keys.

use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use gpud_client::units;
use gpud_daemon::config::Config;
use gpud_daemon::config::policy::Quota;
use nix::unistd::Group;

use super::render;

pub fn settings(Config { policy, daemon, disk, metrics, usage }: &Config) -> Vec<(String, String)> {
    let timeout = |time: Option<Duration>| or(time.map(units::format_duration), "never");
    let group = |gid: u32| {
        Group::from_gid(gid.into()).ok().flatten().map_or(gid.to_string(), |group| group.name)
    };
    let general = [
        ("access.group", or(policy.group.map(group), "(everyone)")),
        ("access.admin_group", or(policy.admin_group.map(group), "(only root)")),
        ("access.allow_other_namespaces", policy.allow_other_namespaces.to_string()),
        ("idle.timeout", timeout(policy.idle_timeout)),
        ("idle.timeout_when_wanted", timeout(policy.idle_timeout_when_wanted)),
        ("idle.park_with_loss", policy.park_with_loss.to_string()),
        ("admission.default_memory", or(policy.default_memory, "unlimited")),
        ("admission.queue_timeout", timeout(policy.queue_timeout)),
        ("disk.enabled", disk.enabled.to_string()),
        ("disk.directory", or(disk.directory.as_deref().map(Path::display), "(default)")),
        ("metrics.listen", or(*metrics, "off")),
        ("usage.enabled", usage.enabled.to_string()),
        ("usage.directory", or(usage.directory.as_deref().map(Path::display), "(default)")),
        ("usage.max_size", units::format_bytes(usage.max_bytes)),
        ("daemon.idle_exit", or(daemon.idle_exit.map(timeout), "(default)")),
        ("daemon.reclaim_timeout", or(daemon.reclaim_timeout.map(Some).map(timeout), "(default)")),
        ("daemon.cgroups", daemon.cgroups.unwrap_or(true).to_string()),
    ];
    let mut rows: Vec<_> = general.map(|(key, value)| (key.into(), value)).into();
    rows.extend(quota("quota", &policy.quota));
    for (&uid, personal) in &policy.quotas {
        rows.extend(quota(&format!("quota.users.{}", render::user(uid)), personal));
    }
    rows
}

fn quota(section: &str, quota: &Quota) -> [(String, String); 4] {
    [
        (format!("{section}.device_memory"), or(quota.device_memory, "unlimited")),
        (format!("{section}.learners"), or(quota.learners, "unlimited")),
        (format!("{section}.handle_bytes"), or(quota.handle_bytes, "unlimited")),
        (format!("{section}.disk_bytes"), or(quota.disk_bytes, "unlimited")),
    ]
}

fn or(value: Option<impl Display>, absent: &str) -> String {
    value.map_or(absent.into(), |value| value.to_string())
}
