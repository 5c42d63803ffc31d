//! Says why a worker ended by itself, from what its keeper reports.

use std::path::PathBuf;

use gpud_proto::units::format_bytes;
use gpud_proto::v1::{self as pb, Cause};
use gpud_wire::messages::Why;
use nix::sys::signal::Signal;

use super::Context;
use super::oom::Exhausted;
use super::worker::Worker;
use crate::base::lock;
use crate::platform::control_groups;

/// Waits for the tree to end by itself, and says why it did.
pub async fn wait(context: &Context, worker: &Worker) -> pb::End {
    let cgroup = watch_memory(context, worker);
    let died = |message: String| pb::End::new(Cause::Died, message);
    let name = |signal| {
        Signal::try_from(signal).map_or(format!("signal {signal}"), |known| known.to_string())
    };
    let Some((why, stderr_tail)) = worker.tree.ending().await else {
        return died("its keeper process was killed".into());
    };
    let end = match why {
        Why::OwnerGone => return pb::End::new(Cause::SessionEnded, "its session ended"),
        Why::Ordered => return pb::End::new(Cause::Destroyed, "it was destroyed"),
        Why::Signalled(signal) => died(format!("its keeper process was sent {}", name(signal))),
        Why::Exited(code) => {
            pb::End { exit_code: Some(code), ..died(format!("its worker exited with code {code}")) }
        }
        Why::Killed(signal) => {
            let own_count = worker.tree.cgroup.as_ref().and_then(|cgroup| cgroup.oom_kills());
            let out_of_memory = signal == Signal::SIGKILL as i32
                && own_count
                    .map_or_else(|| lock(&context.oom).claim(worker.began), |kills| kills > 0);
            let mut message = format!("its worker was killed by {}", name(signal));
            if out_of_memory {
                let exhausted = cgroup.and_then(|cgroup| lock(&context.oom).exhausted(&cgroup));
                message += &format!(" as the kernel's OOM killer ran: {}", shortage(exhausted));
            }
            pb::End { signal: Some(signal), out_of_memory, ..died(message) }
        }
    };
    let (unfinished, cut_short) = (worker.tree.unfinished(), worker.tree.cut_short());
    pb::End { stderr_tail, unfinished, cut_short, ..end }
}

/// Has the OOM watch follow the limits around a worker, and returns the worker's cgroup.
pub fn watch_memory(context: &Context, worker: &Worker) -> Option<PathBuf> {
    let own = worker.tree.cgroup.as_ref().map(|cgroup| cgroup.0.clone());
    let cgroup = own.or_else(|| control_groups::v2_of(worker.tree.keeper_pid()));
    match &cgroup {
        Some(cgroup) => lock(&context.oom).watch(cgroup),
        None => lock(&context.oom).sample(),
    }
    cgroup
}

fn shortage(exhausted: Option<Exhausted>) -> String {
    let Some(Exhausted { name, limit_bytes }) = exhausted else {
        return "host memory was exhausted".into();
    };
    let limit = format_bytes(limit_bytes);
    match name.starts_with("user-") && name.ends_with(".slice") {
        true => format!(
            "its user's processes together reached their limit of {limit} of host memory, \
             which is MemoryMax of {name}"
        ),
        false => format!("the cgroup {name} reached its limit of {limit} of host memory"),
    }
}
