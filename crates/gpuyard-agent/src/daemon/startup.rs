//! Making this process fit to be a daemon, and running one in it.

use std::io::Write;
use std::process::ExitCode;

use nix::sys::signal::Signal;
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit};

use super::event_loop::Daemon;
use super::instance::{Instance, InstanceLock};
use super::poller::Poller;
use super::site::Site;
use crate::client::launch::{COMPLAINT, StartReason};
use crate::formats::home::Home;
use crate::formats::store::Store;
use crate::helpers::logout;
use crate::sys::error::{Doing, Error, Result};
use crate::sys::{cgroup, clock, logging, os};

/// Runs the daemon in this process until it is told to stop. Its log is standard error.
pub fn run(is_service: bool) -> Result<()> {
    if is_service {
        // Whatever the admin's shell left open would otherwise reach every job.
        os::close_inherited_files();
    }
    let home = if is_service { Home::service() } else { Home::own() }?;
    let daemon = start(home, StartReason::Needed, false)?;
    // `systemctl start` waits for this, so that the next command finds the socket.
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        tracing::warn!("can't tell systemd that the daemon is ready: {error}; check NOTIFY_SOCKET");
    }
    daemon.run();
    Ok(())
}

/// The daemon that a client starts. Standard error leads to that client until the socket is ready.
pub fn run_detached() -> ExitCode {
    os::close_inherited_files();
    // The first client may be pinned to a core; the machine isn't. An allocation is.
    if gpuyard_probe::slurm::Allocation::current().is_none() {
        os::run_on(0..);
    }
    match Home::own()
        .and_then(|home| Ok((home.daemon_log(), start(home, StartReason::of_this_process(), true)?)))
    {
        Ok((log, daemon)) => {
            logging::switch_to_file(&log);
            daemon.run();
            ExitCode::SUCCESS
        }
        Err(Error::AlreadyRunning(_)) => ExitCode::SUCCESS,
        Err(error) => {
            _ = writeln!(std::io::stderr(), "{COMPLAINT}{error}");
            ExitCode::FAILURE
        }
    }
}

fn start(home: Home, reason: StartReason, is_detached: bool) -> Result<Daemon> {
    logging::init();
    rustix::process::umask(Mode::from_raw_mode(0o077));
    // A job gets its submitter's limits, but can't exceed the ones that it inherits from here.
    for resource in
        [Resource::Nofile, Resource::Nproc, Resource::Fsize, Resource::Cpu, Resource::As, Resource::Data]
    {
        let Rlimit { maximum, .. } = rustix::process::getrlimit(resource);
        _ = rustix::process::setrlimit(resource, Rlimit { current: maximum, maximum });
    }
    os::restore_default(libc::SIGCHLD);
    let signals = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGCHLD, Signal::SIGXFSZ];
    let signals = os::catch(signals).doing("catch signals")?;
    cgroup::leave_any_job(&cgroup::own());

    let is_service = home.is_service;
    let home_problem = if is_service { home.create_service()? } else { home.create().map(|()| None)? };
    if is_service {
        // So that the daemon has none of root's groups while it reaches files as a user.
        nix::unistd::setgroups(&[]).doing("leave root's groups")?;
    }
    clock::follow();
    let lock = InstanceLock::take(&home, reason)?;
    home.stamp();
    let site = Site::load(home, home_problem)?;
    if site.config().jobs.cgroups || is_service {
        cgroup::prepare_for_jobs(is_service);
    }
    if is_service && let Err(error) = logout::keep_shared_memory() {
        tracing::warn!("{error}");
    }

    let store = Store::open(&site.home().database())?;
    let jobs = store.live_jobs()?;
    let poller = Poller::new()?;
    let instance = Instance::new(site.home(), lock, signals, is_detached, &poller)?;
    Daemon::new(site, store, poller, instance, jobs)
}
