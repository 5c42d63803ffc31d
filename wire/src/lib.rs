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

pub use channel::{AsyncChannel, Channel, Received};
pub use credentials::{Credentials, RUN_AS};
pub use process::{Identity, Process, children, descendants, own_environment, parent};
