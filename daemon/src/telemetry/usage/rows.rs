//! Sums rows of usage. A row is what one user held during one stretch of time.

use std::collections::BTreeMap;

use gpud_proto::{Fault, v1 as pb};
use serde::{Deserialize, Serialize};

/// The version of the lines on disk. `daemon/tests/usage/` has a sample of each.
pub const FORMAT: u32 = 1;
const HOUR: f64 = 3600.0;

/// Times are in seconds since the Unix epoch, and amounts in GiB-seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub uid: u32,
    pub start: f64,
    pub end: f64,
    pub gpu: f64,
    pub idle_gpu: f64,
    pub cpu: f64,
}

impl Row {
    fn add(&mut self, other: &Self, share: f64) {
        self.gpu += other.gpu * share;
        self.idle_gpu += other.idle_gpu * share;
        self.cpu += other.cpu * share;
    }
}

/// Joins the rows of each user that start in the same hour. The oldest hour comes first.
pub fn by_hour(rows: impl IntoIterator<Item = Row>) -> Vec<Row> {
    let mut joined = BTreeMap::new();
    for row in rows {
        let join = |sum: &mut Row| {
            (sum.start, sum.end) = (sum.start.min(row.start), sum.end.max(row.end));
            sum.add(&row, 1.0);
        };
        joined.entry(((row.start / HOUR) as i64, row.uid)).and_modify(join).or_insert(row);
    }
    joined.into_values().collect()
}

/// The sums of a period.
pub struct Totals {
    pub since: f64,
    pub until: f64,
    /// The start of the history, as far as it has been seen.
    pub earliest: f64,
    users: BTreeMap<u32, Row>,
}

impl Totals {
    pub fn over(period: pb::UsageRequest, now: f64) -> Result<Self, Fault> {
        let (since, until) = (period.since.unwrap_or(f64::MIN), period.until.unwrap_or(now));
        if !(since.is_finite() && until.is_finite()) {
            let hint = "give seconds since the Unix epoch";
            return Err(Fault::invalid("a bound of the period is not a number", hint));
        } else if since > until {
            let hint = "give a start that is in the past, and before the end";
            return Err(Fault::invalid("the period starts after it ends", hint));
        }
        Ok(Self { since, until: until.min(now), earliest: now, users: BTreeMap::new() })
    }

    /// A row that is partly inside the period counts in proportion.
    pub fn add(&mut self, row: &Row) {
        self.earliest = self.earliest.min(row.start);
        let inside = row.end.min(self.until) - row.start.max(self.since);
        if inside > 0.0 {
            self.users.entry(row.uid).or_default().add(row, inside / (row.end - row.start));
        }
    }

    /// The sums, without users' names.
    pub fn finish(self) -> pb::Usage {
        let line = |(uid, sum): (u32, Row)| pb::UserUsage {
            uid,
            name: None,
            gpu_gib_hours: sum.gpu / HOUR,
            idle_gpu_gib_hours: sum.idle_gpu / HOUR,
            cpu_gib_hours: sum.cpu / HOUR,
        };
        let mut users: Vec<_> = self.users.into_iter().map(line).collect();
        users.sort_by(|a, b| {
            let on_cpu = b.cpu_gib_hours.total_cmp(&a.cpu_gib_hours);
            b.gpu_gib_hours.total_cmp(&a.gpu_gib_hours).then(on_cpu)
        });
        pb::Usage { since: self.since.max(self.earliest).min(self.until), until: self.until, users }
    }
}
