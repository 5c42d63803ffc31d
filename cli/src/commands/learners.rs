//! The commands on any learner: `destroy`, `park`, `memory` and `logs`.

use std::io::{self, Write};
use std::process::ExitCode;

use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use gpud_client::{Client, Fault, Target, v1 as pb};
use gpud_wire::paths;

use crate::context::admission::connect_if_needed;
use crate::output::disk;
use crate::output::render::{self, exit_code, say};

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
    disk::no_room("it", parked.disk.as_ref()).map_or(Ok(()), Err)?;
    let receipt = parked.parking.and_then(|parking| parking.receipt).unwrap_or_default();
    Ok(ExitCode::from(u8::from(receipt.outcome() == pb::Outcome::NotFreed)))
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

/// Passes bytes on as they are, each to the stream that it was written to.
pub async fn logs(target: &Target, learner: &str, follow: bool) -> Result<ExitCode, Fault> {
    let client = Client::connect(target).await?;
    let mut outputs = std::pin::pin!(client.logs(learner, follow).await?);
    while let Some(pb::Output { data, stderr, after_gap }) = outputs.try_next().await? {
        if after_gap {
            let _ = writeln!(io::stderr(), "[gpud: some output is no longer kept]");
        }
        let out: &mut dyn Write = if stderr { &mut io::stderr() } else { &mut io::stdout() };
        render::check_written(out.write_all(&data).and_then(|()| out.flush()));
    }
    Ok(ExitCode::SUCCESS)
}
