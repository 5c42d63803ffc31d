//! `gpud doctor --report`: all that a bug report needs, and every check that the machine allows.
//!
//! A part that is broken becomes a row, and the rest goes on. The report is meant to be published,
//! so it prints chosen facts, and never a whole status, environment or config.

use std::path::Path;
use std::process::ExitCode;

use gpud_client::{Client, Fault, Target, v1 as pb};
use gpud_wire::paths;

use super::room::{self, Room, Sharing};
use super::sheet::{Sheet, Verdict};
use super::{facts, log, probe, python};
use crate::context::process::own_path;
use crate::output::render;

const PACKAGES: [&str; 5] = ["gpud", "torch", "cloudpickle", "numpy", "ipykernel"];
/// The probe's gibibyte and its context.
const PROBE_MEMORY: &str = "2560MiB";
const IN_DOUBT: &str = "its memory was not seen to come back, but others may have taken as much \
    meanwhile; try again when the GPU is idle";

pub async fn run(
    target: Result<Target, Fault>,
    device: Option<String>,
    json: bool,
) -> Result<ExitCode, Fault> {
    let mut sheet = Sheet::new(json);
    sheet.fact("gpud", format!("{} at {}", env!("CARGO_PKG_VERSION"), own_path().display()));
    sheet.fact("system", facts::system());
    let python = python::describe(&PACKAGES).await;
    sheet.fact("python", python.clone().unwrap_or_else(|why| why));
    facts::variables().into_iter().for_each(|variable| sheet.fact("env", variable));
    if let Some(module) = facts::kernel_module() {
        sheet.fact("driver", module);
    }
    let has_package = python.is_ok_and(|versions| !versions.contains(", no gpud,"));
    let reached = match target {
        Ok(target) => reach(&mut sheet, &target).await,
        Err(fault) => Err(fault),
    };
    match reached {
        Ok(client) => match check(&mut sheet, &client, device, has_package).await {
            Err(fault) if room::is_refusal(&fault) => {
                sheet.check("probe", Verdict::Unchecked, room::why_refused(&client).await)
            }
            Err(fault) => sheet.fault("probe", &fault),
            Ok(()) => {}
        },
        Err(fault) => sheet.fault("daemon", &fault),
    }
    Ok(sheet.finish())
}

/// Connects to the daemon, and describes it.
async fn reach(sheet: &mut Sheet, target: &Target) -> Result<Client, Fault> {
    // First, since a daemon that starts may empty the log of the one that crashed.
    let tail = log::tail(target.socket()).await;
    let client = Client::connect(target).await;
    let is_usual_for_all = target.socket() == Path::new(paths::SYSTEM_SOCKET);
    let is_system = client.as_ref().map_or(is_usual_for_all, |client| client.daemon().system);
    match facts::config(is_system) {
        Ok(config) => sheet.fact("config", config),
        Err(fault) => sheet.fault("config", &fault),
    }
    match tail.is_empty() {
        _ if is_system => sheet.fact("log", "left out, since a system daemon's is about all users"),
        true => sheet.fact("log", "none"),
        false => sheet.fact("log", tail.join("\n")),
    }
    let client = client?;
    let whose = if is_system { "for all users" } else { "for one user" };
    sheet.fact("daemon", format!("{}, {whose}", facts::daemon(client.daemon())));
    sheet.fact("cgroup", facts::cgroup(client.daemon()));
    describe(sheet, &client.status().await?);
    Ok(client)
}

fn describe(sheet: &mut Sheet, status: &pb::Status) {
    match status.driver_error {
        Some(_) => sheet.check("driver", Verdict::Failed, facts::driver(status)),
        None => sheet.fact("driver", facts::driver(status)),
    }
    for device in &status.devices {
        sheet.fact("device", facts::device(device) + &facts::holdings(device));
    }
    if status.daemon.as_ref().is_some_and(|daemon| daemon.drain_reason.is_some()) {
        sheet.fact("daemon", "it is drained, and admits no learners");
    }
    // They name files, which may be other users'.
    if let count @ 1.. = status.disk_warnings.len() {
        sheet.fact("disk", format!("warnings, which `gpud status` shows: {count}"));
    }
    sheet.fact("yours", facts::own_work(status));
}

async fn check(
    sheet: &mut Sheet,
    client: &Client,
    device: Option<String>,
    has_package: bool,
) -> Result<(), Fault> {
    match room::find(client, device).await? {
        Room::None => sheet.check("probe", Verdict::Unchecked, room::why_refused(client).await),
        Room::Cpu => {
            run_probe(sheet, client, "cpu", None).await?;
            sheet.fact("gpu", "none was used, so its self-test did not run");
        }
        Room::Gpu(gpu, sharing) => {
            // Unless this passes, more checks could only leave more memory behind.
            if !run_probe(sheet, client, &gpu, Some(sharing)).await? {
                return Ok(());
            }
            match has_package {
                true => python::self_test(sheet, &client.daemon().socket, &gpu, sharing).await,
                false => sheet.check(
                    "python",
                    Verdict::Unchecked,
                    "the self-test needs a Python that has gpud",
                ),
            }
        }
    }
    Ok(())
}

/// Whether it has passed. `sharing` is `None` for `cpu`.
async fn run_probe(
    sheet: &mut Sheet,
    client: &Client,
    device: &str,
    sharing: Option<Sharing>,
) -> Result<bool, Fault> {
    let mut request = probe::request(client, "probe", Some(device.into())).await?;
    request.memory = sharing.filter(|&it| it != Sharing::Unmetered).map(|_| PROBE_MEMORY.into());
    request.queue_timeout = Some("0".into());
    let proof = probe::prove(client, request).await?;
    sheet.fact("probe", render::receipt(&proof.receipt));
    // An unknown receipt is judged by the device's total, which others may have raised meanwhile.
    let is_in_doubt =
        sharing == Some(Sharing::Shared) && proof.receipt.outcome() == pb::Outcome::Unknown;
    let (verdict, text) = match probe::judge(client, &proof).await {
        Err(_) if is_in_doubt => (Verdict::Unchecked, IN_DOUBT.into()),
        passed => (Verdict::Ok, passed?),
    };
    sheet.check("probe", verdict, text);
    Ok(verdict == Verdict::Ok)
}
