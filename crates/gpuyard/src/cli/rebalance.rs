use std::process::ExitCode;

use comfy_table::Cell;
use gpuyard_api::view::{PlanView, StepView};
use gpuyard_core::text::packed;

use super::output;
use super::table::{self, cell, optional};

const NOTHING: &str = "no move is worth making: none would even out the load or let a waiting job start (only jobs started with --move can move)";

const HELP: &str = "\
Examples:
  gpuyard rebalance --dry-run
  gpuyard rebalance

The daemon does this by itself, but only for what has lasted, and it rests a job between moves.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Rebalance {
    /// Print the plan, with its gains and costs, and move nothing
    #[arg(long)]
    dry_run: bool,
    /// Print an array of the moves, or of the plans
    #[arg(long)]
    json: bool,
}

impl Rebalance {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut client = super::client()?;
        if self.dry_run {
            match client.plan()? {
                plans if self.json => output::json(&plans)?,
                plans if plans.is_empty() => output::notice(NOTHING),
                plans => table::print(
                    &["JOB", "FROM", "TO", "BY", "COST", "GAIN", "WHY"],
                    plans.iter().flat_map(rows),
                )?,
            }
            return Ok(ExitCode::SUCCESS);
        }
        let mut moves = client.rebalance()?;
        if self.json {
            output::json(&moves)?;
            moves.retain(|view| view.problem.is_some());
        } else if moves.is_empty() {
            output::notice(NOTHING);
        }
        super::r#move::report(moves)
    }
}

/// A plan's gain is that of all its steps together, and stands on the first.
fn rows(plan: &PlanView) -> impl Iterator<Item = Vec<Cell>> {
    let gpus = |indexes: &[u32]| {
        if indexes.is_empty() { "suspend".to_owned() } else { packed(indexes) }
    };
    plan.steps.iter().enumerate().map(move |(position, StepView { job, means, from, to, cost_seconds })| {
        let (gain, why) = match position {
            0 => (optional(plan.gain_seconds.map(|gain| format!("{gain:.0}s"))), cell(&plan.reason)),
            _ => (cell(""), cell("with the one above")),
        };
        vec![
            cell(job),
            cell(gpus(from)),
            cell(gpus(to)),
            cell(means),
            cell(format!("{cost_seconds:.1}s")),
            gain,
            why,
        ]
    })
}
