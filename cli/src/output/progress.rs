//! Shows training: a progress bar on a terminal, a line for each epoch, and the result.

use std::io::{self, Write};

use gpud_client::v1 as pb;
use indicatif::{ProgressBar, ProgressStyle};

use crate::output::render::plain;

pub struct Display {
    json: bool,
    /// It draws only on a terminal, and only once the first step is reported.
    bar: Option<ProgressBar>,
}

impl Display {
    pub fn new(json: bool) -> Self {
        Self { json, bar: None }
    }

    pub fn show(&mut self, progress: &pb::Progress) -> io::Result<()> {
        if self.json {
            return writeln!(io::stdout(), "{}", serde_json::to_string(progress)?);
        }
        let bar = self.bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template(match progress.steps_total {
                0 => "{spinner} step {pos}, {msg}",
                _ => "{wide_bar} {pos}/{len} {msg}, {eta} left",
            });
            ProgressBar::new(progress.steps_total).with_style(style.expect("the template is valid"))
        });
        let (epoch, speed) = (progress.epoch, progress.examples_per_second);
        bar.set_length(progress.steps_total);
        bar.set_position(progress.steps_done);
        bar.set_message(format!(
            "epoch {epoch}, loss {}, {speed:.0} examples/s",
            number(progress.loss)
        ));
        if progress.epoch_loss.is_some() {
            // Training goes on even if no one reads this.
            let _ = bar.suspend(|| writeln!(io::stderr(), "epoch {epoch}: {}", losses(progress)));
        }
        if progress.steps_done == progress.steps_total {
            bar.finish_and_clear();
            let pb::Progress { step, steps_done, seconds, .. } = progress;
            let plural = if *steps_done == 1 { "" } else { "s" };
            writeln!(
                io::stdout(),
                "trained {steps_done} step{plural} in {seconds:.1} s, to step {step}: {}",
                losses(progress)
            )?;
        }
        Ok(())
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}

fn losses(progress: &pb::Progress) -> String {
    let validation =
        progress.validation.iter().map(|valid| format!("; validation {}", metrics(valid)));
    let loss = number(progress.epoch_loss.unwrap_or(progress.loss));
    let best = if progress.wrote_best { ", the best so far" } else { "" };
    format!("loss {loss}{}{best}", validation.collect::<String>())
}

pub fn metrics(metrics: &pb::Metrics) -> String {
    let accuracy = metrics.accuracy.map(|share| format!(", accuracy {:.2}%", share * 100.0));
    let own =
        metrics.metrics.iter().map(|(name, value)| format!(", {} {}", plain(name), number(*value)));
    format!("loss {}{}", number(metrics.loss), accuracy.into_iter().chain(own).collect::<String>())
}

fn number(loss: f64) -> String {
    match loss == 0.0 || (1e-3..1e6).contains(&loss.abs()) {
        true => format!("{loss:.4}"),
        false => format!("{loss:.3e}"),
    }
}
