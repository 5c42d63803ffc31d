//! Reads the end of the log of the user's own daemon.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use gpud_wire::paths;
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use tokio::process::Command;
use tokio::time::timeout;

use super::privacy::without_users_text;

const LINES: usize = 20;
const MOST_BYTES: u64 = 1 << 20;
const LINE_CHARACTERS: usize = 300;
const PATIENCE: Duration = Duration::from_secs(5);

/// Its last lines, without the user's own text. Empty if there is no log.
pub async fn tail(socket: &Path) -> Vec<String> {
    let text = match of_file(&paths::log(socket)) {
        Some(text) => text,
        None if paths::user_socket().is_ok_and(|usual| usual == socket) => {
            of_user_service().await.unwrap_or_default()
        }
        None => String::new(),
    };
    let lines: Vec<_> = text.lines().collect();
    let shown = |line: &&str| without_users_text(line).chars().take(LINE_CHARACTERS).collect();
    lines[lines.len().saturating_sub(LINES)..].iter().map(shown).collect()
}

fn of_file(path: &Path) -> Option<String> {
    let mut file =
        File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path).ok()?;
    let about = file.metadata().ok().filter(|it| it.is_file() && it.uid() == paths::own_uid())?;
    let start = file.seek(SeekFrom::Start(about.len().saturating_sub(MOST_BYTES))).ok()?;
    let mut bytes = Vec::new();
    file.take(MOST_BYTES).read_to_end(&mut bytes).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    // A line whose start is missing may begin inside quotes.
    Some(if start == 0 { &text } else { text.split_once('\n').unwrap_or_default().1 }.into())
}

async fn of_user_service() -> Option<String> {
    let mut command = Command::new("journalctl");
    command.args(["--user", "--unit=gpud-supervisor.service", "--quiet", "--no-hostname"]);
    command.arg(format!("--lines={LINES}")).stdin(Stdio::null()).kill_on_drop(true);
    let output = timeout(PATIENCE, command.output()).await.ok()?.ok()?;
    Some(String::from_utf8_lossy(&output.stdout).into())
}
