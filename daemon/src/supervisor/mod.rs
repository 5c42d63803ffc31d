//! The one task that owns the ledger, carries out its effects and announces them.
//!
//! Everything else reaches it through a [`SupervisorHandle`]. Nothing here waits: slow work is
//! spawned, and comes back as an event.

mod adoption;
mod copies;
mod demands;
mod effects;
mod finishing;
mod keeping;
mod observe;
mod parking;
mod recovery;
mod remains;
mod sessions;
mod worker_task;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use gpud_proto::Fault;
use gpud_proto::v1::{self as pb, EventKind};
use tokio::sync::{Notify, broadcast, mpsc, oneshot, watch};
use tokio::task::AbortHandle;

use crate::access::{Caller, Right};
use crate::base::label;
use crate::config::policy::Policy;
use crate::ledger::{Event, Ledger, Terms, Want};
use crate::store::holder::Link;
use crate::store::records::{DRAIN_KEY, Record};
use crate::workers::snapshot::Snapshot;
use crate::workers::worker::Worker;
use crate::workers::{Context, Program};

pub use keeping::is_going_down;
pub use observe::next_tick;
pub use parking::Loss;
pub use recovery::Asker;
pub use sessions::{InUse, is_kept_session};

/// How far a reader of events may fall behind.
const EVENT_BACKLOG: usize = 1024;

type Action = Box<dyn FnOnce(&mut Supervisor) + Send>;

/// Sends closures to the supervisor's task, which runs them one at a time.
#[derive(Clone)]
pub struct SupervisorHandle(mpsc::UnboundedSender<Action>);

/// The processes, timers and descriptors of a learner that has not ended. The ledger has its state.
struct LearnerSlot {
    /// Publishes each change of the learner.
    view: watch::Sender<pb::Learner>,
    /// Tells its `WorkerTask` to kill the worker.
    halt: Arc<Notify>,
    /// What its worker runs. A command's is taken out at its launch, since it runs only once.
    program: Option<Program>,
    /// Once it has started, and until it is parked.
    worker: Option<Arc<Worker>>,
    /// Its worker, while that loads its snapshot.
    restoring: Option<Arc<Worker>>,
    claimants: Vec<demands::Claimant>,
    /// Runs while it is in the queue.
    timer: Option<Task>,
    /// Runs from its normal end until it has ended.
    finishing: Option<Task>,
    /// Those of its last snapshot, for which a normal end brings it back.
    finalisers: crate::store::records::Finalisers,
    attempt: Option<parking::Attempt>,
    snapshot: Option<Arc<Snapshot>>,
    /// How many callers are waiting for it to be resumed, and why the last attempt failed.
    wakers: usize,
    resume_error: Option<Fault>,
    /// What the last request to park it allowed.
    loss: Loss,
}

impl LearnerSlot {
    fn new(learner: pb::Learner, program: Option<Program>) -> Self {
        Self {
            view: watch::Sender::new(learner),
            halt: Arc::default(),
            program,
            worker: None,
            restoring: None,
            claimants: Vec::new(),
            timer: None,
            finishing: None,
            finalisers: Default::default(),
            attempt: None,
            snapshot: None,
            wakers: 0,
            resume_error: None,
            loss: Loss::Nothing,
        }
    }
}

/// A task that ends when this is dropped.
struct Task(AbortHandle);

impl Task {
    fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// How much the daemon has to look after.
#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    Nothing,
    /// Only what needs no watching, such as handles and parked learners.
    Handles,
    Learners,
}

pub struct Supervisor {
    pub ledger: Ledger,
    context: Arc<Context>,
    own_handle: SupervisorHandle,
    holder: Link,
    slots: BTreeMap<String, LearnerSlot>,
    session_watches: BTreeMap<String, sessions::SessionWatch>,
    memfds: BTreeMap<String, Arc<OwnedFd>>,
    remains: Vec<remains::Remains>,
    pub keeping: keeping::Keeping,
    events: broadcast::Sender<pb::Event>,
    load: watch::Sender<Load>,
    /// How many snapshots have been asked for.
    attempts: u64,
    /// Rises whenever a learner changes or gets a worker, and at some other times.
    pub changes: u64,
    /// Whether the last tick left the ledger's figures as they were.
    owes_measurement: bool,
    has_retired: bool,
}

impl SupervisorHandle {
    pub fn tell(&self, action: impl FnOnce(&mut Supervisor) + Send + 'static) {
        let _ = self.0.send(Box::new(action));
    }

    /// Reports something that has happened, which the ledger cannot refuse.
    pub fn send(&self, event: Event) {
        self.tell(|supervisor| supervisor.report(event));
    }

    /// Waits until the holder has every change so far, so that it would survive the daemon.
    /// If the holder cannot take them, this runs `undo` and fails.
    pub async fn until_recorded(
        &self,
        undo: impl FnOnce(&mut Supervisor) + Send + 'static,
    ) -> Result<(), Fault> {
        let flushed = self.ask(|supervisor| Ok(supervisor.holder.flush())).await?;
        flushed.await.map_err(|_| {
            self.tell(undo);
            Fault::system("record that for the next daemon, so it is undone", "there is no holder")
        })
    }

    pub async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Supervisor) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let (reply, answer) = oneshot::channel();
        self.tell(|supervisor| drop(reply.send(question(supervisor))));
        answer.await.map_err(|_| Fault::unavailable("the daemon is stopping"))?
    }
}

impl Supervisor {
    pub fn start(context: Arc<Context>, holder: Link) -> (SupervisorHandle, watch::Receiver<Load>) {
        let (sender, mut actions) = mpsc::unbounded_channel::<Action>();
        let (load, loads) = watch::channel(Load::Nothing);
        let own_handle = SupervisorHandle(sender);
        tokio::spawn(observe::tick(context.clone(), own_handle.clone(), loads.clone()));
        let mut supervisor = Self {
            ledger: Ledger::default(),
            context,
            own_handle: own_handle.clone(),
            holder,
            slots: BTreeMap::new(),
            session_watches: BTreeMap::new(),
            memfds: BTreeMap::new(),
            remains: Vec::new(),
            keeping: Default::default(),
            events: broadcast::Sender::new(EVENT_BACKLOG),
            load,
            attempts: 0,
            changes: 0,
            owes_measurement: false,
            has_retired: false,
        };
        tokio::spawn(async move {
            while !supervisor.has_retired
                && let Some(action) = actions.recv().await
            {
                action(&mut supervisor);
            }
        });
        (own_handle, loads)
    }

    /// Prepares for an exit, and returns whether there is anything to leave to the next daemon. If
    /// so, no further action is run, since the holder would not record it. If not, further requests
    /// are refused.
    pub fn retire(&mut self) -> bool {
        self.has_retired = !self.holds_nothing();
        if !self.has_retired {
            self.report(Event::Stop);
        }
        self.has_retired
    }

    /// Puts a new config into force.
    pub fn reconfigure(&mut self, policy: Policy) {
        *crate::base::lock(&self.context.policy) = Arc::new(policy);
        self.report(Event::Configure(self.context.policy()));
        self.keep_all();
        self.announce(pb::Event { kind: EventKind::Reconfigured.into(), ..Default::default() });
    }

    pub fn store_handle(&mut self, handle: pb::Handle, memfd: Arc<OwnedFd>) -> Result<(), Fault> {
        self.open_if_kept(&handle.session, handle.uid)?;
        self.measure_for_quota(handle.uid);
        self.apply(Event::StoreHandle(handle.clone()))?;
        self.memfds.insert(handle.id.clone(), memfd);
        self.record_handle(&handle.id);
        self.keep(&handle.id);
        Ok(())
    }

    fn record_handle(&self, id: &str) {
        if let Some((handle, memfd)) = self.ledger.handle(id).zip(self.memfds.get(id)) {
            let record = Record::Handle { handle: handle.clone() };
            self.record(id, &handle.session, &record, memfd.clone());
        }
    }

    pub fn open_handle(
        &self,
        id: &str,
        caller: &Caller,
        right: Right,
    ) -> Result<(pb::Handle, Arc<OwnedFd>), Fault> {
        let found = self.ledger.handle(id).cloned().zip(self.memfds.get(id).cloned());
        let hint =
            "it was released, or its session ended; upload the file or share the value again";
        let missing = || Fault::not_found(format!("there is no handle {}", label(id.into())), hint);
        let (handle, memfd) =
            found.ok_or_else(|| self.lost_handle(id, caller.uid).unwrap_or_else(missing))?;
        caller.check(right, handle.uid, &format!("handle {id}"))?;
        if handle.uid == caller.uid {
            drop(self.use_session(&handle.session));
        }
        Ok((handle, memfd))
    }

    pub fn create(
        &mut self,
        learner: pb::Learner,
        terms: Terms,
        program: Program,
    ) -> Result<watch::Receiver<pb::Learner>, Fault> {
        let (id, slot) = (learner.id.clone(), LearnerSlot::new(learner.clone(), Some(program)));
        let changes = slot.view.subscribe();
        self.slots.insert(id.clone(), slot);
        self.apply(Event::Create { learner, terms })
            .inspect_err(|_| drop(self.slots.remove(&id)))?;
        Ok(changes)
    }

    /// Records that a learner has been built, and follows the learners that it thereby replaces.
    pub fn confirm(&mut self, id: &str) -> Result<Vec<watch::Receiver<pb::Learner>>, Fault> {
        let replaced = self.ledger.namesake_ids(id);
        let views = replaced.iter().filter_map(|old| Some(self.slots.get(old)?.view.subscribe()));
        let views = views.collect();
        let effects = self.ledger.apply(Event::Confirm(id.into()))?;
        // First, so that no daemon finds the old one gone and the new one unconfirmed.
        self.worker(id).into_iter().for_each(|worker| self.record_worker(id, worker));
        self.record_snapshot(id);
        effects.into_iter().for_each(|effect| self.carry_out(effect));
        self.keep(id);
        Ok(views)
    }

    /// Follows the learner with this id or name.
    pub fn watch(
        &self,
        wanted: &str,
        caller: &Caller,
        right: Right,
    ) -> Result<watch::Receiver<pb::Learner>, Fault> {
        let found = self.ledger.find(wanted, caller.uid);
        let learner = found.or_else(|fault| self.lost_learner(wanted, caller.uid).ok_or(fault))?;
        caller.check(right, learner.uid, &format!("learner {}", learner.id))?;
        if learner.uid == caller.uid {
            drop(self.use_session(&learner.session));
        }
        let slot = self.slots.get(&learner.id);
        Ok(slot.map_or_else(|| watch::channel(learner).1, |slot| slot.view.subscribe()))
    }

    /// A variable of the environment in which a learner was asked for.
    pub fn variable(&self, id: &str, name: &str) -> Option<String> {
        self.slots.get(id)?.program.as_ref()?.env.get(name).cloned()
    }

    /// Changes where a parked learner comes back.
    pub fn redirect(&mut self, id: &str, want: Want) -> Result<(), Fault> {
        self.apply(Event::Redirect { id: id.into(), want })?;
        self.record_snapshot(id);
        self.keep(id);
        Ok(())
    }

    /// With a reason, stops admission, also for the daemons that follow. With none, restarts it.
    pub fn drain(&mut self, reason: Option<String>, by_uid: Option<u32>) -> Result<(), Fault> {
        match reason.clone() {
            Some(reason) => {
                self.holder.put(DRAIN_KEY, None, Record::Drain { reason }.encode(), None)
            }
            None => self.holder.forget(DRAIN_KEY),
        }
        self.apply(Event::Drain { reason, by_uid })
    }

    /// Applies an event that ends learners, and follows those for which `ends` holds.
    pub fn end_many(
        &mut self,
        event: Event,
        ends: impl Fn(&pb::Learner) -> bool,
    ) -> Vec<watch::Receiver<pb::Learner>> {
        let views = self.slots.values().map(|slot| slot.view.subscribe());
        let views = views.filter(|view| ends(&view.borrow())).collect();
        self.report(event);
        views
    }

    pub fn worker(&self, id: &str) -> Option<Arc<Worker>> {
        self.slots.get(id)?.worker.clone()
    }

    pub fn subscribe(&self) -> broadcast::Receiver<pb::Event> {
        self.events.subscribe()
    }
}
