//! `Fault`, the error type of the daemon and its clients, and its conversion to a gRPC status.
//!
//! Assumed: gRPC clients may refuse headers over 8 KiB, as gRPC's `PROTOCOL-HTTP2.md` says.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::v1::Reason;

/// An error as users see it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    code: i32,
    #[serde(default, skip_serializing_if = "is_unspecified", with = "reason_word")]
    reason: Reason,
    /// What happened.
    pub message: String,
    /// What to do about it. Empty if there is nothing useful to say.
    pub hint: String,
}

impl Fault {
    /// An error with a gRPC status code.
    pub fn new(code: Code, message: impl Into<String>, hint: impl Into<String>) -> Self {
        let reason = Reason::Unspecified;
        Self { code: code.into(), reason, message: message.into(), hint: hint.into() }
    }

    /// The same error, with a reason that tells it from others of its status code.
    pub fn because(self, reason: Reason) -> Self {
        Self { reason, ..self }
    }

    /// Something has run out, and `reason` says what.
    pub fn exhausted(reason: Reason, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(Code::ResourceExhausted, message, hint).because(reason)
    }

    /// The request is wrong whatever the state of the machine.
    pub fn invalid(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message, hint)
    }

    /// The request cannot be served until something about the machine changes.
    pub fn precondition(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(Code::FailedPrecondition, message, hint)
    }

    /// The thing named does not exist.
    pub fn not_found(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(Code::NotFound, message, hint)
    }

    /// The daemon is gone or going; a later attempt may work.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(Code::Unavailable, message, "try again; `gpud doctor` checks the daemon")
    }

    /// The operating system refused something that gpud needs.
    pub fn system(doing: &str, error: impl std::fmt::Display) -> Self {
        let hint = "check free memory, and the limits on processes and open files (`ulimit -a`)";
        Self::new(Code::Internal, format!("cannot {doing}: {error}"), hint)
    }

    /// The gRPC status code.
    pub fn code(&self) -> Code {
        self.code.into()
    }

    /// What tells it from other errors of its status code, if anything does.
    pub fn reason(&self) -> Reason {
        self.reason
    }
}

fn is_unspecified(reason: &Reason) -> bool {
    *reason == Reason::Unspecified
}

/// A reason in JSON. One from a later release reads as unspecified, so that its fault is not lost.
mod reason_word {
    use serde::de::IntoDeserializer;
    use serde::{Deserialize, Deserializer, Serializer};

    use crate::v1::Reason;
    use crate::words::reason;

    pub fn serialize<S: Serializer>(value: &Reason, out: S) -> Result<S::Ok, S::Error> {
        reason::serialize(&(*value).into(), out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Reason, D::Error> {
        let word = Option::<String>::deserialize(input)?.unwrap_or_default();
        let known: Result<_, D::Error> = reason::deserialize(word.into_deserializer());
        Ok(known.ok().and_then(|number| number.try_into().ok()).unwrap_or_default())
    }
}

/// Cuts a text to about `most` bytes. It keeps the start and the end, since a traceback ends with
/// its error.
pub fn clip(text: &str, most: usize) -> String {
    if text.len() <= most {
        return text.into();
    }
    let boundary = |from: usize| (from..).find(|&at| text.is_char_boundary(at)).unwrap_or(0);
    format!(
        "{} [...] {}",
        &text[..boundary(most / 3)],
        &text[boundary(text.len() - most * 2 / 3)..]
    )
}

impl From<Fault> for Status {
    fn from(fault: Fault) -> Self {
        let metadata = HashMap::from([("hint".to_owned(), clip(&fault.hint, 500))]);
        // Clients drop headers of more than 8 KiB, and the message is in them twice: as base64, and
        // with three bytes for each that is not a letter or a digit.
        let fits = |message: &String| {
            let escaped = message.bytes().filter(|byte| !byte.is_ascii_alphanumeric()).count();
            message.len() * 7 / 3 + escaped * 2 <= 6500
        };
        let mut shorter = (5..=28).rev().map(|hundreds| clip(&fault.message, hundreds * 100));
        let message = shorter.find(fits).unwrap_or_default();
        let details = ErrorDetails::with_error_info(fault.reason.as_str_name(), "gpud", metadata);
        Status::with_error_details(fault.code(), message, details)
    }
}

impl From<Status> for Fault {
    fn from(status: Status) -> Self {
        match status.get_details_error_info() {
            Some(mut info) => {
                let hint = info.metadata.remove("hint").unwrap_or_default();
                let reason = Reason::from_str_name(&info.reason).unwrap_or_default();
                Self::new(status.code(), status.message(), hint).because(reason)
            }
            None if status.code() == Code::Unimplemented => Self::precondition(
                "the daemon does not know this call: it is another version or another program",
                "run `gpud stop` with the gpud that started it, or upgrade it",
            ),
            None if status.code() == Code::OutOfRange => {
                Self::invalid(status.message(), "send a smaller request")
            }
            // Without details it did not come from the daemon, so the transport failed.
            None => {
                Self::unavailable(format!("lost contact with the daemon: {}", status.message()))
            }
        }
    }
}
