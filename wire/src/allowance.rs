//! What a process may use, and passes on to its children: its `nice` and its `ulimit`s.

use std::collections::BTreeMap;

use procfs::process::{Limit, LimitValue, Limits, Process};
use rustix::process::{self, Resource, Rlimit};
use serde::{Deserialize, Serialize};

const UNLIMITED: u64 = u64::MAX;

type Field = fn(&Limits) -> Limit;

/// Records hold these names.
const RESOURCES: [(&str, Resource, Field); 16] = [
    ("as", Resource::As, |all| all.max_address_space),
    ("core", Resource::Core, |all| all.max_core_file_size),
    ("cpu", Resource::Cpu, |all| all.max_cpu_time),
    ("data", Resource::Data, |all| all.max_data_size),
    ("fsize", Resource::Fsize, |all| all.max_file_size),
    ("locks", Resource::Locks, |all| all.max_file_locks),
    ("memlock", Resource::Memlock, |all| all.max_locked_memory),
    ("msgqueue", Resource::Msgqueue, |all| all.max_msgqueue_size),
    ("nice", Resource::Nice, |all| all.max_nice_priority),
    ("nofile", Resource::Nofile, |all| all.max_open_files),
    ("nproc", Resource::Nproc, |all| all.max_processes),
    ("rss", Resource::Rss, |all| all.max_resident_set),
    ("rtprio", Resource::Rtprio, |all| all.max_realtime_priority),
    ("rttime", Resource::Rttime, |all| all.max_realtime_timeout),
    ("sigpending", Resource::Sigpending, |all| all.max_pending_signals),
    ("stack", Resource::Stack, |all| all.max_stack_size),
];

/// A process's niceness and resource limits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allowance {
    nice: i32,
    /// The soft and the hard limit of each resource.
    limits: BTreeMap<String, (u64, u64)>,
}

impl Allowance {
    /// What the kernel says of this process, if it is visible.
    pub fn of(pid: u32) -> Option<Self> {
        let process = Process::new(pid as i32).ok()?;
        let (nice, all) = (process.stat().ok()?.nice as i32, process.limits().ok()?);
        let number = |value| match value {
            LimitValue::Unlimited => UNLIMITED,
            LimitValue::Value(value) => value,
        };
        let limits = RESOURCES.map(|(name, _, field)| {
            let Limit { soft_limit, hard_limit } = field(&all);
            (name.to_owned(), (number(soft_limit), number(hard_limit)))
        });
        Some(Self { nice, limits: limits.into() })
    }

    /// As much of this as a process with `ceiling` could give itself, without privileges.
    pub fn within(mut self, ceiling: &Self) -> Self {
        self.nice = self.nice.max(ceiling.nice);
        for (name, (soft, hard)) in &mut self.limits {
            let most = ceiling.limits.get(name).map_or(UNLIMITED, |limit| limit.1);
            (*soft, *hard) = (most.min(*soft), most.min(*hard));
        }
        self
    }

    /// Raises this process's hard limits and lowers its `nice` to these, as far as it may.
    pub fn make_room(&self) {
        for (name, resource, _) in RESOURCES {
            let own = process::getrlimit(resource);
            let hard = self.limits.get(name).map_or(0, |limit| limit.1);
            if own.maximum.is_some_and(|most| most < hard) {
                let _ = process::setrlimit(resource, Rlimit { maximum: finite(hard), ..own });
            }
        }
        if process::getpriority_process(None).is_ok_and(|own| own > self.nice) {
            let _ = process::setpriority_process(None, self.nice);
        }
    }

    /// Gives it to this process, which must have one thread. Where [`Self::make_room`] lacked the
    /// privilege, the process stays stricter.
    pub fn apply(&self) -> std::io::Result<()> {
        for (name, resource, _) in RESOURCES {
            let Some(&(soft, hard)) = self.limits.get(name) else { continue };
            let own = process::getrlimit(resource);
            let most = own.maximum.unwrap_or(UNLIMITED);
            let limit = Rlimit { current: finite(soft.min(most)), maximum: finite(hard.min(most)) };
            // A sandbox may refuse even a call that changes nothing.
            if limit != own {
                process::setrlimit(resource, limit)?;
            }
        }
        if process::getpriority_process(None)? < self.nice {
            process::setpriority_process(None, self.nice)?;
        }
        Ok(())
    }
}

fn finite(limit: u64) -> Option<u64> {
    Some(limit).filter(|&limit| limit != UNLIMITED)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn any_allowance() -> impl Strategy<Value = Allowance> {
        let limit = prop_oneof![0..5_u64, Just(UNLIMITED)];
        (-20..20, limit.clone(), limit).prop_map(|(nice, a, b)| Allowance {
            nice,
            limits: [("nofile".into(), (a.min(b), a.max(b)))].into(),
        })
    }

    proptest! {
        #[test]
        fn nothing_is_gained_over_the_ceiling(wish in any_allowance(), ceiling in any_allowance()) {
            let given = wish.clone().within(&ceiling);
            let [(soft, hard), wished, most] = [&given, &wish, &ceiling].map(|it| it.limits["nofile"]);
            prop_assert!(given.nice >= ceiling.nice && soft <= hard && hard <= most.1);
            if wish.nice >= ceiling.nice && wished.1 <= most.1 {
                prop_assert_eq!(given, wish);
            }
        }
    }
}
