//! Finds a device on which the checks can run without harm to anyone who is using it.
//!
//! It asks the daemon to admit learners that never touch the device, so reservations, quotas and the
//! queue all count. A request that may not wait has no idle learner parked for it.

use gpud_client::{Client, Code, Fault, v1 as pb};

use super::probe;

/// More than any check holds.
const MOST: &str = "3GiB";
/// Beside other work, as much again stays free.
const TWICE: &str = "6GiB";

const NO_ROOM: &str = "the checks need 3 GiB on an idle GPU, or 6 GiB on one that is in use, \
    within your quota; try again later, or choose another GPU with --device";

pub enum Room {
    Cpu,
    /// A GPU, by its UUID.
    Gpu(String, Sharing),
    None,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    Idle,
    /// Others' allocations move its total, if only those of a desktop.
    Shared,
    /// It is idle, and has no memory figures, so nothing can be reserved.
    Unmetered,
}

pub async fn find(client: &Client, device: Option<String>) -> Result<Room, Fault> {
    let mut request = probe::request(client, "--version", device).await?;
    request.queue_timeout = Some("0".into());
    let admit = async |memory: Option<&str>, exclusive| {
        let memory = memory.map(Into::into);
        admitted(client, pb::CreateLearnerRequest { memory, exclusive, ..request.clone() }).await
    };
    let Some(id) = admit(None, false).await? else { return Ok(Room::None) };
    if id == "cpu" {
        return Ok(Room::Cpu);
    }
    let status = client.status().await?;
    if is_idle_and_unmetered(&status, &id) {
        return Ok(Room::Gpu(id, Sharing::Unmetered));
    }
    if let Some(id) = admit(Some(MOST), true).await? {
        // An exclusive learner is admitted beside a desktop.
        let has_desktop = status.devices.iter().any(|it| it.id == id && !it.unmanaged.is_empty());
        return Ok(Room::Gpu(id, if has_desktop { Sharing::Shared } else { Sharing::Idle }));
    }
    Ok(admit(Some(TWICE), false).await?.map_or(Room::None, |id| Room::Gpu(id, Sharing::Shared)))
}

fn is_idle_and_unmetered(status: &pb::Status, id: &str) -> bool {
    let mut held = status.learners.iter().flat_map(|learner| &learner.devices);
    let is_it = |it: &pb::Device| it.id == id && it.used_bytes.is_none() && it.unmanaged.is_empty();
    status.devices.iter().any(is_it) && held.all(|device| device.id != id)
}

/// The id of the device that this request gets, if there is room.
async fn admitted(
    client: &Client,
    request: pb::CreateLearnerRequest,
) -> Result<Option<String>, Fault> {
    match client.create_learner(request).await {
        Ok(learner) => {
            client.destroy_learner(&learner.id).await?;
            Ok(learner.devices.into_iter().next().map(|device| device.id))
        }
        Err(fault) if is_refusal(&fault) => Ok(None),
        Err(fault) => Err(fault),
    }
}

/// Why the checks were refused, in words that name nobody.
pub async fn why_refused(client: &Client) -> &'static str {
    match client.status().await.ok().and_then(|status| status.daemon?.drain_reason) {
        Some(_) => "the daemon is drained; try again after `gpud drain --cancel`",
        None => NO_ROOM,
    }
}

/// Such a fault names the users who hold the memory, so its text must stay out of the report.
pub fn is_refusal(fault: &Fault) -> bool {
    fault.code() == Code::ResourceExhausted
}
