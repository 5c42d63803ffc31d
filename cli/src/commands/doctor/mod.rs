//! `gpud doctor`: reports on the machine, then checks that destroying a worker frees its memory.

mod facts;
mod log;
mod privacy;
mod probe;
mod python;
pub mod report;
mod room;
mod sheet;

use std::process::ExitCode;

use gpud_client::{Client, Fault, Target};

use crate::output::render::{self, say};

pub async fn run(target: &Target, device: Option<String>, json: bool) -> Result<ExitCode, Fault> {
    let row = |topic: &str, text: &str| {
        if !json {
            say(format!("{topic:8}{text}"));
        }
    };
    let client = Client::connect(target).await?;
    let (daemon, status) = (client.daemon(), client.status().await?);
    row("daemon", &facts::daemon(daemon));
    row("driver", &facts::driver(&status));
    status.devices.iter().for_each(|device| row("device", &facts::device(device)));
    row("cgroup", &facts::cgroup(daemon));
    let python = python::describe(&["gpud", "torch"]).await.unwrap_or_else(|why| why);
    row("python", &python);

    let proof = probe::prove(&client, probe::request(&client, "probe", device).await?).await?;
    row("probe", &render::receipt(&proof.receipt));
    if json {
        say(render::json(
            &serde_json::json!({"status": status, "python": python, "probe": proof.receipt}),
        ));
    }
    let verdict = probe::judge(&client, &proof).await?;
    if !json {
        say(format!("ok: {verdict}"));
    }
    Ok(ExitCode::SUCCESS)
}
