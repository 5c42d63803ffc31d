//! Sets the environment variables that tell a worker its devices and its memory limit.
//!
//! Assumed: an MPS control daemon that sees only some GPUs numbers them anew, as
//! k8s-device-plugin's issue 2056 reports.
//!
//! Assumed: JAX raises if its share of memory is set under both of its names, as in jaxlib's
//! `xla_client.py`.

use gpud_proto::{CPU, v1 as pb};
use gpud_wire::messages::Env;
use gpud_wire::mps;

use crate::devices::choice::VISIBLE;
use crate::devices::{Survey, host};

/// A worker's limit on each device, in bytes.
const LIMIT: &str = "GPUD_MEMORY_LIMIT";
/// The UUIDs of a worker's GPUs, in the order of `CUDA_VISIBLE_DEVICES`.
const GPUS: &str = "GPUD_GPUS";
/// A copy of the `CUDA_VISIBLE_DEVICES` that a worker was given, since scripts overwrite that.
const GRANT: &str = "GPUD_GRANT";
/// Set until a worker has claimed its GPUs: its learner's id, a space, and the daemon's socket.
pub const CLAIM: &str = "GPUD_CLAIM";
/// The settings that gpud added for other libraries, as `NAME=value` joined by spaces.
const ADDED: &str = "GPUD_ADDED";
/// How much of a limit those libraries must leave for the CUDA context. It is never more than half.
const OUTSIDE_ALLOCATOR: u64 = 1 << 30;
const HASH_SEED: &str = "PYTHONHASHSEED";
/// Snapshots outlive a release, so this must never change.
const USUAL_HASH_SEED: &str = "1735423332";
const ORDER: &str = "CUDA_DEVICE_ORDER";
const BY_BUS: &str = "PCI_BUS_ID";

/// Turns a caller's environment into that of a worker on these devices.
pub fn grant(env: &mut Env, devices: &[pb::Assignment], survey: &Survey) {
    let uuids: Vec<_> =
        devices.iter().map(|each| each.id.as_str()).filter(|&id| id != CPU).collect();
    // DeepSpeed and others read only numbers, but a number can name the wrong GPU.
    let numbers = numbers(&uuids, env, survey);
    if numbers.is_some() {
        env.insert(ORDER.into(), BY_BUS.into());
    }
    let visible = numbers.unwrap_or_else(|| uuids.join(","));
    env.insert(VISIBLE.into(), visible.clone());
    env.insert(GRANT.into(), visible);
    env.insert(GPUS.into(), uuids.join(","));

    let limits = devices.iter().map(|device| Some(device.limit_bytes?.to_string()));
    match limits.collect::<Option<Vec<_>>>() {
        Some(limits) => env.insert(LIMIT.into(), limits.join(",")),
        None => env.remove(LIMIT),
    };
    env.remove(CLAIM);
    forget_added(env);
    limit_libraries(env, devices, survey);
}

/// Only the variables that `grant` sets.
pub fn of_grant(mut env: Env, devices: &[pb::Assignment], survey: &Survey) -> Env {
    grant(&mut env, devices, survey);
    let added = env.get(ADDED).cloned().unwrap_or_default();
    let added: Vec<_> = added.split(' ').filter_map(|each| Some(each.split_once('=')?.0)).collect();
    let is_ours = |name| [VISIBLE, GRANT, GPUS, LIMIT, ORDER, ADDED].contains(&name);
    let names =
        env.iter().filter(|(name, _)| is_ours(name.as_str()) || added.contains(&name.as_str()));
    names.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// The environment in which a worker's interpreter starts. It fixes the seed of string hashes, unless
/// the caller has chosen one, since a learner that is parked may come back in any interpreter.
pub fn of_interpreter(env: &Env) -> Env {
    let mut env = env.clone();
    if env.get(HASH_SEED).is_none_or(|seed| seed.is_empty() || seed == "random") {
        env.insert(HASH_SEED.into(), USUAL_HASH_SEED.into());
    }
    env
}

/// Removes the settings that gpud added for the caller, if the caller is itself a worker.
fn forget_added(env: &mut Env) {
    let added = env.remove(ADDED).unwrap_or_default();
    for (name, value) in added.split(' ').filter_map(|setting| setting.split_once('=')) {
        if env.get(name).is_some_and(|now| now == value) {
            env.remove(name);
        }
    }
}

/// JAX and TensorFlow would take most of a GPU at once, and the learner would be destroyed for it.
fn limit_libraries(env: &mut Env, devices: &[pb::Assignment], survey: &Survey) {
    let allowances = devices.iter().filter(|device| device.id != CPU).filter_map(|device| {
        let limit = device.limit_bytes?;
        let bytes = limit - OUTSIDE_ALLOCATOR.min(limit / 2);
        let total = survey.reading(&device.id).ok()?.memory.or_else(host::memory)?.total;
        Some((bytes, bytes as f64 / total as f64))
    });
    // Each variable is for all of the GPUs.
    let Some((bytes, share)) = allowances.reduce(|a, b| (a.0.min(b.0), a.1.min(b.1))) else {
        return;
    };
    let mut settings = vec![
        ("CUPY_GPU_MEMORY_LIMIT", bytes.to_string()),
        ("TF_FORCE_GPU_ALLOW_GROWTH", "true".into()),
        ("XLA_PYTHON_CLIENT_PREALLOCATE", "false".into()),
    ];
    // JAX raises if both names are set. Every release reads the older, and most scripts set that.
    if !env.contains_key("XLA_CLIENT_MEM_FRACTION") {
        settings.push(("XLA_PYTHON_CLIENT_MEM_FRACTION", format!("{share:.6}")));
    }
    settings.retain(|(name, _)| !env.contains_key(*name));
    let added: Vec<_> = settings.iter().map(|(name, value)| format!("{name}={value}")).collect();
    env.extend(settings.into_iter().map(|(name, value)| (name.into(), value)));
    env.insert(ADDED.into(), added.join(" "));
}

/// These GPUs by number, if CUDA and NVML are sure to mean the same ones by it.
fn numbers(uuids: &[&str], env: &Env, survey: &Survey) -> Option<String> {
    // NVML may count a GPU that CUDA leaves out or splits: one that is denied, lost or under MIG.
    let is_plain = survey.gpus.iter().zip(0..).all(|(gpu, at)| {
        gpu.index == at && gpu.reading.as_ref().is_ok_and(|reading| !reading.has_mps())
    });
    // An MPS control daemon that was given some of the GPUs numbers them anew for its clients.
    let may_use_mps = env.contains_key(mps::PIPE_DIRECTORY)
        || std::fs::symlink_metadata(mps::DEFAULT_PIPE_DIRECTORY).is_ok();
    // CUDA's own order is fastest first, and a child that keeps few variables goes back to it.
    let is_by_bus = survey.gpus.windows(2).all(|pair| pair[0].model == pair[1].model)
        || env.get(ORDER).is_some_and(|order| order == BY_BUS);
    if uuids.is_empty() || !is_plain || may_use_mps || !is_by_bus {
        return None;
    }
    let number =
        |uuid: &&str| Some(survey.gpus.iter().position(|gpu| gpu.uuid == *uuid)?.to_string());
    Some(uuids.iter().map(number).collect::<Option<Vec<_>>>()?.join(","))
}
