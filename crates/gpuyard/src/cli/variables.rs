//! `--env`: the variables that a job is given by name.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, ensure};
use gpuyard_core::raw::Raw;

/// These choose the queue, so a `run` that took them would be in another.
const RESERVED: [&str; 4] = ["GPUYARD_HOME", "GPUYARD_HOST", "HOME", "XDG_STATE_HOME"];

/// Each is `NAME=VALUE`, or a `NAME` that has its value here. Of two with one name, the later stays.
pub fn resolve(words: &[OsString]) -> anyhow::Result<Vec<(Raw, Raw)>> {
    let mut context = gpuyard_api::invocation::Context::default();
    for word in words {
        let mut parts =
            word.as_bytes().splitn(2, |byte| *byte == b'=').map(|part| OsString::from_vec(part.to_vec()));
        let name =
            parts.next().filter(|name| !name.is_empty()).context("--env needs a name, as in --env SEED=1")?;
        ensure!(
            !RESERVED.iter().any(|own| name == *own),
            "--env can't change {}, which chooses the queue; have the job set it",
            name.display()
        );
        let value = parts.next().or_else(|| std::env::var_os(&name));
        let value = value.with_context(|| {
            format!("--env {0}: it is not set here; export it, or write --env {0}=VALUE", name.display())
        })?;
        context.set(name.into(), value.into());
    }
    Ok(context.variables)
}

/// A foreground job inherits this process's environment. So unless that has them all, the program starts again with them.
pub fn adopt(variables: &[(Raw, Raw)]) -> anyhow::Result<()> {
    let pairs = || variables.iter().map(|(name, value)| (name.as_os_str(), value.as_os_str()));
    if pairs().all(|(name, value)| std::env::var_os(name).as_deref() == Some(value)) {
        return Ok(());
    }
    let mut words = std::env::args_os();
    let error = Command::new(std::env::current_exe()?)
        .arg0(words.next().unwrap_or_default())
        .args(words)
        .envs(pairs())
        .exec();
    Err(error).context("can't set the variables of --env")
}
