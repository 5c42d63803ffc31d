//! Limits the connections, calls and bytes that one user or process has under way at a time.
//!
//! The limits are far above real use. They keep a client that floods, stalls or never reads from
//! slowing others and from growing the daemon. The ledger limits what outlasts a call.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use gpud_proto::{Fault, Reason};
use tokio::sync::{OwnedSemaphorePermit as Permit, Semaphore};

use super::slots;
use crate::base::lock;

const USER_CONNECTIONS: usize = 2048;
const PROCESS_CONNECTIONS: usize = 256;
/// How many connections over the limit are kept open for long enough to be told why they fail.
const USER_REFUSALS: usize = 64;
/// More than a user's learners, each of which may have a call waiting on it.
pub const CONNECTION_CALLS: u32 = 4096;
pub(super) const USER_CALLS: usize = 16384;
/// The limit on the sum of each connection's peak number of open calls. The connection that passes
/// it is closed.
const USER_SLOTS: usize = 2 * USER_CALLS;
/// Each stream can hold about a MiB for a reader that never reads.
const USER_STREAMS: usize = 256;
pub(super) const USER_REQUEST_BYTES: usize = 256 << 20;
pub(super) const USER_REPLY_BYTES: usize = 256 << 20;
const REQUESTS_PER_SECOND: f64 = 1000.0;
/// Enough to release every handle at once.
const REQUEST_BURST: f64 = 20_000.0;

pub(super) fn refusal(message: String) -> Fault {
    Fault::exhausted(Reason::Overloaded, message, "do less at a time, or look for a runaway loop")
}

#[derive(Debug)]
pub(super) struct UserLimits {
    connections: Arc<Semaphore>,
    refusals: Arc<Semaphore>,
    pub(super) calls: Arc<Semaphore>,
    slots: Arc<Semaphore>,
    streams: Arc<Semaphore>,
    pub(super) request_bytes: Arc<Semaphore>,
    pub(super) reply_bytes: Arc<Semaphore>,
}

/// The limits of one client process.
#[derive(Debug)]
pub struct ProcessLimits {
    pub(super) user: Arc<UserLimits>,
    connections: Arc<Semaphore>,
    /// The requests that it may still make, and when that was worked out.
    tokens: Mutex<(f64, Instant)>,
    /// Held during a costly query, such as a status. A process thus runs one at a time, and cannot
    /// crowd out another's.
    pub one_at_a_time: tokio::sync::Mutex<()>,
}

/// Finds the limits of each new connection's user and process. An entry is dropped with its last
/// connection.
#[derive(Default)]
pub struct Limiter {
    users: HashMap<u32, Weak<UserLimits>>,
    processes: HashMap<(u32, Option<u32>), Weak<ProcessLimits>>,
}

/// The limits of one connection.
#[derive(Debug)]
pub struct ConnectionLimits {
    pub process: Arc<ProcessLimits>,
    /// Set if it is one connection too many. Every request then fails with this, and it is soon
    /// closed.
    pub refusal: Option<Fault>,
    /// Set if the daemon is out of descriptors. The connection may then only list and release
    /// things, and is soon closed.
    pub shortage: Option<Fault>,
    pub slots: slots::Slots,
    _permits: Vec<Permit>,
}

fn shared<K: std::hash::Hash + Eq, T>(
    map: &mut HashMap<K, Weak<T>>,
    key: K,
    make: impl FnOnce() -> T,
) -> Arc<T> {
    map.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
        let made = Arc::new(make());
        map.retain(|_, entry| entry.strong_count() > 0);
        map.insert(key, Arc::downgrade(&made));
        made
    })
}

impl Limiter {
    /// Counts a new connection. `None` if it must be closed without an answer.
    pub fn connect(&mut self, uid: u32, pid: Option<u32>) -> Option<ConnectionLimits> {
        let of = |count| Arc::new(Semaphore::new(count));
        let user = shared(&mut self.users, uid, || UserLimits {
            connections: of(USER_CONNECTIONS),
            refusals: of(USER_REFUSALS),
            calls: of(USER_CALLS),
            slots: of(USER_SLOTS),
            streams: of(USER_STREAMS),
            request_bytes: of(USER_REQUEST_BYTES),
            reply_bytes: of(USER_REPLY_BYTES),
        });
        let process = shared(&mut self.processes, (uid, pid), || ProcessLimits {
            user: user.clone(),
            connections: of(PROCESS_CONNECTIONS),
            tokens: Mutex::new((REQUEST_BURST, Instant::now())),
            one_at_a_time: Default::default(),
        });
        let take = |semaphore: &Arc<Semaphore>| semaphore.clone().try_acquire_owned().ok();
        let (who, most) = match (take(&process.connections), take(&user.connections)) {
            (Some(a), Some(b)) => {
                return Some(ConnectionLimits::new(process, None, vec![a, b]));
            }
            (None, _) => ("this process has", PROCESS_CONNECTIONS),
            (_, None) => ("you have", USER_CONNECTIONS),
        };
        let refusal = refusal(format!("{who} {most} connections to the daemon, which is the most"));
        Some(ConnectionLimits::new(process, Some(refusal), vec![take(&user.refusals)?]))
    }
}

impl ConnectionLimits {
    fn new(process: Arc<ProcessLimits>, refusal: Option<Fault>, _permits: Vec<Permit>) -> Self {
        Self { process, refusal, shortage: None, slots: Default::default(), _permits }
    }

    /// Counts a call among those that this connection has open.
    pub fn take_slot(&self) -> slots::Slot {
        self.slots.take(&self.process.user.slots)
    }

    /// Counts a request.
    pub fn admit(&self, weight: f64) -> Result<(), Fault> {
        self.refusal.clone().map_or(Ok(()), Err)?;
        let mut tokens = lock(&self.process.tokens);
        let left =
            REQUEST_BURST.min(tokens.0 + tokens.1.elapsed().as_secs_f64() * REQUESTS_PER_SECOND);
        *tokens = (if left >= weight { left - weight } else { left }, Instant::now());
        let too_fast =
            || format!("this process makes more than {REQUESTS_PER_SECOND} requests a second");
        (left >= weight).then_some(()).ok_or_else(|| refusal(too_fast()))
    }
}

impl ProcessLimits {
    /// Counts an open stream of bytes, output, events or progress, until the permit is dropped.
    pub fn stream(&self) -> Result<Permit, Fault> {
        let full = |_| refusal(format!("you have {USER_STREAMS} streams open, which is the most"));
        self.user.streams.clone().try_acquire_owned().map_err(full)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_gets_a_burst_and_then_its_rate_and_another_is_unaffected() {
        let (mut limiter, began) = (Limiter::default(), Instant::now());
        let [flooder, same, other] = [1, 1, 2].map(|pid| limiter.connect(7, Some(pid)).unwrap());
        let admitted = (0..100_000).filter(|n| [&flooder, &same][n % 2].admit(1.0).is_ok()).count();
        let earned = began.elapsed().as_secs_f64() * REQUESTS_PER_SECOND;
        assert!((REQUEST_BURST..=REQUEST_BURST + earned).contains(&(admitted as f64)));
        assert!(other.admit(1.0).is_ok());
        std::thread::sleep(std::time::Duration::from_millis(2));
        assert!(flooder.admit(1.0).is_ok());
    }
}
