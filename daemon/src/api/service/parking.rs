//! Serves `ParkLearner` and `ResumeLearner`.

use gpud_proto::Fault;
use gpud_proto::v1::{self as pb, State};
use tokio::sync::watch;

use super::reports::WaitReports;
use super::{DRIVER_PATIENCE, Service, recovery, until};
use crate::access::{Caller, Right};
use crate::devices::choice::VISIBLE;
use crate::supervisor::Loss;

impl Service {
    pub(super) async fn park(
        &self,
        request: pb::ParkRequest,
        caller: Caller,
    ) -> Result<pb::Learner, Fault> {
        let pb::ParkRequest { learner, reason, device, lossless, with_loss } = request;
        let loss = match (lossless, with_loss) {
            (true, true) => {
                let message = "a parking cannot be both `lossless` and `with_loss`";
                return Err(Fault::invalid(message, "set one of them at most"));
            }
            (true, false) => Loss::Nothing,
            (false, false) => Loss::Unreached,
            (false, true) => Loss::Anything,
        };
        let right = if device.is_some() { Right::Use } else { Right::Manage };
        let view = self.follow(learner, &caller, right).await?;
        let pb::Learner { id, uid, .. } = view.borrow().clone();
        let _in_use = self.hold_for(&view, &caller).await?;
        let want = match device {
            None => None,
            Some(device) => {
                let id = id.clone();
                let visible = self.supervisor.ask(move |s| Ok(s.variable(&id, VISIBLE))).await?;
                Some(self.want(Some(&device), None, visible.as_deref()).await?)
            }
        };
        if let Some((id, want)) = want.clone().map(|want| (id.clone(), want)) {
            self.supervisor.ask(move |s| s.ledger.check_redirect(&id, want)).await?;
        }
        let deed = if with_loss { "parked with loss allowed" } else { "parked" };
        let message = caller.describe_action(deed, uid, reason);
        let parking = pb::Parking { by_uid: Some(caller.uid), message, ..Default::default() };
        let mut parked = self.until_parked(&view, parking, loss).await?;
        match want {
            Some(want) => self.supervisor.ask(move |s| s.redirect(&id, want)).await?,
            None => parked.disk = self.supervisor.first_verdict(&id).await,
        }
        Ok(parked)
    }

    async fn until_parked(
        &self,
        view: &watch::Receiver<pb::Learner>,
        parking: pb::Parking,
        loss: Loss,
    ) -> Result<pb::Learner, Fault> {
        let is_settled = |learner: &pb::Learner| match learner.state() {
            State::Starting => learner.wait.is_some(),
            state => state != State::Parking,
        };
        loop {
            let learner = until(view.clone(), is_settled).await?;
            match learner.state() {
                State::Parked => return Ok(learner),
                // It is waiting to come back, and so is still parked.
                State::Queued | State::Starting if learner.parkings > 0 => return Ok(learner),
                State::Queued | State::Starting => {
                    let message = "this learner is still queued, so there is nothing to park";
                    return Err(Fault::precondition(message, "wait for it, or destroy it"));
                }
                State::Draining | State::Ended => {
                    let cause = learner.end.unwrap_or_default().cause();
                    let message =
                        format!("the learner has ended ({cause}), so there is nothing to park");
                    return Err(Fault::precondition(message, "create a new one"));
                }
                _ => {}
            }
            let (id, parking) =
                (learner.id.clone(), pb::Parking { time: crate::base::now(), ..parking.clone() });
            let Some(mut asked) = self.supervisor.ask(move |s| s.park(&id, parking, loss)).await?
            else {
                continue;
            };
            if let Ok(fault) = (&mut asked.failure).await {
                return Err(fault);
            }
            let after = until(view.clone(), |learner| learner.state() != State::Parking).await?;
            if recovery::crashes(&after) > recovery::crashes(&learner) && after.end.is_none() {
                let message = after.parking.map(|parking| parking.message).unwrap_or_default();
                let message = format!("the learner crashed before it was saved: {message}");
                return Err(Fault::precondition(message, "it is parked at that snapshot"));
            }
            // Its owner may have called it again already.
            if after.parkings > learner.parkings && after.end.is_none() {
                return Ok(after);
            }
        }
    }

    /// Waits until the learner has a worker or has ended, and brings it back if it is parked.
    pub(super) async fn awake(
        &self,
        view: &watch::Receiver<pb::Learner>,
        reports: &WaitReports,
    ) -> Result<pb::Learner, Fault> {
        loop {
            let learner = until(view.clone(), |learner| learner.state() != State::Parking).await?;
            if matches!(learner.state(), State::Ready | State::Busy) || learner.end.is_some() {
                return Ok(learner);
            }
            recovery::check_reported(&self.supervisor, &learner)?;
            let id = learner.id.clone();
            let terms = self.supervisor.ask(move |s| Ok(s.ledger.terms(&id).cloned())).await?;
            if terms.is_some_and(|terms| !terms.want.is_cpu()) {
                // Without a fresh reading it is placed by the last one.
                let _ = self.context.monitor.read(None, DRIVER_PATIENCE).await;
            }
            let id = learner.id.clone();
            let wake =
                self.supervisor.ask(move |s| s.tell_of_setback(&id).and_then(|()| s.wake(&id)));
            let _waking = wake.await?;
            let is_on_its_way =
                |now: &pb::Learner| matches!(now.state(), State::Queued | State::Starting);
            reports.until(view.clone(), |now| !is_on_its_way(now)).await?;
            let now = until(view.clone(), |now| now.state() != State::Parking).await?;
            if now.state() == State::Parked && now.parkings == learner.parkings {
                let id = learner.id;
                self.supervisor.ask(move |s| s.resume_error(&id).map_or(Ok(()), Err)).await?;
            }
        }
    }
}
