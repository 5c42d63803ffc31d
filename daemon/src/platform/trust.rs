//! Checks that only root can change a path, before root reads or runs what is there.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use gpud_proto::Fault;

const STICKY: u32 = 0o1000;
/// The kernel's own limit.
const MOST_LINKS: u32 = 40;

/// Refuses a path that root should not use as `role`.
pub fn require(path: &Path, role: &str) -> Result<(), Fault> {
    weakness(path).map_or(Ok(()), |weakness| Err(refusal(path, role, &weakness)))
}

pub fn refusal(path: &Path, role: &str, weakness: &str) -> Fault {
    Fault::precondition(
        format!("root will not use {} as {role}: {weakness}", path.display()),
        "it and every directory above it must belong to root, and be writable by root alone",
    )
}

/// How another user could change, replace or create this path, if one could.
pub fn weakness(path: &Path) -> Option<String> {
    follow(Path::new("/"), &std::path::absolute(path).unwrap_or_else(|_| path.into())).1
}

/// Where `path` leads on a system whose `/` is `root`, and its [`weakness`] there.
///
/// Links are followed by hand, since the directories that hold them matter too.
pub fn follow(root: &Path, path: &Path) -> (PathBuf, Option<String>) {
    let (mut reached, mut rest, mut links) = (root.to_owned(), Path::new("/").join(path), 0);
    // Others may add to a sticky directory, but cannot replace what root has put there.
    let (mut weakness, mut open_directory) = (None, None);
    loop {
        let mut components = rest.components();
        match components.next() {
            None => return (reached, weakness.or(open_directory)),
            Some(Component::RootDir) => reached = root.into(),
            Some(Component::ParentDir) if reached != root => drop(reached.pop()),
            Some(Component::Normal(name)) => reached.push(name),
            Some(_) => {}
        }
        rest = components.as_path().into();
        let Ok(meta) = fs::symlink_metadata(&reached) else {
            weakness = weakness.or(open_directory.take());
            continue;
        };
        let shown = reached.display().to_string();
        if meta.uid() != 0 {
            weakness.get_or_insert(format!("{shown} belongs to user {}", meta.uid()));
        }
        if meta.is_symlink() {
            links += 1;
            match fs::read_link(&reached) {
                Ok(target) if links <= MOST_LINKS => rest = target.join(rest),
                _ => return (reached, Some(format!("{shown} is a link that leads nowhere"))),
            }
            reached.pop();
            continue;
        }
        // With an ACL, the group's bits are the most that any named user or group may do.
        open_directory = (meta.mode() & 0o022 != 0)
            .then(|| format!("{shown} can be written by others (mode {:o})", meta.mode() & 0o7777));
        if !(meta.is_dir() && meta.mode() & STICKY != 0) {
            weakness = weakness.or(open_directory.take());
        }
    }
}
