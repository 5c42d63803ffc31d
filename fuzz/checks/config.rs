//! Checks that any bytes, read as a config, are refused by line or keep their meaning.

use gpud_daemon::config::parse;

/// Returns whether they are one.
pub fn check(bytes: &[u8]) -> bool {
    let config = match parse(bytes, true) {
        Ok(config) => config,
        Err(fault) => {
            let line = fault.message.strip_prefix("line ").and_then(|rest| rest.split(':').next());
            let lines = 1..=bytes.split(|&byte| byte == b'\n').count();
            assert!(lines.contains(&line.unwrap().parse().unwrap()), "{fault}");
            assert!(!fault.hint.is_empty() && parse(bytes, false).is_err());
            return false;
        }
    };
    // Nothing writes a config, so the round trip is through what must not change its meaning.
    let text = str::from_utf8(bytes).unwrap().trim_start_matches('\u{feff}');
    let dressed = format!("\u{feff}# [quota]\r\n\n{text}\n# learners = 1");
    assert_eq!(parse(dressed.as_bytes(), true).as_ref(), Ok(&config));
    let personal = parse(bytes, false).unwrap();
    assert_eq!((personal.policy.quotas, personal.usage), (config.policy.quotas, config.usage));
    true
}
