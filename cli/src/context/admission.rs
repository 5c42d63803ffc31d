//! Connects to the daemon, and holds the flags and notices of commands that may wait in its queue.

use std::io::{self, Write};

use gpud_client::{Client, Fault, Learner, Target, v1 as pb};

use crate::output::render::plain;

#[derive(clap::Args)]
pub struct Flags {
    /// The memory to reserve on each device, which is also its limit, such as 8GiB or 50%
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// Wait until it can have its GPUs to itself
    #[arg(long)]
    exclusive: bool,
    /// How long to wait for room, such as 30m or 0 [default: the config's, else no limit]
    #[arg(long, value_name = "DURATION")]
    queue_timeout: Option<String>,
}

impl Flags {
    /// A request with only these set.
    pub fn request(self) -> pb::CreateLearnerRequest {
        let Self { memory, exclusive, queue_timeout } = self;
        pb::CreateLearnerRequest { memory, exclusive, queue_timeout, ..Default::default() }
    }
}

pub fn note(line: String) {
    let _ = writeln!(io::stderr(), "gpud: {}", plain(&line));
}

/// A client that says so when it has to wait.
pub async fn connect(target: &Target) -> Result<Client, Fault> {
    Ok(Client::connect(target).await?.on_wait(note))
}

/// Connects to a running daemon. It starts one only if an earlier daemon has left something, with
/// the holder or on the disk.
pub async fn connect_if_needed(target: &Target) -> Result<Option<Client>, Fault> {
    match Client::connect_if_running(target).await? {
        None if target.has_orphans() || gpud_daemon::has_kept(target.socket()) => {
            Client::connect(target).await.map(Some)
        }
        client => Ok(client),
    }
}

/// Finds a learner, and brings it back if it is parked.
pub async fn awake(client: &Client, id_or_name: &str) -> Result<Learner, Fault> {
    let learner = client.find_learner(id_or_name).await?;
    if learner.info().pid.is_none() && learner.info().parkings > 0 && learner.info().end.is_none() {
        let back = client.resume_learner(learner.id()).await?;
        let devices: Vec<_> = back.devices.iter().map(|device| device.name.as_str()).collect();
        let why = back.parking.map(|parking| parking.message).unwrap_or_default();
        let place = if devices.is_empty() { "no GPU yet".into() } else { devices.join(", ") };
        note(format!("{id_or_name} is back on {place}; {why}"));
    }
    Ok(learner)
}
