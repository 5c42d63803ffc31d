//! Leaves work running, follows it through restarts of the daemon, and reports a command's end.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use futures_util::TryStreamExt;
use gpud_client::{Client, Code, Fault, Learner, Plan, Target, v1 as pb};
use gpud_wire::Process;
use nix::sys::signal::Signal;

use super::admission::{connect_if_needed, note};
use super::process::die_of;
use crate::output::render;

pub async fn detach_training(learner: Learner, plan: Plan, json: bool) -> Result<ExitCode, Fault> {
    learner.submit(plan).await?;
    Ok(tell_of_detached(learner.info(), json))
}

pub fn tell_of_detached(learner: &pb::Learner, json: bool) -> ExitCode {
    let name = learner.name.as_ref().filter(|_| learner.kept).unwrap_or(&learner.id);
    render::say(if json { render::json(learner) } else { render::plain(name) });
    let is_a_word = name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c));
    let word = if is_a_word && !name.starts_with('-') { name } else { &learner.id };
    learner.logout_warning.iter().cloned().for_each(note);
    note(format!("it goes on by itself; `gpud wait {word}` follows it"));
    ExitCode::SUCCESS
}

/// A client of the daemon that has learners. It starts none that would have nothing.
pub async fn connect(target: &Target, learner: &str) -> Result<Client, Fault> {
    let message = format!("no learner has the name or id {learner:?}");
    let none = Fault::not_found(message, "no daemon is running, so there are none");
    connect_if_needed(target).await?.ok_or(none)
}

/// Connects to the daemon that follows one that has gone.
pub async fn reconnect(target: &Target) -> Result<Client, Fault> {
    loop {
        tokio::time::sleep(Process::POLL).await;
        match Client::connect(target).await {
            Err(_) if target.has_orphans() => {}
            connected => return connected,
        }
    }
}

/// A wait that goes on where it was after a restart of the daemon.
pub struct Wait {
    target: Target,
    request: pb::WaitWorkRequest,
    updates: gpud_client::Waiting,
}

impl Wait {
    pub async fn begin(target: &Target, request: pb::WaitWorkRequest) -> Result<Self, Fault> {
        let updates = connect(target, &request.learner).await?.wait_work(request.clone()).await?;
        Ok(Self { target: target.clone(), request, updates })
    }

    /// The last update is the one that has a result.
    pub async fn next(&mut self) -> Result<pb::WorkUpdate, Fault> {
        loop {
            match self.updates.try_next().await.map_err(Fault::from) {
                Ok(Some(update)) => {
                    self.request.output_from = self.request.output_from.max(update.output_end);
                    if let Some(learner) = &update.learner {
                        self.request.learner = learner.id.clone();
                    }
                    return Ok(update);
                }
                Err(fault) if fault.code() != Code::Unavailable => return Err(fault),
                _ => match reconnect(&self.target).await?.wait_work(self.request.clone()).await {
                    Err(fault) if fault.code() == Code::Unavailable => {}
                    updates => self.updates = updates?,
                },
            }
        }
    }
}

/// Says what there is to say of a command's end, and gives its exit status.
pub fn report_end(learner: &pb::Learner) -> ExitCode {
    let end = learner.end.clone().unwrap_or_default();
    let status = end.exit_code.or(end.signal.map(|signal| 128 + signal));
    let is_freed = learner.receipt.as_ref().is_some_and(|r| r.outcome() != pb::Outcome::NotFreed);
    if status.is_none() || end.out_of_memory {
        let _ = writeln!(io::stderr(), "gpud: the command ended: {}", render::plain(&end.message));
    }
    if let Some(unfinished) = &end.unfinished {
        let _ = writeln!(io::stderr(), "gpud: {}", render::plain(unfinished));
    }
    if io::stderr().is_terminal() || !is_freed {
        let _ = writeln!(io::stderr(), "gpud: {}", render::ended(learner));
    }
    if end.signal == Some(Signal::SIGINT as i32) {
        return die_of(Signal::SIGINT as i32);
    }
    ExitCode::from(exit_status(status, end.cut_short))
}

/// A command whose output filter was killed in the middle of its work has not succeeded.
fn exit_status(commands: Option<i32>, is_cut_short: bool) -> u8 {
    match commands {
        Some(0) if is_cut_short => 1,
        status => status.unwrap_or(128 + Signal::SIGKILL as i32) as u8,
    }
}

#[cfg(test)]
mod tests {
    use super::exit_status;

    #[test]
    fn output_that_is_cut_short_turns_only_a_success_into_a_failure() {
        let statuses = [Some(0), Some(3), None];
        assert_eq!(statuses.map(|status| exit_status(status, false)), [0, 3, 137]);
        assert_eq!(statuses.map(|status| exit_status(status, true)), [1, 3, 137]);
    }
}
