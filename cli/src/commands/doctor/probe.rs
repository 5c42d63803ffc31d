//! Starts a process that takes memory, destroys it, and judges whether the memory came back.

use std::time::{Duration, Instant};

use gpud_client::{Client, Fault, v1 as pb};
use gpud_wire::messages::stream;
use gpud_worker::probe;
use tokio::time::{sleep, timeout};

use crate::context::process::own_path;
use crate::output::render::bytes;

/// Creating a context can take tens of seconds on a GPU that the driver has to wake.
const PROBE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long the device's own figure may take to fall.
const RETURN_TIMEOUT: Duration = Duration::from_secs(5);

/// What destroying the probe showed.
pub struct Proof {
    pub receipt: pb::Receipt,
    /// The status from while the probe held its memory.
    during: pb::Status,
}

/// A request for a learner that runs this executable, in a session that ends with this process.
pub async fn request(
    client: &Client,
    argument: &str,
    device: Option<String>,
) -> Result<pb::CreateLearnerRequest, Fault> {
    let session = pb::OpenSessionRequest { label: "gpud doctor".into(), ..Default::default() };
    Ok(pb::CreateLearnerRequest {
        session: client.open_session(session).await?.id,
        label: "probe".into(),
        device,
        env: gpud_wire::own_environment(),
        command: vec![own_path().to_string_lossy().into(), argument.into()],
        ..Default::default()
    })
}

pub async fn prove(client: &Client, request: pb::CreateLearnerRequest) -> Result<Proof, Fault> {
    let id = client.create_learner(request).await?.id;
    if holds_memory(client, &id).await {
        let during = client.status().await?;
        let receipt = client.destroy_learner(&id).await?.receipt.unwrap_or_default();
        return Ok(Proof { receipt, during });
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

/// Says what has been shown to hold, or fails.
pub async fn judge(client: &Client, Proof { receipt, during }: &Proof) -> Result<String, Fault> {
    match receipt.outcome() {
        // A driver that is slow just before the kill leaves a verified receipt without a figure.
        pb::Outcome::Verified if receipt.freed_bytes.is_some_and(|it| it < probe::BYTES as u64) => {
            let message = format!(
                "the probe took {}, but the receipt shows {}",
                bytes(Some(probe::BYTES as u64)),
                bytes(receipt.freed_bytes)
            );
            Err(Fault::precondition(message, "try again when the machine is quieter"))
        }
        pb::Outcome::Verified => Ok("destroying a worker gives its memory back".into()),
        pb::Outcome::Unknown => check_device(client, receipt, during).await,
        _ => Err(not_verified("the reason is above")),
    }
}

fn not_verified(why: &str) -> Fault {
    Fault::precondition(
        "the probe was destroyed, but the return of its memory is not verified",
        format!("{why}; `gpud status` shows what is using the device"),
    )
}

/// Checks the device's total instead, where the driver gives no figure for each process.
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
