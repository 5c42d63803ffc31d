//! Finds and reads the config file.

mod entry;
mod keys;
pub mod policy;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpud_proto::Fault;
use gpud_wire::paths;

use crate::config::policy::Policy;
use crate::platform::trust;

pub use keys::{parse, parse_timeout};

/// The system daemon's config.
pub const SYSTEM_PATH: &str = "/etc/gpud-supervisor/config.toml";
/// Passing this as the config file gives the defaults.
const NO_FILE: &str = "/dev/null";
const MOST_BYTES: u64 = 1 << 20;

/// The defaults, overlaid with a file.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub policy: Policy,
    pub daemon: Daemon,
    pub disk: Disk,
    /// Where metrics are served, if anywhere.
    pub metrics: Option<SocketAddr>,
    pub usage: Usage,
}

/// The `[daemon]` section, which flags can override. It is read only at the start, and `None` means
/// that the key is not set.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Daemon {
    /// Exit after this long with no learner and no handle; `Some(None)` is never.
    pub idle_exit: Option<Option<Duration>>,
    /// How long a destroy waits before its receipt says "not freed".
    pub reclaim_timeout: Option<Duration>,
    /// Whether to put workers into cgroups where that is possible.
    pub cgroups: Option<bool>,
}

/// Where kept learners and handles are written. It is read only at the start.
#[derive(Clone, Debug, PartialEq)]
pub struct Disk {
    pub enabled: bool,
    /// Each daemon makes a folder of its own in it.
    pub directory: Option<PathBuf>,
}

/// How the usage history is kept.
#[derive(Clone, Debug, PartialEq)]
pub struct Usage {
    pub enabled: bool,
    pub directory: Option<PathBuf>,
    /// The oldest days go when the history is larger than this.
    pub max_bytes: u64,
}

/// A config file that may be read again.
#[derive(Clone, Debug)]
pub struct Source {
    path: Option<PathBuf>,
    /// Whether the file must exist. A default one need not at first. Once it has been read it must,
    /// so that deleting it does not silently lift its limits.
    required: bool,
    system: bool,
}

impl Config {
    /// The config of an empty file.
    pub fn defaults(system: bool) -> Self {
        Self {
            policy: Policy::defaults(system),
            daemon: Daemon::default(),
            disk: Disk { enabled: true, directory: None },
            metrics: None,
            usage: Usage { enabled: true, directory: None, max_bytes: 64 << 20 },
        }
    }

    /// Settings that are valid, but are probably mistakes.
    pub fn warnings(&self) -> Vec<String> {
        let Policy { system, group, admin_group, .. } = self.policy;
        let has_access = group.or(admin_group).is_some();
        let access = (has_access && !system)
            .then(|| "the groups of [access] apply only with --system".into());
        let exposed = self.metrics.filter(|address| !address.ip().is_loopback()).map(|address| {
            format!("whoever can reach {address} can read user names and their use of memory")
        });
        access.into_iter().chain(exposed).collect()
    }
}

/// A config that explains every key and sets none.
pub fn sample(system: bool) -> String {
    let text = include_str!("../../../systemd/config.toml");
    if system { text.into() } else { text.replace("`systemctl ", "`systemctl --user ") }
}

/// The directory that this variable names, else `default` in the home directory.
pub fn xdg(variable: &str, default: &str) -> Option<PathBuf> {
    let named = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    named.or_else(|| Some(std::env::home_dir().filter(|home| home.is_absolute())?.join(default)))
}

impl Source {
    /// The file as it is now, if there is one.
    pub(crate) fn contents(&self) -> Option<Vec<u8>> {
        std::fs::read(self.path.as_ref()?).ok()
    }

    /// The file that was named, else the default one for this kind of daemon.
    pub fn new(named: Option<PathBuf>, system: bool) -> Self {
        let default = || match system {
            true => Some(SYSTEM_PATH.into()),
            false => Some(xdg("XDG_CONFIG_HOME", ".config")?.join("gpud-supervisor/config.toml")),
        };
        let absolute = |path| std::path::absolute(&path).unwrap_or(path);
        Self { required: named.is_some(), path: named.map(absolute).or_else(default), system }
    }

    /// The file to read, unless it is a default one that is not there.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref().filter(|path| self.required || path.symlink_metadata().is_ok())
    }

    /// Reads it for a daemon. Root refuses a file that another user can write.
    pub fn load(&mut self) -> Result<Config, Fault> {
        let Some(path) = self.path() else { return Ok(Config::defaults(self.system)) };
        let config = match paths::own_uid() {
            0 => read_for_root(path, self.system)?,
            _ => read(path, self.system)?,
        };
        self.required = true;
        Ok(config)
    }
}

/// Reads a file, if only root can change it and the directories that it names.
pub fn read_for_root(path: &Path, system: bool) -> Result<Config, Fault> {
    // Report a missing file as missing, and not as one in an unsafe directory.
    if path.symlink_metadata().is_err() {
        read(path, system)?;
    }
    if path != Path::new(NO_FILE) {
        trust::require(path, "its config")?;
    }
    let config = read(path, system)?;
    config.usage.directory.iter().try_for_each(|path| trust::require(path, "its usage history"))?;
    config
        .disk
        .directory
        .iter()
        .try_for_each(|path| trust::require(path, "the place of kept learners"))?;
    Ok(config)
}

/// Reads a file, whoever can write it.
pub fn read(path: &Path, system: bool) -> Result<Config, Fault> {
    let mut bytes = Vec::new();
    // Opening a FIFO would otherwise wait for a writer.
    let file = File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path);
    file.and_then(|file| match file.metadata()?.is_file() || path == Path::new(NO_FILE) {
        false => Err(io::Error::other("it is not a regular file")),
        true if file.take(MOST_BYTES + 1).read_to_end(&mut bytes)? as u64 > MOST_BYTES => {
            Err(io::Error::other("it is larger than 1 MiB"))
        }
        true => Ok(()),
    })
    .map_err(|error| {
        let message = format!("cannot read the config {}: {error}", path.display());
        Fault::precondition(message, "name a TOML file; `gpud config sample` prints one")
    })?;
    parse(&bytes, system)
        .map_err(|fault| Fault::precondition(format!("{}, {fault}", path.display()), fault.hint))
}
