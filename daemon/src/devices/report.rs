//! Converts the driver's readings to the API's `Device` messages.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use gpud_proto::{CPU, v1 as pb};

use super::{GpuProcess, Memory, Survey, host};

/// The GPUs, then `cpu`. Processes that descend from one of `keepers` belong to learners.
pub fn devices(survey: &Survey, keepers: &BTreeSet<u32>) -> Vec<pb::Device> {
    let gpus = survey.gpus.iter().enumerate().map(|(at, gpu)| {
        let reading = gpu.reading.as_ref().ok();
        let clients = reading.iter().flat_map(|reading| reading.clients.iter().flatten());
        pb::Device {
            unmanaged: clients.filter(|client| !client.is_below(keepers)).map(unmanaged).collect(),
            error: gpu.reading.as_ref().err().cloned(),
            ..device(&gpu.uuid, &format!("cuda:{at}"), &gpu.model, reading.and_then(|r| r.memory))
        }
    });
    gpus.chain([device(CPU, CPU, "host memory", host::memory())]).collect()
}

fn device(id: &str, name: &str, model: &str, memory: Option<Memory>) -> pb::Device {
    pb::Device {
        id: id.into(),
        name: name.into(),
        model: model.into(),
        total_bytes: memory.map(|memory| memory.total),
        used_bytes: memory.map(|memory| memory.used),
        free_bytes: memory.map(|memory| memory.free),
        ..Default::default()
    }
}

fn unmanaged(client: &GpuProcess) -> pb::UnmanagedProcess {
    let directory = format!("/proc/{}", client.pid);
    let command = fs::read(format!("{directory}/comm")).ok();
    pb::UnmanagedProcess {
        pid: client.pid,
        used_bytes: client.bytes,
        command: command.map(|name| String::from_utf8_lossy(&name).trim_end().into()),
        uid: fs::metadata(directory).ok().map(|meta| meta.uid()),
    }
}
