//! What the holder keeps of each session, handle and learner, for the next daemon to adopt.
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

use crate::devices::meter::Meter;
use crate::holder::Kept;
use crate::lock;
use crate::workers::cgroup::Cgroup;
use crate::workers::family::Family;
use crate::workers::tree::Tree;
use crate::workers::worker::Worker;

const FORMAT: u64 = 1;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Record {
    Session {
        session: pb::Session,
        /// A detached session has none.
        owner: Option<Identity>,
    },
    /// With its memfd.
    Handle { handle: pb::Handle },
    /// With the keeper's channel, the worker's channel and, for Python, the activity page.
    Learner { learner: Box<pb::Learner>, shares_name: bool, worker: WorkerRecord },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerRecord {
    keeper: Identity,
    worker: Identity,
    cgroup: Option<PathBuf>,
    meters: BTreeMap<String, Meter>,
    inherited: u64,
}

impl Record {
    pub fn encode(&self) -> serde_json::Value {
        let mut value = serde_json::to_value(self).unwrap_or_default();
        value["format"] = FORMAT.into();
        value
    }

    pub fn decode(value: serde_json::Value) -> Result<Self, String> {
        match value["format"].as_u64() {
            Some(FORMAT) => serde_json::from_value(value).map_err(|error| error.to_string()),
            _ => Err(format!("its format is {}, and this release reads {FORMAT}", value["format"])),
        }
    }
}

impl WorkerRecord {
    pub fn of(worker: &Worker) -> Self {
        Self {
            keeper: worker.tree.keeper.process.identity(),
            worker: worker.tree.worker.identity(),
            cgroup: worker.tree.cgroup.as_ref().map(|cgroup| cgroup.0.clone()),
            meters: lock(&worker.meters).clone(),
            inherited: worker.inherited,
        }
    }

    pub fn revive(self, fds: Vec<OwnedFd>, family: &Family) -> io::Result<Worker> {
        let mut fds = fds.into_iter();
        let mut channel = || AsyncChannel::new(fds.next().ok_or(io::ErrorKind::InvalidData)?);
        let tree = Tree {
            to_keeper: channel()?,
            to_worker: channel()?,
            keeper: family.claim(Process::reopen(self.keeper)),
            worker: Process::reopen(self.worker),
            cgroup: self.cgroup.map(Cgroup),
            reports: Mutex::default(),
        };
        let (activity, meters) = (fds.next().map(Into::into), Mutex::new(self.meters));
        Ok(Worker { tree, activity, meters, inherited: self.inherited, began: Instant::now() })
    }
}

impl Kept for Worker {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        let channels = [self.tree.to_keeper.as_fd(), self.tree.to_worker.as_fd()];
        channels.into_iter().chain(self.activity.as_ref().map(AsFd::as_fd)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_released_format_opens_whole() {
        let samples: Vec<serde_json::Value> =
            serde_json::from_str(include_str!("../tests/records/1.json")).unwrap();
        for sample in samples {
            assert_holds(&Record::decode(sample.clone()).unwrap().encode(), &sample);
        }
    }

    /// Later releases may add fields, but must keep every one that was stored.
    fn assert_holds(now: &serde_json::Value, stored: &serde_json::Value) {
        match stored.as_object() {
            Some(fields) => fields.iter().for_each(|(name, value)| assert_holds(&now[name], value)),
            None => assert_eq!(now, stored),
        }
    }

    #[test]
    fn a_later_format_is_refused_by_name() {
        let error = Record::decode(serde_json::json!({"format": 99})).unwrap_err();
        assert_eq!(error, "its format is 99, and this release reads 1");
    }
}
