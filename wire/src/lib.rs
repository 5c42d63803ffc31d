//! What gpud's processes share apart from gRPC: channels, messages, processes and paths.

mod allowance;
pub mod beacon;
mod channel;
mod credentials;
pub mod messages;
pub mod mounts;
pub mod mps;
pub mod paths;
pub mod pieces;
mod process;
pub mod scheduler;
pub mod shared_memory;

pub use allowance::Allowance;
pub use channel::{AsyncChannel, Channel, Received};
pub use credentials::{Credentials, RUN_AS, RunAs};
pub use process::{
    Identity, Process, children, cpu_ticks, descendants, io_bytes, is_runnable, own_environment,
    parent,
};
