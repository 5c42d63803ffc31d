//! `gpud top`: reads keys and refreshes the status. `view` draws it.

mod view;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use gpud_client::{Client, Fault, Target, v1 as pb};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use tokio::sync::mpsc;

use crate::output::render;

const REFRESH: Duration = Duration::from_secs(1);
/// More than the widest terminal shows.
const HISTORY: usize = 512;

#[derive(Default)]
struct Screen {
    status: pb::Status,
    /// For each device, the percentage of its memory in use at each refresh, newest first.
    history: BTreeMap<String, VecDeque<Option<u64>>>,
    /// An id, so that the choice stays with its learner when others come and go.
    selected: Option<String>,
    /// The learner whose destroy waits for a yes.
    to_destroy: Option<pb::Learner>,
    /// Why the figures are out of date.
    trouble: Option<String>,
    notice: String,
}

enum Update {
    Input(io::Result<Event>),
    Status(Result<Box<pb::Status>, Fault>),
    Destroyed(String),
}

/// Puts the terminal back, however the command ends.
struct Restore;

impl Drop for Restore {
    fn drop(&mut self) {
        let _ = ratatui::try_restore();
    }
}

pub async fn run(target: &Target) -> Result<ExitCode, Fault> {
    if !io::stdout().is_terminal() {
        let hint = "in a script, use `gpud status --json`";
        return Err(Fault::precondition("`gpud top` needs a terminal", hint));
    }
    let mut screen = Screen::default();
    screen.update(Client::connect(target).await?.status().await?);
    let failed = |error| Fault::precondition(format!("cannot use the terminal: {error}"), "");
    let _restore = Restore;
    let mut terminal = ratatui::try_init().map_err(failed)?;
    let (sender, mut inbox) = mpsc::unbounded_channel();
    let keys = sender.clone();
    std::thread::spawn(move || while keys.send(Update::Input(event::read())).is_ok() {});
    tokio::spawn(refresh(target.clone(), sender.clone()));
    loop {
        terminal.draw(|frame| view::draw(frame, &screen)).map_err(failed)?;
        match inbox.recv().await {
            Some(Update::Status(Ok(status))) => screen.update(*status),
            Some(Update::Status(Err(fault))) => screen.trouble = Some(fault.message),
            Some(Update::Destroyed(notice)) => screen.notice = notice,
            Some(Update::Input(input)) => {
                let Event::Key(key) = input.map_err(failed)? else { continue };
                let is_interrupt =
                    key.modifiers == KeyModifiers::CONTROL && key.code == KeyCode::Char('c');
                match (screen.to_destroy.take(), key.code) {
                    _ if is_interrupt => break,
                    (Some(learner), KeyCode::Char('y' | 'Y')) => {
                        screen.notice = format!("destroying {}", render::title(&learner));
                        tokio::spawn(destroy(target.clone(), learner.id, sender.clone()));
                    }
                    (Some(_), _) => screen.notice = "nothing was destroyed".into(),
                    (None, KeyCode::Char('q') | KeyCode::Esc) => break,
                    (None, _) => screen.press(key),
                }
            }
            None => break,
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Connects anew each time, so that it follows a restarted daemon and never starts a stopped one.
async fn connect(target: &Target) -> Result<Client, Fault> {
    Client::connect_if_running(target)
        .await?
        .ok_or_else(|| Fault::unavailable("no daemon is running"))
}

async fn refresh(target: Target, updates: mpsc::UnboundedSender<Update>) {
    while !updates.is_closed() {
        tokio::time::sleep(REFRESH).await;
        let status = async { connect(&target).await?.status().await.map(Box::new) };
        let _ = updates.send(Update::Status(status.await));
    }
}

async fn destroy(target: Target, id: String, updates: mpsc::UnboundedSender<Update>) {
    let ended = async { connect(&target).await?.destroy_learner(&id).await }.await;
    let _ = updates
        .send(Update::Destroyed(ended.map_or_else(|fault| fault.message, |l| render::ended(&l))));
}

impl Screen {
    fn update(&mut self, status: pb::Status) {
        for device in &status.devices {
            let history = self.history.entry(device.id.clone()).or_default();
            history.push_front(view::share(device).map(|share| (share * 100.0).ceil() as u64));
            history.truncate(HISTORY);
        }
        (self.status, self.trouble) = (status, None);
        if self.row().is_none() {
            self.selected = self.status.learners.first().map(|learner| learner.id.clone());
        }
    }

    fn row(&self) -> Option<usize> {
        self.status.learners.iter().position(|learner| Some(&learner.id) == self.selected.as_ref())
    }

    fn press(&mut self, key: KeyEvent) {
        let Some(row) = self.row() else { return };
        let learners = &self.status.learners;
        let row = match key.code {
            KeyCode::Up | KeyCode::Char('k') => row.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => (row + 1).min(learners.len() - 1),
            KeyCode::Char('d') | KeyCode::Delete => {
                self.to_destroy = Some(learners[row].clone());
                row
            }
            _ => row,
        };
        self.selected = Some(learners[row].id.clone());
    }
}
