//! A file of jobs, with an account of every row that isn't simulated as it is written.

mod layout;
mod record;
mod sacct;
mod time;

use std::collections::{BTreeMap, HashSet};

use anyhow::bail;
use gpuyard_core::simulation::queue::Job;
use gpuyard_core::text::{count, list};

use super::sheet::Sheet;
use super::source::Source;
use super::trace::Named;
pub use layout::Columns;
use layout::{Field, Kind, Layout};
use record::{COMPANIONS, LeftOut, Outcome, Reader};
use time::Form;

#[derive(Default)]
struct Tally {
    left_out: BTreeMap<LeftOut, usize>,
    broken_lines: usize,
    steps: usize,
    rounded: usize,
    renamed: usize,
}

/// The jobs that fit a node of `most_gpus`, and what the user must be told. Times are in millionths of the file's
/// unit, and dates become seconds after the first job was submitted.
pub fn read(source: Source, named: &Columns, most_gpus: u32) -> anyhow::Result<(Named<Job>, Vec<String>)> {
    let (header, layout) = Layout::find(&source, named)?;
    let mut wanted: Vec<&str> = layout.columns.all().collect();
    if layout.kind != Kind::Own {
        wanted.extend(COMPANIONS);
        wanted.extend(sacct::IDS);
    }
    let (sheet, broken_lines) = if header.quoting {
        (Sheet::load(&source, &header, &wanted)?, 0)
    } else {
        sacct::load(&source, &header, &wanted)?
    };
    let path = source.path.clone();
    // The text can take gigabytes.
    drop(source);

    let mut reader = Reader::new(&sheet, &layout)?;
    sheet.refuse_totals(reader.id)?;
    if layout.kind == Kind::Own && reader.id.exists() {
        sheet.names(reader.id)?;
    }
    let mut tally = Tally { broken_lines, ..Tally::default() };
    let mut jobs = gather(&sheet, &mut reader, most_gpus, &mut tally)?;
    let mut notices = tally.notices(most_gpus);
    if jobs.items.is_empty() {
        if notices.is_empty() {
            bail!("{path} has no rows below its header");
        }
        bail!(
            "no job in {path} ran on 1 to {most_gpus} GPUs ({}); check its columns and --cluster",
            notices.join("; ")
        );
    }
    if reader.moment_form.is_some_and(Form::is_date) {
        let first = jobs.items.iter().map(|job| job.submitted).min().unwrap_or_default();
        for job in &mut jobs.items {
            job.submitted = job.submitted - first;
        }
    }
    sheet.mention_garbled(reader.id);
    notices.extend(assumptions(&layout, &reader));
    Ok((jobs, notices))
}

fn gather(
    sheet: &Sheet,
    reader: &mut Reader,
    most_gpus: u32,
    tally: &mut Tally,
) -> anyhow::Result<Named<Job>> {
    let mut jobs = Named { names: Vec::new(), items: Vec::new() };
    let mut names = HashSet::new();
    let mut runs = HashSet::new();
    for row in sheet.rows() {
        match reader.read(row)? {
            Outcome::Step => tally.steps += 1,
            Outcome::LeftOut(reason) => tally.leave_out(reason),
            Outcome::Job { job, .. } if job.gpus == 0 => tally.leave_out(LeftOut::NoGpu),
            Outcome::Job { job, .. } if job.gpus > most_gpus => tally.leave_out(LeftOut::TooLarge),
            Outcome::Job { job, is_rounded } => {
                // A job that spans two of sacct's periods is in the export of both.
                let slurm_id = row.text(reader.slurm_id);
                if !slurm_id.is_empty() && !runs.insert((slurm_id, job.submitted, job.duration)) {
                    tally.leave_out(LeftOut::Repeated);
                    continue;
                }
                let mut name = reader.name(row);
                if names.contains(&name) {
                    name = format!("{name}#{}", row.line());
                    tally.renamed += 1;
                }
                names.insert(name.clone());
                tally.rounded += usize::from(is_rounded);
                jobs.names.push(name);
                jobs.items.push(job);
            }
        }
    }
    Ok(jobs)
}

/// What the figures rest on that the file doesn't say.
fn assumptions(layout: &Layout, reader: &Reader) -> Vec<String> {
    let title = |field| layout.columns.title(field);
    let mut assumptions = Vec::new();
    if reader.forms.contains(&Form::Number) && reader.forms.len() > 1 {
        assumptions
            .push("times that are plain numbers are taken as seconds, since others are dates or HH:MM:SS");
    }
    if title(Field::Submit) == title(Field::Start) {
        assumptions
            .push("each job is submitted at its recorded start, so the waits that it really had are lost");
    }
    if layout.kind == Kind::Sacct && title(Field::End).is_none() && title(Field::State).is_none() {
        assumptions.push("without End or State, a job that is still running counts as if it had ended");
    }
    assumptions.into_iter().map(str::to_owned).collect()
}

impl Tally {
    fn leave_out(&mut self, reason: LeftOut) {
        *self.left_out.entry(reason).or_default() += 1;
    }

    fn notices(&self, most_gpus: u32) -> Vec<String> {
        let mut notices = Vec::new();
        if !self.left_out.is_empty() {
            let reasons = self.left_out.iter().map(|(reason, jobs)| match reason {
                LeftOut::NeverStarted => format!("{jobs} never started"),
                LeftOut::Unfinished => format!("{jobs} with no end"),
                LeftOut::NoSubmitTime => format!("{jobs} with no submit time"),
                LeftOut::OutOfOrder => format!("{jobs} with times out of order"),
                LeftOut::NoGpu => format!("{jobs} with no GPU"),
                LeftOut::TooLarge => format!("{jobs} with more than a node's {most_gpus}"),
                LeftOut::Repeated => format!("{jobs} listed before"),
            });
            let all = count(self.left_out.values().sum(), "job");
            notices.push(format!("left out {all}: {}", list(reasons, usize::MAX)));
        }
        if self.broken_lines > 0 {
            notices.push(format!(
                "left out {} with more or fewer fields than the header; export no free text, such as JobName",
                count(self.broken_lines, "line")
            ));
        }
        if self.steps > 0 {
            notices.push(format!("skipped {}", count(self.steps, "job step")));
        }
        if self.rounded > 0 {
            notices.push(format!("rounded {} up to whole GPUs", count(self.rounded, "job")));
        }
        if self.renamed > 0 {
            notices
                .push(format!("kept {} whose id an earlier one has, as ID#LINE", count(self.renamed, "job")));
        }
        notices
    }
}

#[cfg(test)]
mod tests;
