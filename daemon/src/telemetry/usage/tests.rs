//! Tests of the usage history's files, and of what a learner is charged.

use std::fs;
use std::path::Path;
use std::time::Instant;

use gpud_proto::v1::{self as pb, State};

use super::rows::{Row, Totals};
use super::sample::charge;
use super::store::Store;
use crate::devices::{Gpu, Memory, Reading, Survey};

/// The start of 2026.
const NEW_YEAR: f64 = 1_767_225_600.0;
const DAY: f64 = 86_400.0;

fn store(max_bytes: u64) -> (tempfile::TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let directory = folder.path().into();
    (folder, Store { directory, max_bytes })
}

/// One GiB-hour in each of these minutes of a day.
fn minutes(day: u32, minutes: std::ops::Range<u32>) -> Vec<Row> {
    let starts = minutes.map(|minute| NEW_YEAR + f64::from(day) * DAY + f64::from(minute * 60));
    starts.map(|start| Row { start, end: start + 60.0, gpu: 3600.0, ..Row::default() }).collect()
}

fn report(store: &Store, since: Option<f64>) -> std::io::Result<pb::Usage> {
    let period = pb::UsageRequest { since, until: None };
    let mut totals = Totals::over(period, NEW_YEAR + 400.0 * DAY).unwrap();
    store.read(&mut totals).map(|()| totals.finish())
}

fn hours(store: &Store, since: Option<f64>) -> Vec<(u32, f64)> {
    report(store, since).unwrap().users.iter().map(|user| (user.uid, user.gpu_gib_hours)).collect()
}

#[test]
fn the_sample_of_format_1_is_read_and_continued_after_its_torn_line() {
    let (folder, store) = store(1 << 20);
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/usage/1");
    for file in fs::read_dir(sample).unwrap().flatten() {
        fs::write(folder.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
    assert_eq!(hours(&store, None), [(60002, 40.0), (0, 9.0), (60001, 0.0)]);
    store.write(&mut minutes(1, 800..802)).unwrap();
    assert_eq!(hours(&store, Some(NEW_YEAR + DAY)), [(60002, 20.0), (0, 3.0)]);
}

#[test]
fn old_days_are_thinned_and_keep_their_sums() {
    let (folder, store) = store(1 << 20);
    (0..3).for_each(|day| store.write(&mut minutes(day, 0..120)).unwrap());
    let lines = |name| fs::read_to_string(folder.path().join(name)).unwrap().lines().count();
    assert_eq!((lines("2026-01-01.jsonl"), lines("2026-01-02.jsonl")), (2, 120));
    assert_eq!(hours(&store, None), [(0, 360.0)]);
}

#[test]
fn the_oldest_days_make_room_and_other_files_are_left_alone() {
    let (folder, store) = store(4096);
    fs::write(folder.path().join("notes.jsonl"), "mine").unwrap();
    for day in 0..30 {
        store.write(&mut minutes(day, 0..120)).unwrap();
        let files = fs::read_dir(folder.path()).unwrap().flatten();
        assert!(files.map(|file| file.metadata().unwrap().len()).sum::<u64>() <= 4096 + 4);
    }
    let usage = report(&store, Some(NEW_YEAR)).unwrap();
    let days_left = 30.0 - (usage.since - NEW_YEAR) / DAY;
    assert!((10.0..30.0).contains(&days_left), "{days_left}");
    assert_eq!(usage.users[0].gpu_gib_hours, days_left * 120.0);
    assert!(folder.path().join("notes.jsonl").exists());
}

#[test]
fn a_later_format_is_neither_summed_nor_rewritten() {
    let (folder, store) = store(1 << 20);
    let (path, later) = (folder.path().join("2026-01-01.jsonl"), "{\"format\":2}\n");
    fs::write(&path, later).unwrap();
    store.write(&mut minutes(5, 0..1)).unwrap();
    assert!(report(&store, None).unwrap_err().to_string().contains("format 2"));
    assert_eq!(hours(&store, Some(NEW_YEAR + 3.0 * DAY)), [(0, 1.0)]);
    assert_eq!(fs::read_to_string(path).unwrap(), later);
}

#[test]
fn a_learner_is_charged_for_what_it_keeps_from_others() {
    let memory = Some(Memory { total: 16 << 30, used: 0, free: 0 });
    let reading = Ok(Reading {
        taken: Instant::now(),
        memory,
        is_integrated: false,
        is_numa_node: false,
        has_display: false,
        is_single_process: false,
        is_steady: true,
        clients: None,
    });
    let gpu = Gpu { index: 0, uuid: "GPU-0".into(), model: String::new(), reading };
    let survey = Survey { gpus: vec![gpu], ..Survey::default() };
    let charged = |state: State, device: &str, limit: Option<u64>, exclusive| {
        let limit_bytes = limit.map(|gib| gib << 30);
        let devices = vec![pb::Assignment { id: device.into(), limit_bytes, name: String::new() }];
        let (state, used_bytes) = (state.into(), Some(2 << 30));
        let learner = pb::Learner { state, devices, used_bytes, exclusive, ..Default::default() };
        charge(&learner, &survey).map(|row| [row.gpu, row.idle_gpu, row.cpu])
    };
    assert_eq!(charged(State::Busy, "GPU-0", None, false), Some([2.0, 0.0, 0.0]));
    assert_eq!(charged(State::Ready, "GPU-0", Some(8), false), Some([8.0, 8.0, 0.0]));
    assert_eq!(charged(State::Busy, "GPU-0", Some(8), true), Some([16.0, 0.0, 0.0]));
    assert_eq!(charged(State::Ready, "cpu", None, false), Some([0.0, 0.0, 2.0]));
    assert_eq!(charged(State::Queued, "GPU-0", Some(8), false), None);
    assert_eq!(charged(State::Parked, "GPU-0", Some(8), false), None);
}
