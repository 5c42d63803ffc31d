//! What outlives the daemon: a record of each session, handle and learner, kept by the holder, and
//! for what is kept also on the disk.

pub mod disk;
pub mod holder;
pub mod records;
