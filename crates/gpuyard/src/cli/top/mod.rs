//! The live view. The daemon takes the figures, so they have a past from the moment that this opens.
//!
//! Keys, signals and the daemon each have a thread, and the main one only draws: none of them can freeze it.

mod canvas;
mod gpus;
mod jobs;
pub mod lab;
mod pages;
mod rows;
mod screen;
mod state;
mod terminal;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::ensure;
use gpuyard_agent::client::Client;
use gpuyard_api::view::TopSnapshot;
use gpuyard_core::job::JobId;
use gpuyard_core::units::Millis;
use ratatui::crossterm::event::{self, KeyEvent};
use signal_hook::consts::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};

use self::state::{Demand, State};
use self::terminal::Screen;
pub use self::terminal::run_helper;
use super::output;

/// With no news for this long it draws anyway, to show that the figures are old.
const REDRAW_AFTER: Duration = Duration::from_secs(2);

const HELP: &str = "\
Examples:
  gpuyard top

Press ? in it for the keys.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Top {}

enum Event {
    Key(KeyEvent),
    Resized,
    Signal(i32),
    TopSnapshot(Box<TopSnapshot>),
    Message(String),
    /// From the server at this position.
    Server(usize, Result<Box<TopSnapshot>, String>),
}

/// Where the daemon's notices go, since a line on standard error would spoil the screen.
static NOTICE: Mutex<Option<String>> = Mutex::new(None);

fn client() -> gpuyard_agent::Result<Client> {
    Client::new(|notice| _ = NOTICE.lock().map(|mut last| *last = Some(notice.to_owned())))
}

impl Top {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        require_terminal()?;
        let mut daemon = client()?;
        let mut state = State::new(daemon.home.clone(), daemon.top_snapshot()?);
        let (events, inbox) = mpsc::channel();
        let mut screen = open(&events)?;
        spawn(&events, move |events| follow_daemon(daemon, events))?;
        loop {
            state.message = NOTICE.lock().ok().and_then(|mut notice| notice.take()).or(state.message.take());
            screen.draw(|frame| screen::draw(frame, &mut state))?;
            for event in inbox.recv_timeout(REDRAW_AFTER).into_iter().chain(inbox.try_iter()) {
                match event {
                    Event::Key(key) => match state.press(key) {
                        Some(Demand::Quit) => return Ok(ExitCode::SUCCESS),
                        Some(Demand::Suspend) => screen.suspend()?,
                        Some(Demand::Repaint) => screen.resume()?,
                        Some(Demand::Cancel(job)) => spawn(&events, move |events| cancel(job, events))?,
                        None => {}
                    },
                    Event::Signal(SIGTSTP) => screen.suspend()?,
                    Event::Signal(SIGCONT) => screen.resume()?,
                    Event::Signal(signal) => return Ok(ExitCode::from(128 + signal as u8)),
                    Event::TopSnapshot(look) => state.update(*look),
                    Event::Message(text) => state.message = Some(text),
                    Event::Server(..) | Event::Resized => {}
                }
            }
        }
    }
}

fn require_terminal() -> anyhow::Result<()> {
    ensure!(
        output::is_capable_terminal(std::io::stdout()) && std::io::stdin().is_terminal(),
        "`top` needs a terminal; `gpuyard metrics --watch` suits a pipe"
    );
    Ok(())
}

/// Takes the terminal, and passes on its keys and this process's signals.
fn open(events: &Sender<Event>) -> anyhow::Result<Screen> {
    let mut signals =
        signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGCONT])?;
    let screen = Screen::open()?;
    spawn(events, move |events| {
        for signal in signals.forever() {
            _ = events.send(Event::Signal(signal));
        }
    })?;
    spawn(events, follow_keys)?;
    Ok(screen)
}

fn spawn(events: &Sender<Event>, work: impl FnOnce(&Sender<Event>) + Send + 'static) -> std::io::Result<()> {
    let events = events.clone();
    std::thread::Builder::new().spawn(move || work(&events)).map(drop)
}

fn follow_keys(events: &Sender<Event>) {
    while let Ok(event) = event::read() {
        _ = events.send(if let event::Event::Key(key) = event { Event::Key(key) } else { Event::Resized });
    }
    _ = events.send(Event::Signal(SIGHUP));
}

/// It asks just after each sample is due, so that none is shown twice or missed.
fn follow_daemon(mut daemon: Client, events: &Sender<Event>) {
    let (mut pause, mut misses) = (Millis(50), 0);
    loop {
        std::thread::sleep(pause.as_duration());
        let look = daemon.top_snapshot();
        let taken =
            look.as_ref().ok().and_then(|look| Some(look.snapshot.as_ref()?.metrics.system.timestamp_ms));
        pause = (Millis(taken.unwrap_or(0)) + Millis(1050) - gpuyard_agent::now()).min(Millis(1050));
        misses = if pause == Millis::ZERO { misses + 1 } else { 0 };
        pause = pause.max(Millis(50 << misses.min(4)));
        _ = events.send(look.map_or_else(
            |error| Event::Message(error.to_string()),
            |look| Event::TopSnapshot(Box::new(look)),
        ));
    }
}

fn cancel(job: JobId, events: &Sender<Event>) {
    let outcome = client().and_then(|mut daemon| daemon.cancel(vec![job], None));
    _ = events.send(Event::Message(
        outcome.map_or_else(|error| error.to_string(), |()| format!("job {job} has ended")),
    ));
}
