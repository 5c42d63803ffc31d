//! Parses and formats sizes and durations, for flags, the config and every client.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Fault;

const SIZES: &str = "write it as 8GiB, 8G, 7.5GB, 512M or 50%; G, GB and GiB all mean 2^30 bytes";
const DURATIONS: &str = "write it as 90s, 30m, 1h30m or 2d";
const UNITS: [(u32, &str); 4] = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];

/// An amount of memory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Size {
    /// This many bytes.
    Bytes(u64),
    /// This share of the whole, from 0 to 100.
    Percent(f64),
}

impl Size {
    /// In bytes, where the whole is `total`.
    pub fn of(self, total: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (total as f64 * percent / 100.0) as u64,
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bytes(bytes) => f.write_str(&format_bytes(bytes)),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

impl FromStr for Size {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let refuse = |why: &str| refusal(text, "size", why, SIZES);
        let trimmed = check_common(text).map_err(refuse)?;
        let is_digit = |c: char| c.is_ascii_digit() || c == '.';
        let (digits, unit) =
            trimmed.split_at(trimmed.find(|c| !is_digit(c)).unwrap_or(trimmed.len()));
        let number: f64 = digits.parse().map_err(|_| refuse("it does not start with a number"))?;
        let shift = match unit.trim_start().to_lowercase().as_str() {
            "" if number == 0.0 => 0,
            "" => return Err(refuse("it has no unit, so it could be bytes, MiB or GiB")),
            "%" if number <= 100.0 => return Ok(Self::Percent(number)),
            "%" => return Err(refuse("it is more than the whole")),
            "b" | "byte" | "bytes" => 0,
            "k" | "kb" | "ki" | "kib" => 10,
            "m" | "mb" | "mi" | "mib" => 20,
            "g" | "gb" | "gi" | "gib" => 30,
            "t" | "tb" | "ti" | "tib" => 40,
            _ => return Err(refuse("its unit is unknown")),
        };
        let bytes = number * (1_u64 << shift) as f64;
        match bytes < (1_u64 << 53) as f64 {
            true if shift == 0 && number.fract() != 0.0 => Err(refuse("bytes are whole")),
            true => Ok(Self::Bytes(bytes as u64)),
            false => Err(refuse("it is too large")),
        }
    }
}

/// Reads a duration such as `30m` or `1h30m`.
pub fn parse_duration(text: &str) -> Result<Duration, Fault> {
    let refuse = |why: &str| refusal(text, "duration", why, DURATIONS);
    let trimmed = check_common(text).map_err(refuse)?;
    let mut units = trimmed.split(|c: char| !c.is_alphabetic());
    if trimmed.parse() == Ok(0.0) {
        return Ok(Duration::ZERO);
    } else if trimmed.contains(':') {
        return Err(refuse("it could be hours and minutes, or minutes and seconds"));
    } else if trimmed.ends_with(|c: char| c.is_ascii_digit()) {
        return Err(refuse("a number has no unit, so it could be seconds or minutes"));
    } else if units.any(|unit| unit == "M") {
        return Err(refuse("M could be minutes or months"));
    }
    match humantime::parse_duration(&trimmed.to_lowercase()) {
        // Far enough from the end of any clock that adding it is safe.
        Ok(duration) if duration.as_secs() < 1 << 32 => Ok(duration),
        Ok(_) | Err(humantime::DurationError::NumberOverflow) => {
            Err(refuse("it is too long or too fine"))
        }
        Err(humantime::DurationError::UnknownUnit { .. }) => Err(refuse("its unit is unknown")),
        Err(_) => Err(refuse("it is not numbers with units")),
    }
}

fn check_common(text: &str) -> Result<&str, &'static str> {
    match text.trim() {
        "" => Err("it is empty"),
        text if text.len() > 64 => Err("it is too long"),
        text if text.starts_with('-') => Err("it is negative"),
        text if text.contains(',') => Err("a comma could mark decimals or thousands"),
        text => Ok(text),
    }
}

fn refusal(text: &str, what: &str, why: &str, hint: &str) -> Fault {
    let shown: String = text.chars().take(64).collect();
    Fault::invalid(format!("{shown:?} is not a {what}: {why}"), hint)
}

/// Such as "7.5 GiB".
pub fn format_bytes(count: u64) -> String {
    UNITS
        .into_iter()
        .find(|(shift, _)| count >> shift > 0)
        .map_or(format!("{count} B"), |(shift, name)| {
            format!("{:.1} {name}", count as f64 / (1_u64 << shift) as f64)
        })
}

/// Such as "1h 30m", to the second unless it is shorter.
pub fn format_duration(duration: Duration) -> String {
    let millis = if duration.as_secs() > 0 { 0 } else { duration.subsec_millis() };
    humantime::format_duration(Duration::new(duration.as_secs(), millis * 1_000_000)).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in
            ["8G", "8 GiB", "8gb", " 8Gi ", "8192M", "8.0\u{a0}GB", "8589934592B", "50%", "50 %"]
        {
            assert_eq!(text.parse::<Size>().unwrap().of(16 << 30), 8 << 30, "{text}");
        }
        assert_eq!("7.5GB".parse(), Ok(Size::Bytes(7680 << 20)));
        assert_eq!("0".parse(), Ok(Size::Bytes(0)));
    }

    #[test]
    fn durations_are_read_as_people_type_them() {
        for text in ["90m", "1h30m", "1h 30m", "1.5h", "90 min", "5400s", "1H30m", "90 Minutes"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(5400)), "{text}");
        }
        assert_eq!(parse_duration("0"), Ok(Duration::ZERO));
    }

    #[test]
    fn what_is_ambiguous_is_refused_with_the_reason() {
        let sizes = [
            ("8", "no unit"),
            ("7,5G", "comma"),
            ("-1G", "negative"),
            ("8Gbit", "unknown"),
            ("101%", "whole"),
            ("", "empty"),
            ("G", "number"),
            ("1e9B", "unknown"),
            ("99999T", "large"),
        ];
        for (text, why) in sizes {
            assert!(text.parse::<Size>().unwrap_err().message.contains(why), "{text}");
        }
        let durations = [
            ("30", "no unit"),
            ("1h30", "no unit"),
            ("1:30", "hours"),
            ("30M", "months"),
            ("5 parsecs", "unknown"),
            ("999y", "long"),
        ];
        for (text, why) in durations {
            assert!(parse_duration(text).unwrap_err().message.contains(why), "{text}");
        }
    }
}
