//! The gpud daemon. It starts learners' workers, measures their memory, and serves gRPC.
//!
//! Each folder is a layer, and imports only those listed before it:
//!
//! | Layer | Job |
//! |---|---|
//! | `base` | Ids, the time, locks and descriptors |
//! | `platform` | The host: sockets, users, systemd and the job scheduler |
//! | `config` | The config file, and the policy that it sets |
//! | `ledger` | The rules of admission, parking and ending, without I/O |
//! | `devices` | Measures GPUs and host memory |
//! | `access` | Who is calling, and how much they may do |
//! | `workers` | Starts, watches and kills process trees |
//! | `store` | What outlives the daemon, and the machine |
//! | `supervisor` | Owns the ledger, and carries out its decisions |
//! | `telemetry` | Metrics and the usage history |
//! | `api` | Answers requests |
//! | `server` | Starts and stops all of these |
//!
//! The daemon never initialises CUDA and never reads a pickle. It expects a single-threaded
//! runtime, so that spawning a child cannot race with reaping one.

mod access;
mod api;
mod base;
pub mod config;
mod devices;
mod ledger;
pub mod platform;
mod server;
mod store;
mod supervisor;
mod telemetry;
mod workers;

pub use api::service::check_options;
pub use server::{Options, Server};
pub use store::disk::has_kept;
pub use store::holder::run as run_holder;
pub use store::records::rewrite_record;
pub use telemetry::usage::{SYSTEM_DIRECTORY as SYSTEM_HISTORY, user_directory as user_history};
