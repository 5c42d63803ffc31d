//! Writes the daemon's log to standard error, in the journal's format under systemd.

use std::{env, fmt, io};

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::output::render;

/// Returns whether standard error is the journal.
pub fn start() -> bool {
    // `JOURNAL_STREAM` may be inherited by a process whose standard error is elsewhere, so compare
    // the device and inode that it names.
    let stream = rustix::fs::fstat(io::stderr()).map(|of| format!("{}:{}", of.st_dev, of.st_ino));
    let to_journal = stream.is_ok_and(|stream| env::var("JOURNAL_STREAM") == Ok(stream));
    let log = tracing_subscriber::fmt().with_writer(io::stderr).log_internal_errors(false);
    match to_journal {
        true => log.event_format(Journal).init(),
        false => log.with_target(false).init(),
    }
    to_journal
}

/// One line with a priority, and no time, which the journal adds.
struct Journal;

impl<S, N> FormatEvent<S, N> for Journal
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, log: &FmtContext<S, N>, mut out: Writer, event: &Event) -> fmt::Result {
        let priority = match *event.metadata().level() {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => 6,
            _ => 7,
        };
        let mut text = String::new();
        log.format_fields(Writer::new(&mut text), event)?;
        // A newline in a user's text would otherwise start an entry of that user's choosing.
        writeln!(out, "<{priority}>{}", render::plain(&text))
    }
}
