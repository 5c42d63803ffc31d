//! Keeps a learner that has a snapshot for recovery when its worker crashes: it is parked there.

use gpud_proto::v1::{self as pb, Cause};

use super::learner::Learner;
use super::{Effect, Ledger, Protection};

impl Ledger {
    pub(super) fn protect(&mut self, id: &str, news: Protection) {
        let Some(learner) = self.live.get_mut(id) else { return };
        let Some(recovery) = &mut learner.info.recovery else { return };
        match news {
            Protection::Saved { time, bytes, lacks } => {
                (recovery.snapshot_time, recovery.snapshot_bytes) = (Some(time), bytes);
                (recovery.lacks, recovery.problem) = (lacks, None);
            }
            Protection::NotSaved(why) => recovery.problem = Some(why),
            Protection::Reported => recovery.crash.iter_mut().for_each(|c| c.reported = true),
        }
        self.effects.push(Effect::Update(Box::new(learner.view())));
    }

    /// Ends a learner whose worker is lost, unless it can go back to a snapshot.
    pub(super) fn lose_worker(&mut self, id: &str, end: pb::End) {
        let is_crash = matches!(end.cause(), Cause::Died | Cause::DeviceFault | Cause::MemoryLimit);
        let time = self.measured.time;
        let is_wanted = |learner: &&mut Learner| {
            learner.is_running() && learner.finishing.is_none() && learner.terms.builder.is_none()
        };
        let learner = self.live.get_mut(id).filter(is_wanted).filter(|_| is_crash);
        match learner.is_some_and(|learner| learner.go_back(end.clone(), time)) {
            true => self.vacate(id),
            false => self.end(id, end),
        }
    }
}

impl Learner {
    /// Notes a crash, which counts as a parking. False if there is no snapshot to go back to.
    fn go_back(&mut self, end: pb::End, time: f64) -> bool {
        let Some(recovery) = &mut self.info.recovery else { return false };
        let Some(snapshot_time) = recovery.snapshot_time else { return false };
        self.info.parking = Some(pb::Parking {
            time: time.max(snapshot_time),
            message: format!("it went back to its last snapshot, since {}", end.message),
            snapshot_bytes: recovery.snapshot_bytes,
            went_back: true,
            ..Default::default()
        });
        let later = |why| format!("all later work, which could not be saved: {why}");
        let lacks = [recovery.lacks.clone(), recovery.problem.take().map(later)];
        let lacks = lacks.into_iter().flatten().reduce(|some, more| format!("{some}, and {more}"));
        recovery.crash = Some(pb::Crash { end: Some(end), snapshot_time, lacks, reported: false });
        recovery.crashes += 1;
        (self.info.parkings, self.has_snapshot) = (self.info.parkings + 1, true);
        true
    }

    /// For one that is adopted with only a snapshot, though it was running when that was recorded.
    pub(super) fn note_lost_worker(&mut self) {
        let was_running = matches!(self.info.state(), pb::State::Ready | pb::State::Busy);
        if was_running || self.info.parking.is_none() {
            let known = self.info.setback.take_if(|_| self.info.recovery.is_some());
            let message =
                known.unwrap_or("its worker was lost with the daemon or the machine".into());
            self.go_back(pb::End::new(Cause::Died, message), 0.0);
            // There is no worker to reclaim, which would give its parking a receipt.
            let nothing =
                pb::Receipt { outcome: pb::Outcome::Verified.into(), ..Default::default() };
            self.info
                .parking
                .iter_mut()
                .for_each(|it| _ = it.receipt.get_or_insert(nothing.clone()));
        }
    }
}
