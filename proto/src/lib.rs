//! The `gpud.v1` schema, and the error type that travels with it.

mod fault;
pub mod training;
pub mod units;
mod words;

pub use fault::{Fault, clip};
pub use tonic::Code;
pub use v1::Reason;

/// Generated from `gpud/v1/gpud.proto`.
pub mod v1 {
    tonic::include_proto!("gpud.v1");
}

/// The schema as an encoded `FileDescriptorSet`, for server reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
/// The size of the pieces in which gpud sends a handle. gRPC libraries take 4 MiB by default.
pub const CHUNK_BYTES: usize = 1 << 20;
/// The protocol revision of this release. It rises when a client needs something new of the daemon.
pub const PROTOCOL: u32 = 1;
/// This release.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The id and name of the device whose memory is host RAM.
pub const CPU: &str = "cpu";

impl v1::End {
    /// An end with no exit status.
    pub fn new(cause: v1::Cause, message: impl Into<String>) -> Self {
        Self { cause: cause.into(), message: message.into(), ..Self::default() }
    }
}
