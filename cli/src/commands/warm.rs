//! `gpud warm`: asks for the fork server that a Python program's first learner will need.
//!
//! Python waits for this process, which forks and exits at once. The program is then left with no
//! child and no thread.

use std::io;
use std::process::ExitCode;

use gpud_client::{Client, Fault, PROTOCOL, Target};
use gpud_wire::scheduler::{Job, is_keeper};
use nix::unistd::fork;

use crate::context::process::block_on;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    protocol: u32,
}

/// Standard input has a `CreateLearnerRequest`, as JSON.
#[allow(unsafe_code)]
pub fn run(
    target: impl Fn() -> Result<Target, Fault>,
    options: Options,
) -> Result<ExitCode, Fault> {
    // A worker's child may have been given none of the variables by which Python would know.
    let ancestors = std::iter::successors(Some(std::process::id()), |&pid| gpud_wire::parent(pid));
    let is_in_a_learner = ancestors.take_while(|&pid| pid != 0).any(is_keeper);
    // A job is charged for the server's memory, and its daemon must stay in its process tree.
    if options.protocol != PROTOCOL || is_in_a_learner || Job::find().is_some() {
        return Ok(ExitCode::SUCCESS);
    }
    // SAFETY: this process has one thread.
    if unsafe { fork() }.map_err(|error| Fault::system("fork", error))?.is_parent() {
        return Ok(ExitCode::SUCCESS);
    }
    let request = serde_json::from_reader(io::stdin().lock())
        .map_err(|error| Fault::invalid(format!("bad request: {error}"), ""))?;
    let target = target()?;
    block_on(async {
        // A new daemon would take over what the last one has left, and then stay.
        let has_remains = || target.has_orphans() || gpud_daemon::has_kept(target.socket());
        if Client::connect_if_running(&target).await?.is_some() || !has_remains() {
            Client::warm_up(&target, request).await?;
        }
        Ok(ExitCode::SUCCESS)
    })
}
