//! `--server all top`: every server's GPUs and jobs on one screen.

use std::process::ExitCode;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use gpuyard_api::view::TopSnapshot;
use gpuyard_core::metrics;
use gpuyard_core::text::count;
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::{KeyCode, KeyModifiers};
use ratatui::layout::Rect;
use signal_hook::consts::{SIGCONT, SIGTSTP};

use super::canvas::{BUSY, FAINT, FAULT, HEADING, PLAIN, Pen, WARNING, take_bottom};
use super::rows::{self, Order, Row};
use super::state::step;
use super::{Event, REDRAW_AFTER, gpus, open, spawn};
use crate::cli::figures::{self, amount, size};
use crate::cli::servers::feed;
use crate::cli::servers::ssh::Server;

const UNKNOWN_AFTER: Duration = Duration::from_secs(5);
const BAR: u16 = 12;

struct Known {
    name: String,
    latest: Result<TopSnapshot, String>,
    heard: Instant,
}

type Line<'a> = Box<dyn Fn(&mut Pen) + 'a>;

pub fn show(servers: &[Arc<Server>]) -> anyhow::Result<ExitCode> {
    super::require_terminal()?;
    let (events, inbox) = mpsc::channel();
    let mut screen = open(&events)?;
    let mut lab = Vec::new();
    for (position, server) in servers.iter().cloned().enumerate() {
        lab.push(Known {
            name: server.label(),
            latest: Err("it has not answered yet".to_owned()),
            heard: Instant::now(),
        });
        spawn(&events, move |events| {
            feed::follow(&server, |feed| {
                events.send(Event::Server(position, feed.map(|feed| Box::new(feed.top)))).is_ok()
            })
        })?;
    }
    let mut first_line = 0_usize;
    loop {
        screen.draw(|frame| draw(frame.area(), frame.buffer_mut(), &lab, &mut first_line))?;
        for event in inbox.recv_timeout(REDRAW_AFTER).into_iter().chain(inbox.try_iter()) {
            match event {
                Event::Key(key) => match (key.code, key.modifiers.contains(KeyModifiers::CONTROL)) {
                    (KeyCode::Char('q'), _) | (KeyCode::Char('c'), true) => return Ok(ExitCode::SUCCESS),
                    (KeyCode::Char('z'), true) => screen.suspend()?,
                    (code, _) => first_line = first_line.saturating_add_signed(step(code).unwrap_or(0)),
                },
                Event::Signal(SIGTSTP) => screen.suspend()?,
                Event::Signal(SIGCONT) => screen.resume()?,
                Event::Signal(signal) => return Ok(ExitCode::from(128 + signal as u8)),
                Event::Server(position, latest) => {
                    lab[position].latest = latest.map(|top| *top);
                    lab[position].heard = Instant::now();
                }
                Event::TopSnapshot(_) | Event::Message(_) | Event::Resized => {}
            }
        }
    }
}

impl Known {
    fn current(&self) -> Result<&TopSnapshot, &str> {
        let top = self.latest.as_ref().map_err(String::as_str)?;
        if self.heard.elapsed() < UNKNOWN_AFTER { Ok(top) } else { Err("it has stopped answering") }
    }
}

fn draw(mut area: Rect, buffer: &mut Buffer, lab: &[Known], first_line: &mut usize) {
    let mut footer = Pen::new(buffer, take_bottom(&mut area, 1), 0);
    footer
        .put("↑↓", HEADING)
        .put(" scroll  ", FAINT)
        .put("q", HEADING)
        .put(" quit  `gpuyard --server NAME top` has more", FAINT);
    let mut lines: Vec<Line> = lab.iter().flat_map(server_lines).collect();
    let id_width = lab.iter().map(|known| known.name.len().min(24)).max().unwrap_or(0) as u16 + 8;
    lines.push(Box::new(|_| ()));
    lines.push(Box::new(move |pen| {
        pen.left("JOB", id_width, HEADING)
            .left("USER", 9, HEADING)
            .left("NAME", 14, HEADING)
            .left("GPU", 7, HEADING);
        pen.right(Some("MEM"), 6, HEADING)
            .right(Some("BUSY"), 4, HEADING)
            .right(Some("TIME"), 8, HEADING)
            .put("NOTE", HEADING);
    }));
    let mut jobs = Vec::new();
    for known in lab {
        let rows = known.current().map(|top| rows::list(top, "", Order::Id, false)).unwrap_or_default();
        jobs.extend(rows.into_iter().map(|row| (known, row)));
    }
    jobs.sort_by_key(|(_, row)| row.is_queued());
    lines.extend(
        jobs.into_iter()
            .map(|(known, row)| -> Line { Box::new(move |pen| job_line(pen, &known.name, &row, id_width)) }),
    );
    *first_line = (*first_line).min(lines.len().saturating_sub(area.height.into()));
    for (row, line) in lines.iter().skip(*first_line).enumerate().take(area.height.into()) {
        line(&mut Pen::new(buffer, area, row));
    }
}

fn server_lines(known: &Known) -> Vec<Line<'_>> {
    let mut lines: Vec<Line> = vec![Box::new(|pen| {
        pen.put(&known.name, HEADING).skip(2);
        match known.current() {
            Ok(top) => pen.put(&format!("{} waiting", count(top.queued_jobs, "job")), FAINT),
            Err(problem) => pen.put(&format!("unknown: {problem}"), FAULT),
        };
    })];
    let Some(snapshot) = known.current().ok().and_then(|top| top.snapshot.as_ref()) else { return lines };
    for gpu in metrics::devices(&snapshot.metrics.gpus) {
        lines.push(Box::new(move |pen| {
            let model = figures::model(gpu.name.as_deref().unwrap_or("unknown"), gpu.mig_slot.is_some());
            pen.right(Some(figures::label(gpu).to_string()), 4, PLAIN).left(model, 16, PLAIN);
            pen.right(amount(gpu.utilization_percent, "%"), 4, BUSY);
            gpus::bar(pen, gpu, BAR);
            pen.right(figures::in_use(gpu), 11, PLAIN);
            match figures::trouble(gpu) {
                Some((text, true)) => pen.put(&text, FAULT),
                _ => {
                    pen.put(&gpus::holders(Some(snapshot), gpu), if gpu.held_idle { WARNING } else { PLAIN })
                }
            };
        }));
    }
    lines
}

fn job_line(pen: &mut Pen, server: &str, row: &Row, id_width: u16) {
    let (note, is_warning) = match row.job {
        Some(job) if row.is_queued() => (job.reason.clone().unwrap_or_default(), false),
        Some(_) => row.note(),
        // Its command would be looked up among this machine's processes.
        None => ("outside the queue".to_owned(), false),
    };
    let style = if row.is_queued() { FAINT } else { PLAIN };
    pen.left(&format!("{server}:{}", row.id()), id_width, style)
        .left(row.user().unwrap_or("-"), 9, style)
        .left(row.name().unwrap_or("-"), 14, style)
        .left(&row.places().unwrap_or(if row.is_queued() { "queued" } else { "-" }.to_owned()), 7, style)
        .right(row.usage.and_then(|usage| usage.gpu_memory_bytes).map(size), 6, style)
        .right(amount(row.usage.and_then(|usage| usage.gpu_utilization_percent), "%"), 4, style)
        .right(row.age().map(|age| age.to_string()), 8, style)
        .put(&note, if is_warning { WARNING } else { style });
}
