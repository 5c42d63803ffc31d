//! Notes what the disk has of a learner or a handle.

use gpud_proto::Fault;
use gpud_proto::v1::{self as pb, EventKind};

use super::Ledger;

impl Ledger {
    /// No quota applies, since it exists already.
    pub(super) fn adopt_handle(&mut self, handle: pb::Handle) -> Result<(), Fault> {
        self.check_session(&handle.session, handle.uid)?;
        self.handles.insert(handle.id.clone(), handle.clone());
        self.announce(EventKind::HandleStored, |event| event.handle = Some(handle));
        Ok(())
    }

    pub(super) fn on_disk(&mut self, id: &str, disk: Option<pb::Disk>) {
        let of_learner = self.live.get_mut(id).map(|learner| &mut learner.info.disk);
        if let Some(shown) = of_learner.or(self.handles.get_mut(id).map(|it| &mut it.disk)) {
            *shown = disk;
        }
    }
}
