//! A learner's entry in the ledger: what it asked for, and its state.

use std::time::Duration;

use gpud_proto::units::Size;
use gpud_proto::{CPU, v1 as pb};
use serde::{Deserialize, Serialize};

/// The devices that a learner may have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Want {
    /// These, in this order.
    Exactly(Vec<pb::Assignment>),
    /// This many of these, whichever have the most room.
    Best(usize, Vec<pb::Assignment>),
}

impl Want {
    pub fn cpu() -> Self {
        Self::Exactly(vec![pb::Assignment { id: CPU.into(), name: CPU.into(), limit_bytes: None }])
    }

    /// How many devices it needs, and the candidates.
    pub fn among(&self) -> (usize, &[pb::Assignment]) {
        match self {
            Self::Exactly(devices) => (devices.len(), devices),
            Self::Best(count, devices) => (*count, devices),
        }
    }

    pub fn is_cpu(&self) -> bool {
        self.among().1.iter().all(|device| device.id == CPU)
    }
}

impl Default for Want {
    fn default() -> Self {
        Self::cpu()
    }
}

/// What a learner asked for. It is admitted on these terms again after each parking.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub want: Want,
    /// Its reservation and limit on each device.
    pub memory: Option<Size>,
    pub exclusive: bool,
    /// How long it may wait for room.
    pub patience: Option<Duration>,
    pub shares_name: bool,
    /// False for a command, which has no state that could be saved.
    pub can_park: bool,
    /// Its owner's name, which those who wait for its memory are shown.
    pub user: String,
    /// Set until it has been built. Until then it replaces no learner.
    #[serde(default)]
    pub builder: Option<Builder>,
    /// The client's name for the request that made it.
    #[serde(default)]
    pub request_id: Option<String>,
    #[serde(default)]
    pub on_demand: bool,
}

impl Terms {
    /// Whether its worker starts with GPUs that are only offered, and demands them later.
    pub fn starts_unclaimed(&self) -> bool {
        self.on_demand && !self.want.is_cpu()
    }
}

/// A running learner's request for its GPUs.
#[derive(Clone, Debug)]
pub struct Demand {
    pub turn: u64,
    pub is_late: bool,
    /// The learner's own, perhaps narrowed to the GPUs that it was offered.
    pub terms: Terms,
}

/// Who is building a learner. It ends if they go before they have done so.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Builder {
    /// This daemon, within the call that creates it.
    Daemon,
    /// The client that has this session.
    Session(String),
}

/// A learner that is finishing its work before it ends.
#[derive(Clone, Debug)]
pub struct Finishing {
    pub end: pb::End,
    /// What it held on `cpu` before its finalisers gave some of that back.
    pub host_bytes: Option<u64>,
}

#[derive(Clone, Debug)]
pub enum State {
    Queued {
        /// Lower turns are served first.
        turn: u64,
        is_late: bool,
    },
    Starting,
    Ready,
    Busy,
    /// Its worker has been asked for a snapshot.
    Saving(pb::Parking),
    /// It has a snapshot, and its worker is being reclaimed.
    Vacating,
    Parked,
    Draining(pb::End),
    Ended(pb::End, pb::Receipt),
}

#[derive(Clone, Debug)]
pub struct Learner {
    /// The fields of its public view that do not follow from `state`.
    pub info: pb::Learner,
    pub terms: Terms,
    /// Its place in the order of arrival.
    pub arrival: u64,
    /// Whether a snapshot is what it would start from.
    pub has_snapshot: bool,
    /// It stays in its state meanwhile, so that its limits still hold.
    pub finishing: Option<Finishing>,
    pub demand: Option<Demand>,
    pub state: State,
}

impl Learner {
    /// Its turn in the queue, if it is there, and whether its time has run out.
    pub fn turn(&self) -> Option<(u64, bool)> {
        match (&self.state, &self.demand) {
            (&State::Queued { turn, is_late }, _) | (_, &Some(Demand { turn, is_late, .. })) => {
                Some((turn, is_late))
            }
            _ => None,
        }
    }

    /// The terms on which it is in the queue.
    pub fn asking(&self) -> &Terms {
        self.demand.as_ref().map_or(&self.terms, |demand| &demand.terms)
    }

    /// Whether its next admission gives it a worker, but no GPU.
    pub fn wants_only_a_worker(&self) -> bool {
        self.terms.starts_unclaimed() && matches!(self.state, State::Queued { .. } | State::Parked)
    }

    /// Whether it has a worker that may go on to use GPUs.
    pub fn can_demand(&self) -> bool {
        self.is_running() || matches!(self.state, State::Starting)
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Ready | State::Busy | State::Saving(_))
    }

    /// Whether it is being parked or destroyed, so that its memory will soon be free.
    pub fn is_leaving(&self) -> bool {
        matches!(self.state, State::Saving(_) | State::Vacating | State::Draining(_))
    }

    /// Whether it keeps its devices until someone parks or ends it.
    pub fn is_staying(&self) -> bool {
        matches!(self.state, State::Starting | State::Ready | State::Busy)
    }

    /// Its grant of this device, if it has one.
    pub fn grant(&self, device: &str) -> Option<&pb::Assignment> {
        self.info.devices.iter().find(|each| each.id == device)
    }

    pub fn title(&self) -> String {
        let name = self.info.name.as_ref().map_or(self.info.id.clone(), |n| format!("{n:?}"));
        format!("{}'s {name}", self.terms.user)
    }

    /// The learner as clients see it.
    pub fn view(&self) -> pb::Learner {
        let (state, end, receipt) = match &self.state {
            State::Queued { .. } => (pb::State::Queued, None, None),
            State::Starting => (pb::State::Starting, None, None),
            State::Ready => (pb::State::Ready, None, None),
            State::Busy => (pb::State::Busy, None, None),
            State::Saving(_) | State::Vacating => (pb::State::Parking, None, None),
            State::Parked => (pb::State::Parked, None, None),
            State::Draining(end) => (pb::State::Draining, Some(end.clone()), None),
            State::Ended(end, receipt) => {
                (pb::State::Ended, Some(end.clone()), Some(receipt.clone()))
            }
        };
        let used_bytes = match self.state {
            State::Queued { .. } | State::Parked => Some(0),
            _ => receipt.as_ref().and_then(|receipt| receipt.residual_bytes),
        };
        let finishing = self.finishing.as_ref().filter(|_| end.is_none()).map(|f| f.end.clone());
        let state = state.into();
        pb::Learner { state, end, receipt, used_bytes, finishing, ..self.info.clone() }
    }

    /// Who brought about its present state, and why.
    pub fn cause(&self) -> (Option<u32>, Option<String>) {
        let parking = match &self.state {
            State::Queued { .. } => {
                return (Some(self.info.uid), self.info.wait.clone().map(|wait| wait.reason));
            }
            State::Draining(end) | State::Ended(end, _) => {
                return (end.by_uid, Some(end.message.clone()));
            }
            State::Saving(parking) => Some(parking),
            State::Vacating | State::Parked => self.info.parking.as_ref(),
            State::Starting | State::Ready | State::Busy => None,
        };
        parking.map_or((None, None), |parking| (parking.by_uid, Some(parking.message.clone())))
    }
}
