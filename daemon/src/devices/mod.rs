//! Measures the memory of GPUs and of the host, and tells whose it is.

pub mod choice;
pub mod host;
pub mod meter;
pub mod monitor;
mod nvml;
pub mod report;
pub mod rocm;
pub mod space;

use std::collections::BTreeSet;
use std::time::Instant;

use gpud_proto::Fault;

/// The GPUs as the driver last described them. With no driver there are none.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub driver_version: Option<String>,
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Debug)]
pub struct Gpu {
    pub index: u32,
    pub uuid: String,
    pub model: String,
    /// Its memory, or why the device cannot be used.
    pub reading: Result<Reading, String>,
}

#[derive(Clone, Debug)]
pub struct Reading {
    /// When the driver was asked.
    pub taken: Instant,
    /// Integrated GPUs have no figures of their own, and a driver may withhold those of others.
    pub memory: Option<Memory>,
    pub is_integrated: bool,
    /// Whether Linux manages its memory, and may go on counting pages that anyone could reuse.
    pub is_numa_node: bool,
    /// Whether it drives a screen, whose processes the driver may not list.
    pub has_display: bool,
    /// Whether its compute mode allows only one process to have a context.
    pub is_single_process: bool,
    /// False if memory kept changing between the total and the list, so that they may disagree.
    pub is_steady: bool,
    /// Some platforms list no processes.
    pub clients: Option<Vec<GpuProcess>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Memory {
    pub total: u64,
    pub used: u64,
    pub free: u64,
}

/// A process that the driver lists.
#[derive(Clone, Debug, Default)]
pub struct GpuProcess {
    pub pid: u32,
    pub bytes: Option<u64>,
    /// Whether it has a CUDA context.
    pub computes: bool,
    /// Whether it has a graphics context.
    pub draws: bool,
    /// Whether it is an MPS server or the client of one.
    pub uses_mps: bool,
    /// Its parent, grandparent and so on, or `None` if no such process is visible from here.
    pub ancestors: Option<Vec<u32>>,
}

impl Reading {
    pub fn has_mps(&self) -> bool {
        self.clients.iter().flatten().any(|client| client.uses_mps)
    }
}

impl GpuProcess {
    pub fn is_below(&self, keepers: &BTreeSet<u32>) -> bool {
        self.ancestors.iter().flatten().any(|pid| keepers.contains(pid))
    }
}

impl Survey {
    pub fn reading(&self, uuid: &str) -> Result<&Reading, String> {
        let gpu = self.gpus.iter().find(|gpu| gpu.uuid == uuid);
        gpu.ok_or("the driver no longer lists the device")?.reading.as_ref().map_err(Clone::clone)
    }
}

fn driver_fault(cause: impl std::fmt::Display, remedy: &str) -> Fault {
    let message = format!("the NVIDIA driver is present but does not work: {cause}");
    Fault::precondition(message, format!("{remedy}; to run without a GPU, ask for device \"cpu\""))
}
