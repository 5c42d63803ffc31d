//! Takes a learner's claim of its GPUs to the ledger, and the answer to the processes that wait.

use gpud_proto::{Fault, v1 as pb};
use gpud_wire::messages::Env;
use tokio::sync::oneshot;

use super::Supervisor;
use crate::base::lock;
use crate::devices::meter::Meter;
use crate::ledger::Event;
use crate::workers::environment;

/// A process that waits for the variables of a grant. It gives up by closing the other end.
pub type Claimant = oneshot::Sender<Result<Env, Fault>>;

impl Supervisor {
    /// `is_fixed` says whether the claimant can use no GPUs but those that it sees now.
    pub fn demand(&mut self, id: &str, is_fixed: bool, claimant: Claimant) {
        self.measure();
        let Some(slot) = self.slots.get_mut(id) else { return };
        slot.claimants.push(claimant);
        // Each process has its own variables, so the others could not follow a move.
        let worker = slot.worker.as_ref().or(slot.restoring.as_ref());
        let is_fixed = is_fixed || worker.is_none_or(|worker| worker.tree.members().len() > 1);
        self.report(Event::Demand { id: id.into(), is_fixed });
    }

    /// Forgets the claimants that have given up, and the demand with the last of them.
    pub fn review_claimants(&mut self, id: &str) {
        let Some(slot) = self.slots.get_mut(id) else { return };
        slot.claimants.retain(|claimant| !claimant.is_closed());
        if slot.claimants.is_empty() {
            self.report(Event::DropDemand(id.into()));
        }
    }

    pub(super) fn answer_claimants(&mut self, id: &str, outcome: Result<(), Fault>) {
        let Some(slot) = self.slots.get_mut(id) else { return };
        let answer = outcome.map(|()| {
            let env = slot.program.as_ref().map(|program| program.env.clone()).unwrap_or_default();
            let devices = &slot.view.borrow().devices;
            environment::of_grant(env, devices, &self.context.monitor.latest())
        });
        slot.claimants.drain(..).for_each(|claimant| drop(claimant.send(answer.clone())));
    }

    /// Measures a learner on the GPUs that it has just been given, and records that it has them.
    pub(super) fn note_claim(&mut self, learner: &pb::Learner) {
        let Some(slot) = self.slots.get(&learner.id) else { return };
        let Some(worker) = slot.worker.as_ref().or(slot.restoring.as_ref()) else { return };
        let is_there = |device: &pb::Assignment| worker.gpus().contains(&device.id);
        // What its meters saw as it began says little about the GPUs now.
        if !(worker.is_on_a_gpu() && learner.devices.iter().all(is_there)) {
            let survey = self.context.monitor.latest();
            let meter = |gpu| Meter::new(worker.tree.worker.pid(), survey.reading(gpu).ok());
            let meters = learner.devices.iter().map(|gpu| (gpu.id.clone(), meter(&gpu.id)));
            *lock(&worker.meters) = meters.collect();
        }
        if let Some(worker) = slot.worker.clone() {
            self.record_worker(&learner.id, worker);
        }
    }
}
