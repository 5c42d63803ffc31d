//! Moves large snapshots that are not kept out of host memory, into files with no name.

use std::sync::Arc;
use std::time::Duration;

use gpud_proto::v1::{self as pb, State};

use crate::base::close_in_background;
use crate::supervisor::{Supervisor, Task};

const LEAST_BYTES: u64 = 32 << 20;
/// A move, a fetch or a replacement parks a learner only for a moment.
const DELAY: Duration = Duration::from_secs(3);
/// How often it is tried again. Most failures are a lack of room, which costs nothing to find.
const RETRY: Duration = Duration::from_secs(5 * 60);

impl Supervisor {
    /// Begins or cancels that, as the state of a learner that is not kept calls for.
    pub(super) fn offload(&mut self, id: &str) {
        let Some(slot) = self.slots.get(id) else { return };
        let view = slot.view.borrow();
        let (uid, is_parked) = (view.uid, view.state() == State::Parked);
        let length = view.parking.as_ref().map_or(0, |parking| parking.snapshot_bytes);
        drop(view);
        let bytes = slot.snapshot.as_ref().map(|snapshot| snapshot.memfd.clone());
        let offloaded = self.is_offloaded(id);
        if let Some((folder, file)) = self.keeping.folder.as_ref().zip(bytes.as_ref())
            && offloaded
        {
            folder.count(file, id, uid, length);
        }
        self.show(id, offloaded.then(|| pb::Disk { offloaded, ..Default::default() }));
        let Some(memfd) = bytes.filter(|_| is_parked && !offloaded && length >= LEAST_BYTES) else {
            return drop(self.keeping.offloads.remove(id));
        };
        let Some(folder) = self.keeping.folder.clone() else { return self.need_folder() };
        if self.keeping.offloads.contains_key(id) {
            return;
        }
        let (supervisor, owner, theirs) =
            (self.own_handle.clone(), self.owner_on_disk(uid), id.to_owned());
        // A task that is cancelled must not be what frees the snapshot, on the main thread.
        let source = Arc::downgrade(&memfd);
        let task = Task::spawn(async move {
            tokio::time::sleep(DELAY).await;
            let file = loop {
                match folder.offload(&theirs, owner, source.clone()).await {
                    Ok(file) => break file,
                    Err(error) => tracing::debug!(id = theirs, %error, "it stays in host memory"),
                }
                tokio::time::sleep(RETRY).await;
            };
            supervisor.tell(move |supervisor| {
                let now = supervisor.slots.get(&theirs).and_then(|slot| slot.snapshot.as_ref());
                if now.is_some_and(|snapshot| Arc::as_ptr(&snapshot.memfd) == source.as_ptr()) {
                    supervisor.replace_memfd(&theirs, file.clone());
                    supervisor.keep(&theirs);
                }
                close_in_background(file);
            });
        });
        self.keeping.offloads.insert(id.into(), task);
    }
}
