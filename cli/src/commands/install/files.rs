//! Writes and removes an installation's files, and never one that somebody else made or edited.
//!
//! It knows its own files by a record beside the installed binary: JSON with a format and the text
//! of each file. That record outlives a release.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::Path;

use gpud_client::Fault;
use gpud_daemon::config;
use serde::{Deserialize, Serialize};

use super::layout::Layout;
use crate::output::render::say;

const FORMAT: u32 = 1;

/// What the last install wrote. If this file exists, the binary beside it is gpud's.
#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    /// The text that was written, by file name.
    texts: BTreeMap<String, String>,
}

pub struct Installation<'a> {
    layout: &'a Layout,
    record: Option<Record>,
    sample: String,
}

impl<'a> Installation<'a> {
    pub fn find(layout: &'a Layout) -> Result<Self, Fault> {
        let record = match fs::read(&layout.record) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            read => {
                let record = serde_json::from_slice(&read.map_err(failed("read", &layout.record))?);
                let record = record.ok().filter(|record: &Record| record.format == FORMAT);
                Some(record.ok_or_else(|| {
                    Fault::precondition(
                        format!("{} is damaged, or from a later release", layout.record.display()),
                        format!("use the gpud in {0}, or delete {0} and the units", layout.home()),
                    )
                })?)
            }
        };
        Ok(Self { layout, record, sample: config::sample(!layout.is_user) })
    }

    pub fn exists(&self) -> bool {
        self.record.is_some()
    }

    /// Refuses if writing would be unsafe, or would lose something.
    pub fn check(&self) -> Result<(), Fault> {
        let Layout { weakness, binary, units, .. } = self.layout;
        weakness.clone().map_or(Ok(()), Err)?;
        if !self.exists() && is_there(binary) {
            let message = format!("{} exists, and gpud did not write it", binary.display());
            return Err(Fault::precondition(message, "move it away, and try again"));
        }
        let Some((path, _)) = units.iter().find(|(path, text)| self.is_foreign(path, text)) else {
            return Ok(());
        };
        Err(Fault::precondition(
            format!("{} was edited, masked, or not written by gpud", path.display()),
            "move it away, and try again; changes made with `systemctl edit` survive upgrades",
        ))
    }

    pub fn changes_units(&self) -> bool {
        self.layout.units.iter().any(|(path, text)| !holds(path, text))
    }

    pub fn write(&self) -> Result<(), Fault> {
        // Whatever the admin's umask is, users must be able to read and run these.
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        let Layout { binary, links, record: record_path, .. } = self.layout;
        let record = |texts| {
            let text = crate::output::render::json(&Record { format: FORMAT, texts });
            replace(record_path, text.as_bytes(), 0o644)
        };
        // First, so that an interrupted install can be repeated or removed.
        if !self.exists() {
            record(BTreeMap::new())?;
        }
        // The image that is running, whatever has become of its file.
        let own = Path::new("/proc/self/exe");
        replace(binary, &fs::read(own).map_err(failed("read", own))?, 0o755)?;
        say(format!("wrote {}", binary.display()));
        for (path, text) in self.texts() {
            if self.is_foreign(path, text) {
                say(format!("kept {}, which is yours", path.display()));
            } else if holds(path, text) {
                // systemd would take a newer file for a changed one, and ask for a reload.
                say(format!("kept {}, which is up to date", path.display()));
            } else {
                replace(path, text.as_bytes(), 0o644)?;
                say(format!("wrote {}", path.display()));
            }
        }
        record(self.texts().map(|(path, text)| (name(path), text.into())).collect())?;
        for (link, target) in links.iter().filter(|(link, _)| !is_there(link)) {
            make_parent(link).and_then(|_| symlink(target, link)).map_err(failed("write", link))?;
        }
        Ok(())
    }

    pub fn remove(&self) -> Result<(), Fault> {
        let Layout { binary, links, record, config, .. } = self.layout;
        let remove = |path: &Path| match fs::remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.map_err(failed("remove", path)),
        };
        let announce =
            |path: &Path| remove(path).map(|()| say(format!("removed {}", path.display())));
        for (link, _) in links.iter().filter(|(link, _)| link.is_symlink()) {
            remove(link)?;
        }
        for (path, text) in self.texts().filter(|(path, _)| is_there(path)) {
            match self.is_foreign(path, text) {
                true => say(format!("kept {}, which is yours", path.display())),
                false => announce(path)?,
            }
        }
        announce(binary)?;
        remove(record)?;
        // Each stays if anything is left in it.
        [binary, config]
            .iter()
            .flat_map(|path| path.parent())
            .for_each(|own| drop(fs::remove_dir(own)));
        Ok(())
    }

    fn texts(&self) -> impl Iterator<Item = (&Path, &str)> {
        let units = self.layout.units.iter().map(|(path, text)| (path.as_path(), *text));
        units.chain([(self.layout.config.as_path(), self.sample.as_str())])
    }

    /// Whether something is there that neither this release nor the last install wrote.
    fn is_foreign(&self, path: &Path, ours: &str) -> bool {
        let Ok(meta) = path.symlink_metadata() else { return false };
        let recorded = self.record.as_ref().and_then(|record| record.texts.get(&name(path)));
        let found = meta.is_file().then(|| fs::read_to_string(path).ok()).flatten();
        found.is_none_or(|found| found != ours && Some(&found) != recorded)
    }
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

fn holds(path: &Path, text: &str) -> bool {
    fs::read(path).is_ok_and(|found| found == text.as_bytes())
}

fn is_there(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn make_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::DirBuilder::new().recursive(true).mode(0o755).create(parent).map(|()| parent)
}

/// By renaming, so that a running binary keeps its image and a crash leaves no half of a file.
fn replace(path: &Path, bytes: &[u8], mode: u32) -> Result<(), Fault> {
    let write = || {
        let mut draft = tempfile::NamedTempFile::new_in(make_parent(path)?)?;
        draft.write_all(bytes)?;
        draft.as_file().set_permissions(Permissions::from_mode(mode))?;
        draft.as_file().sync_all()?;
        Ok(draft.persist(path).map(drop)?)
    };
    write().map_err(failed("write", path))
}

fn failed(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Fault {
    move |error| {
        let message = format!("cannot {verb} {}: {error}", path.display());
        Fault::precondition(message, "repair that, and run the same command again")
    }
}
