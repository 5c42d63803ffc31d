//! Serves `WarmUp`.

use gpud_proto::{Fault, v1 as pb};
use gpud_wire::RunAs;

use super::Service;
use super::create::{check_size, program};
use crate::access::Caller;
use crate::devices::choice::VISIBLE;
use crate::devices::host;
use crate::platform::scheduler;
use crate::workers::{Kind, Program, environment};

/// With less host memory free, a server that nobody may use could cause a shortage.
const LEAST_FREE_BYTES: u64 = 2 << 30;

impl Service {
    pub(super) async fn warm(
        &self,
        request: pb::CreateLearnerRequest,
        caller: &Caller,
    ) -> Result<(), Fault> {
        let policy = self.context.policy();
        caller.peer.check_mounts(&policy)?;
        check_size(&request)?;
        let Program { kind: Kind::Python(python), mut env, .. } = program(&request)? else {
            return Err(Fault::invalid("a command has no fork server", "set `python`"));
        };
        let run_as = RunAs {
            user: policy.system.then(|| caller.peer.credentials.clone()),
            allowance: caller.peer.allowance_like(None),
        };
        let is_short = host::memory().is_some_and(|memory| memory.free < LEAST_FREE_BYTES);
        if is_short || self.describe().await?.drain_reason.is_some() {
            return Ok(());
        }
        self.standby.renew();

        // Some imports read which GPUs they have, so give it those that a learner would get now.
        let visible = env.get(VISIBLE).map(String::as_str);
        let want = self.want(request.device.as_deref(), request.gpus, visible).await?;
        let (count, candidates) = want.among();
        let survey = self.context.monitor.latest();
        let free = |id: &str| Some(survey.reading(id).ok()?.memory?.free);
        let mut devices = candidates.to_vec();
        if count < devices.len() {
            devices.sort_by_key(|device| std::cmp::Reverse(free(&device.id)));
        }
        environment::grant(&mut env, &devices[..count], &survey);
        scheduler::set_socket_variable(&mut env);
        self.context.pool.warm(&run_as, &python, &env);
        Ok(())
    }
}
