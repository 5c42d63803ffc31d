//! What comes before a use of bytes that are on the disk.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use gpud_proto::units::format_bytes;
use gpud_proto::v1::{self as pb, Cause};
use gpud_proto::{Code, Fault, Reason};
use tokio::time::timeout;

use super::Keeping;
use crate::access::{Caller, Right};
use crate::base::{close_in_background, is_immutable};
use crate::devices::host;
use crate::ledger::Event;
use crate::store::disk::Writer;
use crate::supervisor::{Supervisor, SupervisorHandle};

/// How long a learner waits for the disk to note that it is about to run again.
const TO_MARK: Duration = Duration::from_secs(30);

impl Supervisor {
    /// Refuses the first use of a learner that has lost work, so that no one overlooks that.
    pub fn tell_of_setback(&mut self, id: &str) -> Result<(), Fault> {
        let Some(slot) = self.slots.get(id) else { return Ok(()) };
        let pb::Learner { name, setback: Some(setback), .. } = slot.view.borrow().clone() else {
            return Ok(());
        };
        self.set_setback(id, None);
        let title = name.map_or(id.into(), |name| format!("{name:?}"));
        let hint =
            "this is said only once; use it again to go on from that snapshot, or destroy it";
        Err(Fault::precondition(format!("learner {title}: {setback}"), hint)
            .because(Reason::SetBack))
    }

    pub(super) fn set_setback(&mut self, id: &str, setback: Option<String>) {
        let Some(slot) = self.slots.get(id) else { return };
        slot.view.send_modify(|view| view.setback.clone_from(&setback));
        self.report(Event::Setback(id.into(), setback));
        self.record_snapshot(id);
        self.keep(id);
    }

    /// Why this kept learner's files cannot be changed, if they are in a folder that is not open.
    fn why_out_of_reach(&self, id: &str) -> Option<String> {
        let is_kept = self.slots.get(id)?.view.borrow().kept;
        let has_files = is_kept && self.is_offloaded(id) && self.keeping.has_unseen_files();
        self.keeping.why_closed.clone().filter(|_| has_files)
    }
}

impl SupervisorHandle {
    /// Waits until a worker may load this snapshot: it is undamaged, and the disk no longer passes
    /// it off as the learner's present state.
    pub async fn clear_for_restore(&self, id: &str, bytes: &Arc<OwnedFd>) -> Result<(), pb::End> {
        let id = id.to_owned();
        let asked = self.ask(move |supervisor| {
            let Keeping { writers, folder, .. } = &supervisor.keeping;
            let behind = writers.get(&id).map(Writer::behind);
            Ok((folder.clone(), behind, supervisor.why_out_of_reach(&id)))
        });
        let (folder, behind, out_of_reach) = asked.await.map_err(not_restored)?;
        if let Some(folder) = folder {
            folder.check(bytes).await.map_err(unreadable).map_err(not_restored)?;
        }
        let Some(behind) = behind else { return out_of_reach.map(unmarked).map_or(Ok(()), Err) };
        match timeout(TO_MARK, behind).await {
            Ok(error) => error.map(unmarked).map_or(Ok(()), Err),
            Err(_) => Err(unmarked("it does not answer")),
        }
    }

    /// A handle for its owner to read. One that is only on the disk comes into host memory first,
    /// since a snapshot may come to refer to its bytes, and a release removes its file.
    pub async fn use_handle(
        &self,
        id: String,
        caller: Caller,
    ) -> Result<(pb::Handle, Arc<OwnedFd>), Fault> {
        let open = || {
            let (id, caller) = (id.clone(), caller.clone());
            self.ask(move |supervisor| {
                let (handle, bytes) = supervisor.open_handle(&id, &caller, Right::Use)?;
                Ok((handle, bytes, supervisor.keeping.folder.clone()))
            })
        };
        let (handle, file, folder) = open().await?;
        // Workers count on seals, and a snapshot must not refer to a file that a release removes.
        let Some(folder) = folder.filter(|_| !is_immutable(&file)) else {
            return Ok((handle, file));
        };
        // Uses that come together share one copy.
        let _turn = folder.turn_to_load(&file).await;
        let (handle, file, _) = open().await?;
        if is_immutable(&file) {
            return Ok((handle, file));
        }
        if host::memory().is_some_and(|memory| memory.free < handle.nbytes) {
            let size = format_bytes(handle.nbytes);
            let message =
                format!("there is no room in host memory for handle {} ({size})", handle.id);
            return Err(Fault::exhausted(Reason::HostMemory, message, "it is still on the disk"));
        }
        let memfd = Arc::new(folder.load(&file).await.map_err(unreadable)?);
        let id = handle.id.clone();
        let memfd = self.ask(move |supervisor| {
            // It may have been released meanwhile.
            if let Some(held) = supervisor.memfds.get_mut(&id) {
                *held = memfd.clone();
                supervisor.keep(&id);
            }
            close_in_background(file);
            Ok(memfd)
        });
        Ok((handle, memfd.await?))
    }
}

/// The ledger adds a general hint, so the fault's own goes into the message.
pub fn not_restored(Fault { message, hint, .. }: Fault) -> pb::End {
    let text = if hint.is_empty() { message } else { format!("{message}; {hint}") };
    pb::End::new(Cause::FailedToStart, text)
}

fn unmarked(why: impl Display) -> pb::End {
    pb::End::new(Cause::NotAdmitted, format!("its disk cannot note that it runs again: {why}"))
}

fn unreadable(error: io::Error) -> Fault {
    let hint = "the file is left as it is; put a good copy in its place, and restart the daemon";
    match error.kind() {
        ErrorKind::InvalidData => Fault::new(Code::DataLoss, error.to_string(), hint),
        _ => Fault::system("read it from the disk", error),
    }
}
