//! Reads the GPUs on one thread of its own, so that a hung driver blocks nothing else.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use gpud_proto::Fault;
use tokio::sync::oneshot;

use super::{Survey, driver_fault, nvml};
use crate::base::lock;

/// Without persistence mode the driver takes seconds for each GPU that it wakes.
pub const WAKING: Duration = Duration::from_secs(30);

pub type Answer = Result<Arc<Survey>, Fault>;

struct Request {
    /// The GPUs to read again; all if `None`.
    only: Option<Vec<String>>,
    reply: oneshot::Sender<Answer>,
}

#[derive(Default)]
struct Shared {
    latest: Arc<Survey>,
    /// When the thread entered the driver, if it has not come back.
    inside_since: Option<Instant>,
}

pub struct Monitor {
    requests: Sender<Request>,
    shared: Arc<Mutex<Shared>>,
}

impl Monitor {
    pub fn start() -> io::Result<Self> {
        let (requests, inbox) = channel();
        let shared = Arc::<Mutex<Shared>>::default();
        let theirs = shared.clone();
        thread::Builder::new().name("nvml".into()).spawn(move || serve(&inbox, &theirs))?;
        Ok(Self { requests, shared })
    }

    /// The last survey that worked, however old.
    pub fn latest(&self) -> Arc<Survey> {
        lock(&self.shared).latest.clone()
    }

    /// A survey in which the GPUs in `only`, or all, were read after this call.
    pub async fn read(&self, only: Option<Vec<String>>, patience: Duration) -> Answer {
        let silent =
            || driver_fault("NVML does not answer", "check `nvidia-smi` and the kernel log");
        // Time that the driver has already spent hanging counts against the caller's patience.
        let hung = lock(&self.shared).inside_since.map(|since| since.elapsed()).unwrap_or_default();
        let patience = patience.checked_sub(hung).ok_or_else(silent)?;
        let (reply, answer) = oneshot::channel();
        self.requests.send(Request { only, reply }).map_err(|_| silent())?;
        tokio::time::timeout(patience, answer).await.ok().and_then(Result::ok).ok_or_else(silent)?
    }
}

fn serve(inbox: &Receiver<Request>, shared: &Mutex<Shared>) {
    let mut driver = None;
    let mut survey = Survey::default();
    while let Ok(first) = inbox.recv() {
        let batch: Vec<_> = [first].into_iter().chain(inbox.try_iter()).collect();
        let wanted = |uuid: &str| {
            batch.iter().any(|request| {
                request.only.as_ref().is_none_or(|ids| ids.iter().any(|id| id == uuid))
            })
        };
        lock(shared).inside_since = Some(Instant::now());
        // A driver that is missing or broken is tried again each time, since it may be repaired.
        let answer = match driver.take().map_or_else(nvml::open, |open| Ok(Some(open))) {
            Ok(Some(open)) => nvml::update(driver.insert(open), &mut survey, wanted),
            other => other.map(drop),
        }
        .map(|()| Arc::new(survey.clone()));
        let mut shared = lock(shared);
        shared.inside_since = None;
        if let Ok(survey) = &answer {
            shared.latest = survey.clone();
        }
        drop(shared);
        for request in batch {
            let _ = request.reply.send(answer.clone());
        }
    }
}
