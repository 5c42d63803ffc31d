//! The rows of a report. Each is printed as it is added, so an interrupted report is still of use.

use std::process::ExitCode;

use gpud_client::Fault;
use serde::{Deserialize, Serialize};

use super::privacy::{Mask, without_users_text};
use crate::output::render::{self, plain, say};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Failed,
    /// It was not tried, or the driver withholds the figures that would decide it.
    Unchecked,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub topic: String,
    /// `None` for a fact.
    pub verdict: Option<Verdict>,
    pub text: String,
}

pub struct Sheet {
    rows: Vec<Row>,
    mask: Mask,
    json: bool,
}

impl Sheet {
    pub fn new(json: bool) -> Self {
        Self { rows: Vec::new(), mask: Mask::of_this_user(), json }
    }

    pub fn add(&mut self, Row { topic, verdict, text }: Row) {
        let text = self.mask.apply(&text);
        if !self.json {
            let word = verdict.map_or("", |verdict| match verdict {
                Verdict::Ok => "ok: ",
                Verdict::Failed => "FAILED: ",
                Verdict::Unchecked => "unchecked: ",
            });
            let lines: Vec<_> = text.lines().map(plain).collect();
            say(format!("{topic:8}{word}{}", lines.join("\n        ")));
        }
        self.rows.push(Row { topic, verdict, text });
    }

    pub fn fact(&mut self, topic: &str, text: impl Into<String>) {
        self.add(Row { topic: topic.into(), verdict: None, text: text.into() });
    }

    pub fn check(&mut self, topic: &str, verdict: Verdict, text: impl Into<String>) {
        self.add(Row { topic: topic.into(), verdict: Some(verdict), text: text.into() });
    }

    pub fn fault(&mut self, topic: &str, fault: &Fault) {
        let parts = [&fault.message, &fault.hint].map(|part| without_users_text(part));
        self.check(topic, Verdict::Failed, parts.join("\n").trim_end());
    }

    /// Sums up the verdicts. Only a failure makes the command fail.
    pub fn finish(self) -> ExitCode {
        let with = |verdict| {
            let rows = self.rows.iter().filter(|row| row.verdict == Some(verdict));
            let mut topics: Vec<_> = rows.map(|row| row.topic.as_str()).collect();
            topics.dedup();
            topics.join(", ")
        };
        let [ok, failed, unchecked] = [Verdict::Ok, Verdict::Failed, Verdict::Unchecked].map(with);
        let parts = [("FAILED", &failed), ("unchecked", &unchecked), ("ok", &ok)];
        let parts = parts.iter().filter(|(_, topics)| !topics.is_empty());
        let parts: Vec<_> = parts.map(|(word, topics)| format!("{word}: {topics}")).collect();
        say(match self.json {
            true => render::json(&serde_json::json!({"ok": failed.is_empty(), "rows": self.rows})),
            false => format!("\n{}", parts.join("; ")),
        });
        ExitCode::from(u8::from(!failed.is_empty()))
    }
}
