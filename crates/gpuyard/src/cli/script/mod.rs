//! `submit --script`: a script that has its options in `#SBATCH` and `#GPUYARD` lines.

mod sbatch;
mod slurm_values;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, anyhow, ensure};
use clap::{Args, FromArgMatches};
use gpuyard_api::invocation::Context;
use gpuyard_api::view::JobView;
use gpuyard_core::raw::Raw;
use gpuyard_core::sweep::Axis;
use gpuyard_core::text::{list, read_text};
use gpuyard_core::units::Bytes;
use gpuyard_probe::read_up_to;

use self::sbatch::{Sbatch, TASK};
use super::servers::ask::Question;
use super::servers::ssh::Server;
use super::servers::submission::Destination;
use super::submit::Submit;
use super::{code, output};

const LONGEST: Bytes = Bytes::mib(4);
/// Of a plain command's script, only this much is searched.
const HEAD: usize = 8 << 10;
const SLURM: &str = "#SBATCH";
const OURS: &str = "#GPUYARD";

pub struct Script {
    path: PathBuf,
    text: String,
    sbatch: Sbatch,
    /// The words of its `#GPUYARD` lines, each with its number.
    own: Vec<(usize, Vec<String>)>,
}

/// Which kind of line it is, and the rest of it.
fn directive(line: &str) -> Option<(&'static str, &str)> {
    [SLURM, OURS].into_iter().find_map(|mark| {
        let rest = line.trim_start().strip_prefix(mark)?;
        (rest.is_empty() || rest.starts_with(char::is_whitespace)).then_some((mark, rest))
    })
}

/// `submit`'s own, in which a later value takes the place of an earlier one.
fn parser() -> clap::Command {
    let submit = Submit::augment_args(clap::Command::new("gpuyard submit"))
        .no_binary_name(true)
        .args_override_self(true);
    ["model", "pin", "exclude"]
        .iter()
        .fold(submit, |submit, list| submit.mut_arg(list, |list| list.action(clap::ArgAction::Set)))
}

impl Script {
    /// Says which lines can't be honoured.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let bytes = read_up_to(path, LONGEST.0 as usize + 1)?;
            ensure!(bytes.len() as u64 <= LONGEST.0, "a script is limited to {LONGEST}");
            let text = read_text(&bytes)
                .filter(|text| !text.contains('\0'))
                .context("it is not text; save it as UTF-8")?;
            ensure!(!text.trim().is_empty(), "it is empty");
            let text = text.replace("\r\n", "\n").replace('\r', "\n");
            let mut script = Self { path: path.to_owned(), text, sbatch: Sbatch::default(), own: Vec::new() };
            script.read_directives()?;
            Ok(script)
        };
        let script = read().with_context(|| format!("nothing was queued from {}", path.display()))?;
        for (line, note) in script.sbatch.notes.iter().chain(&script.notes_on_commands()) {
            output::notice(&format!("{}, line {line}: {note}", path.display()));
        }
        Ok(script)
    }

    fn read_directives(&mut self) -> anyhow::Result<()> {
        let mut has_commands = false;
        for (number, line) in (1..).zip(self.text.lines()) {
            let Some((mark, rest)) = directive(line) else {
                has_commands |= !line.trim().is_empty() && !line.trim_start().starts_with('#');
                continue;
            };
            if has_commands {
                self.sbatch
                    .notes
                    .push((number, format!("this {mark} line is ignored, since it comes after a command")));
                continue;
            }
            // Pastes from a web page have no-break spaces.
            let words = shlex::split(&rest.replace('\u{a0}', " "))
                .with_context(|| format!("line {number} has a quotation mark without a partner"))?;
            if mark == OURS {
                self.own.push((number, words));
            } else {
                self.sbatch
                    .read_line(number, &words)
                    .map_err(|problem| anyhow!("line {number}: {problem}"))?;
            }
        }
        self.sbatch.conclude();
        for (number, words) in self.sbatch.flags.iter().chain(&self.own) {
            let found = parser().try_get_matches_from(["--script=-".to_owned()].iter().chain(words));
            let found = found.map_err(|error| anyhow!("line {number}: {}", super::first_words(&error)))?;
            ensure!(
                !found.contains_id("command") && words.iter().all(|word| word != "--"),
                "line {number} has words that are no options"
            );
        }
        Ok(())
    }

    /// What its commands expect of Slurm in vain.
    fn notes_on_commands(&self) -> Vec<(usize, String)> {
        let mut notes = Vec::new();
        let mut known: Vec<&str> = self.sbatch.variable_names().collect();
        for (number, line) in
            (1..).zip(self.text.lines()).filter(|(_, line)| !line.trim_start().starts_with('#'))
        {
            let words = line.split(|character: char| !character.is_ascii_alphanumeric() && character != '_');
            let mut unset = Vec::new();
            for word in words {
                if word == "srun" {
                    notes.push((
                        number,
                        "srun needs Slurm; leave it out, or use torchrun for several ranks".to_owned(),
                    ));
                } else if word.starts_with("SLURM_")
                    && !known.contains(&word)
                    && !line.contains(&format!("{word}="))
                {
                    known.push(word);
                    unset.push(word);
                }
            }
            if !unset.is_empty() {
                let advice = if unset.iter().any(|name| name.starts_with("SLURM_JOB")) {
                    "; use GPUYARD_JOB_ID"
                } else {
                    ""
                };
                notes.push((
                    number,
                    format!(
                        "{} will be unset, so that no framework takes this for Slurm{advice}",
                        list(unset, 4)
                    ),
                ));
            }
        }
        notes
    }

    /// Those of its `#SBATCH` lines, then of its `#GPUYARD` lines, and then of the command line, which so win.
    pub fn options(&self, destination: Option<&Destination>) -> anyhow::Result<Submit> {
        let typed = super::arguments().into_iter().skip(2);
        let own: Vec<OsString> =
            self.own.iter().flat_map(|(_, words)| words).map(OsString::from).chain(typed).collect();
        let found = parser().try_get_matches_from(&own)?;
        let mut words: Vec<OsString> = Vec::new();
        if self.sbatch.wants_no_gpu()
            && !["gpus", "mem", "model", "pin"].iter().any(|name| found.contains_id(name))
        {
            output::notice(&format!(
                "{} asks for no GPU, so it gets none; --gpus 1 gives it one",
                self.path.display()
            ));
            words.push("--gpus=0".into());
        }
        let is_overridden =
            |flag: &&String| flag.starts_with("--model=") && found.get_one("gpus") == Some(&0_u32);
        words.extend(
            self.sbatch
                .flags
                .iter()
                .flat_map(|(_, flags)| flags)
                .filter(|flag| !is_overridden(flag))
                .map(OsString::from),
        );
        words.extend(self.awaited_tasks(destination)?.map(OsString::from));
        let mut found = parser().try_get_matches_from(words.iter().chain(&own))?;
        if !found.contains_id("name")
            && let Some(name) = self.path.file_name()
        {
            words.push(format!("--name={}", name.to_string_lossy().replace(['{', '}'], "")).into());
            found = parser().try_get_matches_from(words.iter().chain(&own))?;
        }
        Ok(Submit::from_arg_matches(&found)?)
    }

    /// To Slurm, an array's id stands for all its tasks.
    fn awaited_tasks(&self, destination: Option<&Destination>) -> anyhow::Result<Option<String>> {
        let here = Server::here();
        let server =
            destination.and_then(|destination| destination.servers.first()).map_or(&here, |server| server);
        let mut tasks = Vec::new();
        for id in &self.sbatch.awaited {
            let job: JobView = server
                .json(&["show", "--json", &id.to_string()], Question::default())
                .map_err(|failure| failure.on(server))?;
            if let Some(group) = job.group.filter(|_| job.array == Some(*id)) {
                let query = ["ps", "--json", "--all", &format!("--group={group}")];
                let members = server
                    .json::<Vec<JobView>>(&query, Question::default())
                    .map_err(|failure| failure.on(server))?
                    .into_iter();
                tasks.extend(
                    members
                        .filter(|member| member.array == Some(*id) && member.id != *id)
                        .map(|member| member.id),
                );
            }
        }
        Ok((!tasks.is_empty()).then(|| format!("--after={}", list(tasks, usize::MAX))))
    }

    pub fn has_array(&self) -> bool {
        self.sbatch.array.is_some()
    }

    /// Gives the command, and the copy of the script that it runs, so that the script can be edited while its jobs wait.
    pub fn prepare(
        self,
        arguments: Vec<OsString>,
        axes: &mut Vec<Axis>,
        context: &mut Context,
    ) -> anyhow::Result<(Vec<OsString>, PathBuf)> {
        let here = std::env::current_dir().context("can't find the current folder")?;
        for (name, value) in self.sbatch.variables(&here) {
            context.set(name.into(), value);
        }
        if let Some((line, folder)) = &self.sbatch.folder {
            std::env::set_current_dir(folder)
                .with_context(|| format!("{}, line {line}: can't enter {folder}", self.path.display()))?;
        }
        let mut command: Vec<OsString> = Vec::new();
        if let Some(tasks) = &self.sbatch.array {
            axes.insert(0, Axis::of(TASK, tasks.ids.iter().map(u32::to_string).collect()));
            command.extend(["env".into(), format!("SLURM_ARRAY_TASK_ID={{{TASK}}}").into()]);
        }
        // As Linux reads it: a program, and at most one argument.
        let interpreter =
            self.text.lines().next().and_then(|line| line.strip_prefix("#!")).unwrap_or("bash").trim();
        command.extend(interpreter.splitn(2, char::is_whitespace).map(|word| word.trim().into()));
        let name = self.path.file_name().unwrap_or("script".as_ref());
        let copy = code::tidy_store()?.add_script(name, &self.text)?;
        command.push(copy.clone().into());
        command.extend(arguments);
        Ok((command, copy))
    }
}

/// For a command that runs such a script as any other.
pub fn mention_unread_directives(argv: &[Raw]) {
    for path in argv.iter().take(2).map(Raw::as_path).filter(|path| path.is_file()) {
        let head = read_up_to(path, HEAD).unwrap_or_default();
        if let Some((mark, _)) = String::from_utf8_lossy(&head).lines().find_map(directive) {
            let path = path.display();
            output::notice(&format!(
                "the {mark} lines in {path} are not read; `gpuyard submit --script {path}` honours them"
            ));
            return;
        }
    }
}
