//! Filling in `--output` for each job of a submission.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use anyhow::{Context, bail, ensure};
use gpuyard_api::invocation::Command;
use gpuyard_api::protocol::Point;
use gpuyard_core::job::ARRAY_MARK;
use gpuyard_core::raw::Raw;
use gpuyard_core::sweep::{Axis, Grid, SweepError};

/// No argument can hold a NUL, so no value is ever taken for one of these.
const ID: &str = "\0i";
const NAME: &str = "\0n";

/// `points` are those of `axes`, or any number if there are none. Only the daemon knows the ids, so their places stay open.
pub fn fill(path: &OsStr, axes: &[Axis], points: &mut [Point], is_array: bool) -> anyhow::Result<()> {
    ensure!(
        !path.is_empty() && !path.as_bytes().ends_with(b"/"),
        "--output must name a file, such as logs/{{id}}.log"
    );
    let mut axes = axes.to_vec();
    for (name, mark) in
        [("id", ID), ("name", NAME)].into_iter().chain(is_array.then_some(("array", ARRAY_MARK)))
    {
        if axes.iter().all(|axis| axis.name() != name) {
            axes.push(Axis::constant(name, mark));
        }
    }
    let grid = Grid::new(&axes)?;
    let template = match grid.template(path.as_bytes()) {
        Err(SweepError::Unknown(name, known)) => {
            bail!("--output can't fill {{{name}}}, only {known}; for the braces themselves, double them")
        }
        template => template.context("--output can't be filled in")?,
    };
    let mut taken = BTreeSet::new();
    for (number, Point(name, argv, output)) in points.iter_mut().enumerate() {
        let name = name.clone().unwrap_or_else(|| Command::name_of_words(argv)).replace('/', "_");
        let pieces = pieces(&grid.fill(&template, number % grid.points), &name);
        ensure!(
            pieces.len() > 1 || taken.insert(pieces[0].clone()),
            "several jobs would write to {:?}; put {{id}} in --output, or the name of each --each",
            String::from_utf8_lossy(&pieces[0])
        );
        *output = pieces.into_iter().map(|piece| Raw::from(OsString::from_vec(piece))).collect();
    }
    Ok(())
}

/// The text between the marks for the id, of which there is at least one piece.
fn pieces(marked: &[u8], name: &str) -> Vec<Vec<u8>> {
    let mut parts = marked.split(|byte| *byte == 0);
    let mut pieces = Vec::new();
    let mut piece = parts.next().unwrap_or_default().to_vec();
    for (mark, text) in parts.filter_map(<[u8]>::split_first) {
        if ID.as_bytes().ends_with(&[*mark]) {
            pieces.push(std::mem::take(&mut piece));
        } else if ARRAY_MARK.as_bytes().ends_with(&[*mark]) {
            piece.extend(ARRAY_MARK.as_bytes());
        } else {
            piece.extend(name.as_bytes());
        }
        piece.extend(text);
    }
    pieces.push(piece);
    pieces
}
