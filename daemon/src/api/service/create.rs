//! Serves `CreateLearner`. It checks all that it can before it parks a learner of the same name.

use std::sync::Arc;
use std::time::Duration;

use gpud_proto::units::{Size, format_bytes, parse_duration};
use gpud_proto::v1::{self as pb, Cause, State};
use gpud_proto::{Code, Fault, Reason};
use gpud_wire::messages::CANNOT_RUN;

use super::reports::WaitReports;
use super::{Service, model, recovery};
use crate::access::Caller;
use crate::base::label;
use crate::devices::choice::{Choice, VISIBLE, check_within_job};
use crate::devices::monitor::WAKING;
use crate::devices::rocm;
use crate::ledger::{Builder, Event, Terms, Want};
use crate::platform::scheduler;
use crate::supervisor::{Supervisor, SupervisorHandle};
use crate::workers::{Kind, Program};

const MAX_NAME_CHARS: usize = 128;
/// A request stays in memory as long as its learner, which may have to be started again.
const MAX_REQUEST_BYTES: usize = 1 << 20;

/// How long a replaced learner that is finishing its work holds up the new one.
const REPLACED_WAIT: Duration = Duration::from_secs(5);

/// Destroys a learner whose creator stopped waiting for it.
struct DestroyOnDrop<'a>(&'a SupervisorHandle, Option<String>);

impl Drop for DestroyOnDrop<'_> {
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
    /// The devices that a request allows. `visible` is its `CUDA_VISIBLE_DEVICES`.
    pub(super) async fn want(
        &self,
        device: Option<&str>,
        gpus: Option<u32>,
        visible: Option<&str>,
    ) -> Result<Want, Fault> {
        let visible = visible.or(scheduler::default_gpus());
        match Choice::parse(device, gpus)? {
            // These two cases do not ask the driver, so they work when it is broken.
            Choice::Cpu => Ok(Want::cpu()),
            Choice::Best { or_cpu: true, .. } if matches!(visible, Some("" | "-1")) => {
                Ok(Want::cpu())
            }
            choice => {
                let survey = self.context.monitor.read(None, WAKING).await?;
                check_within_job(&survey, visible)?;
                choice.resolve(&survey, visible)
            }
        }
    }

    pub(super) async fn create(
        &self,
        mut request: pb::CreateLearnerRequest,
        caller: Caller,
        reports: WaitReports,
    ) -> Result<pb::Learner, Fault> {
        if let Some(original) = request.copy_of {
            return self.copy(original, request.session, &caller).await;
        }
        let (uid, policy) = (caller.uid, self.context.policy());
        caller.peer.check_mounts(&policy)?;
        check_size(&request)?;
        request.name.as_deref().map(check_name).transpose()?;
        model::complete(&mut request, &policy)?;
        let mut program = program(&request)?;
        program.user = policy.system.then(|| caller.peer.credentials.clone());
        program.umask = caller.peer.umask;
        let recovery = recovery::configure(request.recover.as_deref(), &mut program)?;
        let load = self.prepare_load(&request, &caller).await?;
        let build = match &request.model {
            Some(model) => {
                Some(self.prepare_typed("build", model, model::handles(model), &caller).await?)
            }
            None => load,
        };
        let visible = request.env.get(VISIBLE).map(String::as_str);
        let request_id = request.request_id.as_deref().map(check_request_id).transpose()?;
        let has_own_name = request.name.is_some() && !request.shares_name;
        let builder = match request.provisional {
            true => Some(Builder::Session(request.session.clone())),
            false => (build.is_some() || has_own_name).then_some(Builder::Daemon),
        };
        let is_ours_to_confirm = builder == Some(Builder::Daemon);
        let terms = Terms {
            builder,
            request_id: request_id.clone(),
            memory: request.memory.as_deref().map(read_memory).transpose()?,
            patience: request.queue_timeout.as_deref().map(parse_duration).transpose()?,
            want: self.want(request.device.as_deref(), request.gpus, visible).await?,
            exclusive: request.exclusive,
            on_demand: request.on_demand,
            shares_name: request.shares_name,
            can_park: matches!(program.kind, Kind::Python(_)),
            user: caller.peer.name.clone(),
        };
        let chose_cpu = request.device.is_some()
            || request.gpus == Some(0)
            || matches!(visible, Some("" | "-1"));
        if terms.want.is_cpu() && !chose_cpu && self.context.monitor.latest().gpus.is_empty() {
            rocm::check_fallback(&request)?;
        }
        let pb::CreateLearnerRequest {
            session,
            name,
            shares_name,
            keep,
            replace,
            lent_streams,
            ..
        } = request;
        let (id, label) = (crate::base::new_id('l'), label(request.label));
        let mut learner = pb::Learner {
            id: id.clone(),
            name,
            label,
            session,
            uid,
            created: crate::base::now(),
            recovery,
            ..Default::default()
        };

        if let Some(request_id) = request_id
            && let Some(made) =
                self.supervisor.ask(move |s| Ok(made_before(s, &request_id, uid))).await?
        {
            return Ok(made);
        }
        let peer = caller.peer.clone();
        let mut cleanup = DestroyOnDrop(&self.supervisor, Some(id));
        let (view, _in_use) = (self.supervisor)
            .ask(move |supervisor| {
                if let Some(Builder::Session(session)) = &terms.builder {
                    supervisor.open_if_kept(session, uid)?;
                    supervisor.ledger.check_session(session, uid)?;
                }
                // Python's peer is its bridge, which does not follow the program's later changes.
                let client = supervisor.ledger.session(&learner.session);
                let client = client.filter(|session| session.uid == uid && session.pid != 0);
                program.allowance = peer.allowance_like(client.map(|session| session.pid));
                if keep {
                    learner.session = supervisor.kept_session(uid)?.id;
                }
                supervisor.open_if_kept(&learner.session, uid)?;
                supervisor.ledger.check_session(&learner.session, uid)?;
                learner.kept = supervisor.ledger.session(&learner.session).is_some_and(|s| s.kept);
                if learner.kept {
                    check_kept(supervisor, &learner, shares_name, replace)?;
                }
                if lent_streams {
                    let lent = supervisor.lent_streams(&learner.session).and_then(Option::take);
                    let hint = "leave `lent_streams` unset, and read the output with ReadLogs";
                    let none = || Fault::invalid("no streams were lent to this session", hint);
                    program.streams = Some(Arc::new(lent.ok_or_else(none)?));
                }
                let in_use = supervisor.use_session(&learner.session);
                Ok((supervisor.create(learner, terms, program)?, in_use))
            })
            .await?;
        let mut learner = reports
            .until(view.clone(), |learner| {
                !matches!(learner.state(), State::Queued | State::Starting | State::Draining)
            })
            .await?;
        if let Some(build) = build.filter(|_| learner.pid.is_some()) {
            let built =
                async { self.start(learner.id.clone(), build, &caller).await?.finish().await };
            match built.await.and_then(|(result, _)| crate::workers::jobs::parse(result)) {
                Ok(unmatched) => learner.unmatched = unmatched,
                Err(fault) => {
                    let end = pb::End::new(Cause::FailedToStart, "its model could not be built");
                    self.supervisor.send(Event::End { id: learner.id, end });
                    // A corrected request then finds the name and the memory free.
                    super::ended(view).await?;
                    return Err(fault);
                }
            }
        }
        let end = pb::End::new(Cause::Destroyed, "it could not be recorded for the next daemon");
        let destroy = Event::End { id: learner.id.clone(), end };
        self.supervisor.until_recorded(|supervisor| supervisor.report(destroy)).await?;
        // From here a cancellation must leave it, since the learner that it replaces is ending.
        cleanup.1 = None;
        if is_ours_to_confirm && learner.pid.is_some() {
            learner.replacing = self.confirm(learner.id.clone()).await?;
        }
        let logout = self.context.tree_maker.logout;
        learner.logout_warning = logout.warning(&caller.peer.name).filter(|_| learner.kept);
        match &learner.end {
            // A short command can start and finish before we look.
            Some(end) if learner.pid.is_none() => Err(never_started(end)),
            _ => Ok(learner),
        }
    }

    /// Returns the ids of the replaced learners that are still finishing, or could not finish.
    pub(super) async fn confirm(&self, id: String) -> Result<Vec<String>, Fault> {
        let mut finishing = Vec::new();
        for old in self.supervisor.ask(move |supervisor| supervisor.confirm(&id)).await? {
            let _ = tokio::time::timeout(REPLACED_WAIT, super::ended(old.clone())).await;
            let old = old.borrow();
            if old.finishing.is_some() || old.end.iter().any(|end| end.unfinished.is_some()) {
                finishing.push(old.id.clone());
            }
        }
        self.supervisor.until_recorded(|_| {}).await.map(|()| finishing)
    }
}

/// The learner that an earlier attempt at this request has made. One that is not ready is ended.
fn made_before(supervisor: &mut Supervisor, request_id: &str, uid: u32) -> Option<pb::Learner> {
    let made = supervisor.ledger.made_by(request_id, uid)?;
    let has_started = made.pid.is_some() || made.parkings > 0;
    if has_started && supervisor.ledger.terms(&made.id)?.builder != Some(Builder::Daemon) {
        return Some(made);
    }
    let end = pb::End::new(Cause::Destroyed, "its request was repeated");
    supervisor.report(Event::End { id: made.id, end });
    None
}

fn check_request_id(id: &str) -> Result<String, Fault> {
    if (1..=MAX_NAME_CHARS).contains(&id.len()) {
        return Ok(id.into());
    }
    let message = format!("a request's id takes 1 to {MAX_NAME_CHARS} bytes");
    Err(Fault::invalid(message, "give a UUID, or leave `request_id` unset"))
}

/// A kept learner can be found only by its name, and may hold hours of training. So it must have a
/// name, and replaces another only on request.
fn check_kept(
    supervisor: &Supervisor,
    new: &pb::Learner,
    shares_name: bool,
    replace: bool,
) -> Result<(), Fault> {
    let Some(name) = new.name.as_ref().filter(|_| !shares_name) else {
        let message = "a kept learner needs a name of its own";
        return Err(Fault::invalid(message, "give it a name, by which it is found again"));
    };
    let has_it = |old: &pb::Learner| {
        old.kept && old.session == new.session && old.name == new.name && old.end.is_none()
    };
    if !replace && supervisor.ledger.learners().iter().any(has_it) {
        let message = format!("a kept learner is already named {name:?}");
        return Err(Fault::new(Code::AlreadyExists, message, "pass replace=True, or attach to it"));
    }
    Ok(())
}

fn never_started(end: &pb::End) -> Fault {
    let message = format!("the learner did not start: {}\n{}", end.message, end.stderr_tail);
    let (code, hint) = match end.cause() {
        Cause::FailedToStart => (
            Code::FailedPrecondition,
            "check that the interpreter or command and the working directory exist, and that gpud is installed for that interpreter",
        ),
        Cause::NotAdmitted => (
            Code::ResourceExhausted,
            "ask for less memory or a longer queue timeout; `gpud status` shows who holds the devices",
        ),
        _ => (Code::Aborted, "create it again"),
    };
    let reason = match end.cause() {
        Cause::NotAdmitted => Reason::NotAdmitted,
        Cause::FailedToStart if end.exit_code == Some(CANNOT_RUN.into()) => Reason::CannotRun,
        _ => Reason::Unspecified,
    };
    Fault::new(code, message.trim_end(), hint).because(reason)
}

pub(super) fn check_size(request: &pb::CreateLearnerRequest) -> Result<(), Fault> {
    // As JSON, since that is how it is recorded.
    let length = serde_json::to_vec(request).map_or(usize::MAX, |json| json.len());
    if length <= MAX_REQUEST_BYTES {
        return Ok(());
    }
    let [length, most] = [length, MAX_REQUEST_BYTES].map(|n| format_bytes(n as u64));
    let longest = request.env.iter().max_by_key(|(_, value)| value.len());
    let longest = longest
        .map_or(String::new(), |(name, _)| format!("; the longest is {}", label(name.clone())));
    let message =
        format!("the environment, paths and command take {length}, and the most is {most}");
    Err(Fault::invalid(message, format!("unset some variables{longest}")))
}

/// Refuses a request's `memory` or `device` if no machine would take it.
pub fn check_options(memory: Option<&str>, device: Option<&str>) -> Result<(), Fault> {
    memory.map(read_memory).transpose()?;
    Choice::parse(device, None).map(drop)
}

fn read_memory(text: &str) -> Result<Size, Fault> {
    let size: Size = text.parse()?;
    if size.of(1 << 40) >= 1 << 20 {
        return Ok(size);
    }
    let hint = "give a size such as \"8GiB\", or none for no limit; a number in Python is bytes";
    Err(Fault::invalid(format!("a learner cannot run in {size} of memory"), hint))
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

pub(super) fn program(request: &pb::CreateLearnerRequest) -> Result<Program, Fault> {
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
        (Some(python), []) if !request.lent_streams => {
            absolute("the interpreter", &python.executable)?;
            Kind::Python(python.clone())
        }
        (None, [_, ..]) if request.model.is_none() => Kind::Command(request.command.clone()),
        _ => {
            return Err(Fault::invalid(
                "a learner runs either `python` or `command`",
                "set exactly one of them; `model` goes with the first, and `lent_streams` with the second",
            ));
        }
    };
    Ok(Program {
        kind,
        env: request.env.clone(),
        cwd: cwd.into(),
        user: None,
        umask: None,
        allowance: None,
        streams: None,
    })
}
