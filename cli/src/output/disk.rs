//! Says what the disk has of kept learners and handles, and what did not come back from it.

use gpud_client::{Fault, Reason, v1 as pb};

/// Where some bytes are, to follow their size.
pub fn place(disk: Option<&pb::Disk>, is_kept: bool) -> &'static str {
    match disk {
        Some(pb::Disk { offloaded: true, .. }) => "of disk",
        Some(pb::Disk { error: Some(_), is_full: false, .. }) => "of host memory, and not on disk",
        Some(pb::Disk { saved: false, .. }) if is_kept => "of host memory, and not on disk yet",
        _ => "of host memory",
    }
}

/// For a table.
pub fn cell(disk: Option<&pb::Disk>) -> &'static str {
    match disk {
        Some(pb::Disk { saved: true, .. }) => "yes",
        Some(pb::Disk { error: None, is_full: false, .. }) => "not yet",
        Some(_) => "no",
        None => "-",
    }
}

/// Why it cannot be written. Other users are told only of a lack of room.
pub fn trouble(disk: Option<&pb::Disk>) -> Option<&str> {
    let disk = disk?;
    disk.error.as_deref().or(disk.is_full.then_some("the disk or its owner's quota is full"))
}

/// The error for something that is safe for now, but would not outlast the machine.
pub fn no_room(what: &str, disk: Option<&pb::Disk>) -> Option<Fault> {
    let why = trouble(disk.filter(|disk| disk.is_full))?;
    let message = format!("{what} is in host memory, but a reboot would lose it: {why}");
    let hint =
        "make room, with `gpud rm` or `gpud destroy` for example; it is then written by itself";
    Some(Fault::exhausted(Reason::StorageFull, message, hint))
}

/// A line for each learner or handle that has ended because it was not saved.
pub fn losses(status: &pb::Status, user: impl Fn(u32) -> String) -> Vec<String> {
    let line = |lost: &pb::Lost| {
        let (id, owner) = (&lost.id, user(lost.uid));
        let title = lost.name.as_ref().map_or(id.clone(), |name| format!("{name} ({id})"));
        let cause = if lost.cause.is_empty() { "it was not saved" } else { &lost.cause };
        let command = if lost.is_handle { "rm" } else { "destroy" };
        format!("ended: {title} of {owner}: {cause}; `gpud {command} {id}` takes it off this list")
    };
    status.lost.iter().map(line).collect()
}

/// What is not on the disk and should be. A daemon that writes nothing says so once.
pub fn warnings(status: &pb::Status) -> Vec<String> {
    let learners = status.learners.iter().map(|each| (&each.id, each.disk.as_ref()));
    let all = learners.chain(status.handles.iter().map(|each| (&each.id, each.disk.as_ref())));
    let mut warnings = status.disk_warnings.clone();
    let mut by_reason = std::collections::BTreeMap::<_, Vec<_>>::new();
    for (id, why) in all.filter_map(|(id, disk)| Some((id.as_str(), trouble(disk)?))) {
        by_reason.entry(why).or_default().push(id);
    }
    for (why, ids) in by_reason {
        warnings.retain(|warning| warning != why);
        let more =
            if ids.len() > 1 { format!(" and {} more", ids.len() - 1) } else { String::new() };
        warnings.push(format!("a reboot would lose {}{more}: {why}", ids[0]));
    }
    warnings
}
