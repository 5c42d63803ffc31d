//! Draws `gpud top`.

use gpud_client::v1 as pb;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length, Max};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style};
use ratatui::text::Line;
use ratatui::widgets::{Block, Gauge, RenderDirection, Row, Sparkline, Table, TableState};

use super::Screen;
use crate::output::render::{self, bytes, plain};

const KEYS: &str = "up/down: choose   d: destroy   q: quit";

pub fn share(device: &pb::Device) -> Option<f64> {
    let (used, total) = device.used_bytes.zip(device.total_bytes.filter(|&total| total > 0))?;
    Some((used as f64 / total as f64).min(1.0))
}

fn coloured(colour: Color) -> Style {
    let is_wanted = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    if is_wanted { Style::new().fg(colour) } else { Style::new() }
}

pub fn draw(frame: &mut Frame, screen: &Screen) {
    let status = &screen.status;
    let unmanaged_rows = render::unmanaged_rows(status);
    let warnings = screen.trouble.iter().map(|why| format!("out of date: {why}"));
    let warnings: Vec<_> = warnings
        .chain(render::warnings(status))
        .chain(render::notes(status).into_iter().take(5))
        .collect();
    let running = status.learners.iter().filter_map(|learner| {
        let name = learner.name.clone().unwrap_or(learner.id.clone());
        Some([name, render::work(learner.work.as_ref()?)])
    });
    let running: Vec<_> = running.collect();
    let height = |rows: usize| Max(if rows == 0 { 0 } else { rows.min(8) as u16 + 3 });
    let [devices, learners, work, unmanaged, notes, footer] = Layout::vertical([
        Length(status.devices.len() as u16 + 2),
        Fill(1),
        height(running.len()),
        height(unmanaged_rows.len()),
        Length(warnings.len() as u16),
        Length(1),
    ])
    .areas(frame.area());

    draw_devices(frame, devices, screen);
    draw_learners(frame, learners, screen);
    let title = format!(" Running: {} ", running.len());
    frame.render_widget(table(title, ["NAME", "WORK"], running), work);
    let title = format!(" Processes that gpud did not start: {} ", unmanaged_rows.len());
    frame.render_widget(table(title, render::UNMANAGED_COLUMNS, unmanaged_rows), unmanaged);
    for (warning, area) in warnings.iter().zip(notes.rows()) {
        frame.render_widget(Line::styled(plain(warning), coloured(Color::Yellow)), area);
    }
    let line = match &screen.to_destroy {
        Some(learner) => {
            let question =
                format!("Destroy {}? Its weights will be lost. [y/N]", render::title(learner));
            Line::styled(question, coloured(Color::Red).bold())
        }
        None if screen.notice.is_empty() => Line::from(KEYS),
        None => Line::from(format!("{}   q: quit", plain(&screen.notice))),
    };
    frame.render_widget(line, footer);
}

fn draw_devices(frame: &mut Frame, area: Rect, screen: &Screen) {
    let block = Block::bordered().title(" Devices: memory now, and each second before ");
    for (device, row) in screen.status.devices.iter().zip(block.inner(area).rows()) {
        let [name, bar, history] =
            Layout::horizontal([Fill(2), Fill(3), Fill(2)]).spacing(1).areas(row);
        let share = share(device).unwrap_or(0.0);
        let style = coloured(match share {
            ..0.6 => Color::Green,
            ..0.9 => Color::Yellow,
            _ => Color::Red,
        });
        frame
            .render_widget(Line::from(plain(&format!("{:6} {}", device.name, device.model))), name);
        let label = format!("{} / {}", bytes(device.used_bytes), bytes(device.total_bytes));
        frame.render_widget(Gauge::default().ratio(share).label(label).gauge_style(style), bar);
        // The lowest of a cell's eight levels is blank, which would hide a device in light use.
        let past = screen.history.get(&device.id).into_iter().flatten();
        let past = past
            .map(|percent| percent.map(|percent| if percent > 0 { percent.max(13) } else { 0 }));
        let line = Sparkline::default().data(past).max(100).direction(RenderDirection::RightToLeft);
        frame.render_widget(line.style(style), history);
    }
    frame.render_widget(block, area);
}

fn draw_learners(frame: &mut Frame, area: Rect, screen: &Screen) {
    let status = &screen.status;
    let row = |learner: &pb::Learner| {
        let [_, name, state, device, memory, pid, user, session] =
            render::learner_row(status, learner);
        [
            name,
            state,
            learner.idle_seconds.map_or("-".into(), render::brief_time),
            device,
            memory,
            pid,
            user,
            session,
        ]
    };
    let held = bytes(Some(status.handles.iter().map(|handle| handle.nbytes).sum()));
    let title =
        format!(" Learners: {}; handles: {}, {held} ", status.learners.len(), status.handles.len());
    let header = ["NAME", "STATE", "IDLE", "DEVICE", "MEMORY", "PID", "USER", "SESSION"];
    let table = table(title, header, status.learners.iter().map(row).collect());
    let mut state = TableState::default().with_selected(screen.row());
    let table = table.row_highlight_style(Style::new().reversed()).highlight_symbol("> ");
    frame.render_stateful_widget(table, area, &mut state);
}

fn table<const N: usize>(
    title: String,
    header: [&'static str; N],
    rows: Vec<[String; N]>,
) -> Table<'static> {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| plain(&cell))).collect();
    let width = |column: usize| {
        let widest = rows.iter().map(|row| Line::from(row[column].as_str()).width()).max();
        match widest.unwrap_or(0).max(header[column].len()) as u16 {
            _ if column == N - 1 => Fill(1),
            widest => Length(widest.min(24)),
        }
    };
    let widths: [_; N] = std::array::from_fn(width);
    Table::new(rows.into_iter().map(Row::new), widths)
        .header(Row::new(header).style(Style::new().bold()))
        .column_spacing(2)
        .block(Block::bordered().title(title))
}
