//! The small programs that run beside a worker: its keeper, its launcher, and the doctor's probe.
//!
//! None of them starts a runtime or a thread.

mod filters;
mod history;
pub mod keeper;
pub mod launch;
mod mps;
mod output;
pub mod privileges;
pub mod probe;
mod sweep;
