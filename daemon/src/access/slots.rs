//! Limits the peak number of calls that a user's connections have open.
//!
//! HTTP/2 keeps about a KiB for each call that a connection has ever had open at once, refused ones
//! included, until it closes. So the peak is what costs memory.

use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit as Permit, Semaphore};

use crate::base::lock;

/// A connection may always have this many, so that its user's other connections cannot shut it out.
const FREE: usize = 16;

#[derive(Debug, Default)]
pub struct Slots(Arc<Mutex<Count>>);

#[derive(Debug, Default)]
struct Count {
    open: usize,
    peak: Option<Permit>,
    is_overdrawn: bool,
}

/// Counts one call as open, until it is dropped.
pub struct Slot(Arc<Mutex<Count>>);

impl Slots {
    pub fn take(&self, allowed: &Arc<Semaphore>) -> Slot {
        let mut count = lock(&self.0);
        count.open += 1;
        if count.open > FREE + count.peak.as_ref().map_or(0, Permit::num_permits) {
            match (allowed.clone().try_acquire_owned(), &mut count.peak) {
                (Ok(more), Some(peak)) => peak.merge(more),
                (Ok(first), none) => *none = Some(first),
                (Err(_), _) => count.is_overdrawn = true,
            }
        }
        Slot(self.0.clone())
    }

    /// Whether the connection is to be closed.
    pub fn is_overdrawn(&self) -> bool {
        lock(&self.0).is_overdrawn
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        lock(&self.0).open -= 1;
    }
}
