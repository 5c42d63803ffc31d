//! Opens sessions, and ends each when its process exits or its lease runs out.

use std::time::Duration;

use gpud_proto::{Fault, v1 as pb};
use gpud_wire::{Identity, Process};
use tokio::sync::watch;
use tokio::time::timeout;

use super::{Supervisor, Task};
use crate::base::UntrustedFds;
use crate::ledger::Event;
use crate::store::records::Record;

/// The least time between attempts to end a session that has outlived its lease for its learners.
const AFTER_EXPIRY: Duration = Duration::from_secs(60);

/// Watches the process or the lease of a session that can end by itself.
pub struct SessionWatch {
    pub owner: Option<Identity>,
    /// How many calls are using the session. A lease runs only while there is none.
    calls: watch::Sender<usize>,
    _watcher: Task,
    /// Standard streams that wait for the session's next command.
    lent: Option<UntrustedFds>,
}

/// Keeps a session's lease from running, and starts it afresh when it is dropped.
pub struct InUse(watch::Sender<usize>);

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.send_modify(|calls| *calls -= 1);
    }
}

fn kept_id(uid: u32) -> String {
    format!("s-kept-{uid}")
}

pub fn is_kept_session(id: &str) -> bool {
    id.starts_with("s-kept-")
}

impl Supervisor {
    /// Opens a session that ends with `process` or, with none, when its lease runs out.
    pub fn open_session(
        &mut self,
        session: pb::Session,
        process: Option<Process>,
    ) -> Result<(), Fault> {
        self.apply(Event::OpenSession(session.clone()))?;
        let (id, own_handle) = (session.id.clone(), self.own_handle.clone());
        let owner = process.as_ref().map(Process::identity);
        let lease = Duration::try_from_secs_f64(session.lease_seconds()).unwrap_or_default();
        self.holder.put(&id, owner, Record::Session { session, owner }.encode(), None);
        let (calls, mut count) = watch::channel(0);
        let session = id.clone();
        let watcher = Task::spawn(async move {
            if let Some(process) = process {
                process.exited().await;
                return own_handle.send(Event::EndSession(session));
            }
            let mut wait = lease;
            while count.wait_for(|calls| *calls == 0).await.is_ok() {
                let is_used = timeout(wait, count.changed()).await.is_ok();
                if !is_used {
                    own_handle.send(Event::Expire(session.clone()));
                }
                wait = if is_used { lease } else { lease.max(AFTER_EXPIRY) };
            }
        });
        self.session_watches
            .insert(id, SessionWatch { owner, calls, _watcher: watcher, lent: None });
        Ok(())
    }

    /// A user's session with no owner and no lease, opened if need be.
    ///
    /// It has no record, which would keep an otherwise empty holder alive for ever.
    pub fn kept_session(&mut self, uid: u32) -> Result<pb::Session, Fault> {
        let (id, label) = (kept_id(uid), "kept".into());
        let session = pb::Session { id, label, uid, kept: true, ..Default::default() };
        if self.ledger.session(&session.id).is_none() {
            self.apply(Event::OpenSession(session.clone()))?;
        }
        Ok(session)
    }

    /// Opens the kept session if `id` names it. To clients, that session always exists.
    pub fn open_if_kept(&mut self, id: &str, uid: u32) -> Result<(), Fault> {
        if id == kept_id(uid) { self.kept_session(uid).map(drop) } else { Ok(()) }
    }

    pub fn use_session(&self, id: &str) -> Option<InUse> {
        let calls = self.session_watches.get(id)?.calls.clone();
        calls.send_modify(|calls| *calls += 1);
        Some(InUse(calls))
    }

    /// Where a session keeps lent streams. The kept session has no such place.
    pub fn lent_streams(&mut self, session: &str) -> Option<&mut Option<UntrustedFds>> {
        Some(&mut self.session_watches.get_mut(session)?.lent)
    }

    pub(super) fn owner(&self, session: &str) -> Option<Identity> {
        self.session_watches.get(session)?.owner
    }
}
