//! The settings that govern users: who is served, their quotas, and when idle learners are parked.

use std::collections::BTreeMap;
use std::time::Duration;

use gpud_proto::units::Size;

/// The part of the config that a reload changes at once.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    /// Whether the daemon runs as root for many users. It comes from `--system`, not the config.
    pub system: bool,
    /// If set, only members of this group and admins are served.
    pub group: Option<u32>,
    /// Members of this group are admins, as root always is.
    pub admin_group: Option<u32>,
    /// Whether callers from other mount and user namespaces are served.
    pub allow_other_namespaces: bool,
    /// A learner that has been idle for this long is parked.
    pub idle_timeout: Option<Duration>,
    /// The same, while a request is waiting for its memory.
    pub idle_timeout_when_wanted: Option<Duration>,
    /// Whether an idle learner is parked even if that loses threads, processes or stray tensors.
    pub park_with_loss: bool,
    /// The reservation and limit of a GPU learner that names none.
    pub default_memory: Option<Size>,
    /// How long a request that names no time may wait.
    pub queue_timeout: Option<Duration>,
    /// The quota of each user who is not in `quotas`.
    pub quota: Quota,
    /// The users who have a quota of their own, with the general one's values filled in.
    pub quotas: BTreeMap<u32, Quota>,
}

/// What one user may hold at a time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Quota {
    /// Over all GPUs. A share is of their total.
    pub device_memory: Option<Size>,
    /// Parked and queued ones included.
    pub learners: Option<u32>,
    /// Handles, and the snapshots that are in memory. A share is of host memory.
    pub handle_bytes: Option<Size>,
    /// Snapshots and handles on the disk. A share is of the disk's size. `None` is not set, which
    /// on a system daemon is less than "unlimited".
    pub disk_bytes: Option<Size>,
}

impl Policy {
    /// The policy of an empty config.
    pub fn defaults(system: bool) -> Self {
        Self {
            system,
            idle_timeout: system.then_some(Duration::from_secs(60 * 60)),
            idle_timeout_when_wanted: system.then_some(Duration::from_secs(5 * 60)),
            ..Self::default()
        }
    }

    /// This user's quota.
    pub fn quota_of(&self, uid: u32) -> Quota {
        self.quotas.get(&uid).copied().unwrap_or(self.quota)
    }
}
