//! Admits queued learners in a fair order, and chooses their devices.
//!
//! Users take turns, and each user's requests keep their order. A request that does not fit claims
//! the devices that are nearest to fitting, and nothing behind it gets those, so small requests
//! cannot starve a large one. The other devices stay open. [`Scope`] has the exceptions.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use gpud_proto::units::{format_bytes, format_duration};
use gpud_proto::v1::{self as pb, Cause};

use super::capacity::{Availability, not_admitted};
use super::claims::{Claims, Scope};
use super::learner::{Learner, State};
use super::{Effect, Ledger, Want};

/// Room is compared in steps of this size, so that noise does not decide between idle GPUs.
const PLACEMENT_STEP: u64 = 64 << 20;

/// What keeps a request waiting.
pub enum Obstacle {
    Namesake,
    Drain(String),
    Quota {
        held: u64,
        quota: u64,
    },
    /// Too little memory. These devices are the nearest to having enough, and it claims them.
    Memory(Vec<pb::Assignment>, Scope),
}

/// The state of one pass over the queue.
#[derive(Default)]
struct Pass {
    claims: Claims,
    /// Users who have a request waiting for their quota, which their later ones must not pass.
    at_quota: BTreeSet<u32>,
    /// Worked out once for each device, since a long queue asks about the same few.
    availability: BTreeMap<String, Option<Availability>>,
    /// The same if all learners left but those in a scope.
    emptied: BTreeMap<(String, Scope), Option<Availability>>,
    holders: BTreeMap<String, Vec<String>>,
    /// How many learners each device is offered to.
    offers: BTreeMap<String, usize>,
}

impl Ledger {
    pub(super) fn enqueue(&mut self, id: &str) {
        let (turn, is_late) = self.join_queue(id);
        self.enter(id, State::Queued { turn, is_late });
    }

    /// Gives a learner a turn behind its user's earlier requests, and behind the turn that was
    /// served last. Also returns whether it may not wait at all.
    pub(super) fn join_queue(&mut self, id: &str) -> (u64, bool) {
        let learner = &self.live[id];
        let turns = self.of_user(learner.info.uid).filter_map(|each| Some(each.turn()?.0));
        let turn = turns.fold(self.last_turn, u64::max) + 1;
        let patience = learner.terms.patience.or(self.policy.queue_timeout);
        let is_late = patience.is_some_and(|patience| patience.is_zero());
        self.queue.push(id.into());
        self.effects.extend(patience.map(|patience| Effect::Time(id.into(), patience)));
        (turn, is_late)
    }

    /// Admits all that can be admitted, and returns the rest in order.
    pub(super) fn serve_queue(&mut self) -> Vec<(String, Obstacle)> {
        let turn = |id: &String| {
            self.live.get(id)?.turn().map(|(turn, is_late)| (turn, id.clone(), is_late))
        };
        let mut queue: Vec<_> = self.queue.iter().filter_map(turn).collect();
        queue.sort_by_key(|(turn, ..)| *turn);
        let (mut pass, mut waiting) = (Pass::default(), Vec::new());
        for (turn, id, is_late) in queue {
            let learner = &self.live[&id];
            // A reload may have lowered its quota.
            if let Err(fault) = self.check_possible(learner.asking(), learner.info.uid) {
                self.turn_away(&id, fault.message);
                continue;
            }
            let obstacle = match self.place(learner, &mut pass) {
                Err(obstacle) => obstacle,
                Ok(devices) => {
                    pass = Pass { claims: pass.claims, at_quota: pass.at_quota, ..Pass::default() };
                    self.admit(id, turn, devices);
                    continue;
                }
            };
            if let Some(message) = self.blocked_by_namesake(learner, &obstacle) {
                self.turn_away(&id, message);
                continue;
            }
            let reason = self.explain(learner, &obstacle, &mut pass);
            if let Some(reason) = reason.as_ref().filter(|_| is_late) {
                let patience = learner.terms.patience.or(self.policy.queue_timeout);
                let waited = format_duration(patience.unwrap_or_default());
                self.turn_away(&id, format!("there was no room within {waited}: {reason}"));
                continue;
            }
            match &obstacle {
                Obstacle::Memory(devices, scope) => pass.claims.add(devices, scope),
                Obstacle::Quota { .. } => pass.at_quota.extend([learner.info.uid]),
                _ => {}
            }
            if let Some(reason) = reason {
                waiting.push((id.clone(), obstacle));
                self.set_wait(&id, pb::Wait { position: waiting.len() as u32, reason });
            }
        }
        let live = &self.live;
        self.queue.retain(|id| live.get(id).is_some_and(|learner| learner.turn().is_some()));
        waiting
    }

    fn admit(&mut self, id: String, turn: u64, devices: Vec<pb::Assignment>) {
        let Some(learner) = self.live.get_mut(&id) else { return };
        if learner.wants_only_a_worker() {
            learner.info.offered = devices;
        } else {
            self.last_turn = self.last_turn.max(turn);
            // It holds nothing yet. If that were left unknown, another process's memory could be
            // counted as this learner's.
            let nothing = devices.iter().map(|device| ((id.clone(), device.id.clone()), 0));
            self.measured.used.extend(nothing);
            if learner.demand.is_some() {
                return self.meet_demand(&id, devices);
            }
            learner.info.devices = devices;
        }
        self.enter(&id, State::Starting);
        self.effects.push(Effect::Launch(id));
    }

    /// Whom a request may keep off a device. If it would not fit even once the others' learners had
    /// left, claiming the device would only keep them out.
    fn scope(&self, learner: &Learner, device: &str, pass: &mut Pass) -> Scope {
        let mut fits_beside = |staying: &Scope| {
            let is_gone = |holder: &Learner| !(holder.is_staying() && staying.includes(holder));
            let available = (pass.emptied.entry((device.into(), staying.clone())))
                .or_insert_with(|| self.availability(device, is_gone));
            self.fits(learner.asking(), device, available.as_ref())
        };
        let user = Scope::User(learner.info.uid);
        let session = Scope::Session(learner.info.session.clone());
        if fits_beside(&user) {
            Scope::Everyone
        } else if fits_beside(&session) {
            user
        } else if fits_beside(&Scope::NoOne) {
            session
        } else {
            Scope::NoOne
        }
    }

    fn place(&self, learner: &Learner, pass: &mut Pass) -> Result<Vec<pb::Assignment>, Obstacle> {
        let (terms, uid) = (learner.asking(), learner.info.uid);
        if learner.demand.is_none() && self.namesakes(learner).any(Learner::is_leaving) {
            return Err(Obstacle::Namesake);
        }
        if let Some(reason) = self.drain_against(learner) {
            return Err(Obstacle::Drain(reason.clone()));
        }
        let (count, devices) = terms.want.among();
        let mut ranked = Vec::new();
        for device in devices.iter().filter(|device| self.could_fit(terms, &device.id)) {
            let id = &device.id;
            let available = pass
                .availability
                .entry(id.clone())
                .or_insert_with(|| self.availability(id, |_| false));
            let limit_bytes = self.limit(terms, id);
            // A `cpu` learner with no reservation takes nothing that a reservation waits for.
            let is_light = terms.want.is_cpu() && limit_bytes.is_none() && !terms.exclusive;
            let claim = pass.claims.against(learner, id).filter(|_| !is_light).cloned();
            let is_open = claim.is_none();
            let fits = is_open && self.fits(terms, id, available.as_ref());
            let (spare, holders) = available.as_ref().map_or((0, 0), |available| {
                (if available.is_taken { 0 } else { available.spare }, available.holders)
            });
            // Learners started together hold nothing yet, so their number breaks the tie.
            let steps = (spare + PLACEMENT_STEP / 2) / PLACEMENT_STEP;
            // Behind a claim, it waits for all that the claim's request waits for.
            let scope = if fits { Scope::Everyone } else { self.scope(learner, id, pass) };
            let scope = claim.into_iter().fold(scope, Scope::max);
            // Offers are spread out too, since a learner may come to be fixed to its own.
            let is_offered = |to: &&Learner| to.info.offered.iter().any(|each| each.id == *id);
            let offers = (pass.offers.entry(id.clone()))
                .or_insert_with(|| self.live.values().filter(is_offered).count());
            let crowd = (holders, !is_offered(&learner), *offers);
            let rank = (!fits, scope, !is_open, Reverse(steps), crowd);
            ranked.push((rank, pb::Assignment { limit_bytes, ..device.clone() }));
        }
        if matches!(terms.want, Want::Best(..)) {
            ranked.sort_by(|(a, _), (b, _)| a.cmp(b));
            ranked.truncate(count);
            // Ranks that each have a learner must agree on which GPU is `cuda:1`.
            ranked.sort_by_key(|(_, chosen)| devices.iter().position(|each| each.id == chosen.id));
        }
        let fits = ranked.iter().all(|((misfit, ..), _)| !misfit);
        let scope = ranked
            .iter()
            .map(|((_, scope, ..), _)| scope.clone())
            .fold(Scope::Everyone, Scope::max);
        let chosen: Vec<_> = ranked.into_iter().map(|(_, device)| device).collect();
        if learner.wants_only_a_worker() {
            return Ok(chosen);
        }
        if let Some(quota) = self.gpu_quota(uid).filter(|_| !terms.want.is_cpu()) {
            let held = self.held_by(uid);
            let more: u64 = chosen.iter().map(|d| self.charge(terms, &d.id, d.limit_bytes)).sum();
            if held + more.max(1) > quota || pass.at_quota.contains(&uid) {
                return Err(Obstacle::Quota { held, quota });
            }
        }
        if fits { Ok(chosen) } else { Err(Obstacle::Memory(chosen, scope)) }
    }

    /// Why a request waits. A wait for the learner that it replaces is short, and is not reported.
    fn explain(&self, learner: &Learner, obstacle: &Obstacle, pass: &mut Pass) -> Option<String> {
        let devices = match obstacle {
            Obstacle::Namesake => return None,
            Obstacle::Drain(reason) => return Some(format!("admission is stopped: {reason}")),
            Obstacle::Quota { held, quota } => {
                let [held, quota] = [*held, *quota].map(format_bytes);
                return Some(format!("your learners hold {held} of your quota of {quota}"));
            }
            Obstacle::Memory(devices, _) => devices,
        };
        let amount = match (learner.terms.exclusive, devices.first()?.limit_bytes) {
            (true, _) => "the whole of".into(),
            (false, Some(limit)) => format!("{} on", format_bytes(limit)),
            (false, None) => "room on".into(),
        };
        let place = match devices.len() {
            _ if learner.terms.want.is_cpu() => "cpu".into(),
            1 => "a GPU".into(),
            count => format!("each of {count} GPUs"),
        };
        let mut parts = vec![format!("it needs {amount} {place}")];
        for pb::Assignment { id, name, .. } in devices {
            let Some(available) = pass.availability.get(id).and_then(Option::as_ref) else {
                parts.push(format!("{name} cannot be read"));
                continue;
            };
            let holders =
                pass.holders.entry(id.clone()).or_insert_with(|| self.describe_holders(id, ""));
            let spare = format_bytes(if available.is_taken { 0 } else { available.spare });
            let mut part =
                format!("{name} has {spare} of {} spare", format_bytes(available.capacity));
            if self.measured.single_process.contains_key(id) {
                part += ", takes one process at a time (compute mode EXCLUSIVE_PROCESS)";
            }
            if !holders.is_empty() {
                part += &format!(", and is held by {}", holders.join(", "));
            }
            if pass.claims.against(learner, id).is_some() {
                part += ", with an earlier request waiting for it";
            }
            parts.push(part);
        }
        let mut is_blocked = |device: &&pb::Assignment| {
            matches!(self.scope(learner, &device.id, pass), Scope::User(_) | Scope::Session(_))
        };
        if let Some(device) = devices.iter().find(|device| is_blocked(device)) {
            let own = self.holders(&device.id).filter(|each| each.info.uid == learner.info.uid);
            let size = |each: &&Learner| {
                let limit = each.grant(&device.id).and_then(|grant| grant.limit_bytes);
                limit.unwrap_or(0).max(self.used(each, &device.id))
            };
            parts.extend(own.filter(|each| each.is_staying()).max_by_key(size).map(|largest| {
                let name = largest.info.name.as_ref().unwrap_or(&largest.info.id);
                format!("it cannot start until one of your own learners, such as {name:?}, is parked or ends")
            }));
        }
        Some(parts.join("; "))
    }

    fn set_wait(&mut self, id: &str, wait: pb::Wait) {
        let Some(learner) = self.live.get_mut(id) else { return };
        match learner.info.wait.replace(wait) {
            None => self.announce_state(id),
            before if before == learner.info.wait => {}
            Some(_) => self.effects.push(Effect::Update(Box::new(learner.view()))),
        }
    }

    fn turn_away(&mut self, id: &str, message: String) {
        let Some(learner) = self.live.get(id) else { return };
        if learner.demand.is_some() {
            let hint = "try again later; `gpud status` shows who holds the devices";
            self.refuse_demand(id, not_admitted(message, hint));
        } else if learner.has_snapshot {
            let message = format!("the learner stays parked: {message}");
            let fault = not_admitted(message, "try again later, or move it to another device");
            self.effects.push(Effect::NotResumed(id.into(), fault));
            self.enter(id, State::Parked);
        } else {
            self.end(id, pb::End::new(Cause::NotAdmitted, message));
        }
    }
}
