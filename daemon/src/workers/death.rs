//! Says why a worker ended by itself, from what its keeper reports.

use gpud_proto::v1::{self as pb, Cause};
use gpud_wire::messages::Why;
use nix::sys::signal::Signal;

use super::Context;
use super::worker::Worker;
use crate::base::lock;

/// Waits for the tree to end by itself, and says why it did.
pub async fn wait(context: &Context, worker: &Worker) -> pb::End {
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
            let sender = if out_of_memory {
                " as the kernel's OOM killer ran: host memory was exhausted"
            } else {
                ""
            };
            let message = format!("its worker was killed by {}{sender}", name(signal));
            pb::End { signal: Some(signal), out_of_memory, ..died(message) }
        }
    };
    let (unfinished, cut_short) = (worker.tree.unfinished(), worker.tree.cut_short());
    pb::End { stderr_tail, unfinished, cut_short, ..end }
}
