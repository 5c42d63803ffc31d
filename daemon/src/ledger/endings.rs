//! Ends sessions and learners in the ways that are not a destroy, and so must lose no work.

use gpud_proto::Fault;
use gpud_proto::v1::{self as pb, Cause};

use super::learner::{Finishing, Learner, State};
use super::{Effect, Ledger, Want};

/// How many learners a refusal lists.
const MOST_LISTED: usize = 5;

/// Whether a learner with this end leaves a namesake, whose work its finalisers could undo.
pub fn gives_way(end: &pb::End) -> bool {
    matches!(end.cause(), Cause::Replaced | Cause::FailedToStart)
}

impl Ledger {
    pub(super) fn finish(&mut self, id: &str, mut end: pb::End) {
        if !self.namesake_ids(id).is_empty() && !gives_way(&end) {
            end = pb::End::new(Cause::FailedToStart, "it could not be built, and replaced nothing");
        }
        let Some(learner) = self.live.get_mut(id) else { return };
        let has_work = learner.is_running() || learner.has_snapshot;
        if !has_work || !learner.terms.can_park {
            return self.end(id, end);
        }
        if learner.finishing.is_none() && !matches!(learner.state, State::Draining(_)) {
            // Its name is free from now on, however long it takes.
            (learner.terms.shares_name, learner.info.kept) = (true, false);
            learner.finishing = Some(Finishing { end: end.clone(), host_bytes: None });
            self.effects.push(Effect::Finish(id.into(), end));
        }
    }

    /// Lets a parked learner come back for its finalisers wherever there is host memory.
    pub(super) fn finish_on_cpu(&mut self, id: &str) {
        if let Some(Learner { terms, state: State::Parked, .. }) = self.live.get_mut(id) {
            (terms.want, terms.memory, terms.exclusive) = (Want::cpu(), None, false);
        }
    }

    /// A session that has learners stays, so that its client can come back to them.
    pub(super) fn expire(&mut self, session: &str) {
        let own = self.live.values().filter(|learner| learner.info.session == session);
        let ids: Vec<_> = own.map(|learner| learner.info.id.clone()).collect();
        if ids.is_empty() {
            return self.end_session(session, Cause::SessionEnded, "its session ended");
        }
        for id in ids {
            self.park_if_idle(&id, "it was parked when its session's lease ran out");
        }
        self.release_all(session);
    }

    /// Refuses while there are learners that were meant to outlast their clients.
    pub fn check_stop(&self) -> Result<(), Fault> {
        // By session, since a learner that is finishing no longer counts as kept itself.
        let lasts =
            |id: &str| self.session(id).is_some_and(|s| s.kept || s.lease_seconds.is_some());
        let kept = self.live.values().filter(|learner| {
            lasts(&learner.info.session) && !matches!(learner.state, State::Draining(_))
        });
        let mut titles: Vec<_> = kept.map(|learner| learner.title()).collect();
        if titles.is_empty() {
            return Ok(());
        }
        titles.sort();
        if titles.len() > MOST_LISTED {
            let more = titles.split_off(MOST_LISTED).len();
            titles.push(format!("and {more} more"));
        }
        Err(Fault::precondition(
            format!("stopping would destroy kept learners: {}", titles.join(", ")),
            "`gpud stop --force` destroys them; SIGTERM or systemctl ends the daemon and keeps them",
        ))
    }
}

impl Finishing {
    /// Counts what the learner's finalisers gave back as freed by its end.
    pub(super) fn add_to(&self, receipt: &mut pb::Receipt) {
        if let [line] = &mut receipt.devices[..]
            && line.outcome() == pb::Outcome::Verified
            && line.freed_bytes.is_some()
        {
            line.freed_bytes = line.freed_bytes.max(self.host_bytes);
            receipt.freed_bytes = line.freed_bytes;
        }
    }
}
