//! Reads and writes the usage history: a file for each UTC day, with a JSON object on each line.
//!
//! Every line stands alone and carries its format, so a torn one costs only itself.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gpud_wire::paths;
use jiff::civil::Date;
use jiff::{Timestamp, tz::Offset};
use serde::{Deserialize, Serialize};

use super::rows::{self, FORMAT, Row, Totals};
use crate::platform::trust;

const DAY: f64 = 86_400.0;

pub struct Store {
    pub directory: PathBuf,
    pub max_bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct Line {
    format: u32,
    #[serde(flatten)]
    row: Row,
    /// Whether its file has been thinned to a row for each user and hour.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    hourly: bool,
}

#[derive(Deserialize)]
struct AnyLine {
    format: u32,
}

impl Store {
    /// Takes rows out of `rows` as they reach the disk.
    pub fn write(&self, rows: &mut Vec<Row>) -> io::Result<()> {
        // Before making it too: root must not follow a link that a user has put in its way.
        self.check_owner()?;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        self.check_owner()?;
        while let Some(&first) = rows.first() {
            let day = day_of(first.start);
            let count = rows.iter().take_while(|row| day_of(row.start) == day).count();
            let is_new = !self.path(day).exists();
            append(&self.path(day), &encode(&rows[..count], false)?)?;
            rows.drain(..count);
            if is_new {
                self.thin_before(day_of(first.start - DAY))?;
            }
        }
        self.trim()
    }

    pub fn read(&self, totals: &mut Totals) -> io::Result<()> {
        if !self.directory.try_exists()? {
            return Ok(());
        }
        self.check_owner()?;
        // A row is filed under its start, and can reach into the next day.
        let (first, last) = (day_of(totals.since - DAY), day_of(totals.until));
        for day in self.days()?.into_iter().filter(|day| *day <= last) {
            if day < first {
                totals.earliest = totals.earliest.min(totals.since);
                continue;
            }
            for line in lines(&self.path(day))? {
                totals.add(&line?.row);
            }
        }
        Ok(())
    }

    fn check_owner(&self) -> io::Result<()> {
        let weakness = match paths::own_uid() {
            0 => trust::weakness(&self.directory),
            _ => (self.directory.exists() && !paths::is_own_directory(&self.directory))
                .then(|| "it is not a directory of this user's".into()),
        };
        weakness.map_or(Ok(()), |weakness| Err(io::Error::other(weakness)))
    }

    fn path(&self, day: Date) -> PathBuf {
        self.directory.join(format!("{day}.jsonl"))
    }

    /// Oldest first. Files with other names are not ours, and are never touched.
    fn days(&self) -> io::Result<Vec<Date>> {
        let day = |entry: fs::DirEntry| {
            let day = entry.file_name().to_str()?.strip_suffix(".jsonl")?.parse().ok()?;
            (entry.path() == self.path(day)).then_some(day)
        };
        let mut days: Vec<_> = fs::read_dir(&self.directory)?.flatten().filter_map(day).collect();
        days.sort();
        Ok(days)
    }

    fn thin_before(&self, recent: Date) -> io::Result<()> {
        for day in self.days()?.into_iter().filter(|day| *day < recent) {
            if matches!(lines(&self.path(day))?.next(), Some(Ok(Line { hourly: false, .. }))) {
                self.thin(day);
            }
        }
        Ok(())
    }

    /// A file that cannot be read or replaced, such as a later release's, stays as it is.
    fn thin(&self, day: Date) {
        let (path, draft) = (self.path(day), self.directory.join("thinning.draft"));
        let replace = || {
            let rows = lines(&path)?.map(|line| Ok(line?.row));
            let rows = rows::by_hour(rows.collect::<io::Result<Vec<_>>>()?);
            let _ = fs::remove_file(&draft);
            append(&draft, &encode(&rows, true)?)?;
            fs::rename(&draft, &path)
        };
        if replace().is_err() {
            let _ = fs::remove_file(&draft);
        }
    }

    /// Keeps the history under its size: first by merging rows by the hour, then by deleting the
    /// oldest days.
    fn trim(&self) -> io::Result<()> {
        let days = self.days()?;
        let size = |day: &Date| fs::metadata(self.path(*day)).map_or(0, |meta| meta.len());
        if days.iter().map(size).sum::<u64>() <= self.max_bytes {
            return Ok(());
        }
        days.iter().rev().take(2).for_each(|day| self.thin(*day));
        let mut total = 0;
        for day in days.iter().rev() {
            total += size(day);
            if total > self.max_bytes {
                fs::remove_file(self.path(*day))?;
            }
        }
        Ok(())
    }
}

fn day_of(time: f64) -> Date {
    let time = Timestamp::from_second((time as i64).clamp(0, Timestamp::MAX.as_second()));
    Offset::UTC.to_datetime(time.unwrap_or_default()).date()
}

fn encode(rows: &[Row], hourly: bool) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for &row in rows {
        serde_json::to_writer(&mut bytes, &Line { format: FORMAT, row, hourly })?;
        bytes.push(b'\n');
    }
    Ok(bytes)
}

/// All or nothing, so that trying again counts nothing twice.
fn append(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
    let (length, mut last) = (file.metadata()?.len(), [b'\n']);
    if length > 0 {
        file.read_exact_at(&mut last, length - 1)?;
    }
    let end_of_torn_line: &[u8] = if last == [b'\n'] { b"" } else { b"\n" };
    let written = file.write_all(&[end_of_torn_line, bytes].concat());
    written.and_then(|()| file.sync_data()).inspect_err(|_| drop(file.set_len(length)))
}

/// Skips what is torn. A line of a later format is an error, since a sum without it would be wrong.
fn lines(path: &Path) -> io::Result<impl Iterator<Item = io::Result<Line>>> {
    let decode = move |bytes: Vec<u8>| match serde_json::from_slice(&bytes).ok()? {
        AnyLine { format: FORMAT } => serde_json::from_slice(&bytes).ok().map(Ok),
        AnyLine { format } => Some(Err(io::Error::other(format!(
            "{} has format {format}, from a later release of gpud",
            path.file_name()?.display()
        )))),
    };
    let lines = BufReader::new(File::open(path)?).split(b'\n');
    Ok(lines.filter_map(move |bytes| bytes.map_or_else(|error| Some(Err(error)), decode)))
}
