//! The record of one kept learner or handle on disk: a line with the format and a checksum, then JSON.
//!
//! A change that an older record cannot be read under needs a new [`FORMAT`] and a migration here;
//! `tests/kept/` holds a sample of every released format.

use std::sync::LazyLock;

use gpud_proto::v1 as pb;
use gpud_wire::Identity;
use serde::{Deserialize, Serialize};

use crate::store::records::Plan;

const MAGIC: &str = "gpud-kept";
const FORMAT: u64 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry<S = Subject> {
    pub subject: S,
    /// The boot of the machine in which it was written.
    pub boot: String,
    pub content: Option<Content>,
    /// Why its newest bytes are not here, if a write has failed.
    pub trouble: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Subject {
    Learner {
        learner: Box<pb::Learner>,
        plan: Box<Plan>,
        /// Its worker's keeper, which outlives a daemon and a holder that die together.
        keeper: Option<Identity>,
        /// Why it could not be parked as the machine shut down.
        left_running: Option<String>,
    },
    Handle {
        handle: pb::Handle,
    },
    /// A learner or handle that did not come back, and is listed for a while.
    Lost {
        lost: pb::Lost,
        /// A keeper that was still running at the time.
        keeper: Option<Identity>,
    },
}

/// Describes the file that has a snapshot or a handle's bytes, and nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Content {
    /// Which of two names it has. New bytes take the other, so the old stay whole meanwhile.
    pub side: bool,
    pub length: u64,
    pub crc32: u32,
    /// When the snapshot was taken or the handle stored, in seconds since the Unix epoch.
    pub time: f64,
}

impl Subject {
    pub fn id(&self) -> &str {
        match self {
            Self::Learner { learner, .. } => &learner.id,
            Self::Handle { handle } => &handle.id,
            Self::Lost { lost, .. } => &lost.id,
        }
    }

    pub fn uid(&self) -> u32 {
        match self {
            Self::Learner { learner, .. } => learner.uid,
            Self::Handle { handle } => handle.uid,
            Self::Lost { lost, .. } => lost.uid,
        }
    }
}

/// Differs after each boot of the machine.
pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> =
        LazyLock::new(|| procfs::sys::kernel::random::boot_id().unwrap_or_default());
    ID.trim()
}

impl<S: Serialize> Entry<S> {
    pub fn encode(&self) -> String {
        let json = serde_json::to_string(self).unwrap_or_default() + "\n";
        format!("{MAGIC} {FORMAT} {:08x}\n{json}", crc32fast::hash(json.as_bytes()))
    }
}

impl Entry {
    /// An error quotes nothing of the record, since every user may be shown it.
    pub fn decode(stored: &[u8]) -> Result<Self, String> {
        let damaged = || "it is damaged".to_owned();
        let end = stored.iter().position(|&byte| byte == b'\n').ok_or_else(damaged)?;
        let (head, json) = (String::from_utf8_lossy(&stored[..end]), &stored[end + 1..]);
        let mut words = head.split(' ');
        let format = words.next().filter(|word| *word == MAGIC).and(words.next());
        match format.and_then(|word| word.parse::<u64>().ok()).ok_or_else(damaged)? {
            FORMAT => {}
            other => {
                return Err(format!("its format is {other}, and this release reads {FORMAT}"));
            }
        }
        if !words.eq([format!("{:08x}", crc32fast::hash(json))]) {
            return Err(damaged());
        }
        serde_json::from_slice(json).map_err(|_| "it was written by a newer release".into())
    }
}
