//! Running `docker run`, `podman run` or `apptainer exec` as part of a job.
//!
//! A container gets nothing from its client's environment and need not be its descendant. So the command is given the
//! job's GPUs and a label, and the shim is told, before this process becomes the engine's client.

mod amd;
mod line;
mod rewrite;

use std::ffi::OsString;
use std::io;

use gpuyard_api::lines;
use gpuyard_core::inventory::Vendor;
use gpuyard_core::process::ProcessId;
use gpuyard_core::raw::Raw;
use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::sweep;
use gpuyard_core::units::{Bytes, MilliCpus};
use serde::{Deserialize, Serialize};

pub(crate) use self::line::{Engine, Line};
use crate::formats::attempt::{Control, Files, MARKER, Registration};
use crate::sys::error::{Doing, Error, Result};

/// Holds a job's [`ContainerResources`].
pub(crate) const RESOURCES_VARIABLE: &str = "GPUYARD_BERTH";
/// These choose the engine, and a script may have set them since the job began.
const ENGINE_VARIABLES: [&str; 2] = ["DOCKER_", "CONTAINER"];

/// What a job has, for its containers to be given.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ContainerResources {
    pub attempts: Option<Raw>,
    pub vendor: Vendor,
    pub uuids: Vec<String>,
    /// The numbers of their device files.
    #[serde(default)]
    pub minors: Vec<u32>,
    /// Whoever starts a container finds this out for itself.
    #[serde(skip)]
    pub is_fenced: bool,
    pub prefers_uuids: bool,
    pub cpus: Option<MilliCpus>,
    pub ram: Option<Bytes>,
}

pub fn starts_one(argv: &[Raw]) -> bool {
    Line::parse(argv).is_some() || wrap_shell_text(argv, "").is_some()
}

/// The command that makes `argv` contain itself; `None` unless it starts a container, or is a line of shell that begins so.
pub(crate) fn wrap(argv: &[Raw], shim: ProcessId) -> Result<Option<Vec<Raw>>, String> {
    let own = format!("/proc/{}/exe", shim.pid);
    match Line::parse(argv) {
        Some(line) if line.has_switch('d', "detach") => Err(
            "a detached container would end with its command at once; leave out -d, and use `gpuyard submit`"
                .to_owned(),
        ),
        Some(_) => Ok(Some(
            [&own, "container", "--"].map(Raw::from).into_iter().chain(argv.iter().cloned()).collect(),
        )),
        None => Ok(wrap_shell_text(argv, &own)),
    }
}

fn wrap_shell_text(argv: &[Raw], own: &str) -> Option<Vec<Raw>> {
    let (shell, arguments) = argv.split_first()?;
    if !["sh", "bash"].iter().any(|name| shell.as_path().ends_with(name)) {
        return None;
    }
    // A sweep's line has options such as `--norc` first.
    let options = arguments.iter().take_while(|word| word.lossy().starts_with("--")).count();
    let [flag, Raw::Text(text), ..] = &arguments[options..] else {
        return None;
    };
    let (before, commands) = text.split_at(sweep::commands_start(text));
    let words: Vec<_> = commands.split_whitespace().map(Raw::from).collect();
    if flag.as_os_str() != "-c" || Line::parse(&words).is_none() {
        return None;
    }
    let mut wrapped = argv.to_vec();
    wrapped[options + 2] = format!("{before}{own} container -- {}", commands.trim_start()).into();
    Some(wrapped)
}

/// Gives the command that this process is to become.
pub fn prepare(argv: Vec<OsString>) -> Result<std::process::Command> {
    let refused = |reason: &str| Error::Refused(Rejection::new(ErrorCode::Invalid, reason));
    let variable = |name: &str| std::env::var(name).ok();
    let (Some(token), Some(mut resources)) = (
        variable(MARKER),
        variable(RESOURCES_VARIABLE).and_then(|text| serde_json::from_str::<ContainerResources>(&text).ok()),
    ) else {
        return Err(refused(
            "`gpuyard container` is for a job's own script; elsewhere, use `gpuyard run -- docker run …`",
        ));
    };
    let argv: Vec<_> = argv.into_iter().map(Raw::from).collect();
    let line = Line::parse(&argv).ok_or_else(|| refused("the command must be `docker run`, `podman run`, or apptainer's `exec`, `run` or `shell`, with an image"))?;
    let mut command = std::process::Command::new(argv[0].as_os_str());
    if line.engine == Engine::Apptainer {
        command
            .args(rewrite::for_apptainer(&line, &resources).iter().map(Raw::as_os_str))
            .envs(rewrite::apptainer_variables(&argv[0], variable));
        return Ok(command);
    }
    if variable("GPUYARD_MOVE").is_some_and(|means| means == "live") {
        return Err(refused(
            "a container has only its own GPUs, so it can't be moved live; use --move restart",
        ));
    }
    let client = crate::sys::os::this_process()?;
    let label = format!("io.gpuyard.attempt={token}.{}.{}", client.pid, client.start);
    let is_root = rustix::process::geteuid().is_root();
    resources.is_fenced = resources.vendor == Vendor::Amd && amd::is_fenced();
    let arguments = rewrite::for_engine(&line, &resources, &label, is_root, variable).map_err(refused)?;
    command.args(arguments.iter().map(Raw::as_os_str));
    let chooses_engine = |(name, _): &(OsString, OsString)| {
        ENGINE_VARIABLES.iter().any(|start| name.to_string_lossy().starts_with(start))
    };
    let variables =
        std::env::vars_os().filter(chooses_engine).map(|(name, value)| (name.into(), value.into())).collect();
    let registration =
        Control::Contain(Registration { engine: line.before_verb.to_vec(), variables, label, client });
    let attempts = resources.attempts.ok_or(io::ErrorKind::NotFound).doing("find the job's shim")?;
    register(&Files::new(attempts.as_path(), &token), &registration)
        .doing("tell the job's shim of the container")?;
    Ok(command)
}

fn register(files: &Files, registration: &Control) -> io::Result<()> {
    // Others write to the pipe too, and only a short write is whole.
    if lines::encode(registration).len() > libc::PIPE_BUF {
        return Err(io::Error::other("the engine's options and variables take more than 4K"));
    }
    lines::send(files.connect()?, registration)
}

#[cfg(test)]
mod tests {
    use gpuyard_core::sweep::Shell;

    use super::*;

    #[test]
    fn a_sweeps_line_that_starts_a_container_is_wrapped_under_every_shell() {
        for shell in [Shell::Sh, Shell::Bash, Shell::BashWithEnvFile] {
            let argv = |line: &str| shell.command(line).into_iter().map(Raw::from).collect::<Vec<_>>();
            assert_eq!(
                wrap_shell_text(&argv("docker run img &> log"), "own"),
                Some(argv("own container -- docker run img &> log"))
            );
            assert_eq!(wrap_shell_text(&argv("docker ps"), "own"), None);
        }
    }
}
