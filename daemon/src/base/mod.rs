//! Small helpers for every layer: ids, the time, locks, labels and descriptors.

mod fds;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use fds::{UntrustedFds, close_in_background, is_immutable, pipe_identity};

/// Locks a mutex. None is held across an await or across code that can panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Seconds since the Unix epoch.
pub fn now() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// A new id. It is random, so that a stale one never names something of a later daemon's.
pub fn new_id(prefix: char) -> String {
    format!("{prefix}-{:010x}", fastrand::u64(..1 << 40))
}

/// Shortens text that is only for display.
pub fn label(text: String) -> String {
    text.chars().take(200).collect()
}
