//! The program's own help, with its commands grouped by purpose.

use clap::Command;

use super::output;

const GROUPS: [(&str, &[&str]); 7] = [
    ("Start jobs", &["run", "submit", "shell", "adopt", "container"]),
    ("Follow jobs", &["ps", "show", "logs", "wait", "report", "profile"]),
    (
        "Change jobs",
        &["cancel", "update", "rerun", "hold", "release", "priority", "move", "suspend", "resume"],
    ),
    ("See the GPUs", &["gpus", "top", "web", "metrics", "usage", "limits", "exporter"]),
    ("Run the server", &["doctor", "daemon", "reserve", "drain", "rebalance", "audit"]),
    ("Clusters and other tools", &["labels", "kube", "slurm", "mcp", "completions"]),
    ("Try it out", &["demo", "simulate"]),
];
const INDENT: usize = 15;
const WIDEST: usize = 110;

pub fn grouped(program: Command) -> Command {
    let width = output::width(std::io::stdout()).map_or(WIDEST, |width| WIDEST.min(width.into()));
    let mut commands = String::new();
    for (purpose, names) in GROUPS {
        commands += &format!("{purpose}:\n");
        for verb in names.iter().filter_map(|name| program.find_subcommand(name)) {
            let about = verb.get_about().map(ToString::to_string).unwrap_or_default();
            let about = output::wrapped(&about, width.saturating_sub(INDENT));
            let about = about.replace("\n  ", &format!("\n{:INDENT$}", ""));
            commands += &format!("  {:1$}{about}\n", verb.get_name(), INDENT - 2);
        }
        commands += "\n";
    }
    program.help_template(format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{commands}Options:\n{{options}}{{after-help}}"
    ))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_is_in_one_group() {
        for verb in crate::cli::Verb::command().get_subcommands().filter(|verb| !verb.is_hide_set()) {
            let groups = GROUPS.iter().filter(|(_, names)| names.contains(&verb.get_name()));
            assert_eq!(groups.count(), 1, "{}", verb.get_name());
        }
    }
}
