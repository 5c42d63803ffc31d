//! Figures about use: the metrics page, and each user's history.

pub mod metrics;
pub mod usage;
