//! What outlives the daemon: a record of each session, handle and learner, kept by the holder.

pub mod holder;
pub mod records;
