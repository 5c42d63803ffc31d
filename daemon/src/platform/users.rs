//! Looks up users' names, which can be slow or fail where a directory server holds them.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::watch;

use crate::base::lock;

/// How long a connection waits for its user's name. After a failure the wait is short, so that
/// a directory server that is down does not slow every connection.
const FIRST_WAIT: Duration = Duration::from_secs(1);
const RETRY_WAIT: Duration = Duration::from_millis(50);

/// A user's name. It can block, so it is not for the daemon's main thread.
pub fn name(uid: u32) -> Option<String> {
    Some(nix::unistd::User::from_uid(uid.into()).ok()??.name)
}

/// The same, with the number for a user who has no name.
pub fn name_or_number(uid: u32) -> String {
    name(uid).unwrap_or_else(|| uid.to_string())
}

/// Whether logind keeps this user's systemd running while they are logged out.
pub fn lingers(name: &str) -> bool {
    std::path::Path::new("/var/lib/systemd/linger").join(name).exists()
}

/// A user's name, or "user N" if it cannot be found in time. It never blocks the thread.
pub(crate) async fn cached_name(uid: u32) -> String {
    static NAMES: Cache = Cache(Mutex::new(BTreeMap::new()));
    NAMES.get(uid, name).await.unwrap_or_else(|| format!("user {uid}"))
}

/// The last lookup of each user. Only one that has found a name is final.
struct Cache(Mutex<BTreeMap<u32, Lookup>>);

#[derive(Clone)]
struct Lookup {
    /// Its sender is dropped when the lookup has ended.
    name: watch::Receiver<Option<String>>,
    wait: Duration,
}

impl Cache {
    async fn get(&self, uid: u32, find: fn(u32) -> Option<String>) -> Option<String> {
        let start = |wait| {
            let (found, name) = watch::channel(None);
            let _ = std::thread::Builder::new().spawn(move || found.send(find(uid)));
            Lookup { name, wait }
        };
        let retry = |last: &mut Lookup| {
            if last.name.has_changed().is_err() && last.name.borrow().is_none() {
                *last = start(RETRY_WAIT);
            }
        };
        let Lookup { mut name, wait } =
            lock(&self.0).entry(uid).and_modify(retry).or_insert_with(|| start(FIRST_WAIT)).clone();
        let _ = tokio::time::timeout(wait, name.wait_for(Option::is_some)).await;
        name.borrow().clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_failed_lookup_is_tried_again_and_a_found_name_is_kept() {
        let cache = Cache(Mutex::default());
        assert_eq!(cache.get(7, |_| None).await, None);
        let found = async {
            while cache.get(7, |_| Some("alice".into())).await.is_none() {
                tokio::task::yield_now().await;
            }
        };
        tokio::time::timeout(Duration::from_secs(30), found).await.unwrap();
        assert_eq!(cache.get(7, |_| None).await.as_deref(), Some("alice"));
    }
}
