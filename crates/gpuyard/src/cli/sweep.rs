//! The jobs of `submit --from` and `submit --each`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use gpuyard_agent::sys::invocation::is_on_path;
use gpuyard_api::invocation::Command;
use gpuyard_api::protocol::{LARGEST_REQUEST, Point};
use gpuyard_core::raw::Raw;
use gpuyard_core::sweep::{self, Axis, Grid, Shell};

/// Linux passes no longer argument to a program.
const LONGEST_WORD: usize = (128 << 10) - 1;

pub fn from_file(path: &Path, name: Option<&str>) -> anyhow::Result<Vec<Point>> {
    if path == Path::new("-") {
        return read_points(io::stdin(), name).context("nothing was queued from standard input");
    }
    let failure = || format!("nothing was queued from {}", path.display());
    read_points(File::open(path).with_context(failure)?, name).with_context(failure)
}

fn read_points(source: impl Read, name: Option<&str>) -> anyhow::Result<Vec<Point>> {
    let mut bytes = Vec::new();
    source.take(LARGEST_REQUEST.0 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= LARGEST_REQUEST.0, "it is limited to {LARGEST_REQUEST}; split it");
    let shell = shell();
    let mut points = Vec::new();
    for line in sweep::commands(&bytes)? {
        let argv = shell.command(&line);
        ensure!(
            argv.iter().all(|word| word.len() <= LONGEST_WORD),
            "a line is limited to 128K; put that command in a script"
        );
        let name = name.map_or_else(|| Command::name_of_line(&line), str::to_owned);
        points.push(Point(
            Some(name).filter(|name| !name.is_empty()),
            argv.into_iter().map(Raw::from).collect(),
            Vec::new(),
        ));
    }
    Ok(points)
}

/// A job has its submitter's environment, so it finds the same shell as we do.
fn shell() -> Shell {
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    if !is_on_path(Path::new("bash"), Some(&path)) {
        Shell::Sh
    } else if std::env::var_os("BASH_ENV").is_some_and(|file| !file.is_empty()) {
        Shell::BashWithEnvFile
    } else {
        Shell::Bash
    }
}

pub fn from_grid(axes: &[Axis], argv: &[Raw], name: Option<&str>) -> anyhow::Result<Vec<Point>> {
    refuse_stray_values(axes, argv)?;
    let grid = Grid::new(axes)?;
    let words: Vec<_> = argv.iter().map(|word| word.as_os_str().as_bytes()).collect();
    let words = grid.command(&words)?;
    let name = name.map(|name| grid.template(name.as_bytes())).transpose()?;
    let mut size = 0;
    let mut points = Vec::new();
    for number in 0..grid.points {
        let argv: Vec<_> = words.iter().map(|word| grid.fill(word, number)).collect();
        size += argv.iter().map(|word| word.len() as u64 + 1).sum::<u64>();
        ensure!(
            size <= LARGEST_REQUEST.0,
            "a sweep's commands are limited to {LARGEST_REQUEST} together; split it"
        );
        let name = name.as_ref().map(|name| String::from_utf8_lossy(&grid.fill(name, number)).into_owned());
        points.push(Point(
            name,
            argv.into_iter().map(|word| OsString::from_vec(word).into()).collect(),
            Vec::new(),
        ));
    }
    Ok(points)
}

/// In `--each seed=1 2 3 -- train` the later values become the command. Bash makes the like of `seed={1,2,3}`.
fn refuse_stray_values(axes: &[Axis], argv: &[Raw]) -> anyhow::Result<()> {
    let Some(program) = argv.first() else {
        return Ok(());
    };
    let first = program.lossy();
    let in_command = argv.iter().filter(|word| word.as_os_str() == "--").count();
    if std::env::args_os().filter(|word| word == "--").count() > in_command {
        // A `--` came before the command, so that begins where its user meant it to.
        return Ok(());
    }
    if axes.iter().any(|axis| first.starts_with(&format!("{}=", axis.name()))) {
        bail!(
            "{first:?} would be taken for the command; if your shell expanded braces, \
             leave them out, as in --each seed=1,2,3, or quote the list"
        );
    }
    // In `--each n=1,2 cargo run -- {n}` the `--` is the program's own.
    let is_program = first.contains('{')
        || is_executable(program.as_path())
        || is_on_path(program.as_path(), std::env::var_os("PATH").as_deref());
    if in_command > 0 && !is_program {
        bail!(
            "{first:?} would be taken for the command; join --each's values with commas, \
             give each name its own --each, and put -- before the command"
        );
    }
    Ok(())
}

fn is_executable(path: &Path) -> bool {
    path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok()
}
