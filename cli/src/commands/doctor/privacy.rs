//! Takes out of a report what its author would not want to publish.

use std::env;

use gpud_daemon::platform::users;
use gpud_wire::paths;

/// Empties all double quotes. The daemon's log and its errors put a user's text in those, with
/// escapes: a learner's name, a reason, an exception's message, a value from the config.
pub fn without_quoted(text: &str) -> String {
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

/// Hides who the user is, which paths would show.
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
        self.0.iter().fold(text.into(), |text, (private, stand_in)| {
            let mut pieces = text.split(private.as_str());
            let first = pieces.next().unwrap_or_default().to_owned();
            pieces.fold(first, |shown, after| {
                let is_longer_name = after.starts_with(char::is_alphanumeric);
                shown + if is_longer_name { private } else { stand_in } + after
            })
        })
    }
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
        assert_eq!(Mask::new(Some("/"), Some("root")).apply("/root/a"), "/root/a");
    }
}
