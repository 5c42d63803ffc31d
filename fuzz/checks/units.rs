//! Checks that any text, read as a size or a duration, is refused clearly or survives being shown.

use std::time::Duration;

use gpud_proto::Fault;
use gpud_proto::units::{Size, format_duration, parse_duration};

/// Returns whether it is either.
pub fn check(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let size = text.parse().inspect_err(is_clear).map(size_survives);
    let duration = parse_duration(&text).inspect_err(is_clear).map(duration_survives);
    assert_eq!(format!(" {text}\n").parse::<Size>().ok(), text.to_string().parse().ok());
    size.is_ok() || duration.is_ok()
}

fn is_clear(fault: &Fault) {
    assert!(fault.message.len() < 1024 && !fault.hint.is_empty());
    assert!(!fault.message.contains(char::is_control));
}

fn size_survives(size: Size) {
    let shown = size.to_string();
    match size {
        Size::Bytes(bytes) => {
            assert_eq!(format!("{bytes}B").parse(), Ok(size));
            // It is shown to one decimal, which can round the very largest out of range.
            if bytes < 1 << 52 {
                assert!(shown.parse::<Size>().unwrap().of(0).abs_diff(bytes) <= bytes / 19);
            }
        }
        Size::Percent(percent) => {
            assert!((0.0..=100.0).contains(&percent) && size.of(1 << 40) <= 1 << 40);
            assert!(shown.len() > 64 || shown.parse() == Ok(size));
        }
    }
}

fn duration_survives(duration: Duration) {
    assert!(duration.as_secs() < 1 << 32);
    assert_eq!(parse_duration(&format!("{}ns", duration.as_nanos())), Ok(duration));
    let shown = parse_duration(&format_duration(duration)).unwrap();
    let step = Duration::from_millis(if duration.as_secs() > 0 { 1000 } else { 1 });
    assert!(shown <= duration && duration - shown < step);
}
