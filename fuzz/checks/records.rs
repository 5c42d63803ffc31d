//! Checks that any bytes, read as a stored record, are refused or survive being rewritten.

use gpud_daemon::rewrite_record;

/// Returns whether they are a record.
pub fn check(bytes: &[u8]) -> bool {
    let Ok(record) = rewrite_record(bytes).inspect_err(|why| assert!(!why.is_empty())) else {
        return false;
    };
    // Each restart reads what the last one wrote, so nothing may drift.
    assert_eq!(rewrite_record(record.to_string().as_bytes()).as_ref(), Ok(&record));
    assert!(record["kind"].is_string() && record["format"].is_u64());
    true
}
