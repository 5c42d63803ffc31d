//! What can go wrong, by what a caller would do about it.

use gpud_proto::{Code, Fault};

/// The result of a call on a [`Session`](crate::Session), learner or handle.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Each [`Fault`] has a message, and a hint that says what to do.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request, the model or the data is wrong. Nothing was lost.
    #[error(transparent)]
    Invalid(Fault),
    /// The session, learner or handle does not exist.
    #[error(transparent)]
    NotFound(Fault),
    /// A kept learner has the name already.
    #[error(transparent)]
    AlreadyExists(Fault),
    /// The machine or the learner is in no state for this, as after training has diverged.
    #[error(transparent)]
    Precondition(Fault),
    /// Device or host memory ran out. The learner lives, and a smaller batch may work.
    #[error(transparent)]
    OutOfMemory(Fault),
    /// The learner ended during the call.
    #[error(transparent)]
    Ended(Fault),
    /// The daemon cannot be reached. After connecting again, its learners may still be there.
    #[error(transparent)]
    Unavailable(Fault),
    /// Any other refusal.
    #[error(transparent)]
    Other(Fault),
    /// Reading or writing failed on this side.
    #[error("cannot {doing}: {source}")]
    Io {
        /// What was being done.
        doing: String,
        /// What the operating system said.
        source: std::io::Error,
    },
}

impl Error {
    pub(crate) fn io(doing: impl Into<String>) -> impl FnOnce(std::io::Error) -> Self {
        |source| Self::Io { doing: doing.into(), source }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault.code() {
            Code::InvalidArgument => Self::Invalid(fault),
            Code::NotFound => Self::NotFound(fault),
            Code::AlreadyExists => Self::AlreadyExists(fault),
            Code::FailedPrecondition => Self::Precondition(fault),
            Code::ResourceExhausted => Self::OutOfMemory(fault),
            Code::Aborted => Self::Ended(fault),
            Code::Unavailable | Code::DeadlineExceeded => Self::Unavailable(fault),
            _ => Self::Other(fault),
        }
    }
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        Fault::from(status).into()
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(fault)
            | Error::NotFound(fault)
            | Error::AlreadyExists(fault)
            | Error::Precondition(fault)
            | Error::OutOfMemory(fault)
            | Error::Ended(fault)
            | Error::Unavailable(fault)
            | Error::Other(fault) => fault,
            Error::Io { .. } => {
                Self::precondition(error.to_string(), "check the path and its permissions")
            }
        }
    }
}
