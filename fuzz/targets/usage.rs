#![no_main]

#[path = "../checks/usage.rs"]
mod usage;

use gpud_daemon::platform;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    usage::check(bytes);
});
