//! Decides what each user is told. Every reply passes through here.
//!
//! A learner, handle or session is shown whole to its owner and to admins. Anyone else gets only the
//! fields that are listed below, so a field that is added to the schema is private until it is
//! listed. List figures and the daemon's own words, and no text of a user's but a learner's name.

use gpud_proto::v1 as pb;

/// Stands for a text whose presence anyone may know of.
const WITHHELD: &str = "only its owner is told why";

#[derive(Clone, Copy)]
pub enum Viewer {
    User(u32),
    Admin(u32),
    /// Whoever reads the metrics, or the log of a system daemon.
    Anyone,
}

impl Viewer {
    fn is(self, owner: u32) -> bool {
        matches!(self, Self::User(uid) | Self::Admin(uid) if uid == owner)
    }

    fn may_read(self, owner: u32) -> bool {
        self.is(owner) || matches!(self, Self::Admin(_))
    }
}

pub trait Visible {
    /// This value without what is private from the viewer.
    fn seen_by(self, viewer: Viewer) -> Self;
}

/// A new message that has these fields of another, each as the viewer sees it.
macro_rules! only {
    ($message:ident, $viewer:ident: $($field:ident),*) => {{
        let mut shown = Self::default();
        $(shown.$field = $message.$field.seen_by($viewer);)*
        shown
    }};
}

/// Declares the public fields of messages. One that names its owner's field is whole for those who
/// may read it.
macro_rules! public {
    ($($name:ident $(of $owner:ident)? { $($field:ident),* })*) => {$(
        impl Visible for pb::$name {
            fn seen_by(self, viewer: Viewer) -> Self {
                $(if viewer.may_read(self.$owner) {
                    return self;
                })?
                only!(self, viewer: $($field),*)
            }
        }
    )*};
}

macro_rules! whole {
    ($($name:ty),*) => {$(
        impl Visible for $name {
            fn seen_by(self, _: Viewer) -> Self {
                self
            }
        }
    )*};
}

public! {
    Assignment { id, name, limit_bytes }
    Daemon {
        recovers, version, protocol, pid, socket, cgroup, no_cgroup_reason, system, drain_reason,
        parks_losslessly, knows_recipes, detaches, disk_directory
    }
    Device {
        id, name, model, total_bytes, used_bytes, free_bytes, unreclaimed_bytes, unmanaged, error,
        reserved_bytes, whole_bytes
    }
    DeviceReceipt { device, id, outcome, reason, freed_bytes, residual_bytes, processes, seconds }
    Disk { saved, time, offloaded, is_full }
    EndedLearners { learners }
    Handle of uid { id, session, nbytes, uid, disk }
    ListDevicesResponse { devices }
    ListHandlesResponse { handles }
    ListLearnersResponse { learners }
    Lost of uid { id, name, uid, time, is_handle }
    Receipt { outcome, reason, freed_bytes, residual_bytes, processes, seconds, devices }
    ReleaseHandleResponse { released }
    Session of uid { id, pid, uid, lease_seconds, kept }
    Status {
        daemon, driver_version, driver_error, devices, learners, handles, sessions, lost,
        disk_warnings
    }
    Usage { since, until, users }
    UserUsage { uid, name, gpu_gib_hours, idle_gpu_gib_hours, cpu_gib_hours }
    Wait { position, reason }
}

whole!(bool, f64, i32, u32, u64, String);
// These answer calls that only the owner can make.
whole!(pb::Checkpoint, pb::Chunk, pb::MemoryReport, pb::Metrics, pb::Output, pb::Progress);
whole!(pb::WorkUpdate);

impl Visible for pb::Learner {
    fn seen_by(mut self, viewer: Viewer) -> Self {
        if viewer.may_read(self.uid) {
            // Its output is for its owner alone, as in `ReadLogs`.
            if !viewer.is(self.uid) {
                let crash = self.recovery.iter_mut().flat_map(|recovery| &mut recovery.crash);
                let ends = self.end.iter_mut().chain(crash.flat_map(|crash| &mut crash.end));
                ends.for_each(|end| end.stderr_tail.clear());
                self.work.iter_mut().for_each(|work| work.last_line = None);
            }
            return self;
        }
        Self {
            cold_reason: self.cold_reason.map(|_| WITHHELD.into()),
            not_parked_reason: self.not_parked_reason.map(|_| WITHHELD.into()),
            ..only!(self, viewer:
                id, name, session, uid, state, pid, devices, used_bytes, created, end, receipt, kept,
                idle_seconds, exclusive, wait, parkings, parking, finishing, offered, disk
            )
        }
    }
}

impl Visible for pb::End {
    fn seen_by(self, viewer: Viewer) -> Self {
        Self {
            message: self.cause().to_string(),
            ..only!(self, viewer:
                cause, exit_code, signal, out_of_memory, by_uid, used_bytes, limit_bytes
            )
        }
    }
}

impl Visible for pb::Parking {
    fn seen_by(self, viewer: Viewer) -> Self {
        let message = "it was parked".into();
        Self { message, ..only!(self, viewer: time, by_uid, snapshot_bytes, receipt) }
    }
}

impl Visible for pb::UnmanagedProcess {
    fn seen_by(self, viewer: Viewer) -> Self {
        // Root reads the command even where /proc hides it from the viewer.
        match viewer.may_read(self.uid.unwrap_or(0)) {
            true => self,
            false => only!(self, viewer: pid, used_bytes, uid),
        }
    }
}

impl Visible for pb::Event {
    fn seen_by(self, viewer: Viewer) -> Self {
        let shown = only!(self, viewer: kind, time, session, learner, handle, by_uid);
        let reason = match &shown.learner {
            Some(learner) if !viewer.may_read(learner.uid) => {
                let wait = learner.wait.as_ref().map(|wait| wait.reason.clone());
                learner.end.as_ref().map(|end| end.message.clone()).or(wait)
            }
            // With no learner it is that of a drain, which is meant for everyone.
            _ => self.reason,
        };
        Self { reason, ..shown }
    }
}

impl<T: Visible> Visible for Option<T> {
    fn seen_by(self, viewer: Viewer) -> Self {
        self.map(|value| value.seen_by(viewer))
    }
}

impl<T: Visible> Visible for Vec<T> {
    fn seen_by(self, viewer: Viewer) -> Self {
        self.into_iter().map(|value| value.seen_by(viewer)).collect()
    }
}
