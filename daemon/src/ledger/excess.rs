//! Finds the learners that must be ended for passing their limit or their owner's quota.

use std::collections::{BTreeMap, BTreeSet};

use gpud_proto::units::format_bytes;
use gpud_proto::{CPU, v1 as pb};

use super::Ledger;
use super::learner::Learner;
use crate::config::policy::Policy;

/// A CUDA context grows by some hundreds of MiB when cuBLAS or cuDNN first loads, and the worker
/// takes a moment to notice and give back as much of torch's cache. If tensors fill that, it can
/// give nothing back, and its next allocation fails instead. It may then stay, at no one's cost.
const GROWTH_BYTES: u64 = 512 << 20;
const BRIEF_SECONDS: f64 = 5.0;

impl Ledger {
    /// After each measurement, notes since when each learner has been over its limit on a GPU.
    /// Those that may stay over it are left out.
    pub(super) fn time_excesses(&mut self) {
        let mut over_since = BTreeMap::new();
        for learner in self.live.values() {
            for grant in learner.info.devices.iter().filter(|grant| grant.id != CPU) {
                if grant.limit_bytes.is_some_and(|limit| self.used(learner, &grant.id) > limit)
                    && !self.may_stay_over(learner, &grant.id)
                {
                    let key = (learner.info.id.clone(), grant.id.clone());
                    let since = self.over_since.get(&key).copied().unwrap_or(self.measured.time);
                    over_since.insert(key, since);
                }
            }
        }
        self.over_since = over_since;
    }

    fn may_stay_over(&self, learner: &Learner, device: &str) -> bool {
        self.measured.capped.contains(&learner.info.id)
            && self
                .availability(device, |_| false)
                .is_some_and(|available| available.keeps_promises)
    }

    fn is_excused(&self, learner: &Learner, device: &str, excess: u64) -> bool {
        let since = self.over_since.get(&(learner.info.id.clone(), device.to_owned()));
        // If the clock is set back, that must not lengthen it without bound.
        let is_recent = |since: &f64| (self.measured.time - since).abs() < BRIEF_SECONDS;
        device != CPU && excess <= GROWTH_BYTES && since.is_none_or(is_recent)
    }

    pub(super) fn note_new_quotas(&mut self, new: &Policy) {
        let is_changed =
            |&uid: &u32| new.quota_of(uid).device_memory != self.policy.quota_of(uid).device_memory;
        let users = self.live.values().map(|learner| learner.info.uid);
        self.under_new_quota.extend(users.filter(is_changed));
    }

    pub(super) fn forget_quotas_that_are_met(&mut self) {
        let mut users = std::mem::take(&mut self.under_new_quota);
        users.retain(|&uid| {
            let own = || self.of_user(uid).filter(|each| each.is_running());
            // After a restart, the figures of adopted learners take a moment to arrive.
            let is_unknown = own().any(|each| {
                let mut gpus = each.info.devices.iter().filter(|grant| grant.id != CPU);
                gpus.any(|grant| self.last_seen(each, &grant.id).is_none())
            });
            let held: u64 = own().map(|learner| self.gpu_bytes(learner)).sum();
            is_unknown || self.gpu_quota(uid).is_none_or(|quota| held > quota)
        });
        self.under_new_quota = users;
    }

    /// Those of a user's learners to end, when together they are over the quota.
    fn over_quota<'a>(&self, uid: u32, mut own: Vec<&'a Learner>, quota: u64) -> Vec<&'a Learner> {
        // A learner that has a reservation is entitled to it, so only one without can be ended.
        let is_unbounded = |learner: &&Learner| {
            !learner.terms.exclusive
                && learner.info.devices.iter().all(|grant| grant.limit_bytes.is_none())
                && self.gpu_bytes(learner) > 0
        };
        if !self.under_new_quota.contains(&uid) {
            // One has grown, and that is most likely the largest.
            let largest = own.into_iter().filter(is_unbounded).max_by_key(|l| self.gpu_bytes(l));
            return largest.into_iter().collect();
        }
        // None is at fault, so the oldest, which have the most to lose, get the room that there is.
        own.sort_by_key(|learner| learner.arrival);
        let bounded = own.iter().filter(|learner| !is_unbounded(learner));
        let mut kept: u64 = bounded.map(|learner| self.gpu_bytes(learner)).sum();
        own.retain(is_unbounded);
        own.retain(|learner| {
            let is_over = kept + self.gpu_bytes(learner) > quota;
            kept += if is_over { 0 } else { self.gpu_bytes(learner) };
            is_over
        });
        own.reverse();
        own
    }

    /// The learners that hold more than they may, each with its end.
    pub(super) fn offenders(&self) -> Vec<(String, pb::End)> {
        let end = |message, used, limit| pb::End {
            used_bytes: Some(used),
            limit_bytes: Some(limit),
            ..pb::End::new(pb::Cause::MemoryLimit, message)
        };
        let running = || self.live.values().filter(|learner| learner.is_running());
        let over_limit = running().filter_map(|learner| {
            learner.info.devices.iter().find_map(|grant| {
                let used = self.used(learner, &grant.id);
                let limit = grant.limit_bytes.filter(|&limit| {
                    used > limit && !self.is_excused(learner, &grant.id, used - limit)
                })?;
                let [held, most] = [used, limit].map(format_bytes);
                let message = format!("it held {held} on {}, and its limit is {most}", grant.name);
                Some((learner.info.id.clone(), end(message, used, limit)))
            })
        });
        let mut offenders: Vec<_> = over_limit.collect();
        let users: BTreeSet<_> = running().map(|each| each.info.uid).collect();
        for (uid, quota) in users.into_iter().filter_map(|uid| Some((uid, self.gpu_quota(uid)?))) {
            let is_innocent = |each: &&Learner| offenders.iter().all(|(id, _)| *id != each.info.id);
            let own: Vec<_> =
                self.of_user(uid).filter(|each| each.is_running()).filter(is_innocent).collect();
            let held: u64 = own.iter().map(|learner| self.gpu_bytes(learner)).sum();
            if held <= quota {
                continue;
            }
            for learner in self.over_quota(uid, own, quota) {
                let [all, most] = [held, quota].map(format_bytes);
                let message = format!(
                    "its owner's learners held {all} of GPU memory, and the quota is {most}"
                );
                offenders.push((learner.info.id.clone(), end(message, held, quota)));
            }
        }
        offenders
    }
}
