//! Has each kept learner and handle written to the disk, and removed from it when it ends.
//!
//! The holder stays the authority while it lives. The disk speaks for what the holder lacks, so a
//! removal is noted with the holder until the disk has carried it out.

mod lost;
mod offloading;
mod opening;
mod shutdown;
mod uses;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use gpud_proto::v1::{self as pb, Cause, State};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::{Supervisor, SupervisorHandle, Task};
use crate::base::{close_in_background, is_immutable};
use crate::ledger::Event;
use crate::store::disk::{Folder, Found, Owner, Subject, Wanted, Writer};
use crate::store::records::{FOLDER_KEY, Record, removal_key};
use crate::workers::snapshot::Snapshot;
pub use shutdown::is_going_down;
pub(super) use uses::not_restored;

/// How long the answer to a destroy waits for the disk. The kill never does.
const TO_REMOVE: Duration = Duration::from_secs(2);
/// How long the answer to a parking or an upload does. A longer write goes on afterwards.
const TO_JUDGE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Keeping {
    /// Where the folder is, if this daemon has one.
    path: Option<PathBuf>,
    folder: Option<Arc<Folder>>,
    /// Why there is no folder, or why it is not open.
    why_closed: Option<String>,
    /// Warnings of other folders that may be this daemon's.
    strays: Vec<String>,
    /// Has the folder made, if it does not exist.
    needed: Arc<Notify>,
    is_opening: watch::Sender<bool>,
    writers: BTreeMap<String, Writer>,
    /// Whether the holder knows which folder is in use.
    is_folder_recorded: bool,
    /// What has ended, and could still come back from the disk.
    removing: watch::Sender<BTreeSet<String>>,
    /// The ids whose files cannot be read, and why. Those are never written or removed.
    unreadable: BTreeMap<String, String>,
    lost: BTreeMap<String, lost::Listing>,
    /// Learners whose workers were killed, perhaps by a shutdown that has yet to reach the daemon.
    killed: BTreeMap<String, (pb::Learner, Task)>,
    is_shutting_down: bool,
    /// Why learners could not be parked for a shutdown.
    left_running: BTreeMap<String, String>,
    offloads: BTreeMap<String, Task>,
}

impl Keeping {
    /// Takes over a removal that an earlier daemon has not finished.
    pub fn resume_removal(&self, id: String) {
        self.removing.send_if_modified(|ids| ids.insert(id));
    }

    /// Whether an earlier daemon has files of what is live, in a folder that is not open.
    fn has_unseen_files(&self) -> bool {
        self.is_folder_recorded && self.folder.is_none()
    }

    pub fn path(&self) -> Option<&PathBuf> {
        self.path.as_ref()
    }

    /// What is wrong with the folder, in words that anyone may read.
    pub fn warnings(&self) -> Vec<String> {
        let left = |why| format!("{why}; its files are left as they are");
        let closed = self.why_closed.clone().filter(|_| self.path.is_some());
        let in_memory = self.folder.iter().filter(|it| it.is_in_memory && self.is_folder_recorded);
        let in_memory = in_memory.map(|folder| {
            let path = folder.path.display();
            format!(
                "{path} is in memory, so a reboot empties it; set `disk.directory` in the config"
            )
        });
        let strays = self.strays.iter().cloned();
        closed
            .into_iter()
            .chain(in_memory)
            .chain(strays)
            .chain(self.unreadable.values().map(left))
            .collect()
    }
}

impl Supervisor {
    /// Brings the disk up to date with this learner or handle. Call it after any change to one.
    pub(super) fn keep(&mut self, id: &str) {
        let Some(wanted) = self.wanted(id) else { return self.keep_no_longer(id) };
        if let Some(learner) = self.slots.get(id).map(|slot| slot.view.borrow().clone()) {
            self.dismiss_namesakes(&learner);
        }
        self.write(id, wanted.clone(), None);
        let standing = self.keeping.writers.get(id).map(Writer::standing).unwrap_or_default();
        let stored = standing.stored.as_ref();
        let newest = stored.filter(|it| wanted.bytes.as_ref().is_some_and(|bytes| it.holds(bytes)));
        let file = newest.map(|stored| stored.file.clone());
        let saved = newest.is_some() && wanted.is_current && standing.is_current;
        let error = standing.error.as_deref().filter(|_| !saved);
        let closed = self.keeping.unreadable.get(id).or(self.keeping.why_closed.as_ref());
        let mut disk = pb::Disk {
            saved,
            time: stored.map(|stored| stored.content.time),
            error: error.map(io::Error::to_string).or(closed.cloned()),
            is_full: error.is_some_and(is_full),
            offloaded: false,
        };
        if file.is_some_and(|file| self.replace_memfd(id, file)) {
            // The writer must let go of the memfd too.
            self.wanted(id).into_iter().for_each(|wanted| self.write(id, wanted, None));
        }
        disk.offloaded = self.is_offloaded(id);
        self.show(id, Some(disk));
        close_in_background((wanted, standing));
    }

    pub(super) fn keep_all(&mut self) {
        let ids: Vec<_> = self.slots.keys().chain(self.memfds.keys()).cloned().collect();
        ids.iter().for_each(|id| self.keep(id));
    }

    fn write(&mut self, id: &str, wanted: Wanted, found: Option<(&Found, bool)>) {
        let keeping = &mut self.keeping;
        match (keeping.writers.get(id), &keeping.folder) {
            (Some(writer), _) => writer.want(wanted),
            (None, _) if keeping.unreadable.contains_key(id) => {}
            (None, Some(folder)) => {
                let (supervisor, theirs) = (self.own_handle.clone(), id.to_owned());
                let on_change = move || {
                    let id = theirs.clone();
                    supervisor.tell(move |supervisor| supervisor.keep(&id));
                };
                let writer = Writer::start(folder.clone(), id, wanted, found, on_change);
                keeping.writers.insert(id.into(), writer);
                self.record_folder();
            }
            (None, None) => self.need_folder(),
        }
    }

    /// What the disk should have of it. `None` unless it is live and kept.
    fn wanted(&self, id: &str) -> Option<Wanted> {
        let is_kept = |session: &str| self.ledger.session(session).is_some_and(|it| it.kept);
        let (subject, bytes, is_current) = if let Some(handle) = self.ledger.handle(id) {
            let handle = pb::Handle { disk: None, ..handle.clone() };
            is_kept(&handle.session).then_some(())?;
            (Subject::Handle { handle }, self.memfds.get(id).cloned(), true)
        } else {
            let slot = self.slots.get(id)?;
            let view = slot.view.borrow();
            let lasts = is_kept(&view.session) && view.end.is_none() && view.finishing.is_none();
            let plan = lasts.then(|| self.plan(id))?.filter(|plan| plan.terms.builder.is_none())?;
            let bytes = slot.snapshot.as_ref().map(|snapshot| snapshot.memfd.clone());
            let is_current =
                bytes.is_some() && matches!(view.state(), State::Parked | State::Queued);
            let subject = Subject::Learner {
                learner: Box::new(at_rest(view.clone(), is_current)),
                plan,
                keeper: slot.worker.as_ref().map(|worker| worker.tree.keeper.process.identity()),
                left_running: self.keeping.left_running.get(id).cloned().filter(|_| !is_current),
            };
            (subject, bytes, is_current)
        };
        let time = self.slots.get(id).and_then(|slot| {
            let pb::Learner { recovery, parking, .. } = &*slot.view.borrow();
            let of_recovery = recovery.as_ref().and_then(|recovery| recovery.snapshot_time);
            of_recovery.or(parking.as_ref().map(|parking| parking.time))
        });
        Some(Wanted { time, ..self.wish(&subject, bytes, is_current) })
    }

    fn wish(&self, subject: &Subject, bytes: Option<Arc<OwnedFd>>, is_current: bool) -> Wanted {
        let owner = self.owner_on_disk(subject.uid());
        let never_changes = matches!(subject, Subject::Handle { .. });
        Wanted {
            subject: serde_json::json!(subject),
            owner,
            bytes,
            time: None,
            is_current,
            never_changes,
        }
    }

    fn owner_on_disk(&self, uid: u32) -> Owner {
        let policy = self.context.policy();
        let quota = policy.quota_of(uid).disk_bytes;
        // At a shutdown, what is not written now is lost.
        let leaves_half = policy.system && quota.is_none() && !self.keeping.is_shutting_down;
        Owner { uid, quota, leaves_half }
    }

    /// Deals with what is not kept, or has ended.
    fn keep_no_longer(&mut self, id: &str) {
        if self.keeping.lost.contains_key(id) || self.keeping.killed.contains_key(id) {
            return;
        }
        let learner = self.slots.get(id).map(|slot| slot.view.borrow().clone());
        let is_killed = |end: &pb::End| end.cause() == Cause::Died && end.exit_code != Some(0);
        match learner.filter(|learner| learner.end.as_ref().is_some_and(is_killed)) {
            Some(learner) if self.keeping.writers.contains_key(id) => self.doubt_death(learner),
            _ => self.remove_from_disk(id),
        }
        self.offload(id);
    }

    fn remove_from_disk(&mut self, id: &str) {
        let Some(writer) = self.keeping.writers.remove(id) else { return };
        self.note_removal(id);
        let (removed, supervisor, id) = (writer.remove(), self.own_handle.clone(), id.to_owned());
        tokio::spawn(async move {
            if removed.await.is_ok() {
                supervisor.tell(move |supervisor| supervisor.removed(&id));
            }
        });
    }

    /// Call these before the holder forgets it, so that a daemon which dies leaves a note.
    pub(super) fn keep_ended(&mut self, learner: &pb::Learner) {
        self.keeping.offloads.remove(&learner.id);
        self.keeping.left_running.remove(&learner.id);
        self.keep_gone(&learner.id, learner.disk.as_ref());
    }

    pub(super) fn keep_released(&mut self, handle: &pb::Handle) {
        self.keep_gone(&handle.id, handle.disk.as_ref());
    }

    fn keep_gone(&mut self, id: &str, disk: Option<&pb::Disk>) {
        if disk.is_some() && self.keeping.has_unseen_files() {
            self.note_removal(id);
        }
        if !self.keeping.killed.contains_key(id) {
            self.remove_from_disk(id);
        }
    }

    fn note_removal(&mut self, id: &str) {
        self.holder.put(&removal_key(id), None, Record::Removal { id: id.into() }.encode(), None);
        self.keeping.resume_removal(id.into());
    }

    fn removed(&mut self, id: &str) {
        self.keeping.removing.send_if_modified(|ids| ids.remove(id));
        self.holder.forget(&removal_key(id));
        self.record_folder();
    }

    /// The next daemon may have another environment or config, and must still use this folder.
    fn record_folder(&mut self) {
        let Keeping { path, writers, lost, removing, is_folder_recorded, .. } = &mut self.keeping;
        let is_in_use = writers.len() > lost.len() || !removing.borrow().is_empty();
        match (std::mem::replace(is_folder_recorded, is_in_use), is_in_use, path.clone()) {
            (false, true, Some(path)) => {
                self.holder.put(FOLDER_KEY, None, Record::Folder { path }.encode(), None)
            }
            (true, false, _) => self.holder.forget(FOLDER_KEY),
            _ => {}
        }
    }

    /// Has a learner's snapshot read from this file from now on, which frees its host memory.
    /// Returns whether that is a change.
    fn replace_memfd(&mut self, id: &str, file: Arc<OwnedFd>) -> bool {
        let slot = self.slots.get_mut(id);
        let Some(snapshot) = slot.and_then(|slot| slot.snapshot.as_mut()) else { return false };
        let is_change = !Arc::ptr_eq(&snapshot.memfd, &file);
        if is_change {
            let on_disk = Arc::new(Snapshot { memfd: file, files: snapshot.files.clone() });
            close_in_background(std::mem::replace(snapshot, on_disk));
            self.record_snapshot(id);
        }
        is_change
    }

    fn is_offloaded(&self, id: &str) -> bool {
        let snapshot = self.slots.get(id).and_then(|slot| Some(&slot.snapshot.as_ref()?.memfd));
        snapshot.or(self.memfds.get(id)).is_some_and(|bytes| !is_immutable(bytes))
    }

    fn shown(&self, id: &str) -> Option<pb::Disk> {
        match self.slots.get(id) {
            Some(slot) => slot.view.borrow().disk.clone(),
            None => self.ledger.handle(id)?.disk.clone(),
        }
    }

    fn show(&mut self, id: &str, mut disk: Option<pb::Disk>) {
        let (slot, shown) = (self.slots.get(id), self.shown(id));
        // What an earlier daemon has written is still there, though the folder is not open.
        if let Some(disk) = disk.as_mut().filter(|_| self.keeping.folder.is_none()) {
            disk.time = shown.as_ref().and_then(|shown| shown.time);
        }
        if shown != disk {
            slot.iter().for_each(|slot| slot.view.send_modify(|view| view.disk = disk.clone()));
            let _ = self.ledger.apply(Event::OnDisk { id: id.into(), disk });
            self.record_handle(id);
        }
    }

    /// Resolves once the disk has all that is now wanted of these, or that has failed.
    fn written(&self, ids: &[String]) -> impl Future<Output = ()> + use<> {
        let writers = ids.iter().filter_map(|id| self.keeping.writers.get(id));
        let answers: Vec<_> = writers.inspect(|it| it.hurry()).map(Writer::answered).collect();
        async move { drop(join_all(answers).await) }
    }
}

impl SupervisorHandle {
    /// Waits until the disk has this learner or handle as it is now, or that has failed.
    async fn until_written(&self, id: &str) {
        self.until_open().await;
        let ids = [id.to_owned()];
        if let Ok(written) = self.ask(move |supervisor| Ok(supervisor.written(&ids))).await {
            written.await;
        }
    }

    /// What the disk has of something new, after a moment in which a lack of room shows.
    pub async fn first_verdict(&self, id: &str) -> Option<pb::Disk> {
        let shown = || {
            let id = id.to_owned();
            self.ask(move |supervisor| Ok(supervisor.shown(&id)))
        };
        shown().await.ok()??;
        let _ = timeout(TO_JUDGE, self.until_written(id)).await;
        shown().await.ok()?
    }

    /// Waits for every write and removal.
    pub async fn until_all_written(&self) {
        self.until_open().await;
        let all =
            |s: &mut Supervisor| Ok(s.written(&Vec::from_iter(s.keeping.writers.keys().cloned())));
        if let Ok(written) = self.ask(all).await {
            written.await;
        }
        self.until_removed(None).await;
    }

    /// Waits, for a short time only, until what has ended can no longer come back: this, or all.
    pub async fn until_removed(&self, id: Option<&str>) {
        let Ok(mut removing) = self.ask(|s| Ok(s.keeping.removing.subscribe())).await else {
            return;
        };
        let is_gone = |ids: &BTreeSet<String>| id.map_or(ids.is_empty(), |id| !ids.contains(id));
        let _ = timeout(TO_REMOVE, removing.wait_for(is_gone)).await;
    }
}

/// Without what changes while a learner runs, so that its record is seldom written.
fn at_rest(learner: pb::Learner, is_parked: bool) -> pb::Learner {
    let recovery = learner.recovery.clone().map(|recovery| match is_parked {
        true => recovery,
        false => pb::Recovery { snapshot_time: None, snapshot_bytes: 0, problem: None, ..recovery },
    });
    pb::Learner {
        recovery,
        state: if is_parked { State::Parked } else { State::Ready }.into(),
        pid: None,
        devices: Vec::new(),
        offered: Vec::new(),
        used_bytes: None,
        wait: None,
        not_parked_reason: None,
        disk: None,
        ..learner
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}
