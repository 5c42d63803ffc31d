//! Every message on a [`crate::Channel`] that crosses a crate or a language.
//!
//! Keepers and workers outlive the daemon that started them, so a later daemon must go on
//! understanding these: add fields with defaults, and never change the meaning of one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Identity;
use crate::mps::Mps;

/// Environment variables.
pub type Env = BTreeMap<String, String>;

/// The first byte on the daemon's socket from a client that wants a descriptor channel, not gRPC.
/// HTTP/2 always starts with `P`. The daemon answers with one byte and the channel.
pub const DESCRIPTOR_GREETING: u8 = b'F';

/// The exit code of a shell, and of `gpud launch`, for a program that it cannot execute.
pub const CANNOT_RUN: u8 = 126;

/// From the daemon to a keeper.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum ToKeeper {
    /// The tree now holds a learner. Descriptors: the read ends of its standard output and error,
    /// and the channel on which the worker sends [`FromWorkerToKeeper`].
    Assign {
        /// The process whose exit ends the learner.
        owner: Option<Identity>,
        /// For a learner that has GPUs: whom to tell before its processes are killed.
        #[serde(default)]
        mps: Option<Mps>,
        /// The list of its named shared memory, which ends with its owner.
        #[serde(default)]
        shared_memory: Option<String>,
        /// For a command, whose output filters may finish after it has exited.
        #[serde(default)]
        command: Option<CommandFacts>,
    },
    /// Send the output so far, and all later output, to the socket in this message.
    Listen,
    /// Send a copy of the recent output to the socket in this message, and then close it.
    Watch {
        /// Whether to send later output too.
        follow: bool,
        /// Where to begin. With this, each datagram is a [`crate::pieces::Piece`].
        #[serde(default)]
        from: Option<u64>,
    },
    /// Send an optional [`LastLine`] to the socket in this message.
    LastLine,
    /// Kill the tree.
    Kill,
}

/// The last line of a worker's output that shows anything.
#[derive(Debug, Serialize, Deserialize)]
pub struct LastLine {
    /// The line.
    pub text: String,
    /// How long ago the worker last wrote.
    pub age_seconds: f64,
}

/// What a keeper must know of a command.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CommandFacts {
    /// The device and inode of its standard input, if it was lent one.
    pub input: Option<(u64, u64)>,
}

/// From a keeper to the daemon, in this order.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum FromKeeper {
    /// The tree exists, and its worker waits for orders.
    Hello {
        /// The keeper's pid.
        keeper: u32,
        /// The worker's pid.
        worker: u32,
    },
    /// The keeper is about to kill whatever is left. If the learner has no owner, a sealed memfd
    /// has the [`crate::pieces`] of its recent output.
    Ending {
        /// Why.
        why: Why,
        /// The last of what the tree wrote to standard error.
        stderr_tail: String,
        /// The filters of a command that it has stopped waiting for, and why.
        #[serde(default)]
        unfinished: Option<String>,
        /// Whether those were still at work.
        #[serde(default)]
        cut_short: bool,
    },
    /// No process of the tree is left.
    Swept {
        /// How many the sweep reaped.
        processes: u32,
    },
}

/// Why a keeper ends its tree.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Why {
    /// The worker exited with this code.
    Exited(i32),
    /// The worker was killed by this signal.
    Killed(i32),
    /// The daemon said so.
    Ordered,
    /// The owner's process has exited.
    OwnerGone,
    /// The keeper was sent this signal.
    Signalled(i32),
}

/// From a Python worker to its keeper.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum FromWorkerToKeeper {
    /// Later output goes to the socket in this message.
    Sink,
    /// Forward all output written so far, then answer [`FromKeeperToWorker::Flushed`].
    Flush {
        /// Repeated in the answer.
        ticket: u64,
    },
    /// Drop the output that no client has taken. Whoever waits for the work will see it.
    Discard,
    /// Add this to the recent output, as if it were on standard error, but send it to no client.
    Note {
        /// The text.
        text: String,
    },
    /// Write the [`crate::pieces`] of the recent output to the file in this message.
    Save {
        /// Where to begin.
        from: u64,
    },
    /// The file in this message has what an earlier worker of the learner had saved.
    Recall,
}

/// From a keeper to its Python worker.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum FromKeeperToWorker {
    /// Output has been read since the last flush, so empty pipes do not mean that it has been sent.
    Dirty,
    /// The flush is done.
    Flushed {
        /// From the request.
        ticket: u64,
        /// How many bytes the learner has written. An older keeper, which knows only `Sink` and
        /// `Flush`, leaves it out.
        written: u64,
    },
}

/// From the daemon to a worker or a fork server.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum ToWorker {
    /// To `gpud launch`: become this program. Descriptors, if any: its standard output and error,
    /// and perhaps its standard input.
    Launch {
        /// The program and its arguments.
        argv: Vec<String>,
        /// Its whole environment.
        env: Env,
        /// Its working directory.
        cwd: String,
        /// Whether it takes over this channel, as its standard input.
        keep_channel: bool,
        /// Its umask, if not the launcher's own.
        #[serde(default)]
        umask: Option<u32>,
    },
    /// To a fork server: import these modules.
    Preload {
        /// Their names.
        modules: Vec<String>,
    },
    /// To a fork server: make a tree. Descriptors: the keeper's channel, the worker's channel, and
    /// the gpud executable.
    Fork,
    /// To a Python worker: hold a learner. Descriptors: standard output and error, the channel to
    /// the keeper, and the activity page.
    Start {
        /// Its whole environment.
        env: Env,
        /// Its working directory.
        cwd: String,
        /// Its `sys.path`, unless empty.
        path: Vec<String>,
        /// The daemon's socket, from which it fetches handles.
        #[serde(default)]
        daemon: String,
        /// Where it lists the named shared memory that it makes.
        #[serde(default)]
        shared_memory: String,
    },
    /// To a Python worker: serve calls on the socket in this message.
    Connect,
    /// To a Python worker: do this job. Descriptors: the job's own channel, on which the worker
    /// sends [`FromJob`] and whose closing cancels the job, and then the memfd of each handle.
    Job {
        /// "build", "train", "evaluate", "predict", "export", "memory", "finish", "park" or "restore".
        kind: String,
        /// The request of that call, or the `Model` to build.
        request: serde_json::Value,
        /// The id and label of each handle, in the order of the descriptors.
        handles: Vec<(String, String)>,
    },
}

/// From a worker to the daemon, on a job's channel.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum FromJob {
    /// Steps were taken.
    Progress {
        /// A list with the `Progress` of each.
        steps: serde_json::Value,
    },
    /// Some of the files that a snapshot holds, which are the descriptors in this message. The
    /// daemon sends the same to a worker that restores it.
    Files,
    /// The job is done. If it made a file, that is the sealed memfd in this message.
    Done {
        /// The `Metrics` of an evaluation.
        result: serde_json::Value,
    },
    /// The job has failed.
    Failed {
        /// The `Fault`.
        fault: serde_json::Value,
    },
}

/// From a worker or a fork server to the daemon.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum FromWorker {
    /// It has done what it was told.
    Ready {
        /// From a fork server: the environment variables that its imports read. `A_*` is a prefix.
        #[serde(default)]
        reads: Vec<String>,
        /// From a fork server: the variables that its imports set.
        #[serde(default)]
        exported: Env,
    },
    /// It cannot start.
    Failed {
        /// Why.
        reason: String,
        /// From `gpud launch`: the code with which it is about to exit.
        #[serde(default)]
        exit_code: Option<u8>,
    },
    /// A forked worker would not behave as a new process does.
    Unfit {
        /// Why.
        reason: String,
        /// Whether that is so for all its server's workers, because files have changed.
        stale: bool,
    },
    /// Its CUDA context is beyond use.
    Ruined {
        /// The first error.
        reason: String,
    },
}

/// A request on a descriptor channel. The answer is a `Result` with a `Fault`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum DescriptorRequest {
    /// Keep the sealed memfd in this message. The answer is the `Handle`.
    StoreHandle {
        /// The session that owns it.
        session: String,
        /// What it holds.
        label: String,
    },
    /// The answer is the `Handle`, with its memfd.
    OpenHandle {
        /// Its id.
        handle: String,
    },
    /// Keep the standard output, error and input in this message for the session's next command
    /// that asks for them.
    LendStreams {
        /// The session.
        session: String,
    },
    /// The answer carries a socket: for calls to a Python worker, or with a command's output.
    Connect {
        /// The learner's id.
        learner: String,
    },
    /// A Python worker is about to take a snapshot, and go on. The answer carries its socket to a
    /// trial worker. It then sends [`FromJob`] as for a parking. This is the channel's last request.
    Snapshot {
        /// Whether the daemon is to hold it, and answer again once it does.
        is_for_recovery: bool,
    },
    /// A process of an `on_demand` learner is about to use CUDA. Lines of `{"Waiting": text}` may
    /// come first, and the answer is the variables of its grant. Shutting the channel for writing
    /// withdraws the claim. This is the channel's last request.
    Claim {
        /// The learner's id.
        learner: String,
        /// Whether the process has initialised the driver, and so cannot change its GPUs.
        is_fixed: bool,
    },
}

/// The first byte of a datagram of output that a keeper sends to a client.
pub mod stream {
    /// Standard output.
    pub const STDOUT: u8 = 1;
    /// Standard error.
    pub const STDERR: u8 = 2;
    /// Added to either for a watcher that has missed output before this datagram.
    pub const AFTER_GAP: u8 = 0x80;
    /// Added to either if the datagram is a [`crate::pieces::Piece`].
    pub const PLACED: u8 = 0x40;
}
