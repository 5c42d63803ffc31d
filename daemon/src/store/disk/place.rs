//! Chooses a daemon's folder. It follows from the machine's name and the socket's path, which a
//! reboot does not change, and which no two daemons have in common.

use std::collections::BTreeSet;
use std::fs;
use std::hash::Hasher;
use std::path::{Path, PathBuf};

use gpud_wire::paths;
use siphasher::sip::SipHasher13;

use super::folder::is_record;
use super::on_thread;
use crate::config::{self, Config};

/// Where the system daemon's folder is.
const SYSTEM_DIRECTORY: &str = "/var/lib/gpud-supervisor/kept";

/// The magic numbers of ext4, XFS, Btrfs, ZFS, F2FS, bcachefs and overlayfs.
const LOCAL_DISKS: [u32; 7] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0xf2f5_2010, 0xca45_1a4e, 0x794c_7630];

#[derive(Clone)]
pub struct Place {
    pub configured: PathBuf,
    /// Where it would be with an empty config.
    default: Option<PathBuf>,
    /// Where the last daemon had it, if its holder lives.
    pub previous: Option<PathBuf>,
}

/// Where the folders of a user's daemons are.
fn user_directory() -> Option<PathBuf> {
    Some(config::xdg("XDG_STATE_HOME", ".local/state")?.join("gpud-supervisor/kept"))
}

/// The folder of the daemon on this socket, or why it has none.
fn locate(socket: &Path, config: &Config) -> Result<PathBuf, String> {
    if paths::is_abstract(socket) {
        return Err("a job's daemon ends with the job, and writes no file".into());
    }
    if !config.disk.enabled {
        return Err("the config turns that off".into());
    }
    if paths::is_of_other_mounts(socket) {
        return Err("this container's socket gets a new name at each start; set GPUD_SOCKET".into());
    }
    let parent = match &config.disk.directory {
        Some(directory) => directory.clone(),
        // A machine has one, whatever the machine is called.
        None if socket == Path::new(paths::SYSTEM_SOCKET) => return Ok(SYSTEM_DIRECTORY.into()),
        None if config.policy.system && std::env::var_os("XDG_STATE_HOME").is_none() => {
            SYSTEM_DIRECTORY.into()
        }
        None => user_directory().ok_or("there is no home directory; set XDG_STATE_HOME")?,
    };
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    Ok(parent.join(plain(&machine)).join(name_of(socket)))
}

/// Whether a daemon that starts on this socket would find anything on the disk.
pub fn has_kept(socket: &Path) -> bool {
    let system = socket == Path::new(paths::SYSTEM_SOCKET);
    let config = config::Source::new(None, system).load().unwrap_or(Config::defaults(system));
    locate(socket, &config).is_ok_and(|folder| has_records(&folder))
}

impl Place {
    /// Where the daemon on this socket keeps things, or why it does not.
    pub fn of(socket: &Path, config: &Config) -> Result<Self, String> {
        let default = locate(socket, &Config::defaults(config.policy.system)).ok();
        Ok(Self { configured: locate(socket, config)?, default, previous: None })
    }

    /// The folder to use, and warnings of files that a reboot or a new name leaves out of sight.
    pub async fn choose(self) -> (PathBuf, Vec<String>) {
        let fallback = (self.previous.clone().unwrap_or(self.configured.clone()), Vec::new());
        let chosen = on_thread(move |_| {
            // The holder has things that are in there, which would come back if they ended here.
            let previous = self.previous.as_ref().filter(|folder| has_records(folder));
            let own = previous.unwrap_or(&self.configured).clone();
            let mut strays: BTreeSet<_> =
                self.of_other_names().chain(self.default.clone()).collect();
            strays.extend(previous.cloned());
            strays.retain(|folder| *folder != self.configured && has_records(folder));
            let warning = |stray: &PathBuf| {
                let (whose, to) = ("another host name or config", self.configured.display());
                format!(
                    "{} has what was kept under {whose}, and is not read after a reboot; if that was this daemon, end it with SIGTERM and move the files to {to}",
                    stray.display()
                )
            };
            Ok((own, strays.iter().map(warning).collect()))
        });
        chosen.await.unwrap_or(fallback)
    }

    /// This socket's folders under every host name. Only a local disk is searched, since on a
    /// network's they are those of other machines.
    fn of_other_names(&self) -> impl Iterator<Item = PathBuf> {
        let has_names = self.configured != Path::new(SYSTEM_DIRECTORY);
        let all = self.configured.ancestors().nth(2).filter(|all| has_names && is_local(all));
        let machines = all.into_iter().flat_map(fs::read_dir).flatten().flatten();
        machines.map(|machine| machine.path().join(self.configured.file_name().unwrap_or_default()))
    }
}

pub(super) fn is_local(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|found| LOCAL_DISKS.contains(&(found.f_type as u32)))
}

fn has_records(folder: &Path) -> bool {
    fs::read_dir(folder).into_iter().flatten().flatten().any(|file| is_record(&file.path()))
}

/// It must be the same in every release.
fn name_of(socket: &Path) -> String {
    let directory = socket.parent().and_then(|directory| directory.canonicalize().ok());
    let real = directory.zip(socket.file_name()).map(|(directory, name)| directory.join(name));
    let socket = real.as_deref().unwrap_or(socket);
    let mut hasher = SipHasher13::new();
    hasher.write(socket.as_os_str().as_encoded_bytes());
    format!("{}-{:08x}", plain(&socket.to_string_lossy()), hasher.finish() as u32)
}

/// A file's name that people can recognise the text by.
fn plain(text: &str) -> String {
    let simple = text.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    simple.trim_matches(['-', '.']).chars().take(120).collect()
}
