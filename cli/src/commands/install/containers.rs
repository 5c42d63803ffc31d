//! Keeps a reload of systemd from cutting containers off their GPUs.
//!
//! On a reload systemd rewrites each container's list of allowed devices, and leaves out the GPUs
//! that NVIDIA's hook has added without telling it. The container must then be started again.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, IsTerminal};
use std::os::unix::fs::MetadataExt;

use gpud_client::Fault;

/// A line for each container that has a GPU, in use or not: its first process and its cgroup.
pub fn with_gpus() -> Vec<String> {
    let disk = |path: &str| fs::metadata(path).ok().map(|meta| meta.dev());
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    // A container has a /dev of its own, with the devices that it was given.
    let (mut found, own) = (BTreeMap::new(), disk("/dev"));
    for pid in pids.filter(|pid| disk(&format!("/proc/{pid}/root/dev/nvidiactl")).is_some()) {
        if let Some(dev) = disk(&format!("/proc/{pid}/root/dev")).filter(|&dev| Some(dev) != own) {
            found.entry(dev).or_insert_with(|| describe(pid));
        }
    }
    found.into_values().collect()
}

fn describe(pid: u32) -> String {
    let read = |name| fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default();
    let (name, cgroups) = (read("comm"), read("cgroup"));
    let cgroup = cgroups.lines().last().and_then(|line| line.splitn(3, ':').nth(2)).unwrap_or("?");
    format!("{} (pid {pid}) in the cgroup {}", name.trim().escape_debug(), cgroup.escape_debug())
}

/// Refuses unless no container has a GPU, or the person at the terminal agrees to the reload.
pub fn confirm_reload() -> Result<(), Fault> {
    let containers = with_gpus();
    if containers.is_empty() {
        return Ok(());
    }
    let risk = format!(
        "systemd must reload its units, which can cut these containers off their GPUs:\n{}",
        containers.join("\n")
    );
    let hint = "stop them first, or add --allow-reload to go ahead";
    if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        return Err(Fault::precondition(risk, hint));
    }
    eprint!("{risk}\nGo ahead? [y/N] ");
    let mut answer = String::new();
    let _ = io::stdin().read_line(&mut answer);
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Fault::precondition("the installation was cancelled", hint)),
    }
}
