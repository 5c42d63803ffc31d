//! The arithmetic of admission: what is granted, what is spare, and what each user holds.

use gpud_proto::units::{Size, format_bytes};
use gpud_proto::{CPU, Code, Fault, v1 as pb};

use super::learner::Learner;
use super::{Ledger, Terms};

/// The driver counts a few MiB as used on an idle GPU, which must not keep "100%" waiting.
const NOISE: u64 = 32 << 20;
/// A GPU on which others hold no more than this, as a display server may, counts as empty.
const EMPTY: u64 = 256 << 20;
/// A learner with no reservation still needs room for its CUDA context.
const CONTEXT: u64 = 512 << 20;

/// Limits that no real use reaches, which keep the daemon's memory and descriptors bounded.
pub const MOST_LEARNERS: usize = 2048;
pub const MOST_QUEUED: usize = 1024;
pub const MOST_HANDLES: usize = 16384;
pub const MOST_SESSIONS: usize = 1024;

pub fn exhausted(message: impl Into<String>, hint: &str) -> Fault {
    Fault::new(Code::ResourceExhausted, message, hint)
}

/// A device as it is, or as it would be without some learners.
pub struct Room {
    pub capacity: u64,
    /// What can still be granted.
    pub spare: u64,
    pub reserved: u64,
    pub holders: usize,
    pub is_taken: bool,
    /// Memory in use that no learner is known to hold.
    pub unmanaged: u64,
}

impl Ledger {
    fn last_seen(&self, learner: &Learner, device: &str) -> Option<u64> {
        self.measured.used.get(&(learner.facts.id.clone(), device.to_owned())).copied()
    }

    /// One that is ending may have given its memory back already.
    fn used(&self, learner: &Learner, device: &str) -> u64 {
        self.last_seen(learner, device).filter(|_| learner.is_running()).unwrap_or(0)
    }

    pub(super) fn capacity(&self, device: &str) -> Option<u64> {
        self.capacities.get(device).copied()
    }

    /// Those with a grant of this device. A debtor keeps its grant until its memory is back.
    pub(super) fn holders<'a>(&'a self, device: &'a str) -> impl Iterator<Item = &'a Learner> {
        self.live.values().chain(&self.debtors).filter(move |each| each.grant(device).is_some())
    }

    pub fn reserved(&self, device: &str) -> u64 {
        self.holders(device).filter_map(|holder| holder.grant(device)?.limit_bytes).sum()
    }

    /// What learners that have no worker still hold on a device.
    pub fn unreclaimed(&self, device: &str) -> u64 {
        let receipts = self.debtors.iter().flat_map(|debtor| &debtor.facts.receipt);
        let lines = receipts.flat_map(|receipt| &receipt.devices);
        let owed =
            lines.filter(|line| line.id == device && line.outcome() == pb::Outcome::NotFreed);
        owed.filter_map(|line| line.residual_bytes).sum()
    }

    pub(super) fn room(&self, device: &str, gone: impl Fn(&Learner) -> bool) -> Option<Room> {
        let space = self.measured.devices.get(device)?;
        let (mut free, mut promised, mut managed) = (space.free, 0, 0);
        let (mut reserved, mut holders, mut is_taken) = (0, 0, false);
        for holder in self.holders(device) {
            let (used, seen) = (self.used(holder, device), self.last_seen(holder, device));
            if gone(holder) {
                // Where the driver does not say whose memory is whose, any of it may be theirs.
                let held = seen.unwrap_or(if device == CPU { 0 } else { space.capacity });
                (free, managed) = (free + held, managed + held);
                continue;
            }
            managed += seen.unwrap_or(0);
            let limit = holder.grant(device).and_then(|grant| grant.limit_bytes).unwrap_or(0);
            promised += limit.saturating_sub(used);
            (reserved, holders) = (reserved + limit, holders + 1);
            is_taken |= holder.terms.exclusive;
        }
        let capacity = space.capacity;
        let spare = (free + NOISE).saturating_sub(promised).min(capacity.saturating_sub(reserved));
        let unmanaged = capacity.saturating_sub(space.free).saturating_sub(managed);
        Some(Room { capacity, spare, reserved, holders, is_taken, unmanaged })
    }

    /// The reservation that these terms come to on a device.
    pub(super) fn limit(&self, terms: &Terms, device: &str) -> Option<u64> {
        let default = self.policy.default_memory.filter(|_| device != CPU && !terms.exclusive);
        Some(terms.memory.or(default)?.of(self.capacity(device).unwrap_or(0)))
    }

    pub(super) fn fits(&self, terms: &Terms, device: &str, room: Option<&Room>) -> bool {
        let limit = self.limit(terms, device);
        // A device with no figures takes only those who ask for no promise.
        let Some(room) = room else {
            let is_taken = self.holders(device).any(|holder| holder.terms.exclusive);
            let works = self.measured.unmetered.contains(device);
            return works && limit.is_none() && !terms.exclusive && !is_taken;
        };
        let is_empty = room.holders == 0 && (device == CPU || room.unmanaged <= EMPTY);
        let is_guarded = device != CPU && (self.policy.system || room.reserved > 0);
        let least = limit.unwrap_or(if is_guarded { CONTEXT } else { 0 });
        !room.is_taken && (is_empty || !terms.exclusive) && room.spare >= least
    }

    /// Whether it would fit if the device were empty.
    pub(super) fn could_fit(&self, terms: &Terms, device: &str) -> bool {
        let limit = self.limit(terms, device).unwrap_or(0);
        self.capacity(device).is_none_or(|capacity| limit <= capacity)
    }

    /// What a grant counts for against a quota.
    pub(super) fn charge(&self, terms: &Terms, device: &str, limit: Option<u64>) -> u64 {
        match device {
            CPU => 0,
            _ if terms.exclusive => self.capacity(device).unwrap_or(0),
            _ => limit.unwrap_or(0),
        }
    }

    pub(super) fn gpu_bytes(&self, learner: &Learner) -> u64 {
        let gpus = learner.facts.devices.iter().filter(|grant| grant.id != CPU);
        gpus.map(|grant| {
            let charge = self.charge(&learner.terms, &grant.id, grant.limit_bytes);
            charge.max(self.used(learner, &grant.id))
        })
        .sum()
    }

    pub(super) fn of_user(&self, uid: u32) -> impl Iterator<Item = &Learner> {
        self.live.values().filter(move |learner| learner.facts.uid == uid)
    }

    pub(super) fn gpu_quota(&self, uid: u32) -> Option<u64> {
        let gpus = self.capacities.iter().filter(|(id, _)| *id != CPU);
        let known = gpus.clone().count();
        let total = gpus.map(|(_, capacity)| capacity).sum();
        // A share of only some of the GPUs must not end anyone's learner.
        let is_known =
            |size: &Size| matches!(size, Size::Bytes(_)) || known >= self.measured.gpus.max(1);
        self.policy.quota_of(uid).device_memory.filter(is_known).map(|size| size.of(total))
    }

    /// Refuses what no amount of waiting would admit.
    pub(super) fn check_possible(&self, terms: &Terms, uid: u32) -> Result<(), Fault> {
        let (count, devices) = terms.want.among();
        let has_gpus = self.capacities.keys().any(|id| id != CPU);
        if terms.exclusive && terms.want.is_cpu() && self.policy.system && has_gpus {
            let message = "`cpu` cannot be had exclusively on a shared GPU server";
            return Err(Fault::invalid(message, "reserve host memory with `memory` instead"));
        }
        let needs_figures = |device: &pb::Assignment| {
            self.measured.unmetered.contains(&device.id)
                && (terms.exclusive || self.limit(terms, &device.id).is_some())
        };
        if devices.iter().filter(|device| !needs_figures(device)).count() < count {
            let message = "the driver gives no memory figures here, so nothing can be reserved";
            return Err(exhausted(message, "ask for neither `memory` nor `exclusive`"));
        }
        let (possible, small): (Vec<_>, Vec<_>) =
            devices.iter().partition(|device| self.could_fit(terms, &device.id));
        let largest = small.iter().max_by_key(|device| self.capacity(&device.id));
        if let Some(device) = largest.filter(|_| possible.len() < count) {
            let message = format!(
                "{} can never fit: {} has {}",
                format_bytes(self.limit(terms, &device.id).unwrap_or(0)),
                device.name,
                format_bytes(self.capacity(&device.id).unwrap_or(0)),
            );
            return Err(exhausted(message, "ask for less memory; it is counted for each device"));
        }
        let charge = |d: &&pb::Assignment| self.charge(terms, &d.id, self.limit(terms, &d.id));
        let mut charges: Vec<_> = possible.iter().map(charge).collect();
        charges.sort_unstable();
        let least: u64 = charges.iter().take(count).sum();
        let is_over = |quota: &u64| least.max(1) > *quota && !terms.want.is_cpu();
        match self.gpu_quota(uid).filter(is_over) {
            None => Ok(()),
            Some(quota) => Err(exhausted(
                format!(
                    "this takes {} of GPU memory, and your quota is {}",
                    if least > 0 { format_bytes(least) } else { "some".into() },
                    format_bytes(quota)
                ),
                "ask for less, or ask the administrator for a larger quota",
            )),
        }
    }

    /// Refuses a learner that would be one too many. Those that it replaces do not count.
    pub(super) fn check_count(&self, new: &Learner) -> Result<(), Fault> {
        let (uid, replaced) = (new.facts.uid, self.namesakes(new));
        let stays = |learner: &&Learner| {
            !matches!(learner.state, super::State::Draining(_))
                && !replaced.contains(&learner.facts.id)
        };
        let quota = self.policy.quota_of(uid).learners.map_or(MOST_LEARNERS, |n| n as usize);
        let most = quota.min(MOST_LEARNERS);
        if self.of_user(uid).filter(stays).count() >= most {
            let message = format!("your quota of learners is {most}, and it is used up");
            return Err(exhausted(message, "destroy one; `gpud status` lists them"));
        }
        if self.of_user(uid).filter(|each| each.facts.wait.is_some()).count() >= MOST_QUEUED {
            let message =
                format!("you have {MOST_QUEUED} requests in the queue, which is the most");
            return Err(exhausted(message, "run fewer at a time"));
        }
        Ok(())
    }

    /// Refuses a handle of this size if its owner has no room for it.
    pub fn check_handle(&self, uid: u32, nbytes: u64) -> Result<(), Fault> {
        let hint = "release handles or destroy parked learners; `gpud handles` lists them";
        let own = || self.handles.values().filter(|handle| handle.uid == uid);
        if self.handles.len() >= MOST_HANDLES && own().count() >= MOST_HANDLES {
            return Err(exhausted(
                format!("you have {MOST_HANDLES} handles, which is the most"),
                hint,
            ));
        }
        let Some(quota) = self.policy.quota_of(uid).handle_bytes else { return Ok(()) };
        let quota = quota.of(self.capacity(CPU).unwrap_or(0));
        let parked = self.of_user(uid).filter(|learner| learner.has_snapshot);
        let snapshots = parked.filter_map(|each| Some(each.facts.parking.as_ref()?.snapshot_bytes));
        let held = own().map(|handle| handle.nbytes).chain(snapshots).fold(0, u64::saturating_add);
        if held.saturating_add(nbytes) <= quota {
            return Ok(());
        }
        let [nbytes, held, quota] = [nbytes, held, quota].map(format_bytes);
        Err(exhausted(
            format!(
                "cannot store {nbytes}: your handles and snapshots hold {held}, and your quota is {quota}"
            ),
            hint,
        ))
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
            learner.facts.devices.iter().find_map(|grant| {
                let used = self.used(learner, &grant.id);
                let limit = grant.limit_bytes.filter(|&limit| used > limit)?;
                let [held, most] = [used, limit].map(format_bytes);
                let message = format!("it held {held} on {}, and its limit is {most}", grant.name);
                Some((learner.facts.id.clone(), end(message, used, limit)))
            })
        });
        let mut offenders: Vec<_> = over_limit.collect();
        let users: std::collections::BTreeSet<_> = running().map(|each| each.facts.uid).collect();
        for (uid, quota) in users.into_iter().filter_map(|uid| Some((uid, self.gpu_quota(uid)?))) {
            let is_innocent =
                |each: &&Learner| offenders.iter().all(|(id, _)| *id != each.facts.id);
            let own = || self.of_user(uid).filter(|each| each.is_running()).filter(is_innocent);
            let held: u64 = own().map(|learner| self.gpu_bytes(learner)).sum();
            // A reservation is a promise, so only a learner that has none can be at fault.
            let is_unbounded = |learner: &&Learner| {
                !learner.terms.exclusive
                    && learner.facts.devices.iter().all(|grant| grant.limit_bytes.is_none())
                    && self.gpu_bytes(learner) > 0
            };
            let largest = own().filter(is_unbounded).max_by_key(|each| self.gpu_bytes(each));
            if let Some(learner) = largest.filter(|_| held > quota) {
                let [all, most] = [held, quota].map(format_bytes);
                let message = format!(
                    "its owner's learners held {all} of GPU memory, and the quota is {most}"
                );
                offenders.push((learner.facts.id.clone(), end(message, held, quota)));
            }
        }
        offenders
    }

    /// Who is on a device beside this learner, the largest first.
    pub fn describe_holders(&self, device: &str, beside: &str) -> Vec<String> {
        let line = |holder: &Learner| {
            let limit = holder.grant(device).and_then(|grant| grant.limit_bytes);
            let bytes = limit.unwrap_or(0).max(self.used(holder, device));
            let amount = match bytes {
                _ if holder.terms.exclusive => " (exclusive)".into(),
                0 => String::new(),
                _ => format!(" ({})", format_bytes(bytes)),
            };
            let note = if holder.facts.receipt.is_some() { ", not freed yet" } else { "" };
            (bytes, format!("{}{amount}{note}", holder.title()))
        };
        let mut lines: Vec<_> =
            self.holders(device).filter(|holder| holder.facts.id != beside).map(line).collect();
        let unmanaged = self.room(device, |_| false).map_or(0, |room| room.unmanaged);
        if unmanaged > EMPTY {
            lines.push((unmanaged, format!("other processes ({})", format_bytes(unmanaged))));
        }
        lines.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
        let more = lines.len().checked_sub(3).filter(|&n| n > 0).map(|n| format!("{n} more"));
        lines.into_iter().take(3).map(|(_, line)| line).chain(more).collect()
    }
}
