//! What gpud's processes share apart from gRPC: channels, messages, processes and paths.

pub mod beacon;
mod channel;
mod credentials;
pub mod messages;
pub mod mounts;
pub mod mps;
pub mod paths;
mod process;
pub mod scheduler;
pub mod shared_memory;

pub use channel::{AsyncChannel, Channel, Received};
pub use credentials::{Credentials, RUN_AS};
pub use process::{
    Identity, Process, children, cpu_ticks, descendants, io_bytes, is_runnable, own_environment,
    parent,
};
