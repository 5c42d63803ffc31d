//! The host: sockets, cgroups, file ownership, user names, systemd and the job scheduler.

pub(crate) mod control_groups;
pub(crate) mod listener;
pub(crate) mod scheduler;
pub mod systemd;
pub mod trust;
pub mod users;
