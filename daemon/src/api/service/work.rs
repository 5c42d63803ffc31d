//! Serves `WaitWork` and `CancelWork`, for work that goes on without its client.
//!
//! The worker has the queue and the outcome, so both outlast the daemon, and a snapshot holds the
//! outcome. A wait is a job, which the worker comes to once it has done what was submitted before.

use std::sync::Arc;
use std::time::Duration;

use gpud_proto::v1::{self as pb, State};
use gpud_proto::{Code, Fault};
use gpud_wire::messages::stream;
use gpud_wire::pieces::Piece;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::jobs::{of_an_older_release, why_ended};
use super::logs::Watcher;
use super::reports::WaitReports;
use super::{ReplyStream, Service, ended, recovery, until};
use crate::access::{Caller, Right};
use crate::workers::jobs::parse;
use crate::workers::worker::Worker;

const PROGRESS_PERIOD: Duration = Duration::from_millis(250);

type View = watch::Receiver<pb::Learner>;

/// Sends one waiter its updates.
struct Waiter {
    updates: mpsc::Sender<Result<pb::WorkUpdate, Status>>,
    /// The place of the first output that it has not had.
    next: u64,
}

impl Service {
    pub(super) async fn wait_for_work(
        &self,
        request: pb::WaitWorkRequest,
        caller: Caller,
    ) -> Result<ReplyStream<pb::WorkUpdate>, Fault> {
        let view = self.follow_kept_first(request.learner, &caller).await?;
        let in_use = self.hold_for(&view, &caller).await?;
        let (updates, stream) = mpsc::channel(4);
        let mut waiter = Waiter { updates: updates.clone(), next: request.output_from };
        let service = self.clone();
        tokio::spawn(async move {
            let _held = in_use;
            let last = tokio::select! {
                last = service.serve_waiter(&mut waiter, view, &caller) => last,
                () = updates.closed() => return,
            };
            let last =
                last.map(|result| pb::WorkUpdate { result: Some(result), ..Default::default() });
            let _ = updates.send(last.map_err(Into::into)).await;
        });
        Ok(Box::pin(ReceiverStream::new(stream)))
    }

    pub(super) async fn cancel_submitted(
        &self,
        learner: String,
        caller: &Caller,
    ) -> Result<pb::Learner, Fault> {
        let learner = self.follow_kept_first(learner, caller).await?.borrow().clone();
        let Some(worker) = self.worker_of(&learner.id).await? else { return Ok(learner) };
        if worker.activity.is_none() {
            let message = "this learner runs a command, which cannot stop without ending";
            return Err(Fault::precondition(message, "end it with `gpud destroy`"));
        }
        worker.board().ok_or_else(of_an_older_release)?;
        let work = worker.work(&learner.label).await;
        worker.cancel_work().map_err(|error| Fault::system("cancel the work", error))?;
        Ok(pb::Learner { work, ..learner })
    }

    /// A name is that of the caller's kept learner, even one that has just ended, before any other.
    pub(super) async fn follow_kept_first(
        &self,
        wanted: String,
        caller: &Caller,
    ) -> Result<View, Fault> {
        let caller = caller.clone();
        let found = self.supervisor.ask(move |s| {
            let is_it = |each: &pb::Learner| {
                each.kept && each.uid == caller.uid && each.name.as_ref() == Some(&wanted)
            };
            let remains = s.remains_of(&wanted, caller.uid).filter(|r| r.learner.end.is_some());
            match (s.ledger.learners().into_iter().rfind(is_it), remains) {
                (Some(kept), _) => s.watch(&kept.id, &caller, Right::Use),
                (None, Some(remains)) => Ok(watch::channel(remains.learner).1),
                (None, None) => s.watch(&wanted, &caller, Right::Use).map_err(|mut fault| {
                    // No list of learners has these.
                    let names = s.unwaited_ends(caller.uid).join(", ");
                    if fault.code() == Code::NotFound && !names.is_empty() {
                        fault.hint = format!("these have ended, and no one has waited: {names}");
                    }
                    fault
                }),
            }
        });
        found.await
    }

    async fn worker_of(&self, id: &str) -> Result<Option<Arc<Worker>>, Fault> {
        let id = id.to_owned();
        self.supervisor.ask(move |supervisor| Ok(supervisor.worker(&id))).await
    }

    async fn serve_waiter(
        &self,
        waiter: &mut Waiter,
        view: View,
        caller: &Caller,
    ) -> Result<pb::WorkResult, Fault> {
        let pb::Learner { id, label, .. } = waiter.tell_of(&view).await;
        let mut is_command = false;
        while view.borrow().end.is_none() {
            let worker = self.worker_of(&id).await?;
            let board = worker.as_ref().and_then(|worker| worker.board());
            let has_new_work = board.as_ref().is_some_and(|board| board.has_begun_work());
            if !has_new_work && self.show_remains(waiter, &view).await?.is_some() {
                return Err(recovery::report(&self.supervisor, &waiter.tell_of(&view).await));
            }
            let outcome = if let Some(worker) = worker {
                is_command = worker.activity.is_none();
                if !is_command {
                    let from = board.ok_or_else(of_an_older_release)?.output_from();
                    waiter.next = waiter.next.max(from);
                }
                waiter.follow(&worker, &label, self.outcome(&view, is_command, caller)).await
            } else {
                let quiet = WaitReports::default();
                tokio::select! {
                    () = waiter.tell_of_queue(view.clone()) => Ok(None),
                    awake = self.awake(&view, &quiet) => awake.map(|_| None),
                }
            };
            match outcome {
                Ok(Some(result)) => return Ok(result),
                Err(fault) if view.borrow().end.is_none() => {
                    waiter.tell_of(&view).await;
                    return Err(fault);
                }
                _ => {}
            }
        }
        self.tell_of_end(waiter, view, is_command).await
    }

    /// None if its present worker has gone instead, or was not parked after all.
    async fn outcome(
        &self,
        view: &View,
        is_command: bool,
        caller: &Caller,
    ) -> Result<Option<pb::WorkResult>, Fault> {
        let (id, state) = (view.borrow().id.clone(), view.borrow().state());
        if is_command {
            return ended(view.clone()).await.map(|_| None);
        }
        if state == State::Parking {
            return until(view.clone(), |now| now.state() != state).await.map(|_| None);
        }
        let job = self.prepare_job("wait", &serde_json::json!({}), vec![], caller).await?;
        parse(self.start(id, job, caller).await?.finish().await?.0)
    }

    /// Sends the last output of a worker that died at work. Returns whether it ran a command.
    async fn show_remains(&self, waiter: &mut Waiter, view: &View) -> Result<Option<bool>, Fault> {
        let (id, uid) = (view.borrow().id.clone(), view.borrow().uid);
        let Some(remains) = self.supervisor.ask(move |s| Ok(s.remains_of(&id, uid))).await? else {
            return Ok(None);
        };
        waiter.next = waiter.next.max(remains.output_from);
        for piece in remains.output() {
            waiter.show(piece).await;
        }
        Ok(Some(remains.is_command()))
    }

    /// A command's end is its result. Any other learner's is an error.
    async fn tell_of_end(
        &self,
        waiter: &mut Waiter,
        view: View,
        is_command: bool,
    ) -> Result<pb::WorkResult, Fault> {
        ended(view.clone()).await?;
        let is_command = self.show_remains(waiter, &view).await?.unwrap_or(is_command);
        let pb::Learner { id, label: title, end, .. } = waiter.tell_of(&view).await;
        self.supervisor.tell(move |supervisor| supervisor.mark_as_told(&id));
        match is_command {
            true => Ok(pb::WorkResult { title, end, ..Default::default() }),
            false => Err(why_ended(view, Code::Aborted).await),
        }
    }
}

impl Waiter {
    async fn send(&self, update: pb::WorkUpdate) {
        let _ = self.updates.send(Ok(update)).await;
    }

    async fn show(&mut self, piece: Piece) {
        let Piece { at, stream, bytes: data } = piece.since(self.next);
        if !data.is_empty() {
            let (stderr, after_gap) = (stream == stream::STDERR, at > self.next);
            self.next = piece.end();
            let output = Some(pb::Output { data, stderr, after_gap });
            self.send(pb::WorkUpdate { output, output_end: self.next, ..Default::default() }).await;
        }
    }

    /// Leaves out what ordinary calls have written since the submitted work ended.
    async fn show_if_submitted(&mut self, mut piece: Piece, worker: &Worker) {
        let end = piece.end();
        if let Some(until) = worker.board().and_then(|board| board.output_until()) {
            piece.bytes.truncate(until.saturating_sub(piece.at) as usize);
        }
        self.show(piece).await;
        self.next = self.next.max(end);
    }

    async fn tell_of(&self, view: &View) -> pb::Learner {
        let learner = view.borrow().clone();
        self.send(pb::WorkUpdate { learner: Some(learner.clone()), ..Default::default() }).await;
        learner
    }

    /// Sends the learner whenever it changes while it is in the queue. It never returns.
    async fn tell_of_queue(&self, mut view: View) {
        while view.changed().await.is_ok() {
            if view.borrow().state() == State::Queued {
                self.tell_of(&view).await;
            }
        }
        std::future::pending().await
    }

    /// Passes on the worker's output and progress until there is an outcome.
    async fn follow<T>(
        &mut self,
        worker: &Worker,
        label: &str,
        outcome: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let mut watcher = Watcher::open(worker, true, Some(self.next)).await.ok();
        let (mut outcome, mut ticks) =
            (std::pin::pin!(outcome), tokio::time::interval(PROGRESS_PERIOD));
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let outcome = loop {
            let next = async { watcher.as_ref()?.next_piece(self.next).await };
            tokio::select! {
                outcome = &mut outcome => break outcome,
                piece = next, if watcher.is_some() => match piece {
                    Some(piece) => self.show_if_submitted(piece, worker).await,
                    None => watcher = None,
                },
                _ = ticks.tick() => if let work @ Some(_) = worker.work(label).await {
                    self.send(pb::WorkUpdate { work, ..Default::default() }).await;
                },
            }
        };
        if let Some(watcher) = watcher {
            watcher.stop_following();
            while let Some(piece) = watcher.next_piece(self.next).await {
                self.show_if_submitted(piece, worker).await;
            }
        }
        outcome
    }
}
