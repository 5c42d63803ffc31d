//! Keeps a history of the memory that each user has held, for `gpud usage`.
//!
//! `sample` measures, `rows` does the sums and `store` keeps them. The disk is touched only off the
//! main thread, and its failure costs nothing but the history.

mod rows;
mod sample;
mod store;
#[cfg(test)]
mod tests;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gpud_proto::{Fault, v1 as pb};
use gpud_wire::paths;
use tokio::sync::watch;

use crate::base::lock;
use crate::config::{self, Config};
use rows::{Row, Totals};
pub use sample::{holds_memory, is_on_cpu, record, reserved};
use store::Store;

/// Where the system daemon keeps its history.
pub const SYSTEM_DIRECTORY: &str = "/var/lib/gpud-supervisor/usage";
/// How many rows are kept in memory while writes to the disk fail.
const MOST_UNWRITTEN: usize = 10_000;
const DISK_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct History {
    config: watch::Receiver<Config>,
    default_directory: PathBuf,
    /// What has been measured since the last write, in a row for each user and hour.
    fresh: Arc<Mutex<Vec<Row>>>,
    disk: Arc<tokio::sync::Mutex<Disk>>,
}

#[derive(Default)]
struct Disk {
    unwritten: Vec<Row>,
    failing: bool,
}

/// Where the service of a user keeps its history.
pub fn user_directory() -> Option<PathBuf> {
    Some(config::xdg("XDG_STATE_HOME", ".local/state")?.join("gpud-supervisor/usage"))
}

/// An installed daemon keeps its history in a permanent place. Any other keeps it beside its
/// socket.
pub fn default_directory(socket: &Path, from_systemd: bool) -> PathBuf {
    let lasting = match socket == Path::new(paths::SYSTEM_SOCKET) {
        true => Some(SYSTEM_DIRECTORY.into()),
        false if from_systemd && paths::user_socket().is_ok_and(|own| own == socket) => {
            user_directory()
        }
        false => None,
    };
    lasting.unwrap_or_else(|| {
        let mut beside = socket.as_os_str().to_owned();
        beside.push(".usage");
        beside.into()
    })
}

impl History {
    pub fn new(config: watch::Receiver<Config>, default_directory: PathBuf) -> Self {
        Self { config, default_directory, fresh: Arc::default(), disk: Arc::default() }
    }

    pub async fn report(&self, request: pb::UsageRequest) -> Result<pb::Usage, Fault> {
        if !self.is_enabled() {
            let hint = "set enabled = true under [usage] in its config";
            return Err(Fault::precondition("this daemon keeps no usage history", hint));
        }
        let mut totals = Totals::over(request, crate::base::now())?;
        let fresh = self.fresh.clone();
        let report = self.with_disk(move |store, disk| {
            lock(&fresh).iter().chain(&disk.unwritten).for_each(|row| totals.add(row));
            store.read(&mut totals)?;
            let mut usage = totals.finish();
            // Here, off the main thread, since a lookup can wait for a directory server.
            usage
                .users
                .iter_mut()
                .for_each(|user| user.name = crate::platform::users::name(user.uid));
            Ok(usage)
        });
        report.await.map_err(|error| {
            let directory = self.store().directory;
            Fault::precondition(
                format!("cannot read the usage history in {}: {error}", directory.display()),
                "repair that, or name another directory under [usage] in the config",
            )
        })
    }

    /// Writes what has been measured. What the disk refuses is tried again next time.
    pub async fn flush(&self) {
        let fresh = self.fresh.clone();
        let written = self.with_disk(move |store, disk| {
            disk.unwritten.append(&mut lock(&fresh));
            if disk.unwritten.is_empty() {
                return Ok(());
            }
            let (result, directory) = (store.write(&mut disk.unwritten), store.directory.display());
            match (&result, std::mem::replace(&mut disk.failing, result.is_err())) {
                (Err(error), false) => {
                    tracing::warn!(%directory, %error, "cannot write the usage history; keeping it in memory");
                }
                (Ok(()), true) => tracing::info!(%directory, "the usage history is written again"),
                _ => {}
            }
            disk.unwritten = rows::by_hour(disk.unwritten.drain(..));
            disk.unwritten.drain(..disk.unwritten.len().saturating_sub(MOST_UNWRITTEN));
            Ok(())
        });
        if let Err(error) = written.await {
            tracing::warn!(%error, "cannot write the usage history");
        }
    }

    fn is_enabled(&self) -> bool {
        self.config.borrow().usage.enabled
    }

    fn add(&self, rows: impl IntoIterator<Item = Row>) {
        let mut fresh = lock(&self.fresh);
        *fresh = rows::by_hour(fresh.drain(..).chain(rows));
    }

    fn store(&self) -> Store {
        let config::Usage { directory, max_bytes, .. } = self.config.borrow().usage.clone();
        Store { directory: directory.unwrap_or_else(|| self.default_directory.clone()), max_bytes }
    }

    /// Runs disk work off the main thread, one piece at a time, so that a hung disk or a flood of
    /// reports takes only one thread.
    async fn with_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store, &mut Disk) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let done = async {
            let (mut disk, store) = (self.disk.clone().lock_owned().await, self.store());
            tokio::task::spawn_blocking(move || work(&store, &mut disk)).await?
        };
        tokio::time::timeout(DISK_PATIENCE, done).await?
    }
}
