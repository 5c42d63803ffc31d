//! Reads a request's `recover`, and tells callers of a crash that a learner has come back from.

use std::time::Duration;

use gpud_proto::units::{format_duration, parse_duration};
use gpud_proto::v1::{self as pb, Cause};
use gpud_proto::{Code, Fault, Reason};
use tokio::sync::watch;

use super::until;
use crate::supervisor::SupervisorHandle;
use crate::workers::snapshot::RECOVER;
use crate::workers::{Kind, Program};

/// Reads `recover`, and passes it on to the learner's workers, which time their own snapshots.
pub fn configure(
    recover: Option<&str>,
    program: &mut Program,
) -> Result<Option<pb::Recovery>, Fault> {
    // A client that runs in a worker passes on that one's.
    program.env.remove(RECOVER);
    let Some(every) = recover.map(parse_duration).transpose()? else { return Ok(None) };
    if matches!(program.kind, Kind::Command(_)) {
        let message = "a command has no state that gpud could recover";
        return Err(Fault::invalid(message, "leave `recover` unset"));
    }
    let every_seconds = every.as_secs_f64();
    program.env.insert(RECOVER.into(), every_seconds.to_string());
    Ok(Some(pb::Recovery { every_seconds, ..Default::default() }))
}

pub fn crashes(learner: &pb::Learner) -> u32 {
    learner.recovery.as_ref().map_or(0, |recovery| recovery.crashes)
}

fn last_crash(learner: &pb::Learner) -> Option<&pb::Crash> {
    learner.recovery.as_ref()?.crash.as_ref().filter(|_| learner.end.is_none())
}

/// Fails once after a crash that no caller has been told of.
pub fn check_reported(supervisor: &SupervisorHandle, learner: &pb::Learner) -> Result<(), Fault> {
    match last_crash(learner) {
        Some(crash) if !crash.reported => Err(report(supervisor, learner)),
        _ => Ok(()),
    }
}

/// Waits until the learner has crashed more than `before` times, and says so.
pub async fn next_crash(
    supervisor: &SupervisorHandle,
    view: watch::Receiver<pb::Learner>,
    before: u32,
) -> Fault {
    match until(view, |now| crashes(now) > before && now.end.is_none()).await {
        Ok(learner) => report(supervisor, &learner),
        // It has ended for good, which the caller hears in another way.
        Err(_) => std::future::pending().await,
    }
}

/// The error for the learner's last crash, which counts as reported from now on.
pub fn report(supervisor: &SupervisorHandle, learner: &pb::Learner) -> Fault {
    let id = learner.id.clone();
    supervisor.tell(move |supervisor| supervisor.acknowledge(&id));
    let crash = last_crash(learner).cloned().unwrap_or_default();
    let age = Duration::try_from_secs_f64(crate::base::now() - crash.snapshot_time);
    let (age, end) = (format_duration(age.unwrap_or_default()), crash.end.unwrap_or_default());
    let lacks = crash.lacks.map_or(String::new(), |lacks| format!(" and lacks {lacks}"));
    let tail = if end.cause() == Cause::Died { end.stderr_tail.as_str() } else { "" };
    let message = format!(
        "the learner crashed: {}\nit is back at its last snapshot, which is {age} old{lacks}\n{tail}",
        end.message
    );
    let hint = "nothing has been retried; the next call goes on from that snapshot";
    Fault::new(Code::Aborted, message.trim_end(), hint).because(Reason::Crashed)
}
