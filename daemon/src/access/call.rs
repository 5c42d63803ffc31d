//! Counts one gRPC call against its user's limits, from its first byte until its reply has left.

use std::sync::{Arc, Mutex};

use gpud_proto::Fault;
use tokio::sync::OwnedSemaphorePermit as Permit;

use super::limits::{
    ConnectionLimits, USER_CALLS, USER_REPLY_BYTES, USER_REQUEST_BYTES, UserLimits, refusal,
};
use super::slots::Slot;
use crate::base::lock;

pub struct Call {
    user: Arc<UserLimits>,
    pub place: Arc<Permit>,
    _slot: Arc<Slot>,
    /// Covers the bytes of its request.
    request_permit: Mutex<Option<Permit>>,
}

impl Call {
    pub fn begin(limits: &ConnectionLimits, _slot: Arc<Slot>) -> Result<Self, Fault> {
        let user = limits.process.user.clone();
        let full = |_| refusal(format!("you have {USER_CALLS} calls under way, which is the most"));
        let place = Arc::new(user.calls.clone().try_acquire_owned().map_err(full)?);
        Ok(Self { user, place, _slot, request_permit: Mutex::default() })
    }

    pub fn receive(&self, nbytes: u32) -> Result<(), Fault> {
        let most = USER_REQUEST_BYTES >> 20;
        let full =
            |_| refusal(format!("you have {most} MiB of requests under way, which is the most"));
        let more = self.user.request_bytes.clone().try_acquire_many_owned(nbytes).map_err(full)?;
        match &mut *lock(&self.request_permit) {
            Some(request_permit) => request_permit.merge(more),
            none => *none = Some(more),
        }
        Ok(())
    }

    pub fn forget_request(&self) {
        *lock(&self.request_permit) = None;
    }

    pub fn reply(&self, nbytes: usize) -> Result<Permit, Fault> {
        let (most, nbytes) = (USER_REPLY_BYTES >> 20, nbytes.min(USER_REPLY_BYTES) as u32);
        let full =
            |_| refusal(format!("you have {most} MiB of replies to read, which is the most"));
        self.user.reply_bytes.clone().try_acquire_many_owned(nbytes).map_err(full)
    }
}
