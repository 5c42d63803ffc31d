//! Parks the kept learners when the machine shuts down, and tells that from a restart of the daemon.

use std::path::PathBuf;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use gpud_proto::v1::{self as pb, State};
use gpud_proto::{Fault, clip};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::supervisor::{Loss, Supervisor, SupervisorHandle, Task};
use crate::workers::children::Children;
use crate::workers::tools::Tool;
use crate::workers::worker::Worker;

/// Each parking takes a trial worker, and host memory until its snapshot is on the disk.
const AT_A_TIME: usize = 4;
/// The shutdown ends its clients too, and with them most calls.
const IN_A_CALL: Duration = Duration::from_secs(5);
/// Submitted work has no client. It is cancelled, and training then stops between two steps.
const TO_CANCEL: Duration = Duration::from_secs(60);
const TO_BEGIN: Duration = Duration::from_secs(20);
const TO_PARK: Duration = Duration::from_secs(10 * 60);
/// How long after a shutdown has killed a worker the daemon's own signal may come.
const DOUBT: Duration = Duration::from_secs(2);
const TO_ASK: Duration = Duration::from_secs(5);

impl Supervisor {
    /// Removes a killed learner's files only once it is clear that no shutdown has killed it.
    pub(super) fn doubt_death(&mut self, learner: pb::Learner) {
        let (supervisor, id) = (self.own_handle.clone(), learner.id.clone());
        let children = self.context.tree_maker.children.clone();
        let task = Task::spawn(async move {
            sleep(DOUBT).await;
            if !is_going_down(&children).await {
                supervisor.tell(move |supervisor| supervisor.dismiss(&id));
            }
        });
        self.keeping.killed.insert(learner.id.clone(), (learner, task));
    }

    /// Whether a shutdown would have anything to wait for.
    pub fn keeps_anything(&self) -> bool {
        let Self { keeping, .. } = self;
        keeping.writers.len() > keeping.lost.len() || *keeping.is_opening.borrow()
    }
}

impl SupervisorHandle {
    /// Parks every kept learner that can be, and notes on the disk why the others were not.
    pub async fn park_kept(&self) {
        self.until_open().await;
        let views = self.ask(|supervisor| {
            supervisor.keeping.is_shutting_down = true;
            supervisor.keep_all();
            let kept = supervisor.keeping.writers.keys().filter_map(|id| supervisor.slots.get(id));
            let mut slots: Vec<_> = kept.collect();
            // The idle ones first, in case the time runs out.
            slots.sort_by_key(|slot| slot.worker.as_ref().is_some_and(|worker| worker.is_busy()));
            Ok(slots.into_iter().map(|slot| slot.view.subscribe()).collect::<Vec<_>>())
        });
        let began = Instant::now();
        let each = async |view: watch::Receiver<pb::Learner>| {
            let id = view.borrow().id.clone();
            let parked = timeout(TO_PARK, self.park_by_any_means(view, began)).await;
            if let Err(why) = parked.unwrap_or(Err("it took too long".into())) {
                tracing::warn!(id, "it could not be parked");
                let id = id.clone();
                self.tell(move |supervisor| {
                    supervisor.keeping.left_running.insert(id.clone(), clip(&why, 1000));
                    supervisor.keep(&id);
                });
            }
            self.until_written(&id).await;
        };
        stream::iter(views.await.unwrap_or_default()).for_each_concurrent(AT_A_TIME, each).await;
    }

    /// Whatever a parking would lose, the shutdown would lose too. The next use is refused once.
    async fn park_by_any_means(
        &self,
        mut view: watch::Receiver<pb::Learner>,
        began: Instant,
    ) -> Result<(), String> {
        let (mut loss, mut message) =
            (Loss::Unreached, "it was parked when the machine shut down".to_owned());
        let mut deadline = began + IN_A_CALL;
        loop {
            let is_settled =
                |now: &pb::Learner| !matches!(now.state(), State::Starting | State::Parking);
            let settled = view.wait_for(is_settled).await.map(|now| (now.id.clone(), now.state()));
            let Ok((id, state)) = settled else { return Ok(()) };
            if loss == Loss::Anything && state == State::Parked {
                self.tell(move |s| s.set_setback(&id, Some(message)));
                return Ok(());
            }
            let theirs = id.clone();
            if let Ok(Some(worker)) = self.ask(move |s| Ok(s.worker(&theirs))).await
                && loss == Loss::Unreached
                && let Some(title) = cancel_submitted(&worker)
            {
                message += &format!(", which cancelled {title}");
                deadline = Instant::now() + TO_CANCEL;
            }
            let time = crate::base::now();
            let parking = pb::Parking { time, message: message.clone(), ..Default::default() };
            let asked = self.ask(move |s| Ok(s.park(&id, parking, loss)?.zip(s.worker(&id))));
            let Some((mut asked, worker)) = asked.await.map_err(|fault| fault.message)? else {
                return Ok(());
            };
            let failure: Result<Fault, _> = tokio::select! {
                failure = &mut asked.failure => failure,
                why = never_begins(&worker, deadline) => return Err(why.into()),
            };
            match failure {
                Ok(fault) if loss == Loss::Anything => return Err(fault.message),
                Ok(fault) => {
                    message += &format!(", with loss allowed: {}", clip(&fault.message, 1000));
                    loss = Loss::Anything;
                }
                Err(_) => {}
            }
        }
    }
}

/// Returns the title of the submitted work that was running, if any was.
fn cancel_submitted(worker: &Worker) -> Option<String> {
    let work = worker.board().filter(|_| worker.is_busy())?.work();
    (work.submitted && worker.cancel_work().is_ok()).then_some(work.title)
}

/// `deadline` is for a worker that is in a call.
async fn never_begins(worker: &Worker, deadline: Instant) -> &'static str {
    let mut idle_since = Instant::now();
    while !worker.is_saving() {
        match worker.is_busy() {
            true if Instant::now() > deadline => return "it was in a call",
            true => idle_since = Instant::now(),
            false if idle_since.elapsed() > TO_BEGIN => return "its worker did not answer",
            false => {}
        }
        sleep(Duration::from_millis(20)).await;
    }
    std::future::pending().await
}

/// Whether systemd is stopping the machine, or this user's services as at their last logout.
pub async fn is_going_down(children: &Children) -> bool {
    let is_stopping = async |scope, runtime: Option<PathBuf>| {
        let ask = async { Tool::ask(children, "systemctl", &[scope, "is-system-running"]).await };
        runtime.is_some_and(|runtime| runtime.join("systemd/private").exists())
            && matches!(timeout(TO_ASK, ask).await, Ok(Ok(state)) if state.trim() == "stopping")
    };
    let runtime = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
    let (machine, user) =
        tokio::join!(is_stopping("--system", Some("/run".into())), is_stopping("--user", runtime));
    machine || user
}
