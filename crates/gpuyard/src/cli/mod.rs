//! The command line: a file for each verb. Results go to standard output, and all else to standard error.

mod adopt;
mod amend;
mod audit;
mod cancel;
mod code;
mod completions;
mod container;
mod daemon;
mod demo;
mod doctor;
mod drain;
mod exporter;
mod figures;
mod filter;
mod gpus;
mod help;
mod history;
mod ids;
mod job_options;
#[cfg(feature = "kube")]
mod kube;
mod labels;
mod limits;
mod logs;
mod manual;
mod mcp;
mod metrics;
mod moment;
mod r#move;
mod output;
mod output_path;
mod profile;
mod ps;
mod rebalance;
mod report;
mod reserve;
mod resume;
mod run;
mod script;
mod selection;
mod servers;
mod sharing;
mod shell;
mod show;
mod simulate;
mod slurm;
mod submit;
mod suspend;
mod sweep;
mod table;
mod top;
mod update;
mod usage;
mod variables;
mod wait;
mod web;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use gpuyard_agent::client::Client;
use gpuyard_core::job::Change;
use gpuyard_core::policy::outcome::OWN_FAILURE;

use gpuyard_core::rejection::{ErrorCode, Rejection};

use self::selection::Selection;
use self::servers::Call;
pub use self::top::run_helper;

const EXAMPLES: &str = "\
Examples:
  gpuyard run --mem 20G -- python train.py     Run here, on a GPU with 20G to spare
  gpuyard submit --gpus 4 -- python train.py   Queue for four whole GPUs
  gpuyard ps                                   See what runs, and why the rest waits
  gpuyard top                                  Watch the GPUs, the jobs and the queue";

/// It is here for help and completions. [`Call`] takes it out of the line before that is parsed.
fn server_option() -> clap::Arg {
    clap::Arg::new("server")
        .long("server")
        .value_name("NAME")
        .help("Run the command on this server, over SSH; or on all of them, or any that has room")
}

/// Runs each job on a GPU that has room for it
#[derive(Parser)]
#[command(name = "gpuyard", version, after_help = EXAMPLES, max_term_width = 110, defer = true)]
#[command(arg = server_option())]
enum Verb {
    /// Wait for GPUs, run a command in the foreground, and exit with its status
    Run(run::Run),
    /// Queue a command or a sweep, and print the job ids
    Submit(submit::Submit),
    /// Hold GPUs for interactive work, until the shell exits
    Shell(shell::Shell),
    /// Book GPUs for a process that is already running, and print its job id
    Adopt(adopt::Adopt),
    /// In a job's script: start a container with the job's GPUs, as part of the job
    Container(container::Container),
    /// List jobs
    Ps(ps::Ps),
    /// Describe one job
    Show(show::Show),
    /// Print a submitted job's output
    Logs(logs::Logs),
    /// Wait for jobs to end; exit 0 only if all succeeded
    Wait(wait::Wait),
    /// End jobs, and return once all their processes are gone
    Cancel(cancel::Cancel),
    /// Keep queued jobs from starting
    Hold(Selection),
    /// Let held jobs start
    Release(Selection),
    /// Change jobs' priority
    Priority(amend::Priority),
    /// Queue failed jobs again, under their ids, with those that were cancelled for want of them
    Rerun(update::Rerun),
    /// Change what jobs ask for, such as their --time or --mem
    Update(update::UpdateJobs),
    /// Move a running job to other GPUs, and return once it is seen there
    Move(r#move::Move),
    /// Take a job off its GPUs, keeping its progress
    Suspend(suspend::Suspend),
    /// Let a suspended job go on
    Resume(resume::Resume),
    /// Empty a GPU, or the whole server by a deadline
    Drain(drain::Drain),
    /// Set GPUs aside for a user or a group over a period, or list what is set aside
    Reserve(reserve::Reserve),
    /// Make the moves that pay, now
    Rebalance(rebalance::Rebalance),
    /// Say where a job's training time goes, and what to fix
    Report(report::ShowReport),
    /// Say where a command's or a process's training time goes, with no daemon
    Profile(profile::Profile),
    /// List the GPUs and who holds them
    Gpus(gpus::Gpus),
    /// Watch the GPUs, the jobs and the queue
    Top(top::Top),
    /// Serve a web page of the GPUs, the jobs and their use
    Web(web::Web),
    /// Measure the machine, its GPUs and who uses them, now or in the past
    Metrics(metrics::ShowMetrics),
    /// Say how many GPU-hours and how much energy each user, group or project has had
    Usage(usage::Usage),
    /// List your limits on the system service, and how much of each you use
    Limits(limits::Limits),
    /// List who did what on the system service
    Audit(audit::Audit),
    /// Serve metrics to Prometheus
    Exporter(exporter::Exporter),
    #[command(about = labels::ABOUT)]
    Labels,
    /// Share, place and rebalance GPUs on Kubernetes
    #[cfg(feature = "kube")]
    #[command(subcommand)]
    Kube(kube::Kube),
    /// Describe this node's GPUs to Slurm, or check their health for it
    #[command(subcommand)]
    Slurm(slurm::Slurm),
    /// Check the driver, permissions and set-up, and say how to fix what is wrong
    Doctor(doctor::Doctor),
    /// See packing, a wait and a move, on simulated GPUs
    Demo(demo::Demo),
    /// Try placement and queue policies on a recorded workload
    #[command(subcommand)]
    Simulate(simulate::Simulate),
    /// Run, stop or inspect the daemon, which other commands start by themselves
    #[command(subcommand)]
    Daemon(daemon::Daemon),
    /// Serve a coding agent, by the Model Context Protocol
    Mcp(mcp::Mcp),
    /// Print completions for a shell
    Completions(completions::Completions),
    #[command(hide = true)]
    Manual(manual::Manual),
    #[command(hide = true)]
    Remote(servers::Remote),
}

pub fn main() -> ExitCode {
    let call = call();
    // Under these, every other status may be the job's.
    let under_run = call.as_ref().is_ok_and(|call| {
        ["run", "profile", "shell", "container"].contains(&call.verb())
            || (call.verb() == "remote" && call.has("run"))
    });
    let failure = |usual: u8| ExitCode::from(if under_run { OWN_FAILURE } else { usual });
    let mentions_json =
        !under_run && std::env::args_os().take_while(|word| word != "--").any(|word| word == "--json");
    let mut wants_json = mentions_json;
    let result = labels::execute().unwrap_or_else(|| match call {
        Ok(call) if call.is_local() || call.has("--help") => execute(parse(&mut wants_json)?),
        Ok(call) => servers::execute(&call, || Ok(parse(&mut wants_json)?)),
        Err(problem) => Err(clap::Error::raw(clap::error::ErrorKind::InvalidValue, problem + "\n").into()),
    });
    result.unwrap_or_else(|error| {
        if error.is::<output::ReaderLeft>() {
            return ExitCode::SUCCESS;
        }
        if let Some(error) = error.downcast_ref::<clap::Error>() {
            _ = error.print();
            if !error.use_stderr() {
                return ExitCode::SUCCESS;
            }
            if mentions_json {
                output::json_error(ErrorCode::Invalid, &first_words(error));
            }
            return failure(2);
        }
        let message = format!("{error:#}");
        output::notice(&message);
        if wants_json {
            output::json_error(code_of(error), &message);
        }
        failure(1)
    })
}

fn call() -> Result<Call, String> {
    Call::parse(std::env::args_os().skip(1).collect(), describe)
}

fn describe(verb: &str) -> Option<clap::Command> {
    let mut verb = Verb::command().find_subcommand(verb)?.clone();
    // A verb has no options until it is built.
    verb.build();
    Some(verb)
}

fn parse(wants_json: &mut bool) -> Result<Verb, clap::Error> {
    let words = arguments();
    let is_own_help =
        words.get(1).is_none_or(|word| ["-h", "--help", "help"].iter().any(|help| word == help));
    let program = if is_own_help { help::grouped(Verb::command()) } else { Verb::command() };
    let matches = program.try_get_matches_from(words)?;
    let mut levels = std::iter::successors(Some(&matches), |level| Some(level.subcommand()?.1));
    *wants_json = levels.any(|level| matches!(level.try_get_one("json"), Ok(Some(true))));
    Verb::from_arg_matches(&matches)
}

/// What the parser says is wrong, without its usage and advice.
fn first_words(error: &clap::Error) -> String {
    let text = error.to_string();
    let problem = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    problem.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// What this program refuses by itself is bad input.
fn code_of(error: anyhow::Error) -> ErrorCode {
    match error.downcast::<gpuyard_agent::Error>() {
        Ok(error) => Rejection::from(error).code,
        Err(_) => ErrorCode::Invalid,
    }
}

/// The command line, without the names of servers.
fn arguments() -> Vec<std::ffi::OsString> {
    let words = call().unwrap_or_default().words(|_| true);
    ids::join_after(std::env::args_os().take(1).chain(words).collect(), describe)
}

fn execute(verb: Verb) -> anyhow::Result<ExitCode> {
    match verb {
        Verb::Run(verb) => verb.execute(None),
        Verb::Submit(verb) => verb.execute(None),
        Verb::Shell(verb) => verb.execute(None),
        Verb::Adopt(verb) => verb.execute(),
        Verb::Container(verb) => verb.execute(),
        Verb::Ps(verb) => verb.execute(),
        Verb::Show(verb) => verb.execute(),
        Verb::Logs(verb) => verb.execute(),
        Verb::Wait(verb) => verb.execute(),
        Verb::Cancel(verb) => verb.execute(),
        Verb::Hold(jobs) => amend::execute(&jobs, Change::Hold, None),
        Verb::Release(jobs) => amend::execute(&jobs, Change::Release, None),
        Verb::Priority(verb) => amend::execute(&verb.jobs, Change::Priority(verb.to), None),
        Verb::Rerun(verb) => verb.execute(),
        Verb::Update(verb) => verb.execute(),
        Verb::Move(verb) => verb.execute(),
        Verb::Suspend(verb) => verb.execute(),
        Verb::Resume(verb) => verb.execute(),
        Verb::Drain(verb) => verb.execute(),
        Verb::Rebalance(verb) => verb.execute(),
        Verb::Demo(verb) => verb.execute(),
        Verb::Report(verb) => verb.execute(),
        Verb::Profile(verb) => verb.execute(),
        Verb::Gpus(verb) => verb.execute(),
        Verb::Top(verb) => verb.execute(),
        Verb::Metrics(verb) => verb.execute(),
        Verb::Usage(verb) => verb.execute(&[]),
        Verb::Limits(verb) => verb.execute(),
        Verb::Reserve(verb) => verb.execute(),
        Verb::Web(verb) => verb.execute(),
        Verb::Remote(verb) => verb.execute(),
        Verb::Audit(verb) => verb.execute(),
        Verb::Exporter(verb) => verb.execute(),
        #[cfg(feature = "kube")]
        Verb::Kube(verb) => verb.execute(),
        Verb::Slurm(verb) => verb.execute(),
        Verb::Doctor(verb) => verb.execute(),
        Verb::Simulate(verb) => verb.execute(),
        Verb::Daemon(verb) => verb.execute(),
        Verb::Mcp(verb) => verb.execute(),
        Verb::Completions(verb) => verb.execute(),
        Verb::Manual(verb) => verb.execute(),
        // It has a parser of its own, which has had its turn.
        Verb::Labels => anyhow::bail!("`labels` must be the first argument"),
    }
}

fn client() -> gpuyard_agent::Result<Client> {
    Client::new(output::notice)
}
