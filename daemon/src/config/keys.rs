//! Parses a config's keys into settings, and suggests the right key for a misspelt one.

use std::collections::BTreeMap;
use std::time::Duration;

use gpud_proto::Fault;
use gpud_proto::units::{Size, parse_duration};
use toml::de::DeTable;

use super::Config;
use super::entry::{self, Entry, line_at};
use crate::config::policy::Quota;

const QUOTA_KEYS: &[&str] = &["device_memory", "learners", "handle_bytes", "disk_bytes"];
/// Every key, for suggestions. A test checks that this agrees with the sample config and `set`.
pub(super) const SECTIONS: [(&str, &[&str]); 8] = [
    ("access", &["group", "admin_group", "allow_other_namespaces"]),
    ("idle", &["timeout", "timeout_when_wanted", "park_with_loss"]),
    ("admission", &["default_memory", "queue_timeout"]),
    ("quota", QUOTA_KEYS),
    ("disk", &["enabled", "directory"]),
    ("metrics", &["listen"]),
    ("usage", &["enabled", "directory", "max_size"]),
    ("daemon", &["idle_exit", "reclaim_timeout", "cgroups"]),
];

/// Reads the bytes of a config over the defaults. An error starts with its line.
pub fn parse(bytes: &[u8], system: bool) -> Result<Config, Fault> {
    let text = str::from_utf8(bytes).map_err(|error| {
        let line = line_at(bytes, error.valid_up_to());
        Fault::invalid(format!("line {line}: it is not UTF-8 text"), "save the file as UTF-8")
    })?;
    let text = text.trim_start_matches('\u{feff}');
    let document = DeTable::parse(text).map_err(|error| {
        let line = line_at(text.as_bytes(), error.span().map_or(0, |span| span.start));
        let shown: String = text.lines().nth(line - 1).unwrap_or("").chars().take(80).collect();
        Fault::invalid(
            format!("line {line}: {}, in `{}`", error.message(), shown.trim().escape_debug())
                .replace("\\\"", "\""),
            "the file is TOML: write each key once, under its [section], as in timeout = \"30m\"",
        )
    })?;
    let entries = entry::entries(document.get_ref(), text);
    let (personal, general): (Vec<_>, Vec<_>) =
        entries.iter().partition(|entry| matches!(entry.path[..], ["quota", "users", _, ..]));

    let mut config = Config::defaults(system);
    for entry in general {
        set(&mut config, entry).map_err(|fault| entry.blame(fault))?;
    }
    // Last, because each starts from the general quota wherever that stands in the file.
    let mut names = BTreeMap::new();
    for entry in personal {
        set_personal(&mut config, &mut names, entry).map_err(|fault| entry.blame(fault))?;
    }
    Ok(config)
}

/// A duration, or "never".
pub fn parse_timeout(text: &str) -> Result<Option<Duration>, Fault> {
    let read = || {
        parse_duration(text)
            .map_err(|fault| Fault::invalid(fault.message, format!("{}, or never", fault.hint)))
    };
    (!text.trim().eq_ignore_ascii_case("never")).then(read).transpose()
}

fn set(
    Config { policy, daemon, disk, metrics, usage }: &mut Config,
    entry: &Entry,
) -> Result<(), Fault> {
    let timeout = || parse_timeout(&entry.words("a duration")?);
    // Other tools read 0 as "off", and here it would do the opposite.
    let patience = || match timeout()? {
        Some(Duration::ZERO) => Err(Fault::invalid(
            "0 could mean at once or never",
            "write \"never\", or a duration such as \"1s\"",
        )),
        timeout => Ok(timeout),
    };
    match entry.path[..] {
        ["access", "group"] => policy.group = Some(entry.group()?),
        ["access", "admin_group"] => policy.admin_group = Some(entry.group()?),
        ["access", "allow_other_namespaces"] => policy.allow_other_namespaces = entry.switch()?,
        ["idle", "timeout"] => policy.idle_timeout = patience()?,
        ["idle", "timeout_when_wanted"] => policy.idle_timeout_when_wanted = timeout()?,
        ["idle", "park_with_loss"] => policy.park_with_loss = entry.switch()?,
        ["admission", "default_memory"] => policy.default_memory = default_memory(entry)?,
        ["admission", "queue_timeout"] => policy.queue_timeout = timeout()?,
        ["quota", "users"] => section(entry)?,
        ["quota", key] => set_quota(&mut policy.quota, key, entry)?,
        ["disk", "enabled"] => disk.enabled = entry.switch()?,
        ["disk", "directory"] => disk.directory = Some(entry.directory()?),
        ["metrics", "listen"] => *metrics = entry.address()?,
        ["usage", "enabled"] => usage.enabled = entry.switch()?,
        ["usage", "directory"] => usage.directory = Some(entry.directory()?),
        ["usage", "max_size"] => usage.max_bytes = history_size(entry)?,
        ["daemon", "idle_exit"] => daemon.idle_exit = Some(patience()?),
        ["daemon", "reclaim_timeout"] => {
            daemon.reclaim_timeout = Some(parse_duration(&entry.words("a duration")?)?);
        }
        ["daemon", "cgroups"] => daemon.cgroups = Some(entry.switch()?),
        [name] if SECTIONS.iter().any(|(known, _)| *known == name) => section(entry)?,
        _ => return Err(unknown(entry)),
    }
    Ok(())
}

fn set_personal<'a>(
    Config { policy, .. }: &mut Config,
    names: &mut BTreeMap<u32, &'a str>,
    entry: &Entry<'a>,
) -> Result<(), Fault> {
    let name = entry.path[2];
    let inner = entry.value.as_table().into_iter().flatten();
    if let Some((rest, _)) = { inner }.find(|(_, value)| value.get_ref().is_table()) {
        let hint = format!("quote it: [quota.users.\"{name}.{}\"]", rest.get_ref());
        return Err(Fault::invalid("a dot in a user's name starts another table", hint));
    }
    let uid = entry::user(name)?;
    let first = *names.entry(uid).or_insert(name);
    if first != name {
        let message = format!("this is the same user as quota.users.{first}");
        return Err(Fault::invalid(message, "keep one of the two sections"));
    }
    let quota = policy.quotas.entry(uid).or_insert(policy.quota);
    entry.path.get(3).map_or_else(|| section(entry), |key| set_quota(quota, key, entry))
}

fn set_quota(quota: &mut Quota, key: &str, entry: &Entry) -> Result<(), Fault> {
    match key {
        "device_memory" => quota.device_memory = entry.size()?,
        "learners" => quota.learners = entry.count()?,
        "handle_bytes" => quota.handle_bytes = entry.size()?,
        "disk_bytes" => quota.disk_bytes = entry.size()?.or(Some(Size::Bytes(u64::MAX))),
        _ => return Err(unknown(entry)),
    }
    Ok(())
}

fn default_memory(entry: &Entry) -> Result<Option<Size>, Fault> {
    match entry.size()? {
        Some(size) if size.of(1 << 40) == 0 => {
            Err(Fault::invalid("no learner fits into 0 bytes", "write \"unlimited\" for no limit"))
        }
        size => Ok(size),
    }
}

fn history_size(entry: &Entry) -> Result<u64, Fault> {
    match entry.words("a size")?.parse()? {
        Size::Bytes(bytes) if bytes >= 4096 => Ok(bytes),
        _ => Err(Fault::invalid(
            "it must be a number of bytes, and 4 KiB or more",
            "write a size such as \"64MiB\"; enabled = false keeps no history",
        )),
    }
}

fn section(entry: &Entry) -> Result<(), Fault> {
    let hint = format!("write [{}] on a line of its own, and its keys below", entry.path.join("."));
    entry.value.as_table().map(drop).ok_or_else(|| entry.mistyped("a section", &hint))
}

fn unknown(entry: &Entry) -> Fault {
    let (typed, above) = entry.path.split_last().unwrap_or((&"", &[]));
    let typed: String = typed.to_lowercase().replace('-', "_").chars().take(64).collect();
    let here = SECTIONS.iter().find(|(name, _)| above.first() == Some(name));
    let mut guesses = Vec::new();
    if entry.value.is_table() {
        guesses.extend(SECTIONS.map(|(name, _)| (name.to_owned(), format!("[{name}]"))));
        guesses.extend(["users", &typed].into_iter().filter(|_| above == ["quota"]).map(|word| {
            let name = if typed.starts_with("user") { "NAME" } else { entry.path[1] };
            (word.to_owned(), format!("[quota.users.{name}]"))
        }));
    } else {
        // The last of equally good guesses wins, so this section's keys come last.
        for (name, keys) in SECTIONS.iter().chain(here) {
            for key in *keys {
                let shown = match here.is_some_and(|(here, _)| here == name) {
                    true => key.to_string(),
                    false => format!("{key}, under [{name}]"),
                };
                guesses.push((format!("{name}_{key}"), shown.clone()));
                guesses.push((key.to_string(), shown));
            }
        }
    }
    let scored = guesses.into_iter().map(|(word, shown)| (strsim::jaro(&typed, &word), shown));
    let best = scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0));
    let hint = match (best, here) {
        (Some((_, shown)), _) => format!("did you mean {shown}?"),
        (None, Some((name, keys))) => format!("the keys of [{name}] are {}", keys.join(", ")),
        (None, None) => format!("the sections are {}", SECTIONS.map(|(name, _)| name).join(", ")),
    };
    Fault::invalid(if entry.value.is_table() { "unknown section" } else { "unknown key" }, hint)
}
