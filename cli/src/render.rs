//! Results as text. They go to standard output, and errors to standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use gpud_client::{Fault, v1 as pb};
use nix::unistd::{Uid, User};

/// Prints a line. A reader that has gone, such as `head`, ends the program quietly.
pub fn say(text: impl Display) {
    if let Err(error) = writeln!(io::stdout(), "{text}") {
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
        let _ = writeln!(io::stderr(), "hint: {}", plain(&fault.hint));
    }
    ExitCode::FAILURE
}

pub fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string_pretty(value).unwrap_or_default()
}

/// Text from users, with no way left to steer the terminal.
fn plain(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() })
        .collect()
}

pub fn bytes(count: Option<u64>) -> String {
    let Some(count) = count else { return "unknown".into() };
    let unit = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")]
        .into_iter()
        .find(|(shift, _)| count >> shift > 0);
    unit.map_or(format!("{count} B"), |(shift, name)| {
        format!("{:.1} {name}", count as f64 / (1_u64 << shift) as f64)
    })
}

fn user(uid: u32) -> String {
    User::from_uid(Uid::from_raw(uid)).ok().flatten().map_or(uid.to_string(), |user| user.name)
}

/// The notebook or script behind a session.
pub fn client(session: &pb::Session) -> String {
    match session.pid {
        0 if session.kept => "kept".into(),
        0 => format!("{} (detached)", session.label).trim_start().into(),
        pid => format!("{} ({pid})", session.label),
    }
}

fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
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

pub fn status(status: &pb::Status) -> String {
    let device_name = |id: &str| {
        status.devices.iter().find(|device| device.id == id).map_or(id.into(), |d| d.name.clone())
    };
    let device_row = |d: &pb::Device| {
        [
            d.name.clone(),
            d.model.clone(),
            bytes(d.used_bytes),
            bytes(d.free_bytes),
            bytes(d.total_bytes),
        ]
    };
    let learner_row = |learner: &pb::Learner| {
        let session = status.sessions.iter().find(|session| session.id == learner.session);
        [
            learner.id.clone(),
            learner.name.clone().unwrap_or_else(|| format!("({})", learner.label)),
            learner.state().to_string(),
            // The machine's numbering, which may differ from the creator's.
            learner
                .devices
                .iter()
                .map(|device| device_name(&device.id))
                .collect::<Vec<_>>()
                .join(","),
            bytes(learner.used_bytes),
            learner.pid.map_or("-".into(), |pid| pid.to_string()),
            user(learner.uid),
            session.map_or("-".into(), client),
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
            status.learners.iter().map(learner_row),
        ),
    });
    let strangers = status
        .devices
        .iter()
        .flat_map(|device| device.unmanaged.iter().map(move |process| (device, process)));
    let strangers: Vec<_> = strangers
        .map(|(device, process)| {
            let unknown = || "unknown".to_owned();
            let command = process.command.clone().unwrap_or_else(unknown);
            [
                process.pid.to_string(),
                device.name.clone(),
                bytes(process.used_bytes),
                process.uid.map_or_else(unknown, user),
                command,
            ]
        })
        .collect();
    if !strangers.is_empty() {
        parts.push(table(["UNMANAGED", "DEVICE", "MEMORY", "USER", "COMMAND"], strangers));
    }
    if !status.handles.is_empty() {
        let total = bytes(Some(status.handles.iter().map(|handle| handle.nbytes).sum()));
        parts.push(format!("handles: {}, holding {total} of host memory", status.handles.len()));
    }
    parts.extend(status.driver_error.iter().map(|error| format!("warning: {error}")));
    for device in &status.devices {
        let error = device.error.iter().filter(|_| status.driver_error.is_none());
        parts
            .extend(error.map(|error| format!("warning: {} cannot be used: {error}", device.name)));
        if device.unreclaimed_bytes > 0 {
            let amount = bytes(Some(device.unreclaimed_bytes));
            parts.push(format!(
                "warning: ended learners have not given back {amount} on {}",
                device.name
            ));
        }
    }
    parts.join("\n\n")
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

fn title(learner: &pb::Learner) -> String {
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

pub fn event(event: &pb::Event) -> String {
    let time = std::time::UNIX_EPOCH
        + std::time::Duration::try_from_secs_f64(event.time).unwrap_or_default();
    let what = match (&event.learner, &event.session, &event.handle) {
        (Some(learner), ..) if event.kind() == pb::EventKind::LearnerChanged => {
            let why = learner.end.iter().map(|end| format!(": {}", plain(&end.message)));
            let detail: String =
                why.chain(learner.receipt.iter().map(|r| format!("; {}", receipt(r)))).collect();
            format!("learner {} {}{detail}", title(learner), learner.state())
        }
        (Some(learner), ..) => format!("{}: {}", event.kind(), title(learner)),
        (_, Some(session), _) => {
            format!("{}: {} ({})", event.kind(), session.id, plain(&session.label))
        }
        (.., Some(handle)) => {
            format!("{}: {} ({})", event.kind(), handle.id, bytes(Some(handle.nbytes)))
        }
        _ => event.kind().to_string(),
    };
    format!("{} {what}", humantime::format_rfc3339_millis(time))
}
