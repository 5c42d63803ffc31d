//! Asks the user's Python for its versions, and runs the package's self-test in it.

use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio::time::timeout;

use super::room::Sharing;
use super::sheet::{Sheet, Verdict};
use crate::context::process::own_path;

const PATIENCE: Duration = Duration::from_secs(30);
/// For each check. The first waits for torch's import, perhaps from a network's disk.
const CHECK_PATIENCE: Duration = Duration::from_secs(300);

/// Reads versions from metadata, since importing torch takes seconds.
const VERSIONS: &str = "\
import importlib.metadata as m, platform, sys
def version(name):
    try: return name + ' ' + m.version(name)
    except m.PackageNotFoundError: return 'no ' + name
old = ' (too old: gpud needs 3.10)' if sys.version_info < (3, 10) else ''
print(platform.python_version() + old + ' at ' + sys.executable, *map(version, sys.argv[1:]), sep=', ')";

/// The interpreter that this binary was installed for, else the one on `PATH`.
fn python() -> Command {
    let python = gpud_wire::paths::default_python(&own_path());
    let mut command = Command::new(python.unwrap_or("python3".into()));
    // Python would import the present directory's modules before its own.
    command.current_dir("/").stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// The interpreter, and its versions of these packages.
pub async fn describe(packages: &[&str]) -> Result<String, String> {
    match timeout(PATIENCE, python().args(["-c", VERSIONS]).args(packages).output()).await {
        Ok(Ok(output)) if output.status.success() => {
            Ok(String::from_utf8_lossy(&output.stdout).trim().into())
        }
        _ => Err("no working python3 was found; the Python package needs 3.10 or later".into()),
    }
}

/// Adds a row for each check of `python/gpud/_self_test`. Its learners end with its process.
pub async fn self_test(sheet: &mut Sheet, socket: &str, gpu: &str, sharing: Sharing) {
    let mut command = python();
    command.args(["-m", "gpud._self_test", gpu]).env("GPUD_SOCKET", socket);
    // The checks' limits have no room for a context that loads all of torch's kernels at once.
    command.env_remove("CUDA_MODULE_LOADING");
    command.args(match sharing {
        Sharing::Idle => None,
        Sharing::Shared => Some("--shared"),
        Sharing::Unmetered => Some("--unmetered"),
    });
    if let Err(why) = follow(sheet, &mut command).await {
        sheet.check("python", Verdict::Failed, format!("the self-test stopped: {why}"));
    }
}

async fn follow(sheet: &mut Sheet, command: &mut Command) -> Result<(), String> {
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|error| error.to_string())?;
    let (out, mut err) = child.stdout.take().zip(child.stderr.take()).ok_or("it has no pipes")?;
    let errors = tokio::spawn(async move {
        let mut bytes = Vec::new();
        let _ = err.read_to_end(&mut bytes).await;
        String::from_utf8_lossy(&bytes).lines().last().unwrap_or_default().to_owned()
    });
    let late = |_| format!("a check took over {}", humantime::format_duration(CHECK_PATIENCE));
    let mut lines = BufReader::new(out).split(b'\n');
    while let Ok(Some(line)) = timeout(CHECK_PATIENCE, lines.next_segment()).await.map_err(late)? {
        // Any other line is a library's.
        if let Ok(row) = serde_json::from_slice(&line) {
            sheet.add(row);
        }
    }
    let ended = timeout(CHECK_PATIENCE, child.wait()).await.map_err(late)?;
    match ended.map_err(|error| error.to_string())? {
        status if status.success() => Ok(()),
        status => {
            let last_line = timeout(PATIENCE, errors).await.ok().and_then(Result::ok);
            Err(last_line.filter(|line| !line.is_empty()).unwrap_or(status.to_string()))
        }
    }
}
