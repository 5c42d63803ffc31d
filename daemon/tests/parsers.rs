//! Feeds damaged input to the readers of records, the config and the usage history.

#[path = "../../fuzz/checks/config.rs"]
mod config;
#[path = "../../fuzz/checks/damage.rs"]
mod damage;
#[path = "../../fuzz/checks/records.rs"]
mod records;
#[path = "../../fuzz/checks/usage.rs"]
mod usage;

use gpud_daemon::platform;

#[test]
fn a_damaged_record_is_refused_or_survives_every_restart() {
    let samples: Vec<serde_json::Value> =
        serde_json::from_str(include_str!("records/2.json")).unwrap();
    damage::run(samples.iter().map(ToString::to_string).collect(), 2000, records::check);
}

#[test]
fn a_damaged_config_is_refused_by_line_or_keeps_its_meaning() {
    let samples = include_str!("../../fuzz/seeds/config.txt").lines().map(Into::into);
    damage::run(samples.collect(), 2000, config::check);
}

#[test]
fn a_damaged_history_loses_no_later_row() {
    let day = include_str!("usage/1/2026-01-01.jsonl");
    damage::run(vec![day.into(), day.lines().next().unwrap().into()], 500, usage::check);
}
