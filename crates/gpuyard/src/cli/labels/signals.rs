//! Being told to reload or stop, and tidying up at a stop.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use crate::cli::output;

/// How long a pass may go on after a signal to stop, before it is taken to hang.
const LAST_PASS: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Reload,
    Stop,
}

#[derive(Default)]
pub struct AtStop {
    pub files: BTreeSet<PathBuf>,
    /// The one pass of `--oneshot` hasn't ended, so success would be untrue.
    pub is_unfinished: bool,
}

impl AtStop {
    /// Gives the exit status.
    pub fn tidy_up(&mut self) -> u8 {
        for file in std::mem::take(&mut self.files).iter() {
            remove(file);
        }
        if self.is_unfinished {
            output::notice("stopped before the labels were written");
        }
        self.is_unfinished.into()
    }
}

fn remove(file: &Path) {
    // Older releases of GFD kept their drafts here.
    _ = fs::remove_dir_all(file.with_file_name("gfd-tmp"));
    if file.is_file()
        && let Err(error) = fs::remove_file(file)
    {
        output::notice(&format!("warning: can't remove {}: {error}", file.display()));
    }
}

pub struct Signals {
    orders: Receiver<Order>,
    at_stop: Arc<Mutex<AtStop>>,
}

impl Signals {
    pub fn listen() -> std::io::Result<Self> {
        let mut arriving = signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
        let ((sender, orders), at_stop) = (mpsc::channel(), Arc::<Mutex<AtStop>>::default());
        let shared = at_stop.clone();
        std::thread::Builder::new().spawn(move || {
            for _ in arriving.forever().take_while(|signal| *signal == SIGHUP) {
                _ = sender.send(Order::Reload);
            }
            _ = sender.send(Order::Stop);
            std::thread::sleep(LAST_PASS);
            // Even tidying up can hang, on a stalled disk.
            _ = std::thread::Builder::new().spawn(|| {
                std::thread::sleep(LAST_PASS);
                std::process::exit(1)
            });
            let mut at_stop = shared.lock().unwrap_or_else(PoisonError::into_inner);
            std::process::exit(at_stop.tidy_up().into());
        })?;
        Ok(Self { orders, at_stop })
    }

    /// Hold it while writing a file, so that none appears after the tidying up.
    pub fn at_stop(&self) -> MutexGuard<'_, AtStop> {
        self.at_stop.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Orders that have piled up count as one.
    pub fn wait(&self, at_most: Duration) -> Option<Order> {
        let first = self.orders.recv_timeout(at_most).ok()?;
        Some(self.orders.try_iter().last().unwrap_or(first))
    }
}
