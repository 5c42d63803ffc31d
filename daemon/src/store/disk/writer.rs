//! Keeps the files of one learner or handle in step with it, and tries again after a failure.
//!
//! The supervisor says what it wants there, and never waits. Wishes that come faster than the disk
//! are skipped, all but the last.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Cancel;
use super::bytes::Owner;
use super::folder::{Folder, Found};
use super::format::{Content, Entry, boot_id};
use crate::base::close_in_background;

/// The least time between attempts. After a slow failure it is ten times what that took.
const RETRY: Duration = Duration::from_secs(2);
/// A learner that makes a snapshot after every call must not keep the disk busy all the time.
const REST: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Wanted {
    /// A [`super::Subject`], in a form that can be compared.
    pub subject: serde_json::Value,
    pub owner: Owner,
    /// Its newest bytes. With none, the last that were written stay.
    pub bytes: Option<Arc<OwnedFd>>,
    /// When they were made, if that was not just now.
    pub time: Option<f64>,
    /// Whether those are the thing as it is now.
    pub is_current: bool,
    /// True for a handle.
    pub never_changes: bool,
}

/// Bytes that are in a file.
#[derive(Clone)]
pub struct Stored {
    pub content: Content,
    pub file: Arc<OwnedFd>,
    /// What they were copied from.
    source: Weak<OwnedFd>,
    /// A handle's bytes are the same whichever descriptor has them.
    never_changes: bool,
}

/// What the disk has.
#[derive(Clone, Default)]
pub struct Standing {
    /// The bytes that its record names.
    pub stored: Option<Stored>,
    /// Whether the record certainly says that they are current.
    pub is_current: bool,
    /// Whether it possibly does, as during a write.
    may_be_current: bool,
    pub error: Option<Arc<io::Error>>,
    /// The number of the last wish that has been met, or has failed.
    answered: u64,
}

/// Dropping it leaves the files as they are.
pub struct Writer {
    folder: Arc<Folder>,
    wishes: watch::Sender<(u64, Wanted)>,
    standing: watch::Receiver<Standing>,
    /// Orders the removal, with whom to tell once the thing can no longer come back.
    removal: oneshot::Sender<oneshot::Sender<()>>,
}

struct Work {
    folder: Arc<Folder>,
    id: String,
    standing: watch::Sender<Standing>,
    on_change: Box<dyn Fn() + Send + Sync>,
    /// The newest bytes that are in a file, which the record may not name yet.
    copied: Option<Stored>,
    /// The record, if it is known to be there, and whether it is current.
    written: Option<(String, bool)>,
    trouble: Option<String>,
    /// When the next snapshot of a running learner may be copied.
    rested: Instant,
}

enum Next {
    Step,
    Rest,
    Nothing,
}

impl Stored {
    pub fn holds(&self, bytes: &Arc<OwnedFd>) -> bool {
        self.never_changes
            || Arc::ptr_eq(&self.file, bytes)
            || self.source.as_ptr() == Arc::as_ptr(bytes)
    }
}

impl Wanted {
    fn is_same(&self, other: &Self) -> bool {
        let bytes = |wanted: &Self| wanted.bytes.as_ref().map(Arc::as_ptr);
        (&self.subject, self.owner, bytes(self), self.is_current)
            == (&other.subject, other.owner, bytes(other), other.is_current)
    }
}

impl Writer {
    /// `found` is what the folder had of it. If that has the wanted bytes, `is_known` says so.
    pub fn start(
        folder: Arc<Folder>,
        id: &str,
        wanted: Wanted,
        found: Option<(&Found, bool)>,
        on_change: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        let stored = found.and_then(|(found, is_known)| {
            let source = wanted.bytes.as_ref().filter(|_| is_known).map(Arc::downgrade);
            let (content, file) = found.entry.content.zip(found.file.clone())?;
            Some(Stored {
                content,
                file,
                source: source.unwrap_or_default(),
                never_changes: wanted.never_changes,
            })
        });
        let is_current = found.is_some_and(|(found, _)| found.is_current);
        let (standing, standings) = watch::channel(Standing {
            stored: stored.clone(),
            is_current,
            may_be_current: is_current,
            ..Standing::default()
        });
        // A start then writes nothing for what is at rest, however much of that there is.
        let written = found.filter(|_| is_current).map(|(found, _)| {
            let (subject, content) = (serde_json::json!(found.entry.subject), found.entry.content);
            (Entry { subject, boot: boot_id().into(), content, trouble: None }.encode(), true)
        });
        let work = Work {
            folder: folder.clone(),
            id: id.into(),
            standing,
            on_change: Box::new(on_change),
            copied: stored,
            written,
            trouble: None,
            rested: Instant::now(),
        };
        let ((wishes, wished), (removal, ordered)) =
            (watch::channel((1, wanted)), oneshot::channel());
        tokio::spawn(work.run(wished, ordered));
        Self { folder, wishes, standing: standings, removal }
    }

    pub fn want(&self, wanted: Wanted) {
        if !self.wishes.borrow().1.is_same(&wanted) {
            let number = self.wishes.borrow().0 + 1;
            close_in_background(self.wishes.send_replace((number, wanted)));
        }
    }

    /// Has it tried again at once, if it has failed.
    pub fn hurry(&self) {
        self.wishes.send_modify(|(number, _)| *number += 1);
    }

    pub fn standing(&self) -> Standing {
        self.standing.borrow().clone()
    }

    /// Resolves once the disk has what is now wanted, or that has failed.
    pub fn answered(&self) -> impl Future<Output = ()> + use<> {
        let (number, mut standing) = (self.wishes.borrow().0, self.standing.clone());
        async move { drop(standing.wait_for(|now| now.answered >= number).await) }
    }

    /// Resolves once the record no longer says that its bytes are current, or with why it does.
    pub fn behind(&self) -> impl Future<Output = Option<Arc<io::Error>>> + use<> {
        let (number, mut standing) = (self.wishes.borrow().0, self.standing.clone());
        async move {
            let now = standing.wait_for(|now| !now.may_be_current || now.answered >= number).await;
            now.ok().filter(|now| now.may_be_current)?.error.clone()
        }
    }

    /// Removes its files. The result resolves once it can no longer come back.
    pub fn remove(self) -> oneshot::Receiver<()> {
        let (confirm, confirmed) = oneshot::channel();
        self.folder.removals.send_modify(|count| *count += 1);
        let _ = self.removal.send(confirm);
        close_in_background((self.wishes, self.standing));
        confirmed
    }
}

/// Where a write stands, for a removal that arrives in the middle of it.
#[derive(Default)]
struct Progress {
    cancel: Cancel,
    is_copying: watch::Sender<bool>,
}

impl Work {
    async fn run(
        mut self,
        wishes: watch::Receiver<(u64, Wanted)>,
        ordered: oneshot::Receiver<oneshot::Sender<()>>,
    ) {
        let (folder, id, progress) = (self.folder.clone(), self.id.clone(), Progress::default());
        let (mut is_copying, (stopped, has_stopped)) =
            (progress.is_copying.subscribe(), oneshot::channel::<()>());
        let follow = async {
            self.follow(wishes, &progress).await;
            drop(stopped);
        };
        let remove = async {
            let Ok(confirm) = ordered.await else { return false };
            progress.cancel.set();
            // A record that is being written would bring it back. A copy would not, and may be slow.
            tokio::select! { _ = has_stopped => {}, _ = is_copying.wait_for(|it| *it) => {} }
            while let Err(error) = folder.remove_record(&id).await {
                tracing::warn!(id, %error, "cannot remove it from the disk yet");
                sleep(RETRY * 5).await;
            }
            let _ = confirm.send(());
            true
        };
        if tokio::join!(follow, remove).1 {
            let _ = folder.remove_bytes(&id).await;
            folder.removals.send_modify(|count| *count -= 1);
        }
        close_in_background(self);
    }

    /// Returns when the writer has gone.
    async fn follow(&mut self, mut wishes: watch::Receiver<(u64, Wanted)>, progress: &Progress) {
        while wishes.has_changed().is_ok() && progress.cancel.check().is_ok() {
            let ((number, wanted), began) = (wishes.borrow_and_update().clone(), Instant::now());
            let outcome = self.step(&wanted, progress).await;
            close_in_background(wanted);
            let error = match outcome {
                Ok(Next::Step) => continue,
                Ok(Next::Rest) => {
                    let _ = timeout_at(self.rested, wishes.changed()).await;
                    continue;
                }
                Ok(Next::Nothing) => None,
                Err(error) => Some(Arc::new(error)),
            };
            if progress.cancel.check().is_err() {
                break;
            }
            if let Some(error) = error.as_ref().filter(|_| self.trouble.is_none()) {
                tracing::warn!(id = self.id, %error, "cannot write it to the disk yet");
                // It goes into the record, to explain a loss.
                self.trouble = Some(error.to_string());
                continue;
            }
            let has_failed = error.is_some();
            self.standing.send_modify(|now| (now.answered, now.error) = (number, error));
            (self.on_change)();
            let pause = if has_failed { RETRY.max(began.elapsed() * 10) } else { Duration::MAX };
            let _ = timeout(pause, wishes.changed()).await;
        }
        close_in_background(wishes);
    }

    /// Does the next thing that is needed.
    async fn step(&mut self, wanted: &Wanted, progress: &Progress) -> io::Result<Next> {
        let is_copied = |bytes| self.copied.as_ref().is_some_and(|copied| copied.holds(bytes));
        let uncopied = wanted.bytes.as_ref().filter(|bytes| !is_copied(bytes));
        let is_current = wanted.is_current && wanted.bytes.is_some() && uncopied.is_none();
        if !is_current && self.standing.borrow().may_be_current {
            self.standing.send_modify(|now| now.is_current = false);
            self.folder.mark_behind(&self.id).await?;
            self.standing.send_modify(|now| now.may_be_current = false);
            self.written.iter_mut().for_each(|(_, is_current)| *is_current = false);
            return Ok(Next::Step);
        }
        // Before any copy, since that replaces the file which the record does not name.
        let (subject, content) = (&wanted.subject, self.copied.as_ref().map(|it| it.content));
        let trouble = self.trouble.clone().filter(|_| uncopied.is_some());
        let record =
            (Entry { subject, boot: boot_id().into(), content, trouble }.encode(), is_current);
        if self.written.as_ref() != Some(&record) {
            return self.put(record, content).await.map(|()| Next::Step);
        }
        let Some(source) = uncopied else {
            if self.folder.lacks(&self.id, content, is_current).await {
                self.written = None;
                return Ok(Next::Step);
            }
            self.trouble = None;
            return Ok(Next::Nothing);
        };
        if !wanted.is_current && Instant::now() < self.rested {
            return Ok(Next::Rest);
        }
        let (side, cancel) = (content.is_some_and(|it| !it.side), progress.cancel.clone());
        let began = Instant::now();
        progress.is_copying.send_replace(true);
        let copied = self.folder.copy(&self.id, wanted.owner, source, side, cancel).await;
        progress.is_copying.send_replace(false);
        let (mut content, file) = copied?;
        content.time = wanted.time.unwrap_or(content.time);
        self.rested = Instant::now() + REST.max(began.elapsed() * 2);
        let stored = Stored {
            content,
            file,
            source: Arc::downgrade(source),
            never_changes: wanted.never_changes,
        };
        close_in_background(self.copied.replace(stored));
        Ok(Next::Step)
    }

    async fn put(&mut self, record: (String, bool), content: Option<Content>) -> io::Result<()> {
        let (text, is_current) = record.clone();
        self.written = None;
        self.standing.send_modify(|now| now.may_be_current |= is_current);
        match self.folder.put(&self.id, text, content, is_current).await {
            Ok(()) => self.written = Some(record),
            // Someone has deleted its bytes, so they are written again.
            Err(error) if error.kind() == ErrorKind::NotFound && self.copied.is_some() => {
                close_in_background(self.copied.take())
            }
            Err(error) => return Err(error),
        }
        let (mut stored, is_current) = (self.copied.clone(), is_current && self.written.is_some());
        self.standing.send_modify(|now| {
            std::mem::swap(&mut now.stored, &mut stored);
            now.is_current = is_current;
            now.may_be_current &= is_current || self.written.is_none();
        });
        close_in_background(stored);
        (self.on_change)();
        Ok(())
    }
}
