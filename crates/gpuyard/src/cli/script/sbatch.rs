//! Turning `#SBATCH` lines into `submit`'s options.

use std::collections::BTreeMap;
use std::path::Path;

use gpuyard_core::job::JobId;
use gpuyard_core::raw::Raw;

use super::slurm_values::{self, Array};

/// The name by which an array's task is filled in.
pub const TASK: &str = "task";

const SHORT: [(char, &str); 18] = [
    ('A', "account"),
    ('a', "array"),
    ('b', "begin"),
    ('C', "constraint"),
    ('c', "cpus-per-task"),
    ('D', "chdir"),
    ('d', "dependency"),
    ('e', "error"),
    ('G', "gpus"),
    ('J', "job-name"),
    ('N', "nodes"),
    ('n', "ntasks"),
    ('o', "output"),
    ('p', "partition"),
    ('q', "qos"),
    ('t', "time"),
    ('w', "nodelist"),
    ('x', "exclude"),
];
const ARRAY_VARIABLES: [&str; 6] = [
    "SLURM_ARRAY_TASK_COUNT",
    "SLURM_ARRAY_TASK_MIN",
    "SLURM_ARRAY_TASK_MAX",
    "SLURM_ARRAY_TASK_STEP",
    "SLURM_ARRAY_TASK_ID",
    "SLURM_ARRAY_JOB_ID",
];

const HONOURED: [&str; 17] = [
    "array",
    "chdir",
    "cpus-per-gpu",
    "cpus-per-task",
    "dependency",
    "gpus",
    "gpus-per-node",
    "gpus-per-task",
    "gres",
    "job-name",
    "mem",
    "mem-per-cpu",
    "mem-per-gpu",
    "ntasks",
    "ntasks-per-node",
    "output",
    "time",
];

/// `sbatch` takes any start of a name that is enough to tell it from the others.
fn in_full(name: &str) -> &str {
    let candidates: Vec<_> =
        HONOURED.into_iter().filter(|full| name.len() > 2 && full.starts_with(name)).collect();
    match candidates[..] {
        _ if name == "tasks-per-node" => "ntasks-per-node",
        [full] => full,
        _ => name,
    }
}

#[derive(Default)]
pub struct Sbatch {
    /// Each is with the number of its line.
    pub flags: Vec<(usize, Vec<String>)>,
    pub notes: Vec<(usize, String)>,
    pub folder: Option<(usize, String)>,
    pub array: Option<Array>,
    pub awaited: Vec<JobId>,
    /// What can be turned into options only together: counts, and sizes in bytes.
    amounts: BTreeMap<String, (usize, u64)>,
    output: Option<(usize, String)>,
    name: Option<(usize, String)>,
    has_lines: bool,
}

impl Sbatch {
    pub fn read_line(&mut self, line: usize, words: &[String]) -> Result<(), String> {
        self.has_lines = true;
        let mut words = words.iter().peekable();
        while let Some(word) = words.next() {
            let (name, attached) = if let Some(long) = word.strip_prefix("--") {
                long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)))
            } else if let Some(mut letters) = word.strip_prefix('-').map(str::chars) {
                let letter = letters.next();
                let name = SHORT
                    .iter()
                    .find(|(short, _)| Some(*short) == letter)
                    .map_or(&word[1..], |(_, name)| name);
                (name, Some(letters.as_str().trim_start_matches('=')).filter(|value| !value.is_empty()))
            } else {
                return Err(format!("{word:?} is not an option"));
            };
            let value = attached.or_else(|| words.next_if(|next| !next.starts_with('-')).map(String::as_str));
            self.take(line, in_full(name), value.unwrap_or_default())
                .map_err(|problem| format!("--{name} {problem}"))?;
        }
        Ok(())
    }

    fn flag(&mut self, line: usize, name: &str, value: impl std::fmt::Display) {
        self.flags.push((line, vec![format!("--{name}={value}")]));
    }

    fn take(&mut self, line: usize, name: &str, value: &str) -> Result<(), String> {
        let mut amount = |name: &str, amount| self.amounts.insert(name.to_owned(), (line, amount));
        match name {
            "job-name" | "output" | "chdir" if value.is_empty() => return Err("needs a value".to_owned()),
            "job-name" => self.name = Some((line, value.to_owned())),
            "output" => self.output = Some((line, value.to_owned())),
            "chdir" => self.folder = Some((line, value.to_owned())),
            "time" => {
                if let Some(limit) = slurm_values::time(value)? {
                    self.flag(line, "time", format!("{limit}s"));
                }
            }
            "mem" | "mem-per-cpu" | "mem-per-gpu" => _ = amount(name, slurm_values::memory(value)?),
            "cpus-per-task" | "cpus-per-gpu" | "ntasks" | "ntasks-per-node" => {
                _ = amount(name, slurm_values::count(value)?)
            }
            "gpus" | "gpus-per-node" | "gpus-per-task" => self.take_gpus(line, name, value)?,
            "gres" => {
                for resource in value.split(',') {
                    match resource.trim_start_matches("gres/").strip_prefix("gpu") {
                        Some(rest) if rest.is_empty() || rest.starts_with(':') => {
                            self.take_gpus(line, "gpus", rest.get(1..).unwrap_or("1"))?
                        }
                        _ => self.notes.push((line, format!("the resource {resource} is ignored"))),
                    }
                }
            }
            "array" => {
                let array = slurm_values::array(value)?;
                if let Some(most) = array.most_running {
                    self.flag(line, "max-running", most);
                }
                self.array = Some(array);
            }
            "dependency" => self.take_dependencies(line, value)?,
            "nodes" if value == "1" || value.starts_with("1-") => {}
            "nodes" => self
                .notes
                .push((line, format!("--nodes={value} is ignored: the job runs on this server alone"))),
            "error" => {
                self.notes.push((line, "--error is ignored: errors go with the job's output".to_owned()))
            }
            _ => {
                let instead = match name {
                    "mail-type" | "mail-user" => "; see --notify",
                    "constraint" => "; --model chooses GPUs by name",
                    "requeue" => "; see --retries and --move",
                    "signal" => "; see --signal and --grace",
                    "begin" => "; see --begin",
                    _ => "",
                };
                self.notes.push((line, format!("--{name} is ignored{instead}")));
            }
        }
        Ok(())
    }

    /// `2`, `a100` or `a100:2`.
    fn take_gpus(&mut self, line: usize, name: &str, value: &str) -> Result<(), String> {
        let (model, count) = match value.split_once(':') {
            Some((model, count)) => (Some(model), count),
            None if value.starts_with(char::is_alphabetic) => (Some(value), "1"),
            None => (None, value),
        };
        self.amounts.insert(name.to_owned(), (line, slurm_values::count(count)?));
        if let Some(model) = model {
            self.flag(line, "model", model);
        }
        Ok(())
    }

    /// A job that started too early could spoil another's work, so what can't be waited for is refused.
    fn take_dependencies(&mut self, line: usize, value: &str) -> Result<(), String> {
        for condition in value.split(',') {
            let (kind, ids) = condition.split_once(':').unwrap_or(("afterany", condition));
            if !["afterok", "afterany"].contains(&kind) || ids.split(':').any(|id| id.parse::<u64>().is_err())
            {
                return Err(format!(
                    "can only be afterok or afterany with gpuyard's job ids, and not {condition:?}"
                ));
            }
            if kind == "afterany" {
                self.notes.push((
                    line,
                    "afterany is taken as afterok: the job is cancelled unless those succeed".to_owned(),
                ));
            }
            self.awaited.extend(ids.split(':').filter_map(|id| id.parse().ok().map(JobId)));
            self.flag(line, "after", ids.replace(':', ","));
        }
        Ok(())
    }

    fn amount(&self, name: &str) -> Option<(usize, u64)> {
        self.amounts.get(name).copied()
    }

    fn each(&self, name: &str, of: u64) -> Option<(usize, u64)> {
        self.amount(name).map(|(line, amount)| (line, amount.saturating_mul(of)))
    }

    fn tasks(&self) -> Option<(usize, u64)> {
        self.amount("ntasks-per-node").or(self.amount("ntasks")).filter(|(_, tasks)| *tasks > 1)
    }

    fn gpus(&self) -> Option<(usize, u64)> {
        let tasks = self.tasks().map_or(1, |(_, tasks)| tasks);
        self.amount("gpus").or(self.amount("gpus-per-node")).or(self.each("gpus-per-task", tasks))
    }

    /// After the last line.
    pub fn conclude(&mut self) {
        if let Some((line, name)) = self.name.take() {
            // In a sweep, braces would be filled in.
            self.flag(line, "name", if self.array.is_some() { slurm_values::plain(&name) } else { name });
        }
        let number = |amount: Option<(usize, u64)>| amount.map_or(1, |(_, amount)| amount);
        let (tasks, gpus) = (self.tasks(), self.gpus());
        let cpus =
            self.each("cpus-per-task", number(tasks)).or(self.each("cpus-per-gpu", number(gpus))).or(tasks);
        let ram = self
            .amount("mem")
            .or(self.each("mem-per-cpu", number(cpus)))
            .or(self.each("mem-per-gpu", number(gpus)));
        if let Some((line, tasks)) = tasks {
            self.notes.push((line, format!("the script runs once, with the resources of all {tasks} tasks")));
        }
        for (name, amount) in [("gpus", gpus), ("cpus", cpus)] {
            if let Some((line, amount)) = amount {
                self.flag(line, name, amount);
            }
        }
        // To Slurm, 0 is all that there is.
        if let Some((line, bytes)) = ram.filter(|(_, bytes)| *bytes > 0) {
            self.flag(line, "ram", format!("{}K", bytes >> 10));
        }
        if let Some((line, pattern)) = self.output.take().filter(|(_, pattern)| pattern != "/dev/null") {
            let (path, notes) = slurm_values::output(&pattern, self.array.is_some());
            self.notes.extend(notes.into_iter().map(|note| (line, note)));
            self.flag(line, "output", path);
        }
        self.notes.sort();
    }

    /// As under Slurm.
    pub fn wants_no_gpu(&self) -> bool {
        self.has_lines && self.gpus().is_none()
    }

    /// Those that all its jobs have alike. None of them makes a framework think that it runs under Slurm.
    pub fn variables(&self, here: &Path) -> Vec<(&'static str, Raw)> {
        let mut variables = vec![("SLURM_SUBMIT_DIR", Raw::from(here))];
        variables.extend(
            self.amount("cpus-per-task").map(|(_, cpus)| ("SLURM_CPUS_PER_TASK", cpus.to_string().into())),
        );
        if let Some(Array { ids, step, .. }) = &self.array {
            let values = [
                ids.len() as u32,
                ids.first().copied().unwrap_or(0),
                ids.last().copied().unwrap_or(0),
                *step,
            ];
            variables.extend(ARRAY_VARIABLES.into_iter().zip(values.map(|value| value.to_string().into())));
        }
        variables
    }

    pub fn variable_names(&self) -> impl Iterator<Item = &'static str> {
        let own = self.variables(Path::new("")).into_iter().map(|(name, _)| name);
        own.chain(ARRAY_VARIABLES.into_iter().filter(|_| self.array.is_some()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(lines: &str) -> Result<(String, Vec<usize>), String> {
        let mut sbatch = Sbatch::default();
        for (number, line) in (1..).zip(lines.split(';')) {
            sbatch.read_line(number, &shlex::split(line).unwrap())?;
        }
        sbatch.conclude();
        let flags: Vec<_> = sbatch.flags.into_iter().flat_map(|(_, flags)| flags).collect();
        Ok((flags.join(" "), sbatch.notes.into_iter().map(|(line, _)| line).collect()))
    }

    #[test]
    fn the_usual_lines_become_options_and_the_rest_are_named() {
        for (lines, flags, noted) in [
            ("--gres=gpu:a100:2;-c 8;--mem=32G", "--model=a100 --gpus=2 --cpus=8 --ram=33554432K", &[][..]),
            ("--gres gpu;-Jtrain -t 1-2 # why;-N 1", "--time=93600s --name=train --gpus=1", &[]),
            ("-G2;--cpus-per-gpu=3;--mem-per-cpu=1000", "--gpus=2 --cpus=6 --ram=6144000K", &[]),
            ("--gpus-per-task=1;--ntasks-per-node=4;-c2;--mem=0", "--gpus=4 --cpus=8", &[2]),
            ("-p gpu;--exclusive --mail-type END;-N2;-e x", "", &[1, 2, 2, 3, 4]),
            ("-o logs/%x_%A_%a.out;-a 0-9%2", "--max-running=2 --output=logs/{name}_{array}_{task}.out", &[]),
            (
                "--tasks-per-node=2 --job=a{b} --out=all;-a 1-2",
                "--name=a{{b}} --cpus=2 --output=all.{task}",
                &[1, 1],
            ),
            ("-d afterok:3:4,afterany:5", "--after=3,4 --after=5", &[1]),
        ] {
            assert_eq!(read(lines), Ok((flags.to_owned(), noted.to_vec())), "{lines}");
        }
    }

    #[test]
    fn a_bad_value_is_refused() {
        for line in
            ["--time=soon", "--mem=lots", "--gres=gpu:a100:x", "-a 5-1", "-c", "-d singleton", "gpu", "-J"]
        {
            assert!(read(line).is_err(), "{line}");
        }
    }
}
