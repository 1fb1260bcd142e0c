//! The jobs of `submit --from` and `submit --each`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::{Context, ensure};
use gpuyard_agent::invocation::{Command, Raw};
use gpuyard_agent::protocol::{LARGEST_REQUEST, Point};
use gpuyard_core::sweep::{self, Axis, Grid};

/// Linux passes no longer argument to a program.
const LONGEST_LINE: usize = (128 << 10) - 1;

pub fn from_file(path: &Path, name: Option<&str>) -> anyhow::Result<Vec<Point>> {
    let is_input = path == Path::new("-");
    let read = || {
        let (source, mut bytes): (Box<dyn Read>, _) =
            (if is_input { Box::new(io::stdin()) } else { Box::new(File::open(path)?) }, Vec::new());
        source.take(LARGEST_REQUEST.0 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= LARGEST_REQUEST.0, "it is limited to {LARGEST_REQUEST}; split it");
        let lines = sweep::commands(&bytes)?;
        ensure!(
            lines.iter().all(|line| line.len() <= LONGEST_LINE),
            "a line is limited to 128K; put that command in a script"
        );
        Ok(lines)
    };
    let lines = read().with_context(|| {
        format!(
            "nothing was queued from {}",
            if is_input { Path::new("standard input") } else { path }.display()
        )
    })?;
    let point = |line: String| {
        let name = name.map_or_else(|| Command::name_of_line(&line), str::to_owned);
        Point(Some(name).filter(|name| !name.is_empty()), vec!["sh".into(), "-c".into(), line.into()])
    };
    Ok(lines.into_iter().map(point).collect())
}

pub fn from_grid(axes: &[Axis], argv: &[Raw], name: Option<&str>) -> anyhow::Result<Vec<Point>> {
    let grid = Grid::new(axes)?;
    let words = grid.command(argv.iter().map(|word| word.as_os_str().as_bytes()))?;
    let name = name.map(|name| grid.template(name.as_bytes())).transpose()?;
    let mut size = 0;
    let point = |number| {
        let argv: Vec<_> = words.iter().map(|word| grid.fill(word, number)).collect();
        size += argv.iter().map(|word| word.len() as u64 + 1).sum::<u64>();
        ensure!(
            size <= LARGEST_REQUEST.0,
            "a sweep's commands are limited to {LARGEST_REQUEST} together; split it"
        );
        let name = name.as_ref().map(|name| String::from_utf8_lossy(&grid.fill(name, number)).into_owned());
        Ok(Point(name, argv.into_iter().map(|word| OsString::from_vec(word).into()).collect()))
    };
    (0..grid.points).map(point).collect()
}
