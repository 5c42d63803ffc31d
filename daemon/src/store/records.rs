//! Defines the record of each session, handle and learner, from which the next daemon adopts it.
//!
//! Records outlive a release. A change that an older record cannot be read under needs a new
//! [`FORMAT`] and a migration here; `tests/records/` holds samples of every released format.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Instant;

use gpud_proto::v1 as pb;
use gpud_wire::{AsyncChannel, Identity, Process};
use serde::{Deserialize, Serialize};

use crate::base::lock;
use crate::devices::meter::Meter;
use crate::ledger::Terms;
use crate::store::holder::HasFds;
use crate::workers::Program;
use crate::workers::cgroup::Cgroup;
use crate::workers::children::Children;
use crate::workers::tree::Tree;
use crate::workers::worker::Worker;

/// The first format that was released.
const FORMAT: u64 = 2;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Record {
    Session {
        session: pb::Session,
        /// A detached session has none.
        owner: Option<Identity>,
    },
    /// With its memfd.
    Handle {
        handle: pb::Handle,
    },
    /// With the keeper's channel, the worker's channel and, for Python, the activity page.
    Learner {
        learner: Box<pb::Learner>,
        /// A copy of the one in `plan`, which the format requires.
        shares_name: bool,
        worker: WorkerRecord,
        plan: Box<Plan>,
    },
    /// With its memfd. While a learner is being parked or restored it has both records.
    Snapshot {
        learner: Box<pb::Learner>,
        plan: Box<Plan>,
    },
    /// With one batch of the files that a learner's snapshot holds.
    SnapshotFiles {
        learner: String,
        batch: usize,
    },
    Drain {
        reason: String,
    },
    /// A learner that has ended unseen, with a memfd of its last output if there is one.
    Remains {
        learner: Box<pb::Learner>,
        output_from: u64,
    },
    /// The folder on the disk, while anything that is live has files in it.
    Folder {
        path: PathBuf,
    },
    /// A learner or handle that has ended, and may still have files there.
    Removal {
        id: String,
    },
}

/// What it takes to admit and start a learner again.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    pub terms: Terms,
    /// `None` for a command, which is never started again.
    pub program: Option<Program>,
    #[serde(default)]
    pub finalisers: Finalisers,
}

/// Which finalisers a snapshot holds.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Finalisers {
    pub any: bool,
    /// Those that complete a file, such as an archive's. They run even for a replaced learner.
    pub of_files: bool,
}

pub const DRAIN_KEY: &str = "drain";
pub const FOLDER_KEY: &str = "folder";

pub fn removal_key(id: &str) -> String {
    format!("{id}/removal")
}

pub fn snapshot_key(learner: &str) -> String {
    format!("{learner}/snapshot")
}

pub fn remains_key(learner: &str) -> String {
    format!("{learner}/remains")
}

pub fn files_key(learner: &str, batch: usize) -> String {
    format!("{learner}/files/{batch}")
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerRecord {
    keeper: Identity,
    worker: Identity,
    cgroup: Option<PathBuf>,
    meters: BTreeMap<String, Meter>,
    inherited: u64,
    has_lent_streams: bool,
}

impl Record {
    pub fn key(&self) -> String {
        match self {
            Self::Session { session, .. } => session.id.clone(),
            Self::Handle { handle } => handle.id.clone(),
            Self::Learner { learner, .. } => learner.id.clone(),
            Self::Snapshot { learner, .. } => snapshot_key(&learner.id),
            Self::SnapshotFiles { learner, batch } => files_key(learner, *batch),
            Self::Drain { .. } => DRAIN_KEY.into(),
            Self::Remains { learner, .. } => remains_key(&learner.id),
            Self::Folder { .. } => FOLDER_KEY.into(),
            Self::Removal { id } => removal_key(id),
        }
    }

    pub fn encode(&self) -> serde_json::Value {
        let mut value = serde_json::to_value(self).unwrap_or_default();
        value["format"] = FORMAT.into();
        value
    }

    pub fn decode(value: serde_json::Value) -> Result<Self, String> {
        match value.get("format").and_then(serde_json::Value::as_u64) {
            Some(FORMAT) => serde_json::from_value(value).map_err(|error| error.to_string()),
            _ => Err(format!("its format is {}, and this release reads {FORMAT}", value["format"])),
        }
    }
}

/// Reads a stored record and writes it again. It is public so that it can be fuzzed.
pub fn rewrite_record(stored: &[u8]) -> Result<serde_json::Value, String> {
    let value = serde_json::from_slice(stored).map_err(|error| error.to_string())?;
    Ok(Record::decode(value)?.encode())
}

impl WorkerRecord {
    pub fn of(worker: &Worker) -> Self {
        Self {
            keeper: worker.tree.keeper.process.identity(),
            worker: worker.tree.worker.identity(),
            cgroup: worker.tree.cgroup.as_ref().map(|cgroup| cgroup.0.clone()),
            meters: lock(&worker.meters).clone(),
            inherited: worker.inherited,
            has_lent_streams: worker.has_lent_streams,
        }
    }

    pub fn into_worker(self, fds: Vec<OwnedFd>, children: &Children) -> io::Result<Worker> {
        let mut fds = fds.into_iter();
        let mut channel = || AsyncChannel::new(fds.next().ok_or(io::ErrorKind::InvalidData)?);
        let tree = Tree {
            to_keeper: channel()?,
            to_worker: channel()?,
            keeper: children.claim(Process::reopen(self.keeper)),
            worker: Process::reopen(self.worker),
            cgroup: self.cgroup.map(Cgroup),
            reports: Mutex::default(),
        };
        let (activity, meters) = (fds.next().map(Into::into), Mutex::new(self.meters));
        Ok(Worker {
            tree,
            activity,
            meters,
            inherited: self.inherited,
            began: Instant::now(),
            idle_reset_at: Mutex::default(),
            host_seen: Mutex::default(),
            measuring: Default::default(),
            has_lent_streams: self.has_lent_streams,
        })
    }
}

impl HasFds for Worker {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        let channels = [self.tree.to_keeper.as_fd(), self.tree.to_worker.as_fd()];
        channels.into_iter().chain(self.activity.as_ref().map(AsFd::as_fd)).collect()
    }
}

impl HasFds for Vec<OwnedFd> {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        self.iter().map(AsFd::as_fd).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_released_format_opens_whole() {
        let file = include_str!("../../tests/records/2.json");
        for sample in serde_json::from_str::<Vec<serde_json::Value>>(file).unwrap() {
            assert_holds(&Record::decode(sample.clone()).unwrap().encode(), &sample);
        }
    }

    /// Later releases may add fields, but must keep every one that was stored.
    fn assert_holds(now: &serde_json::Value, stored: &serde_json::Value) {
        match (stored.as_object(), stored.as_array()) {
            (Some(fields), _) => {
                fields.iter().for_each(|(name, value)| assert_holds(&now[name], value))
            }
            (_, Some(items)) => {
                items.iter().enumerate().for_each(|(at, item)| assert_holds(&now[at], item))
            }
            _ => assert_eq!(now, stored),
        }
    }

    #[test]
    fn another_format_is_refused_by_name() {
        let error = Record::decode(serde_json::json!({"format": 99})).unwrap_err();
        assert_eq!(error, "its format is 99, and this release reads 2");
    }
}
