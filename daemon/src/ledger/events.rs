//! The ledger's input and output: the events that it applies, and the effects that it asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use gpud_proto::{Fault, v1 as pb};

use super::{Terms, Want};
use crate::config::policy::Policy;

/// The devices and the learners on them, at one moment.
#[derive(Clone, Debug, Default)]
pub struct Measurement {
    /// By id. One that cannot be read is missing.
    pub devices: BTreeMap<String, Space>,
    /// The devices that work, but report no memory figures.
    pub unmetered: BTreeSet<String>,
    /// The GPUs that take one process at a time, and whether one that gpud did not start has it.
    pub single_process: BTreeMap<String, bool>,
    /// How many GPUs the driver lists, lost ones included.
    pub gpus: usize,
    /// What learners hold, by learner and device, as far as that is known.
    pub used: BTreeMap<(String, String), u64>,
    /// For each GPU with a learner whose use is not reported: an upper bound on the memory there
    /// that belongs to no learner.
    pub most_outside: BTreeMap<String, u64>,
    /// The learners that hold torch's allocator under their limits.
    pub capped: BTreeSet<String>,
    /// The learners that have been seen to use a GPU.
    pub on_gpus: BTreeSet<String>,
    /// How long each ready learner has had no call.
    pub idle: BTreeMap<String, Duration>,
    /// When it was taken, in seconds since the Unix epoch.
    pub time: f64,
}

/// A device's memory, as admission counts it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Space {
    /// Without what the driver keeps for itself.
    pub capacity: u64,
    pub free: u64,
    /// What a desktop's programs hold.
    pub display: u64,
    /// How much more may be in use on an idle device: by a display whose use is not reported, or by
    /// the host on an integrated GPU.
    pub unlisted: u64,
}

/// What has become of a learner's protection.
#[derive(Clone, Debug)]
pub enum Protection {
    /// It has a new snapshot, which may lack something such as a thread.
    Saved { time: f64, bytes: u64, lacks: Option<String> },
    /// It keeps its older snapshot, for this reason.
    NotSaved(String),
    /// Its owner has been told of its last crash.
    Reported,
}

#[derive(Clone, Debug)]
pub enum Event {
    Configure(Arc<Policy>),
    /// With a reason, admission stops. With none, it starts again.
    Drain {
        reason: Option<String>,
        by_uid: Option<u32>,
    },
    OpenSession(pb::Session),
    EndSession(String),
    /// This detached session's lease has run out.
    Expire(String),
    StoreHandle(pb::Handle),
    /// A handle that has come back from the disk.
    AdoptHandle(pb::Handle),
    ReleaseHandle(String),
    /// What the disk has of a learner or a handle. It has no effects.
    OnDisk {
        id: String,
        disk: Option<pb::Disk>,
    },
    /// What this learner has lost. `None` once its owner has been told.
    Setback(String, Option<String>),
    Create {
        learner: pb::Learner,
        terms: Terms,
    },
    /// This learner has been built, so those that it replaces can end.
    Confirm(String),
    /// A new parked learner that has the snapshot of `original`, and comes back on `cpu`.
    Copy {
        learner: pb::Learner,
        original: String,
    },
    /// A learner of an earlier daemon's, with a worker, a snapshot, or both.
    Adopt {
        learner: pb::Learner,
        terms: Terms,
        has_worker: bool,
        has_snapshot: bool,
    },
    Measured(Measurement),
    /// This learner's queue timeout has passed.
    Late(String),
    Started {
        id: String,
        pid: u32,
        cold_reason: Option<String>,
    },
    /// A learner is about to use the GPUs that it has only been offered. If `is_fixed`, no others
    /// will do.
    Demand {
        id: String,
        is_fixed: bool,
    },
    /// The last process that waited for this learner's demand has given up.
    DropDemand(String),
    Activity {
        id: String,
        busy: bool,
    },
    Park {
        id: String,
        parking: pb::Parking,
    },
    /// Changes the devices that a learner asks for when it is next admitted.
    Redirect {
        id: String,
        want: Want,
    },
    Saved {
        id: String,
        bytes: u64,
    },
    /// There will be no snapshot. The reason, if any, is shown in the status.
    NotSaved {
        id: String,
        reason: Option<String>,
    },
    /// Only for a learner that was made with `recover`.
    Protect {
        id: String,
        news: Protection,
    },
    Resume(String),
    /// The last caller that wanted this learner resumed has given up.
    Withdraw(String),
    /// Its worker has failed. A learner that has a snapshot survives that.
    Failed {
        id: String,
        end: pb::End,
    },
    /// Ends a learner once its worker has finished its work.
    Finish {
        id: String,
        end: pb::End,
    },
    /// A parked learner that is finishing could not come back where it was.
    FinishOnCpu(String),
    /// What a learner holds on `cpu` as it begins to finish.
    BeforeFinishing {
        id: String,
        host_bytes: Option<u64>,
    },
    /// Destroys a learner. If it is already ending, the earlier cause is kept.
    End {
        id: String,
        end: pb::End,
    },
    Reclaimed {
        id: String,
        receipt: pb::Receipt,
    },
    /// Memory that was not freed in time has come back.
    Recovered {
        id: String,
    },
    Stop,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Start this learner's worker on the devices that it now has, or is offered.
    Launch(String),
    /// This learner now has its GPUs, or has been refused them.
    Answer(String, Result<(), Fault>),
    /// Answer with `Late` after this long, unless it has left the queue.
    Time(String, Duration),
    /// Ask its worker for a snapshot, and answer with `Saved` or `NotSaved`. With a time, that is
    /// only if it has been idle for so long.
    Save(String, Option<Duration>),
    /// Have its worker finish its work, and answer with `End` and this cause.
    Finish(String, pb::End),
    /// Kill this learner's tree, and answer with `Reclaimed`.
    Reclaim(String),
    /// Tell those who wait for this learner why it stays parked.
    NotResumed(String, Fault),
    /// A change that is too small and frequent for an event.
    Update(Box<pb::Learner>),
    Announce(Box<pb::Event>),
}
