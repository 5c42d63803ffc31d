//! Finds or starts a fork server whose workers behave as a newly started interpreter would.

use std::sync::{Arc, Mutex};

use gpud_proto::v1 as pb;
use gpud_wire::RunAs;
use gpud_wire::messages::Env;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;

use super::fork_server::{Condition, ForkServer, TreeRequest};
use super::tree::{Tree, TreeMaker};
use crate::base::lock;

/// Each server holds some hundred MiB. Beyond these numbers, the least recently used one is ended.
const MOST_SERVERS: usize = 32;
const MOST_OF_A_USER: usize = 4;

/// Prefixes of variables that the loader, the interpreter, `.pth` files or C libraries read once, at
/// start-up. Those that Python code reads while it is imported are observed by the fork server.
const FIXED_AT_START: &[&str] = &[
    "ATEN_",
    "BLIS_",
    "C10_",
    "COVERAGE_",
    "COV_CORE_",
    "CUBLAS",
    "CUDA_MODULE_",
    "CUDNN_",
    "DNNL_",
    "GLIBC_",
    "GLOG_",
    "GOMP_",
    "GOTO_",
    "HOME",
    "KMP_",
    "LANG",
    "LC_",
    "LD_",
    "MALLOC_",
    "MKL_",
    "NPY_",
    "NUMPY_",
    "NVIDIA_TF32_",
    "OMP_",
    "ONEDNN_",
    "OPENBLAS_",
    "OPENSSL_",
    "PYTHON",
    "PYTORCH_",
    "TORCH_",
    "TZ",
];

struct Entry {
    run_as: RunAs,
    python: pb::Python,
    env: Env,
    condition: watch::Receiver<Condition>,
    requests: mpsc::UnboundedSender<TreeRequest>,
    /// Whether it was started ahead of need, and no learner has asked for it since.
    is_guess: bool,
}

/// Names the server that a tree came from.
pub struct Origin(mpsc::WeakUnboundedSender<TreeRequest>);

pub struct Pool {
    tree_maker: Arc<TreeMaker>,
    /// The one that was used last is last.
    entries: Mutex<Vec<Entry>>,
    tasks: Mutex<JoinSet<()>>,
}

impl Entry {
    fn is_of(&self, run_as: &RunAs) -> bool {
        let uid = |run_as: &RunAs| run_as.user.as_ref().map(|user| user.uid);
        uid(&self.run_as) == uid(run_as)
    }

    fn is_importing(&self) -> bool {
        *self.condition.borrow() == Condition::Importing
    }

    /// Whether it is no use to anyone. What a guess failed at may have been mended since.
    fn is_spent(&self) -> bool {
        let has_failed = matches!(*self.condition.borrow(), Condition::Unusable(_));
        self.requests.is_closed() || (self.is_guess && has_failed)
    }

    fn suits(&self, run_as: &RunAs, python: &pb::Python, env: &Env) -> bool {
        let condition = self.condition.borrow();
        let imports = match &*condition {
            Condition::Ready(imports) => Some(imports),
            _ => None,
        };
        let matters = |name: &&String| {
            let covers = |read: &String| match read.strip_suffix('*') {
                Some(prefix) => name.starts_with(prefix),
                None => read == *name,
            };
            FIXED_AT_START.iter().any(|prefix| name.starts_with(prefix))
                || imports.is_some_and(|imports| imports.reads.iter().any(covers))
        };
        // A caller that has made the same imports has had the same variables set by them.
        let is_exported = |name| {
            imports
                .and_then(|i| i.exported.get(name))
                .is_some_and(|value| env.get(name) == Some(value))
        };
        let mut names = env.keys().chain(self.env.keys()).filter(matters);
        self.run_as == *run_as
            && self.python == *python
            && names.all(|name| env.get(name) == self.env.get(name) || is_exported(name))
    }
}

impl Pool {
    pub fn new(tree_maker: Arc<TreeMaker>) -> Self {
        Self { tree_maker, entries: Mutex::default(), tasks: Mutex::default() }
    }

    /// A tree whose worker waits for `Start`, or the reason to start cold.
    pub async fn take(
        &self,
        run_as: &RunAs,
        python: &pb::Python,
        env: &Env,
    ) -> Result<(Tree, Origin), String> {
        let python = without_path(python);
        // A server may turn out to read a variable that differs, or die; then another is tried.
        for _ in 0..6 {
            let (mut condition, requests) = self.find(run_as, &python, env);
            let origin = Origin(requests.downgrade());
            let now = condition.borrow().clone();
            match now {
                Condition::Importing => {
                    drop(requests);
                    let _ = condition.changed().await;
                }
                Condition::Unusable(reason) => return Err(reason),
                Condition::Ready(_) => {
                    let (request, tree) = oneshot::channel();
                    let _ = requests.send(request);
                    match tree.await {
                        Ok(tree) => return Ok((tree, origin)),
                        Err(_) => self.retire(&origin),
                    }
                }
            }
        }
        Err("no fork server stayed up".into())
    }

    /// Starts a server for a learner that may come. A user has one such guess at a time, and it
    /// takes neither a place nor the processor from a server that a learner has asked for.
    pub fn warm(&self, run_as: &RunAs, python: &pb::Python, env: &Env) {
        let python = without_path(python);
        let mut entries = lock(&self.entries);
        entries.retain(|entry| !entry.is_spent());
        if let Some(entry) = entries.iter().rfind(|entry| entry.suits(run_as, &python, env)) {
            if matches!(*entry.condition.borrow(), Condition::Ready(_)) {
                // A request that nobody waits for only puts off the server's exit.
                let _ = entry.requests.send(oneshot::channel().0);
            }
            return;
        }
        entries.retain(|entry| !(entry.is_guess && entry.is_of(run_as)));
        let own = || entries.iter().filter(|entry| entry.is_of(run_as));
        let has_room = own().count() < MOST_OF_A_USER && entries.len() < MOST_SERVERS;
        if has_room && !own().any(Entry::is_importing) {
            entries.insert(0, Entry { is_guess: true, ..self.start(run_as, python, env.clone()) });
        }
    }

    pub fn retire(&self, origin: &Origin) {
        if let Some(requests) = origin.0.upgrade() {
            lock(&self.entries).retain(|entry| !entry.requests.same_channel(&requests));
        }
    }

    /// Ends every server, and waits for them.
    pub async fn close(&self) {
        lock(&self.entries).clear();
        let tasks = std::mem::take(&mut *lock(&self.tasks));
        tasks.join_all().await;
    }

    fn find(
        &self,
        run_as: &RunAs,
        python: &pb::Python,
        env: &Env,
    ) -> (watch::Receiver<Condition>, mpsc::UnboundedSender<TreeRequest>) {
        let mut entries = lock(&self.entries);
        entries.retain(|entry| !entry.is_spent());
        let entry = match entries.iter().rposition(|entry| entry.suits(run_as, python, env)) {
            Some(at) => Entry { is_guess: false, ..entries.remove(at) },
            None => {
                // A wrong guess would slow these imports down.
                entries.retain(|it| !(it.is_guess && it.is_of(run_as) && it.is_importing()));
                self.start(run_as, python.clone(), env.clone())
            }
        };
        let found = (entry.condition.clone(), entry.requests.clone());
        // A server that a request is waiting for is never ended.
        let settled = |entry: &Entry| entry.is_guess || !entry.is_importing();
        let is_own = |entry: &Entry| entry.is_of(run_as);
        while let Some(oldest) = entries.iter().position(|entry| settled(entry) && is_own(entry))
            && entries.iter().filter(|entry| is_own(entry)).count() >= MOST_OF_A_USER
        {
            entries.remove(oldest);
        }
        while let Some(oldest) =
            entries.iter().position(settled).filter(|_| entries.len() >= MOST_SERVERS)
        {
            entries.remove(oldest);
        }
        entries.push(entry);
        found
    }

    fn start(&self, run_as: &RunAs, python: pb::Python, env: Env) -> Entry {
        let (announce, condition) = watch::channel(Condition::Importing);
        let (requests, inbox) = mpsc::unbounded_channel();
        let tree_maker = self.tree_maker.clone();
        let server = ForkServer {
            tree_maker,
            run_as: run_as.clone(),
            python: python.clone(),
            env: env.clone(),
            condition: announce,
            requests: inbox,
        };
        let mut tasks = lock(&self.tasks);
        while tasks.try_join_next().is_some() {}
        tasks.spawn(server.run());
        Entry { run_as: run_as.clone(), python, env, condition, requests, is_guess: false }
    }
}

/// Each worker sets its own path, so one server is for all.
fn without_path(python: &pb::Python) -> pb::Python {
    pb::Python { path: Vec::new(), ..python.clone() }
}
