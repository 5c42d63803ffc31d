//! Keeps a user's daemon alive past a logout, or says what that takes.
//!
//! | Where the daemon runs | What a logout does |
//! |---|---|
//! | In a login's scope, as one that starts on demand over SSH | Nothing, unless `KillUserProcesses` is on. Then it ends with that login, even if the user has others or lingers |
//! | In a unit that is part of a desktop's session, as the applications that GNOME starts are | It ends with that login too |
//! | Elsewhere under the user's systemd, as the user service | It ends at the last logout, unless the user lingers |

use std::time::Duration;

use gpud_wire::paths;
use tokio::time::timeout;

use super::children::Children;
use super::tools::Tool;
use super::user_scopes::{self, Home};
use crate::platform::users;

/// A client waits for the daemon meanwhile.
const PATIENCE: Duration = Duration::from_secs(5);

/// Which logout ends this daemon and its workers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Logout {
    None,
    /// The user's last, unless the user lingers.
    Last,
    /// That of the login which started it.
    Own,
}

impl Logout {
    /// Finds that out. A daemon that `may_move` leaves a unit that would end it too soon, since it
    /// serves the user's other logins too, or without a signal, on which it parks its learners.
    /// Call it before starting any process.
    pub async fn settle(children: &Children, may_move: bool) -> Self {
        let (logout, is_signalled) = match Home::find() {
            Home::Managed(unit) => {
                let question = ["--user", "show", "--property=PartOf,KillMode", "--", &unit];
                let answer = timeout(PATIENCE, Tool::ask(children, "systemctl", &question)).await;
                Self::of_unit(&answer.ok().and_then(Result::ok).unwrap_or_default())
            }
            Home::Login if timeout(PATIENCE, logind_kills(children)).await == Ok(true) => {
                (Self::Own, true)
            }
            Home::Login | Home::Other => return Self::None,
        };
        let moves = may_move && (logout == Self::Own || !is_signalled);
        match moves && user_scopes::enter(children, &[std::process::id()], Vec::new()).await {
            true => Self::Last,
            false => logout,
        }
    }

    /// Which logout stops a unit with these properties, and whether all its processes then get
    /// SIGTERM. Those in a tab of GNOME's terminal do not.
    fn of_unit(properties: &str) -> (Self, bool) {
        let has = |wanted| properties.split(['=', ' ', '\n']).any(|word| word == wanted);
        let logout = if has("graphical-session.target") { Self::Own } else { Self::Last };
        (logout, !["process", "mixed", "none"].into_iter().any(has))
    }

    /// What the creator of a kept learner must be told, if anything.
    pub fn warning(self, user: &str) -> Option<String> {
        const LINGER: &str = "`loginctl enable-linger` turns on lingering, which lets your programs \
             run while you are logged out";
        match self {
            Self::None => None,
            Self::Last if users::lingers(user) => None,
            Self::Last => Some(format!(
                "this kept learner will stop at your last logout, when systemd ends your daemon; {LINGER}"
            )),
            Self::Own => Some(format!(
                "this kept learner will stop with the login that started your daemon; {LINGER}, \
                 and then `gpud install --user` gives later learners a daemon that needs no login"
            )),
        }
    }
}

/// Whether logind kills this user's processes when their login ends.
async fn logind_kills(children: &Children) -> bool {
    let question = [
        "get-property",
        "org.freedesktop.login1",
        "/org/freedesktop/login1",
        "org.freedesktop.login1.Manager",
        "KillUserProcesses",
        "KillOnlyUsers",
        "KillExcludeUsers",
    ];
    let Ok(answer) = Tool::ask(children, "busctl", &question).await else { return false };
    kills(&answer, &users::cached_name(paths::own_uid()).await)
}

/// Applies logind's rule to an answer such as `b true`, `as 0` and `as 1 "root"`, a line each.
fn kills(answer: &str, user: &str) -> bool {
    let [switch, only, excluded] = answer.lines().collect::<Vec<_>>()[..] else { return false };
    let has_user = |list: &str| list.split(' ').any(|word| word == format!("\"{user}\""));
    let is_empty = |list: &str| list == "as 0";
    let is_excluded = if is_empty(excluded) { user == "root" } else { has_user(excluded) };
    !is_excluded && if is_empty(only) { switch == "b true" } else { has_user(only) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_desktops_units_end_with_it_or_send_no_signal() {
        let of = Logout::of_unit;
        let application = "KillMode=control-group\nPartOf=a.target graphical-session.target\n";
        assert_eq!(of(application), (Logout::Own, true));
        assert_eq!(of("KillMode=process\nPartOf=\n"), (Logout::Last, false));
        assert_eq!(of("KillMode=control-group\nPartOf=\n"), (Logout::Last, true));
        assert_eq!(of("Failed to connect to bus: No medium found\n"), (Logout::Last, true));
    }

    #[test]
    fn loginds_lists_outrank_its_switch() {
        for (answer, killed) in [
            ("b false\nas 0\nas 0\n", &[][..]),
            ("b true\nas 0\nas 0\n", &["al", "alice"]),
            ("b true\nas 0\nas 1 \"alice\"\n", &["root", "al"]),
            ("b false\nas 2 \"bob\" \"alice\"\nas 0\n", &["alice"]),
            ("b true\nas 2 \"al\" \"alice\"\nas 1 \"alice\"\n", &["al"]),
            ("Failed to connect to bus: No such file or directory\n", &[]),
        ] {
            let users = ["root", "al", "alice"].into_iter();
            assert_eq!(users.filter(|user| kills(answer, user)).collect::<Vec<_>>(), killed);
        }
    }
}
