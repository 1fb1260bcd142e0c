//! Taking the terminal over, and giving it back however `top` ends.

use std::io::{self, Read, Stdout, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};

use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::terminal::{disable_raw_mode, enable_raw_mode};
use ratatui::{Frame, Terminal};
use rustix::termios::{self, InputModes, LocalModes, OptionalActions, OutputModes};

const ENTER: &[u8] = b"\x1b[?1049h\x1b[?25l\x1b[2J";
const LEAVE: &[u8] = b"\x1b[0m\x1b[?1049l\x1b[?25h";
const GUARD: &str = "gpuyard-tty";

pub struct Screen {
    terminal: Option<Terminal<CrosstermBackend<Stdout>>>,
    /// Nothing can catch SIGKILL, so a process of its own waits for this one to vanish.
    guard: Option<Child>,
}

fn write(bytes: &[u8]) -> io::Result<()> {
    io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())
}

fn leave() {
    _ = write(LEAVE);
    _ = disable_raw_mode();
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            leave();
            report(panic);
        }));
        let guard = Command::new("/proc/self/exe").arg0(GUARD).stdin(Stdio::piped()).spawn().ok();
        let mut screen = Self { terminal: None, guard };
        screen.resume().map(|()| screen)
    }

    /// Starts from a blank screen, whatever has happened to it.
    pub fn resume(&mut self) -> io::Result<()> {
        // The shell may have changed the modes while this was stopped, and crossterm would think that they still hold.
        _ = disable_raw_mode();
        enable_raw_mode()?;
        write(ENTER)?;
        self.forget_terminal();
        self.terminal = Some(Terminal::new(CrosstermBackend::new(io::stdout()))?);
        Ok(())
    }

    /// Dropping it prints to standard error if the terminal has gone, and panics when that fails too.
    fn forget_terminal(&mut self) {
        if let Some(mut terminal) = self.terminal.take()
            && terminal.show_cursor().is_err()
        {
            std::mem::forget(terminal);
        }
    }

    pub fn suspend(&mut self) -> io::Result<()> {
        leave();
        signal_hook::low_level::raise(signal_hook::consts::SIGSTOP)?;
        self.resume()
    }

    pub fn draw(&mut self, paint: impl FnOnce(&mut Frame)) -> io::Result<()> {
        self.terminal.as_mut().map_or(Ok(()), |terminal| terminal.draw(paint).map(drop))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.forget_terminal();
        leave();
        if let Some(mut guard) = self.guard.take() {
            _ = guard.kill();
            _ = guard.wait();
        }
    }
}

/// If this process was started as the guard, waits for `top` to die and then cleans up after it.
pub fn run_helper() -> Option<ExitCode> {
    (std::env::args_os().next()? == GUARD).then_some(())?;
    _ = rustix::thread::set_name(c"gpuyard-tty");
    // The shell may take the terminal back before this has put it right.
    gpuyard_agent::sys::signal::block_terminal_stops();
    _ = io::stdin().read(&mut [0]);
    _ = write(LEAVE);
    // A shell that has the terminal back has set its own modes, and those keep signals on.
    let mut modes =
        termios::tcgetattr(io::stdout()).ok().filter(|modes| !modes.local_modes.contains(LocalModes::ISIG));
    if let Some(modes) = &mut modes {
        modes.local_modes |= LocalModes::ISIG | LocalModes::ICANON | LocalModes::ECHO | LocalModes::IEXTEN;
        modes.input_modes |= InputModes::ICRNL | InputModes::IXON;
        modes.output_modes |= OutputModes::OPOST;
        _ = termios::tcsetattr(io::stdout(), OptionalActions::Now, modes);
    }
    Some(ExitCode::SUCCESS)
}
