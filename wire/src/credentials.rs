//! The identity and the limits under which a daemon runs a user's processes.

use serde::{Deserialize, Serialize};

use crate::Allowance;

/// The variable in which the daemon gives a new child its [`RunAs`], as JSON. The child then waits
/// for one message on its standard input.
pub const RUN_AS: &str = "GPUD_RUN_AS";

/// What a child of the daemon takes on. Where one is missing, it keeps the daemon's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunAs {
    /// Its user.
    pub user: Option<Credentials>,
    /// Its niceness and resource limits.
    pub allowance: Option<Allowance>,
}

/// A user, with the groups that the calling process had.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    /// The user.
    pub uid: u32,
    /// The primary group.
    pub gid: u32,
    /// The supplementary groups.
    pub groups: Vec<u32>,
}
