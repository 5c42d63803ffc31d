//! `gpud doctor`: reports on the machine, then checks that destroying a worker frees its memory.

use std::process::{ExitCode, Stdio};
use std::time::{Duration, Instant};

use gpud_client::{Client, Fault, Target, v1 as pb};
use gpud_wire::messages::stream;
use gpud_worker::probe;
use tokio::time::{sleep, timeout};

use crate::context::process::own_path;
use crate::output::render::{self, bytes, say};

/// Creating a context can take tens of seconds on a GPU that the driver has to wake.
const PROBE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long the device's own figure may take to fall.
const RETURN_TIMEOUT: Duration = Duration::from_secs(5);

/// Reads versions from metadata, since importing torch takes seconds.
const PYTHON_REPORT: &str = "\
import importlib.metadata as m, platform, sys
def version(name):
    try: return name + ' ' + m.version(name)
    except m.PackageNotFoundError: return 'no ' + name
old = ' (too old: gpud needs 3.10)' if sys.version_info < (3, 10) else ''
print(platform.python_version() + old + ' at ' + sys.executable, *map(version, ['gpud', 'torch']), sep=', ')";

pub async fn run(target: &Target, device: Option<String>, json: bool) -> Result<ExitCode, Fault> {
    let row = |topic: &str, text: String| {
        if !json {
            say(format!("{topic:8}{text}"));
        }
    };
    let client = Client::connect(target).await?;
    let (daemon, status) = (client.daemon(), client.status().await?);
    row("daemon", format!("gpud {}, pid {}, on {}", daemon.version, daemon.pid, daemon.socket));
    match (&status.driver_error, &status.driver_version) {
        (Some(error), _) => row("driver", error.clone()),
        (None, Some(version)) => row("driver", format!("NVIDIA {version}")),
        (None, None) => row("driver", "no NVIDIA driver, so the device is cpu".into()),
    }
    for device in &status.devices {
        let figures = format!("{} free of {}", bytes(device.free_bytes), bytes(device.total_bytes));
        row(
            "device",
            format!(
                "{}: {}, {}",
                device.name,
                device.model,
                device.error.as_ref().unwrap_or(&figures)
            ),
        );
    }
    match &daemon.cgroup {
        Some(path) => row("cgroup", format!("workers run below {path}")),
        None => row(
            "cgroup",
            format!("none, so keepers alone end workers: {}", daemon.no_cgroup_reason()),
        ),
    }
    let python = python().await;
    row("python", python.clone());

    let (receipt, during) = prove(&client, device).await?;
    row("probe", render::receipt(&receipt));
    if json {
        say(render::json(
            &serde_json::json!({"status": status, "python": python, "probe": receipt}),
        ));
    }
    let verdict = match receipt.outcome() {
        pb::Outcome::Verified if receipt.freed_bytes < Some(probe::BYTES as u64) => {
            let message = format!(
                "the probe took {}, but the receipt shows {}",
                bytes(Some(probe::BYTES as u64)),
                bytes(receipt.freed_bytes)
            );
            return Err(Fault::precondition(message, "try again when the machine is quieter"));
        }
        pb::Outcome::Verified => "destroying a worker gives its memory back".into(),
        pb::Outcome::Unknown => check_device(&client, &receipt, &during).await?,
        _ => return Err(not_verified("the reason is above")),
    };
    if !json {
        say(format!("ok: {verdict}"));
    }
    Ok(ExitCode::SUCCESS)
}

fn not_verified(why: &str) -> Fault {
    Fault::precondition(
        "the probe was destroyed, but the return of its memory is not verified",
        format!("{why}; `gpud status` shows what is using the device"),
    )
}

/// Checks the device's total instead, where the driver gives no figure for each process. `during`
/// is the status from while the probe held its memory.
async fn check_device(
    client: &Client,
    receipt: &pb::Receipt,
    during: &pb::Status,
) -> Result<String, Fault> {
    let of_probe = |status: &pb::Status| {
        let id = &receipt.devices.first()?.id;
        status.devices.iter().find(|device| device.id == *id && device.error.is_none()).cloned()
    };
    let unreadable = || not_verified("the device cannot be read");
    let before = of_probe(during).ok_or_else(unreadable)?;
    let began = Instant::now();
    loop {
        let now = of_probe(&client.status().await?).ok_or_else(unreadable)?;
        // A new unmanaged process may be the dead probe, which the driver is still listing.
        let is_new = |it: &pb::UnmanagedProcess| before.unmanaged.iter().all(|p| p.pid != it.pid);
        let fall = before.used_bytes.zip(now.used_bytes).map(|(old, new)| old.saturating_sub(new));
        let why = match fall {
            Some(fall) if fall >= probe::BYTES as u64 => {
                return Ok(format!(
                    "destroying a worker gave {} back to {}\n\
                     not measured: each learner's own memory. Receipts here say \"unknown\", \
                     and no learner is ended for passing its limit",
                    bytes(Some(fall)),
                    now.name
                ));
            }
            // The driver listed the probe, so its receipt has already waited for the memory.
            Some(_) if receipt.devices.iter().any(|line| line.processes > Some(0)) => {
                return Ok(format!(
                    "destroying a worker ends its processes on {}\n\
                     not measured: the return of its memory, since {}",
                    now.name,
                    receipt.reason()
                ));
            }
            Some(fall) => format!("the memory in use fell by only {}", bytes(Some(fall))),
            None if now.unmanaged.iter().any(is_new) => "the driver may still list it".into(),
            None => {
                return Ok(format!(
                    "destroying a worker ends its processes on {}\n\
                     not measured: the device's memory. Receipts here say \"unknown\"",
                    now.name
                ));
            }
        };
        if began.elapsed() + Duration::from_secs_f64(receipt.seconds) > RETURN_TIMEOUT {
            return Err(not_verified(&why));
        }
        sleep(Duration::from_millis(100)).await;
    }
}

/// The interpreter that this binary was installed for, else the one on `PATH`.
async fn python() -> String {
    let python = gpud_wire::paths::default_python(&own_path());
    let mut command = tokio::process::Command::new(python.unwrap_or("python3".into()));
    command.args(["-c", PYTHON_REPORT]).stdin(Stdio::null()).kill_on_drop(true);
    match timeout(Duration::from_secs(30), command.output()).await {
        Ok(Ok(output)) if output.status.success() => {
            String::from_utf8_lossy(&output.stdout).trim().into()
        }
        _ => "no working python3 was found; the Python package needs 3.10 or later".into(),
    }
}

/// The probe's receipt, and the status from just before it was destroyed.
async fn prove(
    client: &Client,
    device: Option<String>,
) -> Result<(pb::Receipt, pb::Status), Fault> {
    let session = client
        .open_session(pb::OpenSessionRequest { label: "gpud doctor".into(), ..Default::default() })
        .await?;
    let request = pb::CreateLearnerRequest {
        session: session.id,
        label: "probe".into(),
        device,
        env: gpud_wire::own_environment(),
        command: vec![own_path().to_string_lossy().into(), "probe".into()],
        ..Default::default()
    };
    let id = client.create_learner(request).await?.id;
    if holds_memory(client, &id).await {
        let during = client.status().await?;
        return Ok((client.destroy_learner(&id).await?.receipt.unwrap_or_default(), during));
    }
    // If the probe is dying, let it finish, since its own error says more than ours.
    let _ = timeout(Duration::from_secs(5), client.wait_learner(&id)).await;
    let end = client.destroy_learner(&id).await?.end.unwrap_or_default();
    let why = if end.cause() == pb::Cause::Died { &end.message } else { "it did not answer" };
    let message = format!("the probe could not take its memory: {why}\n{}", end.stderr_tail);
    Err(Fault::precondition(
        message.trim_end(),
        "check that the device has 2 GiB free, and that `nvidia-smi` works",
    ))
}

async fn holds_memory(client: &Client, id: &str) -> bool {
    let Ok(output) = client.connect_to_learner(id).await else { return false };
    let ready = tokio::task::spawn_blocking(move || {
        let mut datagram = [0; 256];
        while let Ok(length @ 1..) = rustix::io::read(&output, &mut datagram) {
            if datagram[0] == stream::STDOUT
                && datagram[1..length].starts_with(probe::READY.as_bytes())
            {
                return true;
            }
        }
        false
    });
    matches!(timeout(PROBE_TIMEOUT, ready).await, Ok(Ok(true)))
}
