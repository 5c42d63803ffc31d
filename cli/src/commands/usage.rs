//! `gpud usage`: shows the memory that each user has held over a period.

use std::process::ExitCode;

use gpud_client::{Client, Fault, Target, units, v1 as pb};
use jiff::{Timestamp, Zoned, civil, tz::TimeZone};

use crate::output::render::{self, say};

#[derive(clap::Args)]
pub struct Options {
    /// The start: a local time such as 2026-03-01 or "2026-03-01 14:00", today, or an age such as 7d
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    since: Option<String>,
    /// The end, written likewise; a date alone is the start of that day [default: now]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    until: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(target: &Target, options: Options) -> Result<ExitCode, Fault> {
    let now = Zoned::now();
    let read = |text: Option<String>| text.map(|text| seconds(&text, &now)).transpose();
    let period = pb::UsageRequest { since: read(options.since)?, until: read(options.until)? };
    let usage = Client::connect(target).await?.usage(period).await?;
    say(if options.json { render::json(&usage) } else { table(&usage, period, now.time_zone()) });
    Ok(ExitCode::SUCCESS)
}

/// Parses a date or an age, to seconds since the Unix epoch.
fn seconds(text: &str, now: &Zoned) -> Result<f64, Fault> {
    let refuse = |why: &dyn std::fmt::Display| {
        let hint =
            "write it as 2026-03-01, \"2026-03-01 14:00\", today, yesterday, or an age such as 7d";
        Fault::invalid(format!("{text:?} is not a time: {why}"), hint)
    };
    let instant = |time: Zoned| time.timestamp();
    let time = match text.trim().to_lowercase().as_str() {
        "now" => Ok(now.timestamp()),
        "today" => now.start_of_day().map(instant),
        "yesterday" => now.yesterday().and_then(|day| day.start_of_day()).map(instant),
        other if other.contains('/') => {
            return Err(refuse(&"with slashes, the day and the month could be either way round"));
        }
        date if date.chars().skip(1).any(|c| c == '-') => date.parse().or_else(|_| {
            date.parse::<civil::DateTime>()?.to_zoned(now.time_zone().clone()).map(instant)
        }),
        age => {
            let age = units::parse_duration(age.trim_start_matches('-').trim_end_matches("ago"));
            now.timestamp().checked_sub(age.map_err(|fault| refuse(&fault))?)
        }
    };
    Ok(time.map_err(|error| refuse(&error))?.as_duration().as_secs_f64())
}

fn table(usage: &pb::Usage, asked: pb::UsageRequest, zone: &TimeZone) -> String {
    if usage.users.is_empty() {
        let when = if asked.since.or(asked.until).is_some() { "in that period" } else { "yet" };
        return format!("no usage has been recorded {when}");
    }
    let time = |seconds: f64| {
        let time = Timestamp::from_second(seconds as i64).unwrap_or_default();
        time.to_zoned(zone.clone()).strftime("%F %R %Z").to_string()
    };
    let mut rows: Vec<_> = (usage.users.iter())
        .map(|user| {
            let hours = [user.gpu_gib_hours, user.idle_gpu_gib_hours, user.cpu_gib_hours];
            (user.name.clone().unwrap_or(user.uid.to_string()), hours)
        })
        .collect();
    if rows.len() > 1 {
        let sums = [0, 1, 2].map(|column| rows.iter().map(|(_, hours)| hours[column]).sum());
        rows.push(("(total)".into(), sums));
    }
    let figure = |hours: f64| match hours > 0.0 && hours < 0.01 {
        true => "<0.01".into(),
        false => format!("{hours:.2}"),
    };
    let rows = rows.into_iter().map(|(user, hours)| {
        let [gpu, idle, cpu] = hours.map(figure);
        [user, gpu, idle, cpu]
    });
    let table = render::table(["USER", "GPU", "OF WHICH IDLE", "CPU"], rows);
    format!("GiB-hours from {} to {}\n\n{table}", time(usage.since), time(usage.until))
}
