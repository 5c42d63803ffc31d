//! Authorises each gRPC call, and counts its request and reply against the caller's limits.

mod replies;
mod requests;

use std::sync::Arc;

use gpud_proto::{Code, Fault};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::{Request, Response};
use tonic::service::Routes;
use tower::ServiceExt;

use crate::access::slots::Slot;
use crate::access::{Caller, Peer};
use crate::config::policy::Policy;

use crate::access::call::Call;
pub use requests::MOST_PIECE_BYTES;

/// The calls that are still served when the daemon is out of descriptors. They show who holds them,
/// and release them.
const IN_A_SHORTAGE: [&str; 11] = [
    "Hello",
    "GetStatus",
    "GetLearner",
    "GetHandle",
    "ListLearners",
    "ListHandles",
    "ConfirmLearner",
    "DestroyLearner",
    "ReleaseHandle",
    "CloseSession",
    "Stop",
];

/// Answers a request if its caller is let in and is within the limits.
pub fn answer(
    request: Request<Body>,
    policy: Arc<Policy>,
    routes: Routes,
) -> impl Future<Output = Response<Body>> {
    let peer = request.extensions().get::<Arc<Peer>>().cloned();
    // Counted before the future is polled. Otherwise requests that arrived together could each
    // finish before the next begins, and the connection's peak would go unseen.
    let counted = peer.map(|peer| (peer.limits.take_slot(), peer));
    async move {
        let refuse = |fault: Fault| Status::from(fault).into_http::<Body>();
        let Some((slot, peer)) = counted else {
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
    slot: Arc<Slot>,
) -> Result<(Request<Body>, Arc<Call>), Fault> {
    let method = request.uri().path().rsplit('/').next().unwrap_or_default();
    peer.limits
        .shortage
        .clone()
        .filter(|_| !IN_A_SHORTAGE.contains(&method))
        .map_or(Ok(()), Err)?;
    let caller = peer.authorise(policy, 1.0)?;
    let call = Arc::new(Call::begin(&peer.limits, slot)?);
    request.extensions_mut().insert(Caller { place: Some(call.place.clone()), ..caller });
    Ok((requests::metered(request, call.clone()), call))
}
