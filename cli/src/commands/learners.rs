//! The commands that are one call and its rendering.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use gpud_client::{Client, Fault, Target, v1 as pb};
use gpud_wire::{Process, paths};

use crate::render::{self, say};

/// Connects only if that could find a learner: to a daemon, or to what a dead one left.
pub async fn connect_if_needed(target: &Target) -> Result<Option<Client>, Fault> {
    match Client::connect_if_running(target).await? {
        None if target.has_orphans() => Client::connect(target).await.map(Some),
        client => Ok(client),
    }
}

pub async fn status(target: &Target, json: bool) -> Result<ExitCode, Fault> {
    let status = Client::connect(target).await?.status().await?;
    say(if json { render::json(&status) } else { render::status(&status) });
    Ok(ExitCode::SUCCESS)
}

pub async fn destroy(
    target: &Target,
    learner: Option<String>,
    reason: Option<String>,
    json: bool,
) -> Result<ExitCode, Fault> {
    let ended = match (learner, connect_if_needed(target).await?) {
        (Some(learner), Some(client)) => {
            vec![client.destroy_learner_because(&learner, reason).await?]
        }
        (Some(learner), None) => {
            return Err(Fault::not_found(
                format!("no learner has the name or id {learner:?}"),
                "no daemon is running, so there are none",
            ));
        }
        (None, Some(client)) => {
            let learners = client.learners().await?;
            let own = learners.iter().filter(|learner| learner.uid == paths::own_uid());
            try_join_all(own.map(|each| client.destroy_learner_because(&each.id, reason.clone())))
                .await?
        }
        (None, None) => Vec::new(),
    };
    match (json, ended.is_empty()) {
        (true, _) => say(render::json(&ended)),
        (false, true) => say("there are no learners"),
        (false, false) => ended.iter().map(render::ended).for_each(say),
    }
    Ok(exit_code(&ended))
}

pub async fn park(
    target: &Target,
    request: pb::ParkRequest,
    json: bool,
) -> Result<ExitCode, Fault> {
    let client = Client::connect(target).await?;
    let learner = client.find_learner(&request.learner).await?.id().into();
    let parked = client.park_learner(pb::ParkRequest { learner, ..request }).await?;
    say(if json { render::json(&parked) } else { render::parked(&parked) });
    let receipt = parked.parking.and_then(|parking| parking.receipt).unwrap_or_default();
    Ok(ExitCode::from(u8::from(receipt.outcome() == pb::Outcome::NotFreed)))
}

pub async fn drain(target: &Target, request: pb::DrainRequest) -> Result<ExitCode, Fault> {
    let client = Client::connect(target).await?;
    if client.drain(request).await?.drain_reason.is_none() {
        say("learners are admitted again");
        return Ok(ExitCode::SUCCESS);
    }
    let running = client.learners().await?.iter().filter(|each| !each.devices.is_empty()).count();
    say(format!(
        "no more learners are admitted until `gpud drain --cancel`; still running: {running}"
    ));
    Ok(ExitCode::SUCCESS)
}

pub async fn memory(
    target: &Target,
    learner: &str,
    top: Option<u32>,
    json: bool,
) -> Result<ExitCode, Fault> {
    let client = Client::connect(target).await?;
    let report = client.memory(client.find_learner(learner).await?.id(), top).await?;
    let text = if json { report.json } else { report.text };
    text.lines().map(render::plain).for_each(say);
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

/// Passes bytes on as they are, each to the stream that it was written to.
pub async fn logs(target: &Target, learner: &str, follow: bool) -> Result<ExitCode, Fault> {
    let learner = Client::connect(target).await?.find_learner(learner).await?;
    let mut outputs = std::pin::pin!(learner.logs(follow).await?);
    while let Some(pb::Output { data, stderr, after_gap }) = outputs.try_next().await? {
        if after_gap {
            let _ = writeln!(io::stderr(), "[gpud: some output is no longer kept]");
        }
        let out: &mut dyn Write = if stderr { &mut io::stderr() } else { &mut io::stdout() };
        render::check_written(out.write_all(&data).and_then(|()| out.flush()));
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn stop(target: &Target, json: bool) -> Result<ExitCode, Fault> {
    let Some(client) = connect_if_needed(target).await? else {
        say(if json { "[]" } else { "no daemon is running" });
        return Ok(ExitCode::SUCCESS);
    };
    let daemon = Process::open(client.daemon().pid);
    let ended = client.stop().await?;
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

fn exit_code(ended: &[pb::Learner]) -> ExitCode {
    let mut receipts = ended.iter().flat_map(|learner| &learner.receipt);
    ExitCode::from(u8::from(receipts.any(|receipt| receipt.outcome() == pb::Outcome::NotFreed)))
}
