//! Takes out of a report what its author would not want to publish.

use std::env;

use gpud_daemon::platform::users;
use gpud_wire::paths;

/// An error or a line of the log, without the text that a user wrote.
pub fn without_users_text(text: &str) -> String {
    without_quoted(text).lines().map(without_config).collect::<Vec<_>>().join("\n")
}

/// An error in the config is `PATH, line N: WHY`, where `WHY` may repeat a key or the whole line.
fn without_config(line: &str) -> String {
    let cut = line.split_once(", line ").and_then(|(path, rest)| {
        let number: u64 = rest.split_once(':')?.0.parse().ok()?;
        Some(format!("{path}, line {number} has an error, which `gpud config check` shows"))
    });
    cut.unwrap_or_else(|| line.into())
}

/// Empties all double quotes. The daemon's log and its errors put a user's text in those, with
/// escapes: a learner's name, a reason, an exception's message.
fn without_quoted(text: &str) -> String {
    let (mut kept, mut rest) = (String::new(), text.chars());
    while let Some(next) = rest.next() {
        kept.push(next);
        if next == '"' {
            while let Some(inside) = rest.next().filter(|&inside| inside != '"') {
                if inside == '\\' {
                    rest.next();
                }
            }
            kept += "...\"";
        }
    }
    kept
}

/// Hides the users' names that paths would show.
pub struct Mask(Vec<(String, &'static str)>);

impl Mask {
    pub fn of_this_user() -> Self {
        let home = env::home_dir().map(|home| home.to_string_lossy().into_owned());
        Self::new(home.as_deref(), users::name(paths::own_uid()).as_deref())
    }

    fn new(home: Option<&str>, user: Option<&str>) -> Self {
        let home = home.map(|home| home.trim_end_matches('/')).filter(|it| it.starts_with('/'));
        let home = home.map(|home| (home.into(), "~"));
        // Only in paths, since a user may be called `gpu` or `test`.
        let user = user.filter(|&name| name != "root").map(|name| (format!("/{name}"), "/$USER"));
        Self(home.into_iter().chain(user).collect())
    }

    pub fn apply(&self, text: &str) -> String {
        let text = self.0.iter().fold(text.into(), |text: String, (private, stand_in)| {
            let mut pieces = text.split(private.as_str());
            let first = pieces.next().unwrap_or_default().to_owned();
            pieces.fold(first, |shown, after| {
                let is_longer_name = after.starts_with(char::is_alphanumeric);
                shown + if is_longer_name { private } else { stand_in } + after
            })
        });
        without_homes(&text)
    }
}

/// People use each other's environments, and under `sudo` even their own home is another's.
fn without_homes(text: &str) -> String {
    let is_in_name = |it: char| it.is_alphanumeric() || "._-@$".contains(it);
    let mut pieces = text.split("/home/");
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |shown, after| shown + "/home/..." + after.trim_start_matches(is_in_name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_text_is_left_out_whatever_it_holds() {
        for secret in ["", "key", "a \"b\" c", "ends in \\", "\\\" x", "two\nlines"] {
            let line = format!("ended name={secret:?} freed=3 why={secret:?}");
            assert_eq!(without_quoted(&line), "ended name=\"...\" freed=3 why=\"...\"");
        }
        assert_eq!(without_quoted("cut \"short"), "cut \"...\"");
    }

    #[test]
    fn paths_do_not_name_the_user() {
        let mask = Mask::new(Some("/home/gpu/"), Some("gpu"));
        assert_eq!(
            mask.apply("/home/gpu/env/bin/gpud:/scratch/gpu/lib on a gpu in /home/gpu"),
            "~/env/bin/gpud:/scratch/$USER/lib on a gpu in ~"
        );
        let root = Mask::new(Some("/"), Some("root"));
        assert_eq!(root.apply("/root/a:/home/j.doe/lib"), "/root/a:/home/.../lib");
    }
}
