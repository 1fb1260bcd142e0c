//! What `top` knows, and what each key does to that.

use gpuyard_agent::formats::history;
use gpuyard_agent::formats::home::Home;
use gpuyard_api::view::TopSnapshot;
use gpuyard_core::job::JobId;
use gpuyard_core::metrics::history::{Point, resample};
use gpuyard_core::units::Millis;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::rows::{self, Key, Order, Row};

const WINDOWS: [u64; 6] = [120, 900, 3600, 6 * 3600, 86_400, 7 * 86_400];
const MOST_POINTS: usize = 4096;
const LONGEST_FILTER: usize = 100;
const PAGE: isize = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Jobs,
    Gpus,
    Filtering,
    Confirming(JobId),
    Details,
    /// With its owner under the service.
    Log(JobId, Option<u32>),
    Help,
}

/// What a key asks of the world outside.
pub enum Demand {
    Quit,
    Suspend,
    Repaint,
    Cancel(JobId),
}

pub struct State {
    pub home: Home,
    pub look: TopSnapshot,
    pub mode: Mode,
    pub filter: String,
    pub order: Order,
    pub reversed: bool,
    /// It stays with its job as rows move. Once that has gone, the next key or update takes what is in its place.
    selected: Option<Key>,
    position: usize,
    pub gpu: usize,
    /// Lines from the top of a page, or from the end of a log.
    pub offset: usize,
    /// The first line in view of the jobs, the queue and the GPUs.
    pub firsts: [usize; 3],
    pub message: Option<String>,
    zoom: usize,
    past: Vec<Point>,
}

impl State {
    pub fn new(home: Home, look: TopSnapshot) -> Self {
        let mut state = Self {
            home,
            look,
            mode: Mode::Jobs,
            filter: String::new(),
            order: Order::Id,
            reversed: false,
            selected: None,
            position: 0,
            gpu: 0,
            offset: 0,
            firsts: [0; 3],
            message: None,
            zoom: 0,
            past: Vec::new(),
        };
        state.load_past();
        state.move_selection(0);
        state
    }

    pub fn window(&self) -> Millis {
        Millis::seconds(WINDOWS[self.zoom])
    }

    /// What was seen here is kept where the daemon keeps no history.
    fn load_past(&mut self) {
        let stored = history::read(&self.home.history(), gpuyard_agent::now() - self.window());
        if !stored.is_empty() {
            self.past = stored;
        }
    }

    pub fn latest(&self, value: impl Fn(&Point) -> Option<f32>) -> Option<f32> {
        self.past.last().and_then(value)
    }

    /// `count` values that span the window and end with the latest sample.
    pub fn graph(&self, count: usize, value: impl Fn(&Point) -> Option<f32>) -> Vec<Option<f32>> {
        let end = self.past.last().map_or(Millis::ZERO, Point::end);
        resample(&self.past, end - self.window(), end, count, value)
    }

    pub fn update(&mut self, look: TopSnapshot) {
        let last = self.past.last().map_or(Millis::ZERO, Point::end);
        if let Some(metrics) = look.snapshot.as_ref().map(|snapshot| &snapshot.metrics)
            && metrics.system.timestamp_ms > last.0
        {
            self.past.push(Point::of(
                metrics,
                (Millis(metrics.system.timestamp_ms) - last).min(Millis::seconds(2)),
            ));
        }
        let horizon = last - self.window().max(Millis::seconds(WINDOWS[1]));
        self.past.drain(..self.past.partition_point(|point| point.end() < horizon));
        if self.past.len() > MOST_POINTS {
            self.past.drain(..MOST_POINTS / 2);
            self.load_past();
        }
        self.look = look;
        if self.mode == Mode::Jobs {
            self.move_selection(0);
        }
    }

    pub fn rows(&self) -> Vec<Row<'_>> {
        rows::list(&self.look, &self.filter, self.order, self.reversed)
    }

    pub fn selection(&self, rows: &[Row]) -> Option<usize> {
        rows.iter().position(|row| Some(&row.key) == self.selected.as_ref())
    }

    fn move_selection(&mut self, by: isize) {
        let rows = self.rows();
        let position = self
            .selection(&rows)
            .unwrap_or(self.position)
            .saturating_add_signed(by)
            .min(rows.len().saturating_sub(1));
        self.selected = rows.get(position).map(|row| row.key.clone());
        self.position = position;
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<Demand> {
        self.message = None;
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return match key.code {
                KeyCode::Char('c' | '\\' | '4') => Some(Demand::Quit),
                KeyCode::Char('z') => Some(Demand::Suspend),
                KeyCode::Char('l') => Some(Demand::Repaint),
                _ => None,
            };
        }
        match (self.mode, key.code) {
            (Mode::Filtering, code) => self.edit_filter(code),
            (Mode::Confirming(job), code) => {
                self.mode = Mode::Jobs;
                let agrees = matches!(code, KeyCode::Char('y' | 'Y'));
                self.message = Some(if agrees {
                    format!("cancelling job {job}…")
                } else {
                    format!("job {job} is left alone")
                });
                return agrees.then_some(Demand::Cancel(job));
            }
            (_, code) if let Some(by) = step(code) => self.navigate(by),
            (Mode::Jobs | Mode::Gpus, KeyCode::Char('q')) => return Some(Demand::Quit),
            (Mode::Jobs | Mode::Gpus, KeyCode::Char('+' | '=')) => self.set_zoom(self.zoom + 1),
            (Mode::Jobs | Mode::Gpus, KeyCode::Char('-')) => self.set_zoom(self.zoom.saturating_sub(1)),
            (Mode::Jobs | Mode::Gpus, KeyCode::Char('?' | 'h') | KeyCode::F(1)) => self.open(Mode::Help),
            (Mode::Jobs, code) => self.act(code),
            (
                _,
                KeyCode::Esc | KeyCode::Enter | KeyCode::Tab | KeyCode::Char('q' | 'g' | 'l' | '?' | 'h'),
            ) => self.open(Mode::Jobs),
            _ => {}
        }
        None
    }

    fn open(&mut self, mode: Mode) {
        self.mode = mode;
        self.offset = 0;
    }

    fn set_zoom(&mut self, zoom: usize) {
        self.zoom = zoom.min(WINDOWS.len() - 1);
        self.load_past();
    }

    /// Drawing trims whatever goes past an end.
    fn navigate(&mut self, by: isize) {
        match self.mode {
            Mode::Jobs => self.move_selection(by),
            Mode::Gpus => self.gpu = self.gpu.saturating_add_signed(by),
            Mode::Log(..) => self.offset = self.offset.saturating_add_signed(-by),
            _ => self.offset = self.offset.saturating_add_signed(by),
        }
    }

    fn edit_filter(&mut self, code: KeyCode) {
        match code {
            KeyCode::Char(character) if self.filter.len() < LONGEST_FILTER => self.filter.push(character),
            KeyCode::Backspace => _ = self.filter.pop(),
            KeyCode::Enter => self.mode = Mode::Jobs,
            KeyCode::Esc => {
                self.mode = Mode::Jobs;
                self.filter = String::new();
            }
            _ => {}
        }
        self.move_selection(0);
    }

    fn act(&mut self, code: KeyCode) {
        let own = self.look.jobs.iter().find(|job| self.selected == Some(Key::Own(job.id)));
        match (code, own.map(|job| (job.id, job.foreground))) {
            (KeyCode::Tab | KeyCode::Char('g'), _) => self.open(Mode::Gpus),
            (KeyCode::Char('/' | 'f'), _) => self.open(Mode::Filtering),
            (KeyCode::Esc, _) => self.edit_filter(code),
            (KeyCode::Char('s'), _) => self.order = self.order.next(),
            (KeyCode::Char('r'), _) => self.reversed = !self.reversed,
            (KeyCode::Enter, _) if self.selected.is_some() => self.open(Mode::Details),
            (KeyCode::Char('l'), Some((job, _))) if own.is_some_and(|job| job.redacted) => {
                self.message = Some(format!("job {job} isn't yours, so its log isn't either"))
            }
            (KeyCode::Char('l'), Some((job, false))) => {
                self.open(Mode::Log(job, own.and_then(|job| job.uid)))
            }
            (KeyCode::Char('l'), Some((job, true))) => {
                self.message = Some(format!(
                    "job {job} was started with `gpuyard run`, so its output goes to that terminal"
                ));
            }
            (KeyCode::Char('c' | 'x') | KeyCode::Delete, Some((job, _))) => self.open(Mode::Confirming(job)),
            (KeyCode::Char('c' | 'x' | 'l') | KeyCode::Delete, None) => {
                self.message = Some("that works only on jobs in your own queue".to_owned())
            }
            _ => {}
        }
    }
}

pub fn step(code: KeyCode) -> Option<isize> {
    Some(match code {
        KeyCode::Up | KeyCode::Char('k') => -1,
        KeyCode::Down | KeyCode::Char('j') => 1,
        KeyCode::PageUp => -PAGE,
        KeyCode::PageDown | KeyCode::Char(' ') => PAGE,
        KeyCode::Home => -isize::MAX,
        KeyCode::End => isize::MAX,
        _ => return None,
    })
}
