//! Answers clients: gRPC calls, requests that pass descriptors, and scrapes of the metrics.

mod claims;
pub mod connections;
mod descriptors;
mod metering;
pub mod metrics;
pub mod service;
mod snapshots;
pub mod standby;
