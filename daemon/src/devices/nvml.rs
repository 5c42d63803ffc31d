//! Reads the GPUs through NVML. Any call can hang, so only the monitor's thread makes them.
//!
//! Assumed: NVML ignores `CUDA_VISIBLE_DEVICES`, so a daemon sees every GPU that it may open. That
//! is shown in pynvml's issue 28.
//!
//! Assumed: the second memory query may or may not count the driver's reserve as used. It leaves it
//! out on an A100 in nvml-wrapper's issue 57, and the `nvml.h` of driver 535.43 says the opposite.
//!
//! Assumed: drivers 535.43 to 535.86 enlarged the records of the third process query, as that
//! `nvml.h` and nvitop's pull request 89 show. There the second is used, which lists no MPS client.
//!
//! Assumed: asked for its memory, an integrated GPU answers "not supported" and a MIG parent "no
//! permission", as `nvml.h` says. Only the first is given the host's figures.
//!
//! Assumed: a process's figure leaves out managed memory, as nvtop's issue 213 reports.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use gpud_proto::Fault;
use gpud_wire::mps::Mps;
use nvml_wrapper::enum_wrappers::device::ComputeMode;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, Nvml};

use super::meter::TOLERANCE;
use super::{Gpu, GpuProcess, Memory, Reading, Survey, driver_fault};

/// How often a reading is repeated when memory changed while it was being taken.
const ATTEMPTS: usize = 3;

type Processes = Result<Vec<ProcessInfo>, NvmlError>;

#[derive(Clone, Copy)]
struct Driver {
    /// Whether this driver's version 3 process queries would overrun nvml-wrapper's buffers.
    has_long_records: bool,
}

impl Driver {
    fn of(version: Option<&str>) -> Self {
        let minor =
            version.and_then(|text| text.strip_prefix("535.")?.split('.').next()?.parse().ok());
        Self { has_long_records: minor.is_some_and(|minor: u32| minor < 98) }
    }
}

/// The driver, or `None` on a machine that has none.
pub fn open() -> Result<Option<Nvml>, Fault> {
    match Nvml::init() {
        Ok(nvml) => Ok(Some(nvml)),
        Err(NvmlError::LibloadingError(error)) => {
            // Any other failure to load means that the file is there and damaged.
            if is_missing_file(&error) && !Path::new("/dev/nvidiactl").exists() {
                return Ok(None);
            }
            let remedy =
                "install the driver's utilities, or give the container the `utility` capability";
            Err(driver_fault(error, remedy))
        }
        Err(error @ NvmlError::LibRmVersionMismatch) => {
            Err(driver_fault(error, "the driver was probably upgraded: reboot"))
        }
        Err(error) => Err(failed(error)),
    }
}

/// The loader gives no error number, but ends its message with the C library's text for one.
fn is_missing_file(error: &impl ToString) -> bool {
    let missing = std::io::Error::from_raw_os_error(nix::libc::ENOENT).to_string();
    missing.split(" (").next().is_some_and(|text| error.to_string().contains(text))
}

fn failed(error: NvmlError) -> Fault {
    driver_fault(error, "check that `nvidia-smi` works")
}

/// Finds the GPUs that `survey` does not know yet, and reads those that are `wanted`.
pub fn update(
    nvml: &Nvml,
    survey: &mut Survey,
    wanted: impl Fn(&str) -> bool,
) -> Result<(), Fault> {
    if survey.driver_version.is_none() {
        survey.driver_version = nvml.sys_driver_version().ok();
    }
    let driver = Driver::of(survey.driver_version.as_deref());
    for index in 0..nvml.device_count().map_err(failed)? {
        let known = survey.gpus.iter().position(|gpu| gpu.index == index);
        if let Some(gpu) = known.map(|at| &mut survey.gpus[at]).filter(|gpu| !gpu.uuid.is_empty()) {
            if wanted(&gpu.uuid) {
                let device = nvml.device_by_index(index).map_err(|error| error.to_string());
                gpu.reading = device.and_then(|device| read_whole(&device, driver));
            }
            continue;
        }
        let gpu = match identify(nvml, index, driver) {
            Ok(gpu) => gpu,
            // Hidden by a device cgroup, so CUDA does not count it either.
            Err(NvmlError::NoPermission) => continue,
            Err(error) => Gpu {
                index,
                uuid: String::new(),
                model: String::new(),
                reading: Err(error.to_string()),
            },
        };
        survey.gpus.retain(|other| other.index != index);
        survey.gpus.push(gpu);
        survey.gpus.sort_by_key(|gpu| gpu.index);
    }
    Ok(())
}

fn identify(nvml: &Nvml, index: u32, driver: Driver) -> Result<Gpu, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let reading = read_whole(&device, driver);
    Ok(Gpu { index, uuid: device.uuid()?, model: device.name().unwrap_or_default(), reading })
}

fn read_whole(device: &Device, driver: Driver) -> Result<Reading, String> {
    if device.mig_mode().is_ok_and(|mode| mode.current != 0) {
        return Err("it is split by MIG, and gpud needs a whole GPU".into());
    }
    let mode = device.compute_mode().unwrap_or(ComputeMode::Default);
    if mode == ComputeMode::Prohibited {
        return Err("its compute mode is PROHIBITED".into());
    }
    // MPS starts its server only for the first client, so an idle GPU lists nothing of it.
    let has_mps = || Mps::of(&gpud_wire::own_environment()).is_running();
    read(device, driver, mode != ComputeMode::Default && !has_mps())
        .map_err(|error| error.to_string())
}

fn read(device: &Device, driver: Driver, is_single_process: bool) -> Result<Reading, NvmlError> {
    let taken = Instant::now();
    // The total and the list are separate calls, and verdicts subtract one from the other.
    let mut before = memory(device)?;
    let mut attempt = 1;
    loop {
        let clients = clients(device, driver)?;
        let after = memory(device)?;
        if after == before || attempt == ATTEMPTS {
            let is_integrated =
                after.is_none() && matches!(device.memory_info(), Err(NvmlError::NotSupported));
            let moved = before.zip(after).map_or(0, |(a, b)| a.used.abs_diff(b.used));
            let is_steady = moved <= TOLERANCE;
            let has_display = device.is_display_active().unwrap_or(false);
            return Ok(Reading {
                taken,
                memory: after,
                is_integrated,
                is_numa_node: device.numa_node_id().is_ok(),
                has_display,
                is_single_process,
                is_steady,
                clients,
            });
        }
        (before, attempt) = (after, attempt + 1);
    }
}

fn memory(device: &Device) -> Result<Option<Memory>, NvmlError> {
    let info = unless_withheld(device.memory_info())?;
    Ok(info.map(|info| {
        // Releases of nvml.h disagree on whether `used` includes the driver's reserve.
        let used = info.used.min(info.total.saturating_sub(info.reserved + info.free));
        Memory { total: info.total, used, free: info.free }
    }))
}

/// More processes can arrive between NVML's two calls than there is room for.
fn list(query: impl Fn() -> Processes) -> Processes {
    let mut answers = std::iter::repeat_with(&query).take(ATTEMPTS);
    answers
        .find(|answer| !matches!(answer, Err(NvmlError::InsufficientSize(_))))
        .unwrap_or_else(&query)
}

fn clients(device: &Device, driver: Driver) -> Result<Option<Vec<GpuProcess>>, NvmlError> {
    // The second version of a query has had the same records in every driver.
    let either = |second: &dyn Fn() -> Processes, third: &dyn Fn() -> Processes| match list(second)
    {
        Err(NvmlError::FailedToLoadSymbol(_)) if !driver.has_long_records => list(third),
        answer => answer,
    };
    let compute =
        either(&|| device.running_compute_processes_v2(), &|| device.running_compute_processes());
    let Some(compute) = unless_withheld(compute)? else { return Ok(None) };
    // A GPU that never answers these queries must stay usable. The memory that they would list is
    // then the same before and after a destroy, and does not affect its receipt.
    let graphics =
        either(&|| device.running_graphics_processes_v2(), &|| device.running_graphics_processes())
            .unwrap_or_default();
    let mps = match driver.has_long_records {
        true => Vec::new(),
        false => list(|| device.mps_running_compute_processes()).unwrap_or_default(),
    };
    let mps_clients: Vec<_> = mps.iter().map(|process| process.pid).collect();
    // A process that both computes and draws is on two lists with the same memory.
    let mut by_pid = BTreeMap::new();
    for (processes, draws) in [(compute, false), (graphics, true), (mps, false)] {
        for ProcessInfo { pid, used_gpu_memory, .. } in processes {
            let new = || GpuProcess { pid, ancestors: ancestors(pid), ..GpuProcess::default() };
            let client = by_pid.entry(pid).or_insert_with(new);
            if let UsedGpuMemory::Used(bytes) = used_gpu_memory {
                client.bytes = client.bytes.max(Some(bytes));
            }
            client.uses_mps = mps_clients.contains(&pid) || gpud_wire::mps::is_server(pid);
            client.draws |= draws;
            client.computes |= !draws;
        }
    }
    Ok(Some(by_pid.into_values().collect()))
}

fn ancestors(pid: u32) -> Option<Vec<u32>> {
    let parent = gpud_wire::parent(pid)?;
    Some(std::iter::successors(Some(parent), |&pid| gpud_wire::parent(pid)).take(256).collect())
}

fn unless_withheld<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match result {
        Err(
            NvmlError::NotSupported | NvmlError::NoPermission | NvmlError::FailedToLoadSymbol(_),
        ) => Ok(None),
        result => result.map(Some),
    }
}
