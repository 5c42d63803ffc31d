//! The files of one daemon's folder, and the order of writes that keeps each whole or absent.
//!
//! | File | Holds |
//! |---|---|
//! | `ID.current` | The record, if the bytes are the thing as it is now |
//! | `ID.behind` | The record otherwise. A rename tells the two apart, since that works on a full disk |
//! | `ID.a`, `ID.b` | The bytes. They count only once the record names them |
//! | `ID.draft` | A record that is being written |

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gpud_wire::paths;
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use tokio::sync::{Semaphore, watch};

use super::files::Files;
use super::format::{Content, Entry};
use super::on_thread;
use crate::base::lock;
use crate::platform::trust;

const CURRENT: &str = "current";
const BEHIND: &str = "behind";
const DRAFT: &str = "draft";
const SIDES: [&str; 2] = ["a", "b"];
const LOCK: &str = "lock";
/// Far more than the largest environment.
const MOST_RECORD_BYTES: u64 = 64 << 20;
/// How many records are changed at a time.
const RECORD_THREADS: usize = 8;

pub struct Folder {
    pub path: PathBuf,
    /// Whether it is on a tmpfs, which outlasts processes but not the machine.
    pub is_in_memory: bool,
    /// Locked, so that no second daemon uses the folder.
    claim: Mutex<File>,
    turns: Semaphore,
    pub(super) files: Files,
    /// How many things are being removed.
    pub(super) removals: watch::Sender<usize>,
}

/// What a folder held when it was opened.
#[derive(Default)]
pub struct Contents {
    pub found: Vec<Found>,
    /// The id of each thing that cannot be read, and why. Its files are left alone.
    pub unreadable: Vec<(String, String)>,
}

pub struct Found {
    pub entry: Entry,
    pub is_current: bool,
    pub file: Option<Arc<OwnedFd>>,
}

pub(super) fn is_record(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == CURRENT || ending == BEHIND)
}

impl Folder {
    /// `None` if it does not exist, and is not to be made.
    pub async fn open(path: PathBuf, make: bool) -> io::Result<Option<(Arc<Self>, Contents)>> {
        on_thread(move |_| {
            if !make && !path.is_dir() {
                return Ok(None);
            }
            let (claim, turns) = (Mutex::new(claim(&path)?), Semaphore::new(RECORD_THREADS));
            let is_in_memory = statfs(&path)?.filesystem_type() == TMPFS_MAGIC;
            let folder = Self {
                path,
                is_in_memory,
                claim,
                turns,
                files: Files::default(),
                removals: Default::default(),
            };
            let contents = folder.scan()?;
            Ok(Some((Arc::new(folder), contents)))
        })
        .await
    }

    /// Notes that everything in a folder that is no longer used may move on from its bytes.
    pub async fn abandon(path: PathBuf) {
        let marked = on_thread(move |_| {
            let files = fs::read_dir(&path)?;
            let _claim = claim(&path)?;
            for file in files {
                let file = file?.path();
                if file.extension().is_some_and(|ending| ending == CURRENT) {
                    fs::rename(&file, file.with_extension(BEHIND))?;
                }
            }
            sync_directory(&path)
        });
        if let Err(error) = marked.await {
            tracing::warn!(%error, "cannot mark the files of the last daemon as out of date");
        }
    }

    /// Replaces a record, and then removes the bytes that it no longer names.
    pub(super) async fn put(
        self: &Arc<Self>,
        id: &str,
        text: String,
        content: Option<Content>,
        is_current: bool,
    ) -> io::Result<()> {
        self.change(id, move |folder, id| {
            folder.make_again()?;
            let [draft, current, behind] = [DRAFT, CURRENT, BEHIND].map(|end| folder.file(id, end));
            let named = content.map(|content| folder.bytes_path(id, content.side));
            named.iter().try_for_each(|path| fs::metadata(path).map(drop))?;
            let mut file = create(&draft)?;
            let written = file.write_all(text.as_bytes()).and_then(|()| file.sync_all());
            written.inspect_err(|_| drop(fs::remove_file(&draft)))?;
            // Over the old record first, so that there are never two.
            let (wanted, other) = if is_current { (current, behind) } else { (behind, current) };
            let first = if other.try_exists()? { &other } else { &wanted };
            fs::rename(&draft, first)?;
            if *first != wanted {
                folder.sync()?;
                fs::rename(first, &wanted)?;
            }
            folder.sync()?;
            let sides = SIDES.map(|side| folder.file(id, side));
            sides.iter().filter(|&path| Some(path) != named.as_ref()).try_for_each(|it| remove(it))
        })
        .await
    }

    /// Whether someone has deleted the record or the bytes, as the cleaner of a scratch disk does.
    pub(super) async fn lacks(
        self: &Arc<Self>,
        id: &str,
        content: Option<Content>,
        is_current: bool,
    ) -> bool {
        let found = self.change(id, move |folder, id| {
            fs::metadata(folder.file(id, if is_current { CURRENT } else { BEHIND }))?;
            content.iter().try_for_each(|it| fs::metadata(folder.bytes_path(id, it.side)).map(drop))
        });
        found.await.is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }

    /// Notes that the thing has moved on from its bytes.
    pub(super) async fn mark_behind(self: &Arc<Self>, id: &str) -> io::Result<()> {
        self.change(id, |folder, id| {
            let renamed = fs::rename(folder.file(id, CURRENT), folder.file(id, BEHIND));
            unless_missing(renamed.and_then(|()| folder.sync()))
        })
        .await
    }

    /// After this the thing does not come back.
    pub(super) async fn remove_record(self: &Arc<Self>, id: &str) -> io::Result<()> {
        self.change(id, |folder, id| {
            [CURRENT, BEHIND, DRAFT].iter().try_for_each(|end| remove(&folder.file(id, end)))?;
            unless_missing(folder.sync())
        })
        .await
    }

    pub(super) async fn remove_bytes(self: &Arc<Self>, id: &str) -> io::Result<()> {
        let each = |folder: &Self, id: &str| SIDES.map(|side| remove(&folder.file(id, side)));
        self.change(id, move |folder, id| each(folder, id).into_iter().collect()).await
    }

    /// Waits for the removals under way. Then removes the folder if it holds nothing, so that
    /// short-lived sockets leave none behind.
    pub async fn close(self: &Arc<Self>) {
        let _ = self.removals.subscribe().wait_for(|count| *count == 0).await;
        let removed = self.change("", |folder, _| {
            if fs::read_dir(&folder.path)?.flatten().all(|file| file.file_name() == LOCK) {
                remove(&folder.path.join(LOCK))?;
                fs::remove_dir(&folder.path)?;
            }
            Ok(())
        });
        let _ = removed.await;
    }

    async fn change(
        self: &Arc<Self>,
        id: &str,
        work: impl FnOnce(&Self, &str) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let _turn = self.turns.acquire().await;
        let (folder, id) = (self.clone(), id.to_owned());
        on_thread(move |_| work(&folder, &id)).await
    }

    pub(super) fn bytes_path(&self, id: &str, side: bool) -> PathBuf {
        self.file(id, SIDES[usize::from(side)])
    }

    fn file(&self, id: &str, ending: &str) -> PathBuf {
        self.path.join(format!("{id}.{ending}"))
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        sync_directory(&self.path)
    }

    /// Someone may have cleaned the folder away.
    pub(super) fn make_again(&self) -> io::Result<()> {
        let mut held = lock(&self.claim);
        if !self.path.join(LOCK).try_exists()? {
            *held = claim(&self.path)?;
        }
        Ok(())
    }

    fn scan(&self) -> io::Result<Contents> {
        let files = fs::read_dir(&self.path)?.map(|file| Ok(file?.path()));
        let mut files = files.collect::<io::Result<Vec<_>>>()?;
        files.sort();
        let id_of =
            |path: &Path| path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let (mut contents, mut needed) = (Contents::default(), BTreeSet::new());
        for path in files.iter().filter(|path| is_record(path)) {
            let id = id_of(path);
            match self.read(&id, path) {
                Ok(found) => {
                    needed.extend(found.entry.content.map(|it| self.bytes_path(&id, it.side)));
                    contents.found.push(found);
                }
                Err(why) => {
                    needed.extend([SIDES[0], SIDES[1], DRAFT].map(|end| self.file(&id, end)));
                    contents.unreadable.push((id, why));
                }
            }
        }
        // What a write or a removal left when it was cut short.
        let is_ours = |path: &&PathBuf| {
            let ending = path.extension().and_then(|ending| ending.to_str()).unwrap_or_default();
            is_id(&id_of(path)) && (ending == DRAFT || SIDES.contains(&ending))
        };
        for path in files.iter().filter(is_ours).filter(|&path| !needed.contains(path)) {
            let _ = fs::remove_file(path);
        }
        Ok(contents)
    }

    fn read(&self, id: &str, path: &Path) -> Result<Found, String> {
        let blame = |path: &Path, why: String| format!("cannot read {}: {why}", path.display());
        let mut stored = Vec::new();
        let read =
            open(path).and_then(|file| file.take(MOST_RECORD_BYTES).read_to_end(&mut stored));
        read.map_err(|error| blame(path, error.to_string()))?;
        let entry = Entry::decode(&stored).map_err(|why| blame(path, why))?;
        if entry.subject.id() != id || !is_id(id) {
            return Err(blame(path, "it has been renamed".into()));
        }
        let file = entry.content.map(|content| {
            let path = self.bytes_path(id, content.side);
            let opened = open(&path).and_then(|file| Ok((file.metadata()?.len(), file)));
            match opened.map_err(|error| blame(&path, error.to_string()))? {
                (length, file) if length == content.length => {
                    Ok(self.files.add_unchecked(file, id, entry.subject.uid(), content))
                }
                (length, _) => {
                    Err(blame(&path, format!("it has {length} bytes of {}", content.length)))
                }
            }
        });
        Ok(Found { file: file.transpose()?, is_current: path == self.file(id, CURRENT), entry })
    }
}

fn is_id(text: &str) -> bool {
    let digits = text.strip_prefix("l-").or(text.strip_prefix("h-"));
    digits.is_some_and(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

/// Makes the folder if need be, checks that it is private, and locks it.
fn claim(path: &Path) -> io::Result<File> {
    // A record says what to run, and as whom.
    if let Some(weakness) = (paths::own_uid() == 0).then(|| trust::weakness(path)).flatten() {
        return Err(io::Error::other(format!("root does not trust it, since {weakness}")));
    }
    let missing: Vec<_> = path.ancestors().take_while(|each| !each.exists()).collect();
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    missing.iter().flat_map(|each| each.parent()).try_for_each(sync_directory)?;
    let _ = fs::set_permissions(path, fs::Permissions::from_mode(0o700));
    let meta = fs::metadata(path)?;
    if meta.uid() != paths::own_uid() || meta.mode() & 0o077 != 0 {
        return Err(io::Error::other("it cannot be made private"));
    }
    let mut options = File::options();
    options.write(true).create(true).mode(0o600).custom_flags(nix::libc::O_NOFOLLOW);
    let file = options.open(path.join(LOCK))?;
    // The last daemon gives up its socket just before it exits.
    for _ in 0..200 {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            // Some network file systems have no locks. The folder's name then has to do.
            Ok(()) | Err(TryLockError::Error(_)) => return Ok(file),
        }
    }
    Err(io::Error::other("another daemon is using it"))
}

/// A new file that no one can write once it is closed. An old one may still be open or mapped.
pub(super) fn create(path: &Path) -> io::Result<File> {
    remove(path)?;
    File::options().write(true).create_new(true).mode(0o400).open(path)
}

/// Opens a file for reading, if only this daemon's user can have written it.
pub(super) fn open(path: &Path) -> io::Result<File> {
    let flags = nix::libc::O_NOFOLLOW | nix::libc::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(flags).open(path)?;
    let meta = file.metadata()?;
    match meta.is_file() && meta.uid() == paths::own_uid() && meta.mode() & 0o022 == 0 {
        true => Ok(file),
        false => Err(io::Error::other("it is not a file that only the daemon's user can write")),
    }
}

fn sync_directory(path: &Path) -> io::Result<()> {
    match File::open(path)?.sync_all() {
        // Some network file systems cannot, and have no need to.
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
        synced => synced,
    }
}

fn remove(path: &Path) -> io::Result<()> {
    unless_missing(fs::remove_file(path))
}

fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
