//! The commands on work that goes on without its client: `wait` and `cancel`.

use std::io::{self, Write};
use std::process::ExitCode;

use gpud_client::{Fault, Target, v1 as pb};
use indicatif::{ProgressBar, ProgressStyle};

use crate::context::admission::note;
use crate::context::work::{Wait, connect, report_end};
use crate::output::progress::Display;
use crate::output::render::{self, say};

#[derive(clap::Args)]
pub struct Options {
    /// The learner's name or id
    #[arg(value_name = "NAME")]
    learner: String,
    /// Print the result as JSON, and any other output to standard error
    #[arg(long)]
    json: bool,
}

pub async fn wait(target: &Target, Options { learner, json }: Options) -> Result<ExitCode, Fault> {
    let mut wait = Wait::begin(target, pb::WaitWorkRequest { learner, output_from: 0 }).await?;
    let mut screen = Screen::new(json);
    let mut learner = pb::Learner::default();
    loop {
        let update = wait.next().await?;
        if let Some(now) = update.learner {
            if let Some(wait) = now.wait.as_ref().filter(|_| learner.wait.is_none()) {
                note(format!("it is parked, and waits for room to come back: {}", wait.reason));
            }
            learner = now;
        }
        update.output.iter().for_each(|output| screen.print(output));
        update.work.iter().for_each(|work| screen.show(work));
        if let Some(result) = update.result {
            drop(screen);
            return report(result, &learner, json);
        }
    }
}

fn report(result: pb::WorkResult, learner: &pb::Learner, json: bool) -> Result<ExitCode, Fault> {
    if json {
        say(render::json(&result));
    }
    let pb::WorkResult { title, cancelled, error, value, training, end, .. } = result;
    if end.is_some() {
        return Ok(report_end(learner));
    }
    if cancelled {
        let steps = training.map(|last| format!(" after step {}", last.steps_done));
        let message = format!("{title} was cancelled{}", steps.unwrap_or_default());
        return Err(Fault::precondition(message, "the learner keeps what it had done by then"));
    }
    if let Some(traceback) = error {
        return Err(Fault::precondition(format!("{title} has raised:\n{traceback}"), ""));
    }
    if !json {
        value.iter().flat_map(|value| value.lines()).map(render::plain).for_each(say);
        training.iter().for_each(|last| render::check_written(Display::new(false).show(last)));
    }
    Ok(ExitCode::SUCCESS)
}

/// The work's output, and below it on a terminal a line with its progress.
struct Screen {
    status: ProgressBar,
    is_all_to_stderr: bool,
    /// Whether the output has stopped within a line, as it does when it draws a bar of its own.
    is_within_a_line: bool,
}

impl Screen {
    fn new(is_all_to_stderr: bool) -> Self {
        let style = ProgressStyle::with_template("{wide_msg}").expect("the template is valid");
        let status = ProgressBar::no_length().with_style(style);
        Self { status, is_all_to_stderr, is_within_a_line: false }
    }

    fn print(&mut self, pb::Output { data, stderr, after_gap }: &pb::Output) {
        self.clear();
        if *after_gap {
            let _ = writeln!(io::stderr(), "[gpud: some output is no longer kept]");
        }
        let is_error = *stderr || self.is_all_to_stderr;
        let out: &mut dyn Write = if is_error { &mut io::stderr() } else { &mut io::stdout() };
        if let Err(error) = out.write_all(data).and_then(|()| out.flush()) {
            // An exit status of 0 would say that the work has succeeded.
            note(format!("no longer waiting, since the output cannot be written: {error}"));
            std::process::exit(1);
        }
        self.is_within_a_line = !data.ends_with(b"\n");
    }

    fn show(&self, work: &pb::Work) {
        if work.progress.is_some() && !self.is_within_a_line {
            self.status.set_message(render::work(work));
        }
    }

    fn clear(&mut self) {
        if !self.status.message().is_empty() {
            let style = self.status.style();
            self.status.finish_and_clear();
            self.status = ProgressBar::no_length().with_style(style);
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.clear();
    }
}

pub async fn cancel(
    target: &Target,
    Options { learner, json }: Options,
) -> Result<ExitCode, Fault> {
    let learner = connect(target, &learner).await?.cancel_work(&learner).await?;
    let title = render::title(&learner);
    say(match learner.work.as_ref().filter(|work| work.submitted) {
        _ if json => render::json(&learner),
        Some(work) => format!("{title}: cancelled {}", render::work(work)),
        None => format!("{title}: no submitted work was running"),
    });
    Ok(ExitCode::SUCCESS)
}
