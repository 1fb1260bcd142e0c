//! Checks of everything that gpuyard relies on. None of them starts a daemon.

mod driver;
mod guard;
mod moves;
mod setup;

use std::process::ExitCode;

use comfy_table::Color;
use serde::Serialize;

use super::output;
use super::table::{self, cell};

const HELP: &str = "\
Examples:
  gpuyard doctor
  gpuyard doctor --retest

Exits 1 if it finds a problem, and 0 if it finds only warnings.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Doctor {
    /// Print an array of findings
    #[arg(long)]
    json: bool,
    /// Try a live move again, even if one has passed under this driver, and have the next job test the guard again
    #[arg(long)]
    retest: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    Warning,
    Problem,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    level: Level,
    message: String,
    fix: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, message: impl ToString) -> Self {
        Self { check, level: Level::Ok, message: message.to_string(), fix: None }
    }

    /// Our errors are written "what is wrong; what to do".
    fn new(check: &'static str, level: Level, text: impl ToString) -> Self {
        let text = text.to_string();
        let (message, fix) = text
            .split_once("; ")
            .map_or((text.as_str(), None), |(message, fix)| (message, Some(fix.to_owned())));
        Self { check, level, message: message.to_owned(), fix }
    }
}

impl Doctor {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut findings = driver::check(self.retest);
        // The daemon repeats some of what the other checks find.
        for finding in setup::check() {
            if !findings.iter().any(|known| known.level != Level::Ok && known.message == finding.message) {
                findings.push(finding);
            }
        }
        if self.json {
            output::json(&findings)?;
        } else {
            let rows = findings.iter().flat_map(|finding| {
                let level = match finding.level {
                    Level::Ok => cell("ok").fg(Color::DarkGreen),
                    Level::Warning => cell("warning").fg(Color::DarkYellow),
                    Level::Problem => cell("problem").fg(Color::DarkRed),
                };
                let fix =
                    finding.fix.as_ref().map(|fix| vec![cell(""), cell(""), cell(format!("fix: {fix}"))]);
                [vec![level, cell(finding.check), cell(&finding.message)]].into_iter().chain(fix)
            });
            table::print(&[], rows)?;
        }
        Ok(if findings.iter().any(|finding| finding.level == Level::Problem) {
            ExitCode::FAILURE
        } else {
            ExitCode::SUCCESS
        })
    }
}
