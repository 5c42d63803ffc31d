//! Gives GPUs to learners that have started without any, when they come to use them.
//!
//! Until then such a learner is only offered GPUs, so that it can answer questions about them. Its
//! demand goes through the queue as a new learner would, while it stays in its state.
//!
//! A demand comes through the daemon's socket, and not the worker's channel, so that a child
//! process can make one too. What can never fit is still refused when the learner is created.
//!
//! A learner that has no GPU yet shows "on demand" as its device, and its receipt is for `cpu`. If
//! it is parked, it can come back even during a drain.
//!
//! A demand may get any of the learner's candidate GPUs. It waits for the one that was offered if
//! the learner has a child process or has initialised the driver, as a backward pass on the CPU
//! does. Where the driver hides processes, one that has only done that may pass for using its GPU.

use gpud_proto::{Fault, v1 as pb};

use super::learner::{Demand, Learner, State};
use super::{Effect, Ledger, Want};

impl Ledger {
    pub(super) fn demand(&mut self, id: &str, is_fixed: bool) {
        let Some(learner) = self.live.get(id).filter(|each| each.can_demand()) else {
            let fault = Fault::precondition("the learner is being parked, or has ended", "");
            return self.effects.push(Effect::Answer(id.into(), Err(fault)));
        };
        if learner.info.offered.is_empty() {
            return self.effects.push(Effect::Answer(id.into(), Ok(())));
        }
        let mut terms = learner.asking().clone();
        if is_fixed {
            terms.want = Want::Exactly(learner.info.offered.clone());
        }
        let (turn, is_late) = match learner.turn() {
            Some(turn) => turn,
            None => {
                let allowed = self.check_admitting(learner);
                match allowed.and_then(|()| self.check_request(&terms, learner.info.uid)) {
                    Ok(()) => self.join_queue(id),
                    Err(fault) => return self.refuse_demand(id, fault),
                }
            }
        };
        let demand = Some(Demand { turn, is_late, terms });
        self.live.entry(id.into()).and_modify(|learner| learner.demand = demand);
    }

    pub(super) fn drop_demand(&mut self, id: &str) {
        if let Some(learner) = self.live.get_mut(id).filter(|each| each.demand.is_some()) {
            (learner.demand, learner.info.wait) = (None, None);
            self.announce_state(id);
        }
    }

    pub(super) fn meet_demand(&mut self, id: &str, devices: Vec<pb::Assignment>) {
        let Some(learner) = self.live.get_mut(id) else { return };
        (learner.info.devices, learner.info.offered) = (devices, Vec::new());
        (learner.demand, learner.info.wait) = (None, None);
        self.announce_state(id);
        self.effects.push(Effect::Answer(id.into(), Ok(())));
    }

    /// A learner that needs its GPUs to load its snapshot stays parked.
    pub(super) fn refuse_demand(&mut self, id: &str, mut fault: Fault) {
        if let Some(Learner { state: State::Starting, has_snapshot: true, .. }) = self.live.get(id)
        {
            fault.message = format!("the learner stays parked: {}", fault.message);
            self.effects.push(Effect::NotResumed(id.into(), fault.clone()));
            self.vacate(id);
        } else {
            self.drop_demand(id);
        }
        self.effects.push(Effect::Answer(id.into(), Err(fault)));
    }

    /// A learner that is seen on a GPU holds it from then on, though it has not asked. It gets its
    /// reservation only if there is room, since that must break no promise to another.
    pub(super) fn grant_what_is_used(&mut self) {
        for id in self.measured.on_gpus.clone() {
            let is_unclaimed = |each: &&Learner| each.is_running() && !each.info.offered.is_empty();
            let Some(learner) = self.live.get(&id).filter(is_unclaimed) else { continue };
            let (uid, mut devices) = (learner.info.uid, learner.info.offered.clone());
            let has_room = |device: &pb::Assignment| {
                self.availability(&device.id, |_| false).is_some_and(|available| {
                    let room = available.spare + self.used(learner, &device.id);
                    let room = room.min(available.capacity.saturating_sub(available.reserved));
                    !available.is_taken && device.limit_bytes <= Some(room)
                })
            };
            let more: u64 = devices.iter().filter_map(|device| device.limit_bytes).sum();
            let is_over = self.gpu_quota(uid).is_some_and(|quota| self.held_by(uid) + more > quota);
            if is_over || !devices.iter().all(has_room) {
                devices.iter_mut().for_each(|device| device.limit_bytes = None);
            }
            self.meet_demand(&id, devices);
        }
    }
}
