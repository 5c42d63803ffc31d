//! The commands on the daemon as a whole: `status`, `drain`, `events` and `stop`.

use std::process::ExitCode;
use std::time::Duration;

use gpud_client::{Client, Fault, Target, v1 as pb};
use gpud_wire::Process;

use crate::context::admission::connect_if_needed;
use crate::output::render::{self, exit_code, say};

pub async fn status(target: &Target, json: bool) -> Result<ExitCode, Fault> {
    let status = Client::connect(target).await?.status().await?;
    say(if json { render::json(&status) } else { render::status(&status) });
    Ok(ExitCode::SUCCESS)
}

pub async fn drain(target: &Target, request: pb::DrainRequest) -> Result<ExitCode, Fault> {
    let client = Client::connect(target).await?;
    if client.drain(request).await?.drain_reason.is_none() {
        say("learners are admitted again");
        return Ok(ExitCode::SUCCESS);
    }
    let has_worker = |each: &&pb::Learner| !(each.devices.is_empty() && each.offered.is_empty());
    let running = client.learners().await?.iter().filter(has_worker).count();
    say(format!(
        "no more learners are admitted until `gpud drain --cancel`; still running: {running}"
    ));
    Ok(ExitCode::SUCCESS)
}

pub async fn events(target: &Target, json: bool) -> Result<ExitCode, Fault> {
    let mut events = Client::connect(target).await?.events().await?;
    while let Some(event) = events.message().await? {
        say(if json {
            serde_json::to_string(&event).unwrap_or_default()
        } else {
            render::event(&event)
        });
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn stop(target: &Target, force: bool, json: bool) -> Result<ExitCode, Fault> {
    let Some(client) = connect_if_needed(target).await? else {
        say(if json { "[]" } else { "no daemon is running" });
        return Ok(ExitCode::SUCCESS);
    };
    let daemon = Process::open(client.daemon().pid);
    let ended = client.stop_with(pb::StopRequest { force }).await?;
    drop(client);
    ended.iter().filter(|_| !json).map(render::ended).for_each(say);
    if let Ok(daemon) = daemon {
        let late = |_| {
            Fault::precondition(
                "the daemon has not exited",
                format!("kill process {}", daemon.pid()),
            )
        };
        tokio::time::timeout(Duration::from_secs(30), daemon.exited()).await.map_err(late)?;
    }
    say(if json { render::json(&ended) } else { "the daemon has stopped".into() });
    Ok(exit_code(&ended))
}
