//! One gRPC call, which counts against its user from its first byte until its reply has left.

use std::sync::{Arc, Mutex};

use gpud_proto::{Code, Fault};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::{Request, Response};
use tonic::service::Routes;
use tower::ServiceExt;

use super::slots::Slot;
use super::{Permit, USER_CALLS, USER_REPLY_BYTES, USER_REQUEST_BYTES, User};
use super::{messages, refusal, replies};
use crate::access::{Caller, Peer};
use crate::lock;
use crate::policy::Policy;

/// What it takes to find out who has the daemon's descriptors, and to get them back.
const IN_A_SHORTAGE: [&str; 10] = [
    "Hello",
    "GetStatus",
    "GetLearner",
    "GetHandle",
    "ListLearners",
    "ListHandles",
    "DestroyLearner",
    "ReleaseHandle",
    "CloseSession",
    "Stop",
];

pub struct Call {
    user: Arc<User>,
    place: Arc<Permit>,
    _slot: Arc<Slot>,
    /// For the bytes of its request.
    room: Mutex<Option<Permit>>,
}

/// Answers a request if its caller is let in and is within the limits.
pub fn answer(
    request: Request<Body>,
    policy: Arc<Policy>,
    routes: Routes,
) -> impl Future<Output = Response<Body>> {
    let peer = request.extensions().get::<Arc<Peer>>().cloned();
    // Now, since requests that arrived together may each be answered before the next is begun.
    let seated = peer.map(|peer| (peer.seat.slots.take(&peer.seat.allowance.user.slots), peer));
    async move {
        let refuse = |fault: Fault| Status::from(fault).into_http::<Body>();
        let Some((slot, peer)) = seated else {
            return refuse(Fault::new(Code::Unauthenticated, "the caller is unknown", ""));
        };
        let slot = Arc::new(slot);
        match admit(request, &peer, &policy, slot.clone()) {
            Ok((request, call)) => {
                let Ok(reply) = routes.oneshot(request).await;
                replies::metered(reply, call)
            }
            Err(fault) => replies::holding(refuse(fault), slot),
        }
    }
}

fn admit(
    mut request: Request<Body>,
    peer: &Arc<Peer>,
    policy: &Policy,
    _slot: Arc<Slot>,
) -> Result<(Request<Body>, Arc<Call>), Fault> {
    let method = request.uri().path().rsplit('/').next().unwrap_or_default();
    peer.seat.shortage.clone().filter(|_| !IN_A_SHORTAGE.contains(&method)).map_or(Ok(()), Err)?;
    let caller = peer.authorise(policy, 1.0)?;
    let user = peer.seat.allowance.user.clone();
    let full = |_| refusal(format!("you have {USER_CALLS} calls under way, which is the most"));
    let place = Arc::new(user.calls.clone().try_acquire_owned().map_err(full)?);
    let call = Arc::new(Call { user, place, _slot, room: Mutex::default() });
    request.extensions_mut().insert(Caller { place: Some(call.place.clone()), ..caller });
    Ok((messages::metered(request, call.clone()), call))
}

impl Call {
    pub(super) fn receive(&self, nbytes: u32) -> Result<(), Fault> {
        let most = USER_REQUEST_BYTES >> 20;
        let full =
            |_| refusal(format!("you have {most} MiB of requests under way, which is the most"));
        let more = self.user.request_bytes.clone().try_acquire_many_owned(nbytes).map_err(full)?;
        match &mut *lock(&self.room) {
            Some(room) => room.merge(more),
            none => *none = Some(more),
        }
        Ok(())
    }

    pub(super) fn forget_request(&self) {
        *lock(&self.room) = None;
    }

    pub(super) fn reply(&self, nbytes: usize) -> Result<Permit, Fault> {
        let (most, nbytes) = (USER_REPLY_BYTES >> 20, nbytes.min(USER_REPLY_BYTES) as u32);
        let full =
            |_| refusal(format!("you have {most} MiB of replies to read, which is the most"));
        self.user.reply_bytes.clone().try_acquire_many_owned(nbytes).map_err(full)
    }
}
