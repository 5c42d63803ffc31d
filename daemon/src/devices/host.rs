//! Measures the `cpu` device: host memory, and how much of it a process tree has to itself.
//!
//! Assumed: CUDA needs `/dev/nvidia-uvm`, as nvidia-docker's issue 1085 reports. That tells a
//! hidden worker from an idle one, and a false match only turns 0 bytes into unknown.

use std::collections::HashMap;
use std::fs;
use std::io::Read;

use super::Memory;

/// A file of /proc, in the fewest system calls. It has no size to ask for, as `fs::read` would.
fn read(path: &str) -> String {
    let mut bytes = Vec::with_capacity(8 << 10);
    let _ = fs::File::open(path).and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes));
    String::from_utf8(bytes).unwrap_or_else(|odd| String::from_utf8_lossy(odd.as_bytes()).into())
}

/// The `Name: 123 kB` lines of a file in /proc, in bytes.
fn sizes(path: &str) -> HashMap<String, u64> {
    let size = |line: &str| {
        let (name, value) = line.strip_suffix(" kB")?.split_once(':')?;
        Some((name.to_owned(), value.trim().parse::<u64>().ok()? << 10))
    };
    read(path).lines().filter_map(size).collect()
}

pub fn memory() -> Option<Memory> {
    let info = sizes("/proc/meminfo");
    let (total, free) = (*info.get("MemTotal")?, *info.get("MemAvailable")?);
    Some(Memory { total, used: total.saturating_sub(free), free })
}

/// How many processes the kernel has killed for a lack of memory since it started.
pub fn oom_kills() -> Option<u64> {
    read("/proc/vmstat").split_once("\noom_kill ")?.1.lines().next()?.parse().ok()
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
    let stat = read(&format!("/proc/{pid}/stat"));
    // These are fields 10, 12 and 24 of proc_pid_stat(5). The second, a name, may hold anything.
    let mut fields = stat.rsplit_once(')')?.1.split_ascii_whitespace();
    let mut after = |skipped| fields.nth(skipped)?.parse().ok();
    Some((after(7)?, after(1)?, after(11)?)).filter(|&(minor_faults, ..)| minor_faults > 0)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quick_readers_agree_with_procfs() {
        let whole = || {
            let stat = procfs::process::Process::myself().unwrap().stat().unwrap();
            let kills = procfs::vmstat().unwrap().get("oom_kill").map(|&count| count as u64);
            (Some((stat.minflt, stat.majflt, stat.rss)), kills)
        };
        // Other tests' threads move the figures, but not for ever.
        assert!((0..100_000).any(|_| (mark(std::process::id()), oom_kills()) == whole()));
    }
}
