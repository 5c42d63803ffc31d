//! Opens the daemon's folder, and brings back what it holds and the holder did not.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gpud_proto::Fault;
use gpud_proto::v1::{self as pb, State};
use rustix::fs::{AtFlags, StatxFlags};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::lost::{self, Listing};
use crate::base::now;
use crate::ledger::Event;
use crate::store::disk::{Content, Contents, Folder, Found, Place, Subject};
use crate::store::records::{FOLDER_KEY, Plan};
use crate::supervisor::{LearnerSlot, Supervisor, SupervisorHandle};
use crate::workers::snapshot::Snapshot;

const RETRY: Duration = Duration::from_secs(5);
const TO_CLOSE: Duration = Duration::from_secs(20);
/// After this long, the status says that the disk does not answer.
const SLOW: Duration = Duration::from_secs(5);

impl Supervisor {
    /// Begins to open the folder, given its place or why there is none. Call it after the adoption.
    /// `previous` is where the last daemon had files of what this one has adopted.
    pub fn open_folder(&mut self, place: Result<Place, String>, previous: Option<PathBuf>) {
        self.keeping.is_folder_recorded = previous.is_some();
        match place {
            Ok(mut place) => {
                place.previous = previous;
                self.keeping.path = place.previous.clone().or(Some(place.configured.clone()));
                self.keeping.is_opening.send_replace(true);
                tokio::spawn(open(place, self.keeping.needed.clone(), self.own_handle.clone()));
            }
            Err(why) => {
                if let Some(path) = previous {
                    self.keeping.strays.push(format!(
                        "{} has files that are no longer kept up to date; delete them, or they \
                         come back with the next daemon that uses that folder",
                        path.display()
                    ));
                    tokio::spawn(Folder::abandon(path));
                }
                self.keeping.why_closed = Some(why);
                self.has_no_files();
            }
        }
        self.keep_all();
    }

    /// The folder is made only once there is something to put into it.
    pub(super) fn need_folder(&mut self) {
        if self.keeping.path.is_some() && self.keeping.why_closed.is_none() {
            self.keeping.is_opening.send_replace(true);
            self.keeping.needed.notify_one();
        }
    }

    fn chosen(&mut self, path: PathBuf, strays: Vec<String>) {
        strays.iter().for_each(|warning| tracing::warn!("{warning}"));
        if self.keeping.path.as_ref() != Some(&path) {
            self.holder.forget(FOLDER_KEY);
            self.keeping.is_folder_recorded = false;
        }
        (self.keeping.path, self.keeping.strays) = (Some(path), strays);
    }

    fn not_opened(&mut self, why: Option<String>) {
        if why.is_some() && why != self.keeping.why_closed {
            tracing::warn!("{}", why.as_deref().unwrap_or_default());
        }
        if why.is_none() {
            self.has_no_files();
        }
        self.keeping.why_closed = why;
        self.keeping.is_opening.send_replace(false);
        self.keep_all();
    }

    /// Drops the holder's records of files, since there are none.
    fn has_no_files(&mut self) {
        let removals = self.keeping.removing.borrow().clone();
        removals.iter().for_each(|id| self.removed(id));
        self.record_folder();
    }

    fn opened(&mut self, folder: Arc<Folder>, Contents { mut found, unreadable }: Contents) {
        (self.keeping.folder, self.keeping.why_closed) = (Some(folder), None);
        // A learner's place among its namesakes follows from its arrival.
        let created = |found: &Found| match &found.entry.subject {
            Subject::Learner { learner, .. } => learner.created,
            _ => 0.0,
        };
        found.sort_by(|a, b| created(a).total_cmp(&created(b)));
        let mut removals = self.keeping.removing.borrow().clone();
        self.keeping.unreadable.extend(unreadable);
        // Bringing one back announces it, and it must then get the writer that knows its files.
        let folder = self.keeping.folder.take();
        let outcomes = found.iter().map(|found| {
            let id = found.entry.subject.id();
            match self.slots.contains_key(id) || self.memfds.contains_key(id) {
                true => Ok(self.is_held_as(found)),
                false if removals.contains(id) => Ok(false),
                false => self.bring_back(found).map(|()| true),
            }
        });
        let outcomes: Vec<_> = outcomes.collect();
        self.keeping.folder = folder;
        for (found, outcome) in found.iter().zip(outcomes) {
            let id = found.entry.subject.id();
            match outcome {
                Ok(is_known) => self.take_over(found, is_known, &mut removals),
                Err(fault) => {
                    let why = format!("cannot bring {id} back from the disk: {fault}");
                    self.keeping.unreadable.insert(id.into(), why);
                }
            }
        }
        self.keeping.unreadable.values().for_each(|why| tracing::warn!("{why}"));
        removals.iter().for_each(|id| self.removed(id));
        self.keep_all();
        self.record_folder();
        self.keeping.is_opening.send_replace(false);
        crate::base::close_in_background(found);
    }

    /// Gives these files a writer, which removes them if their thing has ended.
    fn take_over(&mut self, found: &Found, is_known: bool, removals: &mut BTreeSet<String>) {
        let id = found.entry.subject.id();
        let listed = self.keeping.lost.get(id).map(Listing::subject);
        let wanted = listed.map(|subject| self.wish(&subject, None, false)).or(self.wanted(id));
        let has_ended = wanted.is_none();
        let wanted = wanted.unwrap_or_else(|| self.wish(&found.entry.subject, None, false));
        self.write(id, wanted, Some((found, is_known)));
        if has_ended {
            removals.remove(id);
            self.remove_from_disk(id);
        }
    }

    /// Whether what the holder has kept is the very bytes that the disk has.
    fn is_held_as(&mut self, found: &Found) -> bool {
        let (id, Some(file)) = (found.entry.subject.id(), &found.file) else { return false };
        let is_offloaded = self.is_offloaded(id);
        if let Some(held) = self.memfds.get_mut(id) {
            // Only the folder's own descriptor is known to need checking.
            if is_offloaded {
                *held = file.clone();
            }
            return true;
        }
        let snapshot = self.slots.get(id).and_then(|slot| slot.snapshot.as_ref());
        snapshot.is_some_and(|held| inode(&held.memfd).is_some_and(|it| Some(it) == inode(file)))
    }

    fn bring_back(&mut self, found: &Found) -> Result<(), Fault> {
        match (&found.entry.subject, found.entry.content.zip(found.file.clone())) {
            (Subject::Handle { handle }, Some((_, file))) => {
                self.open_if_kept(&handle.session, handle.uid)?;
                self.apply(Event::AdoptHandle(handle.clone()))?;
                self.memfds.insert(handle.id.clone(), file);
                self.record_handle(&handle.id);
            }
            (Subject::Learner { learner, plan, .. }, Some((content, file))) => {
                let mut learner = pb::Learner::clone(learner);
                // One that has yet to tell of a setback has not run since.
                if !found.is_current && learner.setback.is_none() {
                    set_back(&mut learner, content, lost::explain(&found.entry));
                }
                self.adopt_snapshot(learner, plan, file)?;
            }
            _ => self.list_as_lost(&found.entry, now()),
        }
        tracing::info!(id = found.entry.subject.id(), "found on the disk");
        Ok(())
    }

    fn adopt_snapshot(
        &mut self,
        learner: pb::Learner,
        plan: &Plan,
        file: Arc<OwnedFd>,
    ) -> Result<(), Fault> {
        self.open_if_kept(&learner.session, learner.uid)?;
        let (id, mut slot) =
            (learner.id.clone(), LearnerSlot::new(learner.clone(), plan.program.clone()));
        // The files that it had open are gone with the holder, and its worker opens them by name.
        slot.snapshot = Some(Arc::new(Snapshot { memfd: file, files: Vec::new() }));
        slot.finalisers = plan.finalisers;
        self.slots.insert(id.clone(), slot);
        let terms = plan.terms.clone();
        self.apply(Event::Adopt { learner, terms, has_worker: false, has_snapshot: true })
            .inspect_err(|_| drop(self.slots.remove(&id)))
    }
}

impl SupervisorHandle {
    /// Waits until the folder is open, or is known to be absent, unusable or slow.
    pub async fn until_open(&self) {
        if let Ok(mut is_opening) = self.ask(|s| Ok(s.keeping.is_opening.subscribe())).await {
            let _ = is_opening.wait_for(|is_opening| !is_opening).await;
        }
    }

    /// After a stop, waits until the files of what it has destroyed are gone.
    pub async fn close_folder(&self) {
        if let Ok(Some(folder)) = self.ask(|s| Ok(s.keeping.folder.clone())).await {
            let _ = timeout(TO_CLOSE, folder.close()).await;
        }
    }
}

async fn open(place: Place, needed: Arc<Notify>, supervisor: SupervisorHandle) {
    let (path, strays) = patiently(place.clone().choose(), &place.configured, &supervisor).await;
    supervisor.tell({
        let path = path.clone();
        |supervisor| supervisor.chosen(path, strays)
    });
    let mut make = false;
    loop {
        match patiently(Folder::open(path.clone(), make), &path, &supervisor).await {
            Ok(Some((folder, contents))) => {
                return supervisor.tell(|supervisor| supervisor.opened(folder, contents));
            }
            Ok(None) => {
                supervisor.tell(|supervisor| supervisor.not_opened(None));
                needed.notified().await;
                make = true;
            }
            Err(error) => {
                fail(&path, error, &supervisor);
                sleep(RETRY).await;
            }
        }
    }
}

/// If the disk is slow, the daemon serves meanwhile, and its status says what it lacks.
async fn patiently<T>(
    work: impl Future<Output = T>,
    path: &Path,
    supervisor: &SupervisorHandle,
) -> T {
    let mut work = std::pin::pin!(work);
    if let Ok(result) = timeout(SLOW, &mut work).await {
        return result;
    }
    fail(path, "the disk has not answered yet", supervisor);
    work.await
}

fn fail(path: &Path, why: impl std::fmt::Display, supervisor: &SupervisorHandle) {
    let why = format!("cannot use {}: {why}", path.display());
    supervisor.tell(move |supervisor| supervisor.not_opened(Some(why)));
}

/// Notes that a learner is at an earlier snapshot than its last state, for its next use to be told.
fn set_back(learner: &mut pb::Learner, content: Content, why: String) {
    let Content { time, length: snapshot_bytes, .. } = content;
    if let Some(recovery) = &mut learner.recovery {
        // The ledger makes a crash of this, which the learner's clients are ready for.
        (recovery.snapshot_time, recovery.snapshot_bytes) = (Some(time), snapshot_bytes);
        (learner.state, learner.setback) = (State::Ready.into(), Some(why));
        return;
    }
    let when = lost::moment(time);
    let receipt = Some(lost::nothing_freed());
    let message = format!("it came back from its snapshot of {when}");
    learner.setback =
        Some(format!("it is back at its snapshot of {when}, and has lost all since then: {why}"));
    learner.parking =
        Some(pb::Parking { time, message, snapshot_bytes, receipt, by_uid: None, went_back: true });
    // A client that has outlived the worker waits for this count to rise.
    learner.parkings += 1;
}

/// No file system is asked, since it may hang.
fn inode(file: &OwnedFd) -> Option<(u32, u32, u64)> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let found = rustix::fs::statx(file, "", flags, StatxFlags::INO).ok()?;
    Some((found.stx_dev_major, found.stx_dev_minor, found.stx_ino))
}
