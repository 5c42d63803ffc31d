//! The commands on handles: `put`, `get`, `rm` and `handles`.

use std::path::Path;
use std::process::ExitCode;

use gpud_client::{Client, Fault, Target, v1 as pb};

use crate::context::destination::{Destination, check_copy};
use crate::context::files::{announce, upload};
use crate::output::render::{self, say};

pub async fn put(target: &Target, file: &Path, json: bool) -> Result<ExitCode, Fault> {
    let session = Client::connect(target).await?.kept_session().await?;
    Ok(announce(&upload(&session, file).await?, json))
}

pub async fn get(target: &Target, id: &str, output: &Path, json: bool) -> Result<ExitCode, Fault> {
    let destination = Destination::at(output, json)?;
    let handle = Client::connect(target).await?.find_handle(id).await?;
    check_copy(&handle, output)?;
    destination.deliver(&handle, json).await
}

pub async fn remove(target: &Target, ids: &[String], json: bool) -> Result<ExitCode, Fault> {
    let client = Client::connect(target).await?;
    // All are found first, so that a mistyped id removes nothing.
    let finding = ids.iter().map(async |id| match client.find_handle(id).await {
        Err(_) if is_lost(&client, id).await => Ok(Err(id)),
        found => found.map(Ok),
    });
    let mut removed = Vec::new();
    for handle in futures_util::future::try_join_all(finding).await? {
        let lost = |id: &String| pb::Handle { id: id.clone(), ..Default::default() };
        let handle = handle.map_or_else(lost, |handle| handle.info().clone());
        client.release_handle(&handle.id).await?;
        removed.push(handle);
    }
    let line = |handle: &pb::Handle| {
        say(format!("removed {} ({})", handle.id, render::bytes(Some(handle.nbytes))))
    };
    if json {
        say(render::json(&removed))
    } else {
        removed.iter().for_each(line)
    }
    Ok(ExitCode::SUCCESS)
}

/// Whether this handle is listed as one that did not come back from the disk.
async fn is_lost(client: &Client, id: &str) -> bool {
    let status = client.status().await.unwrap_or_default();
    status.lost.iter().any(|lost| lost.is_handle && lost.id == id)
}

pub async fn list(target: &Target, json: bool) -> Result<ExitCode, Fault> {
    let status = Client::connect(target).await?.status().await?;
    say(if json { render::json(&status.handles) } else { render::handles(&status) });
    Ok(ExitCode::SUCCESS)
}
