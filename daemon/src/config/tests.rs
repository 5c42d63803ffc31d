//! Tests of the config's parser, and of its sample.

use std::time::Duration;

use gpud_proto::units::Size;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::keys::SECTIONS;
use super::{Config, parse, sample};

/// The sample with every setting switched on.
fn full() -> String {
    let line = |line: &str| match line.strip_prefix('#') {
        Some(setting) if setting.starts_with(|c: char| c == '[' || c.is_lowercase()) => {
            setting.replace("alice", "60001").replace("gpu-users", "7").replace("gpu-admins", "8")
        }
        _ => line.into(),
    };
    sample(true).lines().map(line).collect::<Vec<_>>().join("\n")
}

#[test]
fn the_samples_change_nothing_and_show_every_key() {
    for system in [false, true] {
        assert_eq!(parse(sample(system).as_bytes(), system), Ok(Config::defaults(system)));
    }
    let full = full();
    parse(full.as_bytes(), true).unwrap();
    for (section, keys) in SECTIONS {
        let body = full.split(&format!("\n[{section}]\n")).nth(1).unwrap();
        let body = body.split("\n[").next().unwrap().lines().filter(|line| !line.starts_with('#'));
        let shown: Vec<_> = body.filter_map(|line| Some(line.split_once(" = ")?.0)).collect();
        assert_eq!(shown, keys);
    }
}

#[test]
fn a_users_quota_overlays_the_general_one_wherever_that_stands() {
    let text = "[quota.users.root]\nlearners = 'Unlimited'\n[quota.users.7]\nhandle_bytes = '1G'\n\
                [quota]\nlearners = 2\ndevice_memory = '50%'\n[idle]\ntimeout = 'never'";
    let policy = parse(text.as_bytes(), true).unwrap().policy;
    let quotas = [0, 7, 8].map(|uid| policy.quota_of(uid));
    assert_eq!(quotas.map(|quota| quota.learners), [None, Some(2), Some(2)]);
    assert_eq!(quotas.map(|quota| quota.handle_bytes), [None, Some(Size::Bytes(1 << 30)), None]);
    assert_eq!(quotas.map(|quota| quota.device_memory), [Some(Size::Percent(50.0)); 3]);
    assert_eq!(policy.idle_timeout, None);
    assert_eq!(policy.idle_timeout_when_wanted, Some(Duration::from_secs(300)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..Default::default() })]

    #[test]
    fn a_damaged_file_is_read_or_refused_with_one_of_its_lines(
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..6_usize, any::<u8>()), 1..4)
    ) {
        let settings = full().lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n");
        let mut bytes = settings.into_bytes();
        for (at, removed, byte) in edits {
            let at = at.index(bytes.len());
            bytes.splice(at..bytes.len().min(at + removed), [byte]);
        }
        if let Err(fault) = parse(&bytes, true) {
            let line = fault.message.strip_prefix("line ").and_then(|rest| rest.split(':').next());
            let line: usize = line.unwrap().parse().unwrap();
            prop_assert!((1..=bytes.split(|&byte| byte == b'\n').count()).contains(&line));
            prop_assert!(!fault.hint.is_empty());
        }
    }

    #[test]
    fn spelling_and_line_ends_change_no_meaning(
        gib in 1..4096_u64, minutes in 1..9999_u64, unit in "(G|g|GB|gb|GiB|Gi)", gap in " ?",
        bom in "\u{feff}?", end in "\r?\n", dotted: bool,
    ) {
        let (size, time) = (format!("{gib}{gap}{unit}"), format!("{}h{gap}{}m", minutes / 60, minutes % 60));
        let text = match dotted {
            true => format!("{bom}quota.device_memory='{size}'{end}idle = {{ timeout = '{time}' }}"),
            false => format!("{bom}[quota]{end}device_memory = \"{size}\"{end}[idle]{end}timeout = \"{time}\"{end}"),
        };
        let policy = parse(text.as_bytes(), false).unwrap().policy;
        prop_assert_eq!(policy.quota.device_memory, Some(Size::Bytes(gib << 30)));
        prop_assert_eq!(policy.idle_timeout, Some(Duration::from_secs(minutes * 60)));
    }

    #[test]
    fn a_key_that_lacks_a_letter_is_named_and_corrected(
        section in 0..SECTIONS.len(), key: prop::sample::Index, letter: prop::sample::Index, blank in 0..9_usize,
    ) {
        let (section, keys) = SECTIONS[section];
        let mut typed = key.get(keys).to_string();
        typed.remove(letter.index(typed.len()));
        let text = format!("[{section}]\r\n{}{typed} = 1", "\r\n".repeat(blank));
        let fault = parse(text.as_bytes(), true).unwrap_err();
        prop_assert_eq!(fault.message, format!("line {}: {section}.{typed}: unknown key", blank + 2));
        prop_assert_eq!(fault.hint, format!("did you mean {}?", key.get(keys)));
    }
}
