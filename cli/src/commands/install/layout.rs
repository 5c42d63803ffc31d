//! Lists the files of an installation, and where each goes.

use std::path::{Path, PathBuf};

use gpud_client::Fault;
use gpud_daemon::config;
use gpud_daemon::platform::trust;
use gpud_wire::paths;

pub const SERVICE: &str = "gpud-supervisor.service";
pub const SOCKET: &str = "gpud-supervisor.socket";

/// The paths are those of this machine, with any `--root` applied.
pub struct Layout {
    pub is_user: bool,
    /// Not on PATH, where the name may be another program's.
    pub binary: PathBuf,
    /// What the installer has written.
    pub record: PathBuf,
    pub config: PathBuf,
    pub units: [(PathBuf, &'static str); 2],
    /// What `systemctl enable` would make, with their targets.
    pub links: Vec<(PathBuf, PathBuf)>,
    pub history: Option<PathBuf>,
    /// Why root must not run this installation, if there is a reason.
    pub weakness: Option<Fault>,
}

impl Layout {
    pub fn new(is_user: bool, root: Option<&Path>) -> Result<Self, Fault> {
        let root = root.map_or(Ok("/".into()), real_root)?;
        let (prefix, etc, units, history) = match is_user {
            false => {
                let history = Some(gpud_daemon::SYSTEM_HISTORY.into());
                (PathBuf::from("/usr/local"), PathBuf::from("/etc"), "systemd/system", history)
            }
            true => {
                let home = std::env::home_dir().filter(|home| home.is_absolute());
                let (home, etc) =
                    home.zip(config::xdg("XDG_CONFIG_HOME", ".config")).ok_or_else(|| {
                        Fault::precondition("you have no home directory", "set HOME to its path")
                    })?;
                (home.join(".local"), etc, "systemd/user", gpud_daemon::user_history())
            }
        };
        let units = etc.join(units);

        let mut weakness = None;
        // Under `--root`, links are resolved inside that root. The file's own name is never
        // followed.
        let mut place = |directory: &Path, name: &str| {
            let (real, above) = trust::follow(&root, directory);
            let is_link = real.join(name).is_symlink() && name != "config.toml";
            let own = trust::follow(&root, &directory.join(name)).1.filter(|_| !is_link);
            if let Some(found) = above.or(own).filter(|_| paths::own_uid() == 0) {
                weakness.get_or_insert(trust::refusal(
                    &real.join(name),
                    "part of a service",
                    &found,
                ));
            }
            real.join(name)
        };
        let texts = match is_user {
            true => [
                include_str!("../../../../systemd/user/gpud-supervisor.service"),
                include_str!("../../../../systemd/user/gpud-supervisor.socket"),
            ],
            false => [
                include_str!("../../../../systemd/system/gpud-supervisor.service"),
                include_str!("../../../../systemd/system/gpud-supervisor.socket"),
            ],
        };
        // The system daemon starts at boot, so that its metrics do not wait for a client.
        let wanted = [("sockets.target.wants", SOCKET), ("multi-user.target.wants", SERVICE)];
        let wanted = wanted.into_iter().take(if is_user { 1 } else { 2 });
        let libexec = prefix.join("libexec/gpud-supervisor");
        Ok(Self {
            is_user,
            binary: place(&libexec, "gpud"),
            record: place(&libexec, "installed.json"),
            config: place(&etc.join("gpud-supervisor"), "config.toml"),
            units: [(place(&units, SERVICE), texts[0]), (place(&units, SOCKET), texts[1])],
            links: wanted
                .map(|(by, unit)| (place(&units.join(by), unit), units.join(unit)))
                .collect(),
            history: history.map(|path: PathBuf| trust::follow(&root, &path).0),
            weakness,
        })
    }

    /// The directory of the binary, for messages.
    pub fn home(&self) -> std::path::Display<'_> {
        self.binary.parent().unwrap_or(&self.binary).display()
    }
}

fn real_root(root: &Path) -> Result<PathBuf, Fault> {
    let real = root.canonicalize().and_then(|real| real.read_dir().map(|_| real));
    real.map_err(|error| {
        let message = format!("cannot use {} as the root: {error}", root.display());
        Fault::invalid(message, "name a directory that exists")
    })
}
