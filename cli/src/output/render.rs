//! Formats results for standard output, and errors for standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use gpud_client::{Fault, units, v1 as pb};
pub use gpud_daemon::platform::users::name_or_number as user;

use super::disk;

pub fn say(text: impl Display) {
    check_written(writeln!(io::stdout(), "{text}"));
}

/// Exits if a write has failed. That is silent if the reader has gone, as `head` does.
pub fn check_written(written: io::Result<()>) {
    if let Err(error) = written {
        if error.kind() == io::ErrorKind::BrokenPipe {
            std::process::exit(0);
        }
        fail(&Fault::precondition(format!("cannot write the output: {error}"), ""));
        std::process::exit(1);
    }
}

pub fn fail(fault: &Fault) -> ExitCode {
    let message: Vec<_> = fault.message.lines().map(plain).collect();
    let _ = writeln!(io::stderr(), "error: {}", message.join("\n  "));
    if !fault.hint.is_empty() {
        let hint: Vec<_> = fault.hint.lines().map(plain).collect();
        let _ = writeln!(io::stderr(), "hint: {}", hint.join("\n  "));
    }
    ExitCode::FAILURE
}

pub fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string_pretty(value).unwrap_or_default()
}

/// Escapes control characters, so that another user's text cannot control the terminal.
pub fn plain(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() })
        .collect()
}

pub fn bytes(count: Option<u64>) -> String {
    count.map_or("unknown".into(), units::format_bytes)
}

/// None for another user's label, which is empty.
fn bracketed(label: &str) -> Option<String> {
    (!label.is_empty()).then(|| format!("({label})"))
}

/// The notebook or script behind a session.
fn client(status: &pb::Status, id: &str) -> String {
    let Some(session) = status.sessions.iter().find(|session| session.id == id) else {
        return "-".into();
    };
    match session.pid {
        0 if session.kept => "kept".into(),
        0 => format!("{} (detached)", session.label).trim_start().into(),
        pid => format!("{} ({pid})", session.label).trim_start().into(),
    }
}

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows = rows.into_iter().map(|row| row.map(|cell| plain(&cell)));
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells: String =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        cells.trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub const UNMANAGED_COLUMNS: [&str; 5] = ["UNMANAGED", "DEVICE", "MEMORY", "USER", "COMMAND"];

pub fn status(status: &pb::Status) -> String {
    let device_row = |d: &pb::Device| {
        [
            d.name.clone(),
            d.model.clone(),
            bytes(d.used_bytes),
            bytes(d.free_bytes),
            bytes(d.total_bytes),
        ]
    };
    let mut parts = vec![table(
        ["DEVICE", "MODEL", "USED", "FREE", "TOTAL"],
        status.devices.iter().map(device_row),
    )];
    parts.push(match status.learners.is_empty() {
        true => "no learners".into(),
        false => table(
            ["LEARNER", "NAME", "STATE", "DEVICE", "MEMORY", "PID", "USER", "SESSION"],
            status.learners.iter().map(|learner| learner_row(status, learner)),
        ),
    });
    let unmanaged_rows = unmanaged_rows(status);
    if !unmanaged_rows.is_empty() {
        parts.push(table(UNMANAGED_COLUMNS, unmanaged_rows));
    }
    if !status.handles.is_empty() {
        let in_memory =
            status.handles.iter().filter(|it| !it.disk.iter().any(|disk| disk.offloaded));
        let total = bytes(Some(in_memory.map(|handle| handle.nbytes).sum()));
        parts.push(format!("handles: {}, holding {total} of host memory", status.handles.len()));
    }
    let running = status.learners.iter().filter_map(|learner| {
        let work = learner.work.as_ref()?;
        Some(format!("running: {}: {}", title(learner), self::work(work)))
    });
    let notes: Vec<_> = running.chain(notes(status)).collect();
    parts.extend(Some(notes.join("\n")).filter(|notes| !notes.is_empty()));
    parts.extend(warnings(status));
    parts.join("\n\n")
}

/// What is running, for how long, and its last progress.
pub fn work(work: &pb::Work) -> String {
    let title = if work.title.is_empty() { "a call" } else { &work.title };
    let progress = work.progress.as_ref().or(work.last_line.as_ref());
    let progress = progress.map_or(String::new(), |text| format!(": {text}"));
    plain(&format!("{title} for {}{progress}", brief_time(work.seconds)))
}

pub fn brief_time(seconds: f64) -> String {
    match seconds as u64 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m", seconds / 60),
        seconds @ ..86400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86400, seconds / 3600 % 24),
    }
}

pub fn learner_row(status: &pb::Status, learner: &pb::Learner) -> [String; 8] {
    // Use the machine's numbering, which may differ from that of the learner's creator.
    let device_name = |given: &pb::Assignment| {
        let device = status.devices.iter().find(|device| device.id == given.id);
        device.map_or(given.id.clone(), |device| device.name.clone())
    };
    [
        learner.id.clone(),
        learner.name.clone().unwrap_or_else(|| bracketed(&learner.label).unwrap_or("-".into())),
        learner.finishing.as_ref().map_or(learner.state().to_string(), |_| "finishing".into()),
        match learner.offered.is_empty() {
            true => learner.devices.iter().map(device_name).collect::<Vec<_>>().join(","),
            false => "on demand".into(),
        },
        match learner.devices.iter().map(|device| device.limit_bytes).sum() {
            _ if learner.exclusive => format!("{} (exclusive)", bytes(learner.used_bytes)),
            None | Some(0) => bytes(learner.used_bytes),
            limit => format!("{} of {}", bytes(learner.used_bytes), bytes(limit)),
        },
        learner.pid.map_or("-".into(), |pid| pid.to_string()),
        user(learner.uid),
        client(status, &learner.session),
    ]
}

pub fn unmanaged_rows(status: &pb::Status) -> Vec<[String; 5]> {
    let row = |device: &pb::Device, process: &pb::UnmanagedProcess| {
        let unknown = || "unknown".to_owned();
        [
            process.pid.to_string(),
            device.name.clone(),
            bytes(process.used_bytes),
            process.uid.map_or_else(unknown, user),
            process.command.clone().unwrap_or_else(unknown),
        ]
    };
    let devices = status.devices.iter();
    devices.flat_map(|device| device.unmanaged.iter().map(move |each| row(device, each))).collect()
}

/// Says so if a learner's snapshot for recovery could not be renewed.
pub fn unprotected(learner: &pb::Learner) -> Option<String> {
    let problem = learner.recovery.as_ref()?.problem.as_ref()?;
    Some(format!("no new snapshot for recovery: {}: {problem}", title(learner)))
}

/// Reservations, the queue, and learners that are parked or could not be.
pub fn notes(status: &pb::Status) -> Vec<String> {
    let reserved = status.devices.iter().filter(|device| device.reserved_bytes > 0);
    let reserved =
        reserved.map(|d| format!("reserved: {} on {}", bytes(Some(d.reserved_bytes)), d.name));
    let mut waits: Vec<_> =
        status.learners.iter().filter_map(|l| Some((l.wait.as_ref()?, l))).collect();
    waits.sort_by_key(|(wait, _)| wait.position);
    let waits = waits
        .iter()
        .map(|(wait, l)| format!("queued {}: {}: {}", wait.position, title(l), wait.reason));
    let parked = status.learners.iter().filter_map(|learner| {
        let parking = learner.parking.as_ref().filter(|_| learner.state() == pb::State::Parked)?;
        let held = bytes(Some(parking.snapshot_bytes));
        let place = disk::place(learner.disk.as_ref(), learner.kept);
        let why = learner.setback.as_ref().unwrap_or(&parking.message);
        Some(format!("parked: {} in {held} {place}; {why}", title(learner)))
    });
    let parked = parked.chain(status.learners.iter().filter_map(unprotected));
    let spared = status.learners.iter().filter_map(|learner| {
        Some(format!(
            "idle, but not parked: {}: {}",
            title(learner),
            learner.not_parked_reason.as_ref()?
        ))
    });
    let finishing = status.learners.iter().filter_map(|learner| {
        let (id, why) = (&learner.id, &learner.finishing.as_ref()?.message);
        Some(format!("finishing: {}: {why}; `gpud destroy {id}` ends it now", title(learner)))
    });
    let notes = reserved.chain(waits).chain(parked).chain(spared).chain(finishing);
    notes.chain(disk::losses(status, user)).map(|line| plain(&line)).collect()
}

pub fn warnings(status: &pb::Status) -> Vec<String> {
    let mut warnings: Vec<_> = status.driver_error.iter().cloned().collect();
    let drained = status.daemon.iter().flat_map(|daemon| &daemon.drain_reason);
    warnings.extend(drained.map(|reason| format!("admission is stopped: {}", plain(reason))));
    warnings.extend(disk::warnings(status).iter().map(|warning| plain(warning)));
    for device in &status.devices {
        let error = device.error.iter().filter(|_| status.driver_error.is_none());
        warnings.extend(error.map(|error| format!("{} cannot be used: {error}", device.name)));
        if device.unreclaimed_bytes > 0 {
            let amount = bytes(Some(device.unreclaimed_bytes));
            warnings
                .push(format!("ended learners have not given back {amount} on {}", device.name));
        }
    }
    warnings.iter().map(|warning| format!("warning: {warning}")).collect()
}

pub fn handles(status: &pb::Status) -> String {
    let row = |handle: &pb::Handle| {
        let (id, label) = (handle.id.clone(), handle.label.clone());
        let (session, on_disk) =
            (client(status, &handle.session), disk::cell(handle.disk.as_ref()));
        [id, label, bytes(Some(handle.nbytes)), user(handle.uid), session, on_disk.into()]
    };
    match status.handles.is_empty() {
        true => "no handles".into(),
        false => table(
            ["HANDLE", "LABEL", "SIZE", "USER", "SESSION", "ON DISK"],
            status.handles.iter().map(row),
        ),
    }
}

/// The same sentence as the Python package's `Receipt`.
pub fn receipt(receipt: &pb::Receipt) -> String {
    let devices: Vec<_> = receipt.devices.iter().map(|line| line.device.as_str()).collect();
    let place =
        if devices.is_empty() { String::new() } else { format!(" on {}", devices.join(", ")) };
    let freed = receipt.freed_bytes.map_or("an unknown amount".into(), |freed| bytes(Some(freed)));
    let seconds = format!("{:.*}", if receipt.seconds < 0.1 { 3 } else { 1 }, receipt.seconds);
    let left = match (receipt.outcome(), receipt.residual_bytes) {
        (pb::Outcome::NotFreed, left @ Some(_)) => format!(" ({} left)", bytes(left)),
        _ => String::new(),
    };
    let reason = receipt.reason.as_ref().map_or(String::new(), |reason| format!(": {reason}"));
    format!("freed {freed}{place} in {seconds} s, {}{left}{reason}", receipt.outcome())
}

pub fn title(learner: &pb::Learner) -> String {
    plain(
        &learner
            .name
            .as_ref()
            .map_or(learner.id.clone(), |name| format!("{name} ({})", learner.id)),
    )
}

pub fn ended(learner: &pb::Learner) -> String {
    format!("{}: {}", title(learner), learner.receipt.as_ref().map(receipt).unwrap_or_default())
}

pub fn parked(learner: &pb::Learner) -> String {
    let parking = learner.parking.clone().unwrap_or_default();
    let freed =
        parking.receipt.as_ref().map_or(String::new(), |freed| format!("; {}", receipt(freed)));
    format!(
        "{}: parked in {} {}{freed}",
        title(learner),
        bytes(Some(parking.snapshot_bytes)),
        disk::place(learner.disk.as_ref(), learner.kept)
    )
}

pub fn event(event: &pb::Event) -> String {
    let time = std::time::UNIX_EPOCH
        + std::time::Duration::try_from_secs_f64(event.time).unwrap_or_default();
    let why = event.reason.as_ref().map_or(String::new(), |reason| format!(": {}", plain(reason)));
    let by = event.by_uid.map_or(String::new(), |uid| format!(" [{}]", user(uid)));
    let what = match (&event.learner, &event.session, &event.handle) {
        (Some(learner), ..) if event.kind() == pb::EventKind::LearnerChanged => {
            let parking = learner.parking.as_ref().filter(|_| learner.state() == pb::State::Parked);
            let freed = parking.map_or(&learner.receipt, |parking| &parking.receipt);
            let freed: String = freed.iter().map(|freed| format!("; {}", receipt(freed))).collect();
            format!("learner {} {}{why}{freed}", title(learner), learner.state())
        }
        (Some(learner), ..) => format!("{}: {}", event.kind(), title(learner)),
        (_, Some(session), _) => {
            let label = bracketed(&plain(&session.label)).unwrap_or_default();
            format!("{}: {} {label}", event.kind(), session.id).trim_end().into()
        }
        (.., Some(handle)) => {
            format!("{}: {} ({})", event.kind(), handle.id, bytes(Some(handle.nbytes)))
        }
        _ => format!("{}{why}", event.kind()),
    };
    format!("{} {what}{by}", humantime::format_rfc3339_millis(time))
}

/// Failure if any of these learners has not given its memory back.
pub fn exit_code(ended: &[pb::Learner]) -> ExitCode {
    let mut receipts = ended.iter().flat_map(|learner| &learner.receipt);
    ExitCode::from(u8::from(receipts.any(|receipt| receipt.outcome() == pb::Outcome::NotFreed)))
}
