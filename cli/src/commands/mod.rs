//! The commands. None imports another; what two of them need is in `context`.

pub mod batch_size;
pub mod checkpoints;
pub mod config;
pub mod create;
pub mod daemon;
pub mod doctor;
pub mod handles;
pub mod install;
pub mod kernel;
pub mod learners;
pub mod model;
pub mod recipe;
pub mod run;
pub mod serve;
pub mod top;
pub mod usage;
pub mod warm;
pub mod work;
