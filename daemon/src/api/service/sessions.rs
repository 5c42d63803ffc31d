//! Serves `OpenSession`.

use gpud_proto::Fault;
use gpud_proto::v1::{self as pb, Tie};
use gpud_wire::Process;

use super::Service;
use crate::access::Caller;
use crate::base::label;
use crate::ledger::Event;

const DEFAULT_LEASE_SECONDS: f64 = 3600.0;
const LONGEST_LEASE_SECONDS: f64 = 365.0 * 86400.0;

impl Service {
    pub(super) async fn open(
        &self,
        request: pb::OpenSessionRequest,
        caller: Caller,
    ) -> Result<pb::Session, Fault> {
        let (uid, pid) = (caller.uid, caller.peer.pid);
        let lease_seconds = lease(&request)?;
        self.standby.keep()?;
        let process = match request.tie() {
            Tie::Kept => return self.supervisor.ask(move |s| s.kept_session(uid)).await,
            Tie::Detached => None,
            Tie::Parent => Some(process(pid.and_then(gpud_wire::parent))?),
            Tie::Caller | Tie::Unspecified => Some(process(pid)?),
        };
        let session = self.supervisor.ask(move |supervisor| {
            let pid = process.as_ref().map_or(0, Process::pid);
            let earlier = request.resume.and_then(|id| supervisor.ledger.session(&id));
            if let Some(session) =
                earlier.filter(|session| (session.pid, session.uid) == (pid, uid) && !session.kept)
            {
                drop(supervisor.use_session(&session.id));
                return Ok((session.clone(), false));
            }
            let (id, label) = (crate::base::new_id('s'), label(request.label));
            let session = pb::Session { id, label, pid, uid, lease_seconds, kept: false };
            supervisor.open_session(session.clone(), process).map(|()| (session, true))
        });
        let (session, is_new) = session.await?;
        if is_new {
            let end = Event::EndSession(session.id.clone());
            self.supervisor.until_recorded(|supervisor| supervisor.report(end)).await?;
        }
        Ok(session)
    }
}

fn process(pid: Option<u32>) -> Result<Process, Fault> {
    pid.and_then(|pid| Process::open(pid).ok()).ok_or_else(|| {
        let hint = "run the daemon in the same container as the client";
        Fault::precondition("the daemon cannot see the client's process", hint)
    })
}

fn lease(request: &pb::OpenSessionRequest) -> Result<Option<f64>, Fault> {
    match (request.tie() == Tie::Detached, request.lease_seconds) {
        (true, None) => Ok(Some(DEFAULT_LEASE_SECONDS)),
        (true, Some(lease)) if lease > 0.0 && lease <= LONGEST_LEASE_SECONDS => Ok(Some(lease)),
        (true, Some(lease)) => Err(Fault::invalid(
            format!("a lease cannot last {lease} seconds"),
            "give more than 0 and at most a year, or use TIE_KEPT",
        )),
        (false, None) => Ok(None),
        (false, Some(_)) => {
            Err(Fault::invalid("only a detached session has a lease", "set `tie` to TIE_DETACHED"))
        }
    }
}
