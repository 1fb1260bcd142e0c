//! Turning a file of commands, or one command and some lists of values, into a sweep's jobs.

mod axis;
mod file;
mod grid;
mod quoting;
mod script;
mod shell;
mod template;

pub use self::axis::{Axis, AxisError};
pub use self::file::commands;
pub use self::grid::Grid;
pub use self::script::ScriptSign;
pub use self::shell::{Shell, commands_start};
pub use self::template::Template;

pub const MOST_JOBS: usize = 100_000;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SweepError {
    #[error("it isn't text; save it as UTF-8")]
    NotText,
    #[error("it has no command; write one on each line")]
    Empty,
    #[error("line {0} ends in a backslash; each line is a job of its own, so join it with the next")]
    Continued(usize),
    #[error(
        "line {0} {1}, but each line is a job with a shell of its own; submit a script as one job, \
         with `gpuyard submit -- bash FILE`, or join each job's steps on one line with &&"
    )]
    Script(usize, ScriptSign),
    #[error(
        "it is a program for {0}, not a list of commands; submit it as one job, with `gpuyard submit -- {0} FILE`"
    )]
    Program(String),
    #[error("a sweep is limited to {MOST_JOBS} jobs; split it")]
    TooLarge,
    #[error("--each has no {{{0}}}, only {1}; for the braces themselves, write {{{{{0}}}}}")]
    Unknown(String, String),
    #[error("the command has no {{{0}}}, so its jobs would be alike; add that, or drop --each {0}")]
    Unused(String),
    #[error("--each {0} is given twice; put its values in one list")]
    Repeated(String),
    #[error(
        "--each doesn't fill {sign}{{{inside}}}; write {{{name}}} for its value, \
         or {sign}{{{{{inside}}}}} to pass that text on as it is"
    )]
    NearMiss { name: String, sign: &'static str, inside: String },
    #[error("--each sets no variable, so the shell's ${0} wouldn't have its value; write {{{0}}}")]
    Variable(String),
    #[error(
        "the shell would change the value `{value}` of --each {name}; \
         pass it as an argument, as in: sh -c 'train \"$1\"' sh {{{name}}}"
    )]
    ReadByShell { name: String, value: String },
}
