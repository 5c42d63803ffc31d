//! Tracks the devices that waiting requests keep for themselves, and from whom they keep them.

use std::collections::{BTreeMap, BTreeSet};

use gpud_proto::v1 as pb;

use super::learner::Learner;

/// Whom a claim keeps off a device, from the most to the fewest.
///
/// A request that waits for its owner's own learner may wait for ever, since the owner may be
/// waiting for the request. So it holds up only the owner's later requests.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Everyone,
    User(u32),
    Session(String),
    NoOne,
}

impl Scope {
    pub fn includes(&self, learner: &Learner) -> bool {
        match self {
            Self::Everyone => true,
            Self::User(uid) => learner.info.uid == *uid,
            Self::Session(id) => learner.info.session == *id,
            Self::NoOne => false,
        }
    }
}

#[derive(Default)]
pub struct Claims(BTreeMap<String, BTreeSet<Scope>>);

impl Claims {
    pub fn add(&mut self, devices: &[pb::Assignment], scope: &Scope) {
        for device in devices {
            self.0.entry(device.id.clone()).or_default().insert(scope.clone());
        }
    }

    /// The narrowest of the claims that keep this learner off a device, if any does.
    pub fn against(&self, learner: &Learner, device: &str) -> Option<&Scope> {
        self.0.get(device)?.iter().rfind(|scope| scope.includes(learner))
    }
}
