use std::process::ExitCode;

use anyhow::Context;
use gpuyard_api::view::LimitView;
use gpuyard_core::units::{Bytes, Millis};

use super::output;
use super::table::{self, cell, optional};

const HELP: &str = "\
Examples:
  gpuyard limits
  gpuyard limits --user alice";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Limits {
    /// For an admin: another user's
    #[arg(long)]
    user: Option<String>,
    /// Print an array of limits
    #[arg(long)]
    json: bool,
}

impl Limits {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let find = |name: &String| {
            gpuyard_agent::user_id(name).with_context(|| format!("there is no user {name:?} here"))
        };
        let limits = super::client()?.limits(self.user.as_ref().map(find).transpose()?)?;
        if self.json {
            output::json(&limits)?;
        } else if limits.is_empty() {
            output::notice("this daemon is your own, and only the system service limits its users");
        } else {
            let row = |view: &LimitView| {
                let figure = |value: Option<f64>| value.map(|value| in_its_unit(&view.setting, value));
                let meaning = view.group.as_ref().map_or(meaning(&view.setting).to_owned(), |name| {
                    format!("{}, with the rest of group {name}", meaning(&view.setting))
                });
                vec![
                    cell(&view.setting),
                    cell(figure(view.limit).unwrap_or("none".to_owned())),
                    optional(figure(view.used)),
                    cell(meaning),
                ]
            };
            table::print(&["SETTING", "LIMIT", "NOW", "MEANING"], limits.iter().map(row))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn in_its_unit(setting: &str, value: f64) -> String {
    match setting {
        "max_ram" | "max_logs" => Bytes(value as u64).to_string(),
        "max_time" | "default_time" | "max_grace" => Millis(value as u64).to_string(),
        _ => ((value * 1000.0).round() / 1000.0).to_string(),
    }
}

fn meaning(setting: &str) -> &'static str {
    match setting {
        "max_gpus" => "GPUs at once",
        "max_cpus" => "the sum of --cpus",
        "max_ram" => "the sum of --ram",
        "max_running" => "jobs running at once",
        "max_jobs" => "jobs queued or running",
        "max_time" => "the longest --time",
        "default_time" => "the --time of a job that gives none",
        "max_grace" => "the longest --grace",
        "max_priority" => "the highest --priority",
        "max_logs" => "the logs of ended jobs",
        "weight" => "the size of the fair share, beside others'",
        _ => "",
    }
}
