//! Checks that any bytes in a day's file of the usage history spoil no later row.
//!
//! The store is private to the daemon, so its sources are compiled here. They need `platform` in
//! the root of the crate.

#[path = "../../daemon/src/telemetry/usage/rows.rs"]
mod rows;
#[path = "../../daemon/src/telemetry/usage/store.rs"]
mod store;

use rows::{Row, Totals};
use store::Store;

/// 2026-01-01, which is the day of the samples.
const DAY: f64 = 1_767_225_600.0;
const UID: u32 = 3_141_592_653;

/// Returns whether they hold any usage.
pub fn check(bytes: &[u8]) -> bool {
    // In memory, since each write is synced.
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let store = Store { directory: folder.path().into(), max_bytes: u64::MAX };
    std::fs::write(folder.path().join("2026-01-01.jsonl"), bytes).unwrap();
    let read = || {
        let mut totals = Totals::over(Default::default(), DAY + 1e7).unwrap();
        store.read(&mut totals).map(|()| totals.finish().users)
    };
    let add = |start| {
        let row = Row { uid: UID, start, end: start + 60.0, gpu: 3600.0, ..Default::default() };
        store.write(&mut vec![row]).unwrap();
    };
    let before = match read() {
        Ok(before) if before.iter().all(|user| user.uid != UID) => before,
        Ok(_) => return true,
        Err(error) => {
            assert!(error.to_string().contains("from a later release"));
            return false;
        }
    };
    // Whatever is in the file, a new row is read back whole and changes no other.
    add(DAY);
    let (ours, others): (Vec<_>, Vec<_>) = read().unwrap().into_iter().partition(|u| u.uid == UID);
    assert_eq!((ours[0].gpu_gib_hours, format!("{others:?}")), (1.0, format!("{before:?}")));
    // A later day has the file thinned.
    add(DAY + 1e6);
    assert_eq!(read().unwrap().iter().find(|user| user.uid == UID).unwrap().gpu_gib_hours, 2.0);
    !before.is_empty()
}
