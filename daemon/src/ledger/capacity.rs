//! Works out how much of each device is free to grant, and checks requests against quotas.
//!
//! Assumed: a CUDA context takes several hundred MiB outside torch's allocator, as PyTorch's issue
//! 107667 reports. Admission allows for that, and so does a worker's cap until it has measured it.

use gpud_proto::units::{Size, format_bytes};
use gpud_proto::{CPU, Fault, Reason, v1 as pb};

use super::learner::Learner;
use super::{Ledger, Space, Terms};

/// The driver counts a few MiB as used on an idle GPU, which must not keep "100%" waiting.
const NOISE: u64 = 32 << 20;
/// A GPU on which others hold no more than this, beside its display, counts as empty.
const EMPTY: u64 = 256 << 20;
/// A learner with no reservation still needs room for its CUDA context.
const CONTEXT: u64 = 512 << 20;

/// Limits that no real use reaches, which keep the daemon's memory and descriptors bounded.
pub const MOST_LEARNERS: usize = 2048;
pub const MOST_QUEUED: usize = 1024;
pub const MOST_HANDLES: usize = 16384;
pub const MOST_SESSIONS: usize = 1024;

pub fn not_admitted(message: impl Into<String>, hint: &str) -> Fault {
    Fault::exhausted(Reason::NotAdmitted, message, hint)
}

/// What a device has to offer now, or would have without some of its learners.
pub struct Availability {
    pub capacity: u64,
    /// What can still be granted.
    pub spare: u64,
    pub reserved: u64,
    pub holders: usize,
    pub is_taken: bool,
    /// Memory in use that no learner is known to hold.
    pub unmanaged: u64,
    /// Whether a job that gpud did not start seems to hold some of that.
    pub has_stranger: bool,
    /// Whether every learner could still take all that it has reserved.
    pub keeps_promises: bool,
}

impl Space {
    /// Whether this much memory outside learners is more than an idle machine would use.
    fn is_a_job(&self, outside: u64) -> bool {
        outside > self.display + self.unlisted + EMPTY
    }
}

impl Ledger {
    pub(super) fn last_seen(&self, learner: &Learner, device: &str) -> Option<u64> {
        self.measured.used.get(&(learner.info.id.clone(), device.to_owned())).copied()
    }

    /// What a running learner holds. One that is ending counts as 0, since its last figure may be
    /// stale.
    pub(super) fn used(&self, learner: &Learner, device: &str) -> u64 {
        self.last_seen(learner, device).filter(|_| learner.is_running()).unwrap_or(0)
    }

    pub(super) fn capacity(&self, device: &str) -> Option<u64> {
        self.capacities.get(device).copied()
    }

    /// The learners that have this device, including ended ones whose memory has not come back.
    pub(super) fn holders<'a>(&'a self, device: &'a str) -> impl Iterator<Item = &'a Learner> {
        self.live.values().chain(&self.not_freed).filter(move |each| each.grant(device).is_some())
    }

    pub fn reserved(&self, device: &str) -> u64 {
        self.holders(device).filter_map(|holder| holder.grant(device)?.limit_bytes).sum()
    }

    /// What learners that have no worker still hold on a device.
    pub fn unreclaimed(&self, device: &str) -> u64 {
        let receipts = self.not_freed.iter().flat_map(|each| &each.info.receipt);
        let lines = receipts.flat_map(|receipt| &receipt.devices);
        let owed =
            lines.filter(|line| line.id == device && line.outcome() == pb::Outcome::NotFreed);
        owed.filter_map(|line| line.residual_bytes).sum()
    }

    pub(super) fn availability(
        &self,
        device: &str,
        gone: impl Fn(&Learner) -> bool,
    ) -> Option<Availability> {
        let space = self.measured.devices.get(device)?;
        let (mut free, mut promised, mut managed) = (space.free, 0, 0);
        let (mut reserved, mut holders, mut is_taken) = (0, 0, false);
        let (mut unmeasured, mut is_vacated) = (0, false);
        for holder in self.holders(device) {
            let (used, seen) = (self.used(holder, device), self.last_seen(holder, device));
            if gone(holder) {
                // Where the driver does not say whose memory is whose, any of it may be theirs.
                let held = seen.unwrap_or(if device == CPU { 0 } else { space.capacity });
                (free, managed) = (free + held, managed + held);
                is_vacated |= held > 0;
                continue;
            }
            managed += seen.unwrap_or(0);
            let limit = holder.grant(device).and_then(|grant| grant.limit_bytes).unwrap_or(0);
            promised += limit.saturating_sub(used);
            unmeasured += if seen.is_none() { limit } else { 0 };
            (reserved, holders) = (reserved + limit, holders + 1);
            is_taken |= holder.terms.exclusive;
        }
        let taken = self.split(device).taken.min(unmeasured);
        let (capacity, promised, managed) = (space.capacity, promised - taken, managed + taken);
        let spare = (free + NOISE).saturating_sub(promised).min(capacity.saturating_sub(reserved));
        let unmanaged = capacity.saturating_sub(space.free).saturating_sub(managed);
        let has_stranger = device != CPU && space.is_a_job(unmanaged);
        if let Some(&is_occupied) = self.measured.single_process.get(device) {
            // The driver may list a learner's process under a pid that we do not recognise.
            is_taken |= holders > 0 || has_stranger || (is_occupied && !is_vacated);
        }
        let keeps_promises = free + NOISE >= promised;
        Some(Availability {
            capacity,
            spare,
            reserved,
            holders,
            is_taken,
            unmanaged,
            has_stranger,
            keeps_promises,
        })
    }

    /// What "100%" of a device is: all but the memory that would stay in use on it when idle.
    pub fn whole(&self, device: &str) -> u64 {
        let outside = self.split(device).outside;
        let staying = |space: &Space| if space.is_a_job(outside) { space.display } else { outside };
        let staying = self.measured.devices.get(device).map_or(0, staying);
        self.capacity(device).unwrap_or(0).saturating_sub(staying)
    }

    /// The reservation that these terms come to on a device.
    pub(super) fn limit(&self, terms: &Terms, device: &str) -> Option<u64> {
        let default = self.policy.default_memory.filter(|_| device != CPU && !terms.exclusive);
        Some(terms.memory.or(default)?.of(self.whole(device)))
    }

    pub(super) fn fits(
        &self,
        terms: &Terms,
        device: &str,
        available: Option<&Availability>,
    ) -> bool {
        let limit = self.limit(terms, device);
        // A device that reports no memory takes only learners that reserve nothing.
        let Some(available) = available else {
            let single = self.measured.single_process.get(device);
            let is_taken = single == Some(&true)
                || self.holders(device).any(|holder| holder.terms.exclusive || single.is_some());
            let works = self.measured.unmetered.contains(device);
            return works && limit.is_none() && !terms.exclusive && !is_taken;
        };
        let is_empty = available.holders == 0 && !available.has_stranger;
        let is_guarded = device != CPU && (self.policy.system || available.reserved > 0);
        let least = limit.unwrap_or(if is_guarded { CONTEXT } else { 0 });
        !available.is_taken && (is_empty || !terms.exclusive) && available.spare >= least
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
        let gpus = learner.info.devices.iter().filter(|grant| grant.id != CPU);
        gpus.map(|grant| {
            let charge = self.charge(&learner.terms, &grant.id, grant.limit_bytes);
            // A brief excess over a limit must not end another of its owner's learners.
            charge.max(self.used(learner, &grant.id).min(grant.limit_bytes.unwrap_or(u64::MAX)))
        })
        .sum()
    }

    pub(super) fn of_user(&self, uid: u32) -> impl Iterator<Item = &Learner> {
        self.live.values().filter(move |learner| learner.info.uid == uid)
    }

    /// What counts against a user's quota of GPU memory.
    pub(super) fn held_by(&self, uid: u32) -> u64 {
        let not_freed = self.not_freed.iter().filter(|each| each.info.uid == uid);
        self.of_user(uid).chain(not_freed).map(|each| self.gpu_bytes(each)).sum()
    }

    pub(super) fn gpu_quota(&self, uid: u32) -> Option<u64> {
        let gpus = self.capacities.iter().filter(|(id, _)| *id != CPU);
        let known = gpus.clone().count();
        let total = gpus.map(|(_, capacity)| capacity).sum();
        // A percentage applies only once every GPU's size is known. Before that it would be too
        // small, and could end a learner wrongly.
        let is_known =
            |size: &Size| matches!(size, Size::Bytes(_)) || known >= self.measured.gpus.max(1);
        self.policy.quota_of(uid).device_memory.filter(is_known).map(|size| size.of(total))
    }

    /// Refuses a new request that could not be admitted while the desktop runs. One that is in the
    /// queue already stays there if a display grows, since that may pass.
    pub(super) fn check_request(&self, terms: &Terms, uid: u32) -> Result<(), Fault> {
        self.check_possible(terms, uid)?;
        let (count, devices) = terms.want.among();
        let too_small = |device: &pb::Assignment| {
            let space = self.measured.devices.get(&device.id)?;
            let (limit, rest) =
                (self.limit(terms, &device.id)?, space.capacity.saturating_sub(space.display));
            (limit > rest + NOISE).then(|| (rest, limit, device.name.clone()))
        };
        let small: Vec<_> = devices.iter().filter_map(too_small).collect();
        let Some((rest, limit, name)) = small.iter().max() else { return Ok(()) };
        if devices.len() - small.len() >= count {
            return Ok(());
        }
        let [limit, rest] = [*limit, *rest].map(format_bytes);
        let message = format!("{limit} cannot fit: {name} has {rest} beside its display");
        Err(not_admitted(message, "ask for less memory, or for \"100%\", which is all of that"))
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
            return Err(not_admitted(message, "ask for neither `memory` nor `exclusive`"));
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
            return Err(not_admitted(
                message,
                "ask for less memory; it is counted for each device",
            ));
        }
        let charge = |d: &&pb::Assignment| self.charge(terms, &d.id, self.limit(terms, &d.id));
        let mut charges: Vec<_> = possible.iter().map(charge).collect();
        charges.sort_unstable();
        let least: u64 = charges.iter().take(count).sum();
        let is_over = |quota: &u64| least.max(1) > *quota && !terms.want.is_cpu();
        match self.gpu_quota(uid).filter(is_over) {
            None => Ok(()),
            Some(quota) => Err(not_admitted(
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
    pub(super) fn check_count(&self, uid: u32, replaced: &[String]) -> Result<(), Fault> {
        let stays = |learner: &&Learner| {
            !matches!(learner.state, super::State::Draining(_))
                && !replaced.contains(&learner.info.id)
        };
        let quota = self.policy.quota_of(uid).learners.map_or(MOST_LEARNERS, |n| n as usize);
        let most = quota.min(MOST_LEARNERS);
        if self.of_user(uid).filter(stays).count() >= most {
            let message = format!("your quota of learners is {most}, and it is used up");
            return Err(not_admitted(message, "destroy one; `gpud status` lists them"));
        }
        if self.of_user(uid).filter(|each| each.info.wait.is_some()).count() >= MOST_QUEUED {
            let message =
                format!("you have {MOST_QUEUED} requests in the queue, which is the most");
            return Err(not_admitted(message, "run fewer at a time"));
        }
        Ok(())
    }

    /// Refuses a handle of this size if its owner has no room for it.
    pub fn check_handle(&self, uid: u32, nbytes: u64) -> Result<(), Fault> {
        let hint = "release handles or destroy parked learners; `gpud handles` lists them";
        let full = |message| Err(Fault::exhausted(Reason::StorageFull, message, hint));
        let own = || self.handles.values().filter(|handle| handle.uid == uid);
        if self.handles.len() >= MOST_HANDLES && own().count() >= MOST_HANDLES {
            return full(format!("you have {MOST_HANDLES} handles, which is the most"));
        }
        let Some(quota) = self.policy.quota_of(uid).handle_bytes else { return Ok(()) };
        let quota = quota.of(self.capacity(CPU).unwrap_or(0));
        let in_memory = |learner: &&Learner| !learner.info.disk.iter().any(|disk| disk.offloaded);
        let parked = self.of_user(uid).filter(|learner| learner.has_snapshot).filter(in_memory);
        let snapshots = parked.filter_map(|each| Some(each.info.parking.as_ref()?.snapshot_bytes));
        let held = own().map(|handle| handle.nbytes).chain(snapshots).fold(0, u64::saturating_add);
        if held.saturating_add(nbytes) <= quota {
            return Ok(());
        }
        let [nbytes, held, quota] = [nbytes, held, quota].map(format_bytes);
        full(format!(
            "cannot store {nbytes}: your handles and snapshots hold {held}, and your quota is {quota}"
        ))
    }

    /// Describes who else holds memory on a device, the largest first.
    pub fn describe_holders(&self, device: &str, beside: &str) -> Vec<String> {
        let line = |holder: &Learner| {
            let limit = holder.grant(device).and_then(|grant| grant.limit_bytes);
            let bytes = limit.unwrap_or(0).max(self.used(holder, device));
            let amount = match bytes {
                _ if holder.terms.exclusive => " (exclusive)".into(),
                0 => String::new(),
                _ => format!(" ({})", format_bytes(bytes)),
            };
            let note = if holder.info.receipt.is_some() { ", not freed yet" } else { "" };
            (bytes, format!("{}{amount}{note}", holder.title()))
        };
        let mut lines: Vec<_> =
            self.holders(device).filter(|holder| holder.info.id != beside).map(line).collect();
        let unmanaged =
            self.availability(device, |_| false).map_or(0, |available| available.unmanaged);
        let display = self.measured.devices.get(device).map_or(0, |space| space.display);
        let others =
            [("the display", display), ("other processes", unmanaged.saturating_sub(display))];
        for (who, bytes) in others.into_iter().filter(|(_, bytes)| *bytes > EMPTY) {
            lines.push((bytes, format!("{who} ({})", format_bytes(bytes))));
        }
        lines.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
        let more = lines.len().checked_sub(3).filter(|&n| n > 0).map(|n| format!("{n} more"));
        lines.into_iter().take(3).map(|(_, line)| line).chain(more).collect()
    }
}
