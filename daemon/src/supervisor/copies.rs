//! Makes a second learner from a parked one's snapshot.

use gpud_proto::{Fault, v1 as pb};

use super::{LearnerSlot, Supervisor};
use crate::ledger::Event;
use crate::workers::snapshot::RECOVER;

impl Supervisor {
    pub fn copy(&mut self, original: pb::Learner, session: String) -> Result<pb::Learner, Fault> {
        self.tell_of_setback(&original.id)?;
        let slot = self.slots.get(&original.id).filter(|_| original.state() == pb::State::Parked);
        let Some(slot) = slot.filter(|slot| slot.snapshot.is_some()) else {
            return Err(Fault::precondition(
                "only a parked learner can be copied",
                "park it first",
            ));
        };
        let (id, uid, created) = (crate::base::new_id('l'), original.uid, crate::base::now());
        let kept = self.ledger.session(&session).is_some_and(|session| session.kept);
        let learner = pb::Learner {
            id: id.clone(),
            name: None,
            session,
            kept,
            created,
            recovery: None,
            disk: None,
            ..original
        };
        let mut copy = LearnerSlot::new(learner.clone(), slot.program.clone());
        copy.program.iter_mut().for_each(|program| drop(program.env.remove(RECOVER)));
        copy.snapshot = slot.snapshot.clone();
        let original = slot.view.borrow().id.clone();
        self.slots.insert(id.clone(), copy);
        self.apply(Event::Copy { learner, original })
            .inspect_err(|_| drop(self.slots.remove(&id)))?;
        self.ledger.find(&id, uid)
    }
}
