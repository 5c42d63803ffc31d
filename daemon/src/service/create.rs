//! `CreateLearner`. Everything that can be checked is checked before a namesake is destroyed.

use std::time::Duration;

use gpud_proto::v1::{self as pb, Cause, State};
use gpud_proto::{Code, Fault};

use super::{Service, label, until};
use crate::devices::choice::{Choice, VISIBLE};
use crate::ledger::{Event, Want};
use crate::supervisor::Remote;
use crate::workers::{Kind, Program};

const MAX_NAME_CHARS: usize = 128;
/// Without persistence mode the driver takes seconds for each GPU that it wakes.
const DRIVER_PATIENCE: Duration = Duration::from_secs(30);

/// Destroys a learner whose creator stopped waiting for it.
struct Abandoned<'a>(&'a Remote, Option<String>);

impl Drop for Abandoned<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.1.take() {
            self.0.send(Event::End {
                id,
                end: pb::End::new(Cause::Destroyed, "its creation was cancelled"),
            });
        }
    }
}

impl Service {
    pub(super) async fn create(
        &self,
        request: pb::CreateLearnerRequest,
        uid: u32,
    ) -> Result<pb::Learner, Fault> {
        request.name.as_deref().map(check_name).transpose()?;
        let program = program(&request)?;
        let visible = request.env.get(VISIBLE).map(String::as_str);
        let want = match Choice::parse(request.device.as_deref(), request.gpus)? {
            // Neither needs the driver, so both work when it is broken.
            Choice::Cpu => Want::cpu(),
            Choice::Best { or_cpu: true, .. } if matches!(visible, Some("" | "-1")) => Want::cpu(),
            choice => choice
                .resolve(&*self.context.monitor.read(None, DRIVER_PATIENCE).await?, visible)?,
        };
        let pb::CreateLearnerRequest { session, name, shares_name, .. } = request;
        let (id, label) = (crate::new_id('l'), label(request.label));
        let learner = pb::Learner {
            id: id.clone(),
            name,
            label,
            session,
            uid,
            created: crate::now(),
            ..Default::default()
        };

        let mut abandoned = Abandoned(&self.supervisor, Some(id));
        let view = self
            .supervisor
            .ask(move |supervisor| supervisor.create(learner, shares_name, want, program))
            .await?;
        let learner = until(view, |learner| {
            matches!(learner.state(), State::Ready | State::Busy | State::Ended)
        })
        .await?;
        abandoned.1 = None;
        match &learner.end {
            // A short command can start and finish before we look.
            Some(end) if learner.pid.is_none() => Err(never_started(end)),
            _ => Ok(learner),
        }
    }
}

fn never_started(end: &pb::End) -> Fault {
    let message = format!("the learner did not start: {}\n{}", end.message, end.stderr_tail);
    let (code, hint) = match end.cause() {
        Cause::FailedToStart => (
            Code::FailedPrecondition,
            "check that the interpreter or command and the working directory exist, and that gpud is installed for that interpreter",
        ),
        _ => (Code::Aborted, "create it again"),
    };
    Fault::new(code, message.trim_end(), hint)
}

fn check_name(name: &str) -> Result<(), Fault> {
    if name.trim().is_empty()
        || name.chars().count() > MAX_NAME_CHARS
        || name.chars().any(char::is_control)
    {
        let message = format!("{:?} cannot be a learner's name", label(name.into()));
        return Err(Fault::invalid(
            message,
            format!("use 1 to {MAX_NAME_CHARS} printable characters"),
        ));
    }
    Ok(())
}

fn program(request: &pb::CreateLearnerRequest) -> Result<Program, Fault> {
    let absolute = |what: &str, path: &str| match path.starts_with('/') {
        true => Ok(()),
        false => Err(Fault::invalid(
            format!("{what} {path:?} is not an absolute path"),
            "give its full path",
        )),
    };
    let cwd = if request.cwd.is_empty() { "/" } else { &request.cwd };
    absolute("the working directory", cwd)?;
    let kind = match (&request.python, &request.command[..]) {
        (Some(python), []) => {
            absolute("the interpreter", &python.executable)?;
            Kind::Python(python.clone())
        }
        (None, [_, ..]) => Kind::Command(request.command.clone()),
        _ => {
            return Err(Fault::invalid(
                "a learner runs either `python` or `command`",
                "set exactly one of them",
            ));
        }
    };
    Ok(Program { kind, env: request.env.clone(), cwd: cwd.into() })
}
