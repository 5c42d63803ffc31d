//! Starts, watches and kills the process trees that hold learners.

pub mod board;
pub mod cgroup;
pub mod children;
pub mod death;
pub mod environment;
mod fork_server;
pub mod jobs;
pub mod logout;
pub mod oom;
pub mod pool;
pub mod reclaim;
pub mod slices;
pub mod snapshot;
mod spawning;
pub mod start;
pub mod tools;
pub mod tree;
pub mod trial;
mod user_scopes;
pub mod worker;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use gpud_proto::v1 as pb;
use gpud_wire::messages::Env;
use gpud_wire::{Allowance, Credentials};
use serde::{Deserialize, Serialize};

use crate::config::policy::Policy;
use crate::devices::monitor::Monitor;
pub use fork_server::UNUSED_EXIT;

/// A user's process is not trusted, and its messages are parsed on the thread that serves everyone.
pub const MOST_WORKER_BYTES: u64 = 4 << 20;
/// Text from a worker is recorded and shown to every user, so it is cut to this length.
pub const MOST_TEXT: usize = 2048;

/// The parts of the daemon that starting, measuring and killing a worker need.
pub struct Context {
    pub socket: String,
    pub monitor: Monitor,
    pub tree_maker: Arc<tree::TreeMaker>,
    pub pool: pool::Pool,
    pub reclaiming: reclaim::Reclaiming,
    pub oom: Mutex<oom::OomWatch>,
    /// How long a destroy waits for processes and memory.
    pub reclaim_timeout: Duration,
    pub policy: Mutex<Arc<Policy>>,
}

impl Context {
    pub fn new(
        socket: String,
        tree_maker: Arc<tree::TreeMaker>,
        reclaim_timeout: Duration,
        policy: Policy,
    ) -> std::io::Result<Self> {
        Ok(Self {
            socket,
            monitor: Monitor::start()?,
            pool: pool::Pool::new(tree_maker.clone()),
            tree_maker,
            reclaiming: Default::default(),
            oom: Mutex::default(),
            reclaim_timeout,
            policy: Mutex::new(Arc::new(policy)),
        })
    }

    /// The policy that is in force now.
    pub fn policy(&self) -> Arc<Policy> {
        crate::base::lock(&self.policy).clone()
    }
}

/// What a worker runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    pub kind: Kind,
    pub env: Env,
    pub cwd: String,
    /// Whom it runs as, if not the daemon's own user.
    pub user: Option<Credentials>,
    pub umask: Option<u32>,
    /// Its creator's `nice` and `ulimit`s.
    #[serde(default)]
    pub allowance: Option<Allowance>,
    /// A client's standard output, error and input, for a command.
    #[serde(skip)]
    pub streams: Option<Arc<crate::base::UntrustedFds>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Python(pb::Python),
    Command(Vec<String>),
}

/// The command line that makes an interpreter run one of the Python package's entry points.
fn python_argv(python: &pb::Python, entry: &str) -> Vec<String> {
    let code = format!(
        "import sys; sys.path[:] = sys.argv[1:] or sys.path; del sys.argv[1:]\n\
         from gpud._worker.entry import {entry}; {entry}()"
    );
    // Unbuffered, so that what C code prints is live too.
    let ours = ["-u".into(), "-c".into(), code];
    [&[python.executable.clone()][..], &python.flags, &ours, &python.library_path].concat()
}
