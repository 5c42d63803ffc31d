//! Uploads the files that a command names.

use std::path::Path;
use std::process::ExitCode;

use gpud_client::{Client, Error, Fault, Handle, Session, Target};

use crate::output::render::{self, say};

/// Turns arguments that are a path or an id into handles, for as long as one command runs.
pub struct Scratch {
    pub client: Client,
    /// It ends with this process, so an upload is never left behind.
    pub session: Session,
}

impl Scratch {
    /// Runs a command, and returns once its uploads have been released.
    pub async fn during(
        target: &Target,
        label: &str,
        command: impl AsyncFnOnce(&Self) -> Result<ExitCode, Fault>,
    ) -> Result<ExitCode, Fault> {
        let client = crate::context::admission::connect(target).await?;
        let scratch = Self { session: client.session(label).await?, client };
        let result = command(&scratch).await;
        let _ = scratch.session.close().await;
        result
    }

    pub async fn handle(&self, path_or_id: &Path) -> Result<Handle, Fault> {
        let digits = |id: &str| id.len() == 10 && id.chars().all(|c| c.is_ascii_hexdigit());
        let id = path_or_id.to_str().filter(|text| text.strip_prefix("h-").is_some_and(digits));
        Ok(match id.filter(|_| !path_or_id.exists()) {
            Some(id) => self.client.find_handle(id).await?,
            None => upload(&self.session, path_or_id).await?,
        })
    }
}

pub async fn upload(session: &Session, path: &Path) -> Result<Handle, Error> {
    match path == Path::new("-") {
        true => session.put("stdin", tokio::io::stdin()).await,
        false => session.put_file(path).await,
    }
}

pub fn announce(handle: &Handle, json: bool) -> ExitCode {
    say(if json { render::json(handle.info()) } else { handle.id().into() });
    ExitCode::SUCCESS
}
