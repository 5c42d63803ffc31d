//! What one user, and one process, may have under way in the daemon at a time.
//!
//! The limits are far above real use. They keep a client that floods, stalls or never reads from
//! slowing others and from growing the daemon. The ledger limits what outlasts a call.

mod call;
mod messages;
mod replies;
mod reserve;
mod slots;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use gpud_proto::{Code, Fault};
use tokio::sync::{OwnedSemaphorePermit as Permit, Semaphore};

pub use call::answer;
pub use messages::MOST_PIECE_BYTES;
pub use reserve::Reserve;

use crate::lock;

const USER_CONNECTIONS: usize = 2048;
const PROCESS_CONNECTIONS: usize = 256;
/// Connections over the limit that are kept for long enough to be told so.
const USER_REFUSALS: usize = 64;
/// More than a user's learners, each of which may have a call waiting on it.
pub const CONNECTION_CALLS: u32 = 4096;
const USER_CALLS: usize = 16384;
/// The sum of each connection's most calls at once. The connection that passes it is closed.
const USER_SLOTS: usize = 2 * USER_CALLS;
/// Each may have a MiB or so waiting for a reader that never reads.
const USER_STREAMS: usize = 256;
const USER_REQUEST_BYTES: usize = 256 << 20;
const USER_REPLY_BYTES: usize = 256 << 20;
const REQUESTS_PER_SECOND: f64 = 1000.0;
/// Enough to release every handle at once.
const REQUEST_BURST: f64 = 20_000.0;

fn refusal(message: String) -> Fault {
    Fault::new(Code::ResourceExhausted, message, "do less at a time, or look for a runaway loop")
}

#[derive(Debug)]
struct User {
    connections: Arc<Semaphore>,
    refusals: Arc<Semaphore>,
    calls: Arc<Semaphore>,
    slots: Arc<Semaphore>,
    streams: Arc<Semaphore>,
    request_bytes: Arc<Semaphore>,
    reply_bytes: Arc<Semaphore>,
}

/// One process's share.
#[derive(Debug)]
pub struct Allowance {
    user: Arc<User>,
    connections: Arc<Semaphore>,
    /// The requests that it may still make, and when that was worked out.
    tokens: Mutex<(f64, Instant)>,
    /// Its costly questions go one at a time, so that another's waits behind one at most.
    pub turnstile: tokio::sync::Mutex<()>,
}

/// Entries go with their last connection.
#[derive(Default)]
pub struct Allowances {
    users: HashMap<u32, Weak<User>>,
    processes: HashMap<(u32, Option<u32>), Weak<Allowance>>,
}

/// A connection's place. One that has a refusal is served only with that, and not for long.
#[derive(Debug)]
pub struct Seat {
    pub allowance: Arc<Allowance>,
    pub refusal: Option<Fault>,
    /// Set if it was accepted only by giving up the [`Reserve`]. It may look and let go, briefly.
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

impl Allowances {
    /// None if the connection must be closed without a word.
    pub fn seat(&mut self, uid: u32, pid: Option<u32>) -> Option<Seat> {
        let of = |count| Arc::new(Semaphore::new(count));
        let user = shared(&mut self.users, uid, || User {
            connections: of(USER_CONNECTIONS),
            refusals: of(USER_REFUSALS),
            calls: of(USER_CALLS),
            slots: of(USER_SLOTS),
            streams: of(USER_STREAMS),
            request_bytes: of(USER_REQUEST_BYTES),
            reply_bytes: of(USER_REPLY_BYTES),
        });
        let allowance = shared(&mut self.processes, (uid, pid), || Allowance {
            user: user.clone(),
            connections: of(PROCESS_CONNECTIONS),
            tokens: Mutex::new((REQUEST_BURST, Instant::now())),
            turnstile: Default::default(),
        });
        let take = |semaphore: &Arc<Semaphore>| semaphore.clone().try_acquire_owned().ok();
        let (who, most) = match (take(&allowance.connections), take(&user.connections)) {
            (Some(a), Some(b)) => {
                return Some(Seat::new(allowance, None, vec![a, b]));
            }
            (None, _) => ("this process has", PROCESS_CONNECTIONS),
            (_, None) => ("you have", USER_CONNECTIONS),
        };
        let refusal = refusal(format!("{who} {most} connections to the daemon, which is the most"));
        Some(Seat::new(allowance, Some(refusal), vec![take(&user.refusals)?]))
    }
}

impl Seat {
    fn new(allowance: Arc<Allowance>, refusal: Option<Fault>, _permits: Vec<Permit>) -> Self {
        Self { allowance, refusal, shortage: None, slots: Default::default(), _permits }
    }

    /// Counts a request.
    pub fn admit(&self, weight: f64) -> Result<(), Fault> {
        self.refusal.clone().map_or(Ok(()), Err)?;
        let mut tokens = lock(&self.allowance.tokens);
        let left =
            REQUEST_BURST.min(tokens.0 + tokens.1.elapsed().as_secs_f64() * REQUESTS_PER_SECOND);
        *tokens = (if left >= weight { left - weight } else { left }, Instant::now());
        let too_fast =
            || format!("this process makes more than {REQUESTS_PER_SECOND} requests a second");
        (left >= weight).then_some(()).ok_or_else(|| refusal(too_fast()))
    }
}

impl Allowance {
    /// A place for a stream of bytes, output, events or progress.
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
        let (mut allowances, began) = (Allowances::default(), Instant::now());
        let [flooder, same, other] = [1, 1, 2].map(|pid| allowances.seat(7, Some(pid)).unwrap());
        let admitted = (0..100_000).filter(|n| [&flooder, &same][n % 2].admit(1.0).is_ok()).count();
        let earned = began.elapsed().as_secs_f64() * REQUESTS_PER_SECOND;
        assert!((REQUEST_BURST..=REQUEST_BURST + earned).contains(&(admitted as f64)));
        assert!(other.admit(1.0).is_ok());
        std::thread::sleep(std::time::Duration::from_millis(2));
        assert!(flooder.admit(1.0).is_ok());
    }
}
