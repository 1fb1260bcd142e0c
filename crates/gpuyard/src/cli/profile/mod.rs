//! `gpuyard profile`: a report with no daemon, for a command or for a process that already runs.

mod attach;
pub mod ranks;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};

use anyhow::Context;
use gpuyard_agent::helpers::hook::Hook;
use gpuyard_api::order::HookMode;
use gpuyard_core::phases::Report;
use gpuyard_core::units::Millis;
use gpuyard_probe::slurm::Allocation;
use rustix::process::{Pid, Signal};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::output;
use super::report::{Files, NOTHING_SEEN, print, text};

/// `si_code` for a signal from the terminal, which the command gets by itself.
const FROM_THE_KERNEL: i32 = 0x80;

const HELP: &str = "\
Examples:
  gpuyard profile --html report.html -- python train.py
  gpuyard profile --pid 4242 --duration 10s

With a command, the report goes to standard error and the exit status is the command's.";

#[derive(clap::Args)]
#[command(after_help = HELP, override_usage = "gpuyard profile [OPTIONS] -- <COMMAND>...\n       gpuyard profile [OPTIONS] --pid <PID>")]
pub struct Profile {
    /// Look at this process, or the ranks that it launched, instead of running a command
    #[arg(long, conflicts_with = "command", value_parser = super::job_options::pid)]
    pid: Option<u32>,
    /// How long to sample a process that has no hook, from 1s to 1h; Ctrl-C ends it sooner
    #[arg(long, value_name = "DURATION", default_value = "30s", conflicts_with = "command")]
    duration: Millis,
    /// With --pid, print the report as an object; with a command, use --json-out
    #[arg(long, conflicts_with = "command")]
    json: bool,
    /// Give CPU to what feeds the GPU, as `run` does
    #[arg(long, conflicts_with = "pid")]
    boost: bool,
    #[command(flatten)]
    files: Files,
    /// The program and its arguments, which no shell reads again
    #[arg(required_unless_present = "pid", trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Profile {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        self.files.check()?;
        let Some(pid) = self.pid else { return self.launch() };
        let (report, rings) = attach::profile(pid, self.duration.as_duration())?;
        self.files.write(&format!("process {pid}"), &report, &rings)?;
        print(&report, self.json)
    }

    fn launch(&self) -> anyhow::Result<ExitCode> {
        let (program, arguments) = self.command.split_first().context("there is no command")?;
        let mut command = Command::new(program);
        command.args(arguments);
        let hook = Hook::temporary(if self.boost { HookMode::Boost } else { HookMode::Watch })
            .context("can't make a folder for the hook; set TMPDIR to one that you can write to")?;
        hook.apply(&mut command, |name| std::env::var_os(name));
        let folder = hook.rings.clone();
        // It ends with this process, which is soon after the command.
        _ = std::thread::Builder::new().spawn(move || {
            loop {
                std::thread::sleep(gpuyard_probe::rings::TEND_EVERY);
                gpuyard_probe::rings::tend(&folder);
            }
        });
        let (status, rings) = (attend(&mut command), hook.read());
        hook.discard();
        let status = match status {
            Ok(status) => status,
            Err(error) => {
                output::notice(&format!("can't run {program:?}: {error}"));
                return Ok(ExitCode::from(if error.kind() == std::io::ErrorKind::NotFound {
                    127
                } else {
                    126
                }));
            }
        };
        let mut rings: Vec<_> = rings.into_iter().map(|ring| ring.ended()).collect();
        if let Some((step, task)) =
            Allocation::current().filter(|step| step.tasks() > 1).zip(Allocation::task())
        {
            let folder =
                ranks::Folder(format!("gpuyard-profile-{}.{}", step.job, step.step.unwrap_or(0)).into());
            match folder.add(task, &rings) {
                Err(error) => output::notice(&format!("{error:#}, so this report is of task {task} alone")),
                Ok(()) if !folder.falls_to_us(step.tasks()) => {
                    if task == 0 {
                        output::notice(&format!(
                            "the last task to end gives the report; if none does, run `gpuyard report --merge {}`",
                            folder.0.display()
                        ));
                    }
                    return Ok(ExitCode::from(status));
                }
                Ok(()) => {
                    rings = folder.merge()?;
                    _ = std::fs::remove_dir_all(&folder.0);
                }
            }
        }
        let mut report = Report::of(&rings);
        if rings.is_empty() {
            report.notes.push(NOTHING_SEEN.to_owned());
        }
        let stderr = std::io::stderr();
        _ = std::io::Write::write_all(
            &mut &stderr,
            format!("\n{}\n", text::whole(&report, output::width(&stderr))).as_bytes(),
        );
        let title: Vec<_> = self.command.iter().map(|word| word.to_string_lossy()).collect();
        self.files.write(&super::table::shortened(&title.join(" "), 120), &report, &rings)?;
        Ok(ExitCode::from(status))
    }
}

/// Passes signals on, and outlasts them, so that a run that is cut short still gets its report.
fn attend(command: &mut Command) -> std::io::Result<u8> {
    let passed_on = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
    // One that is ignored, as under `nohup`, must stay so for the command.
    let caught = passed_on.into_iter().filter(|signal| !gpuyard_agent::sys::signal::is_ignored(*signal));
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(caught.chain([SIGCHLD]))?;
    let mut child = command.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(0) as u8);
        }
        for info in signals.wait().filter(|info| info.si_signo != SIGCHLD && info.si_code != FROM_THE_KERNEL)
        {
            _ = Signal::from_named_raw(info.si_signo)
                .map(|signal| rustix::process::kill_process(Pid::from_child(&child), signal));
        }
    }
}
