//! The client's error type, whose variants group faults by what a caller can do about them.

use gpud_proto::{Code, Fault, Reason};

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
    /// The learner can never fit, is over a quota or has waited too long, or admission is stopped.
    #[error(transparent)]
    NotAdmitted(Fault),
    /// This user has too many handles, calls or sessions. [`Fault::reason`] says which to give up.
    #[error(transparent)]
    OverLimit(Fault),
    /// The learner ended during the call.
    #[error(transparent)]
    Ended(Fault),
    /// Its worker crashed, and the learner is back at its snapshot. The next call goes on from there.
    #[error(transparent)]
    Crashed(Fault),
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
            Code::ResourceExhausted => match fault.reason() {
                Reason::NotAdmitted => Self::NotAdmitted(fault),
                Reason::StorageFull | Reason::Overloaded => Self::OverLimit(fault),
                // Also with no reason, where a smaller batch is the remedy that is cheapest to try.
                _ => Self::OutOfMemory(fault),
            },
            Code::Aborted if fault.reason() == Reason::Crashed => Self::Crashed(fault),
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
            | Error::NotAdmitted(fault)
            | Error::OverLimit(fault)
            | Error::Ended(fault)
            | Error::Crashed(fault)
            | Error::Unavailable(fault)
            | Error::Other(fault) => fault,
            Error::Io { .. } => {
                Self::precondition(error.to_string(), "check the path and its permissions")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn over_grpc(fault: Fault) -> Error {
        tonic::Status::from(fault).into()
    }

    fn from_json(text: &str) -> Fault {
        serde_json::from_str(text).unwrap()
    }

    #[test]
    fn a_quota_or_a_limit_is_not_out_of_memory() {
        let error = |reason| over_grpc(Fault::exhausted(reason, "the same words", ""));
        assert!(matches!(error(Reason::OutOfMemory), Error::OutOfMemory(_)));
        assert!(matches!(error(Reason::HostMemory), Error::OutOfMemory(_)));
        assert!(matches!(error(Reason::NotAdmitted), Error::NotAdmitted(_)));
        assert!(matches!(error(Reason::StorageFull), Error::OverLimit(_)));
        assert!(matches!(error(Reason::Overloaded), Error::OverLimit(_)));
    }

    #[test]
    fn a_missing_or_unknown_reason_leaves_the_choice_to_the_code() {
        for reason in ["", r#""reason": null,"#, r#""reason": "of a later release","#] {
            let fault = from_json(&format!(r#"{{{reason} "code": 8, "message": "", "hint": ""}}"#));
            assert_eq!(fault.reason(), Reason::Unspecified);
            assert!(matches!(over_grpc(fault), Error::OutOfMemory(_)));
        }
    }

    #[test]
    fn json_has_the_reason_as_words_and_only_if_there_is_one() {
        let text = r#"{"code":8,"reason":"storage full","message":"m","hint":"h"}"#;
        assert_eq!(from_json(text), Fault::exhausted(Reason::StorageFull, "m", "h"));
        assert_eq!(serde_json::to_string(&from_json(text)).unwrap(), text);
        let plain = serde_json::to_string(&Fault::invalid("m", "h")).unwrap();
        assert_eq!(plain, r#"{"code":3,"message":"m","hint":"h"}"#);
    }
}
