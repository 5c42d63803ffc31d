//! Chooses the idle learners to park: after a timeout, or sooner if a request needs their memory.

use std::time::Duration;

use gpud_proto::units::format_duration;
use gpud_proto::v1 as pb;

use super::claims::{Claims, Scope};
use super::learner::{Learner, State};
use super::queue::Obstacle;
use super::{Effect, Ledger};

impl Ledger {
    pub(super) fn park_idle(&mut self, waiting: &[(String, Obstacle)]) {
        if let Some(timeout) = self.policy.idle_timeout {
            let due = self.live.values().filter(|learner| self.is_idle(learner, timeout));
            for id in due.map(|learner| learner.info.id.clone()).collect::<Vec<_>>() {
                self.park_for_idleness(&id, timeout, "");
            }
        }
        let Some(timeout) = self.policy.idle_timeout_when_wanted else { return };
        let mut claims = Claims::default();
        for (id, obstacle) in waiting {
            let waiter = &self.live[id];
            let mut helpful = self.in_the_way(waiter, obstacle, timeout, &claims);
            let helpful_exists = !helpful.is_empty();
            // One at a time, the longest idle first, so that no more go than need to.
            helpful.sort_by_key(|learner| self.measured.idle.get(&learner.info.id));
            if let Some(first) = helpful.last().filter(|_| !helpful.iter().any(|l| l.is_leaving()))
            {
                let why = format!(", because {} was waiting for its memory", waiter.terms.user);
                self.park_for_idleness(&first.info.id.clone(), timeout, &why);
            }
            if let Obstacle::Memory(devices, scope) = obstacle {
                // While learners are being parked for one request, none are for the next.
                claims.add(devices, if helpful_exists { &Scope::Everyone } else { scope });
            }
        }
    }

    fn is_idle(&self, learner: &Learner, timeout: Duration) -> bool {
        let idle = self.measured.idle.get(&learner.info.id);
        matches!(learner.state, State::Ready)
            && learner.terms.can_park
            && learner.demand.is_none()
            && idle.is_some_and(|idle| *idle >= timeout)
    }

    /// The idle or ending learners whose memory would let this request in. Empty if even that would
    /// not be enough.
    fn in_the_way<'a>(
        &'a self,
        waiter: &'a Learner,
        obstacle: &Obstacle,
        timeout: Duration,
        claims: &Claims,
    ) -> Vec<&'a Learner> {
        let can_go = |learner: &Learner| learner.is_leaving() || self.is_idle(learner, timeout);
        let terms = waiter.asking();
        match obstacle {
            Obstacle::Namesake | Obstacle::Drain(_) => Vec::new(),
            Obstacle::Quota { .. } => {
                let own = self.of_user(waiter.info.uid);
                own.filter(|learner| can_go(learner) && self.gpu_bytes(learner) > 0).collect()
            }
            Obstacle::Memory(..) => {
                let (count, devices) = terms.want.among();
                let mut devices: Vec<_> = devices.iter().map(|device| device.id.as_str()).collect();
                devices.retain(|id| {
                    claims.against(waiter, id).is_none()
                        && self.fits(terms, id, self.availability(id, can_go).as_ref())
                });
                if devices.len() < count {
                    return Vec::new();
                }
                // Take the devices that fit already, then the least crowded. Only the latter need
                // anyone parked.
                devices.sort_by_cached_key(|id| {
                    let fits = self.fits(terms, id, self.availability(id, |_| false).as_ref());
                    (!fits, self.holders(id).filter(|holder| !holder.is_leaving()).count())
                });
                devices.truncate(count);
                devices
                    .retain(|id| !self.fits(terms, id, self.availability(id, |_| false).as_ref()));
                let holders = devices.into_iter().flat_map(|id| self.holders(id));
                holders.filter(|holder| can_go(holder)).collect()
            }
        }
    }

    /// Parks a learner on the idle timer's conditions: not if it is in a call, or would lose anything.
    pub(super) fn park_if_idle(&mut self, id: &str, message: &str) {
        if self.live.get(id).is_some_and(|learner| {
            learner.terms.can_park && matches!(learner.state, State::Ready | State::Busy)
        }) {
            let (time, message) = (self.measured.time, message.into());
            self.enter(id, State::Saving(pb::Parking { time, message, ..Default::default() }));
            self.effects.push(Effect::Save(id.into(), Some(Duration::ZERO)));
        }
    }

    fn park_for_idleness(&mut self, id: &str, timeout: Duration, why: &str) {
        // It is not tried again before a new measurement says that it is still idle.
        let idle = self.measured.idle.remove(id).unwrap_or(timeout);
        let message = format!("it was parked after {} idle{why}", format_duration(idle));
        let time = self.measured.time;
        self.enter(id, State::Saving(pb::Parking { time, message, ..Default::default() }));
        self.effects.push(Effect::Save(id.into(), Some(timeout)));
    }
}
