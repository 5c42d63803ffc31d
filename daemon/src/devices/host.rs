//! Measures the `cpu` device: host memory, and how much of it a process tree has to itself.
//!
//! Assumed: CUDA needs `/dev/nvidia-uvm`, as nvidia-docker's issue 1085 reports. That tells a
//! hidden worker from an idle one, and a false match only turns 0 bytes into unknown.

use std::collections::HashMap;
use std::fs;

use super::Memory;

/// The `Name: 123 kB` lines of a file in /proc, in bytes.
fn sizes(path: &str) -> HashMap<String, u64> {
    let text = fs::read(path).unwrap_or_default();
    let size = |line: &str| {
        let (name, value) = line.strip_suffix(" kB")?.split_once(':')?;
        Some((name.to_owned(), value.trim().parse::<u64>().ok()? << 10))
    };
    String::from_utf8_lossy(&text).lines().filter_map(size).collect()
}

pub fn memory() -> Option<Memory> {
    let info = sizes("/proc/meminfo");
    let (total, free) = (*info.get("MemTotal")?, *info.get("MemAvailable")?);
    Some(Memory { total, used: total.saturating_sub(free), free })
}

/// A process's resident memory that no file backs, whether or not others share it.
pub fn anonymous_bytes(pid: u32) -> Option<u64> {
    let status = sizes(&format!("/proc/{pid}/status"));
    status.get("RssAnon").or(status.get("VmRSS")).copied()
}

/// A process's minor faults, major faults and resident pages. While they stay the same, it has
/// neither grown nor forked.
pub type Mark = (u64, u64, u64);

/// Much cheaper than measuring its memory. `None` in sandboxes that count no faults.
pub fn mark(pid: u32) -> Option<Mark> {
    let stat: procfs::process::Stat =
        procfs::FromRead::from_file(format!("/proc/{pid}/stat")).ok()?;
    (stat.minflt > 0).then_some((stat.minflt, stat.majflt, stat.rss))
}

/// The memory that only this process maps, without handles and files, which outlive it.
fn exclusive_bytes(pid: u32) -> Option<u64> {
    let rollup = sizes(&format!("/proc/{pid}/smaps_rollup"));
    let size = |name: &str| rollup.get(name).copied();
    let (anonymous, shared) = (size("Pss_Anon"), size("Pss_Shmem").unwrap_or(0));
    // The pages of a mapped file that has just been saved are dirty too, until they reach the disk.
    let of_files = size("Pss_Dirty").unwrap_or(0).saturating_sub(anonymous.unwrap_or(0) + shared);
    let dirty = size("Private_Dirty")?.saturating_sub(shared + of_files);
    Some(dirty.min(anonymous.unwrap_or(dirty)))
}

/// A lower bound on what the exit of this tree gives back. It walks page tables, so it can be slow.
///
/// Pages that a worker shares with its own forked children are exclusive to none of them. They are
/// counted as the worker's growth over `inherited`, the memory with which it left its fork server.
pub fn private_bytes(worker: u32, inherited: u64, members: &[u32]) -> Option<u64> {
    let grown = anonymous_bytes(worker)?.saturating_sub(inherited);
    let others =
        members.iter().filter(|&&pid| pid != worker).filter_map(|&pid| exclusive_bytes(pid));
    Some(grown.max(exclusive_bytes(worker).unwrap_or(0)) + others.sum::<u64>())
}

/// Whether a process has opened the driver for CUDA, whatever NVML says about it.
pub fn has_opened_cuda(pid: u32) -> bool {
    let fds = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().take(1024);
    let mut targets = fds.filter_map(|fd| fs::read_link(fd.path()).ok());
    targets.any(|path| path.ends_with("nvidia-uvm") || path.ends_with("dev/dxg"))
}
