//! Which column of a file of jobs is which.

use std::fmt;
use std::str::FromStr;

use anyhow::bail;
use gpuyard_core::text::{list, one_of};

use super::sacct;
use crate::cli::simulate::source::{self, Header, Source, plain};
use crate::cli::table::shortened;

use Field::{Duration, End, Gpus, Id, Limit, Start, State, Submit};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Field {
    Id,
    Submit,
    Start,
    End,
    Duration,
    Limit,
    Gpus,
    State,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A file written for gpuyard, where a gap is a mistake.
    Own,
    Sacct,
    /// Any other scheduler's record, where a gap is a job that didn't run to its end.
    Recorded,
}

/// Fields, and the plain titles of their columns. Where a field comes twice, the first is preferred.
#[derive(Debug, Clone, Default)]
pub struct Columns(Vec<(Field, String)>);

pub struct Layout {
    pub kind: Kind,
    pub columns: Columns,
}

/// The first that fits a header is used.
#[rustfmt::skip]
const KNOWN: [(Kind, &[(Field, &str)]); 8] = [
    (Kind::Own, &[
        (Id, "job_id"), (Gpus, "num_gpu"), (Submit, "submit_time"), (Duration, "duration"), (Limit, "time_limit"),
    ]),
    (Kind::Sacct, &[
        (Id, "jobid"), (Id, "jobidraw"), (Id, "job_id"),
        (Submit, "submit"), (Start, "start"), (End, "end"), (State, "state"),
        (Duration, "elapsedraw"), (Duration, "elapsed"), (Limit, "timelimit"), (Limit, "timelimitraw"),
        (Gpus, sacct::RESOURCES[0]), (Gpus, sacct::RESOURCES[1]), (Gpus, sacct::RESOURCES[2]),
    ]),
    // This is Helios and Acme. Their `duration` is passed over, because in Acme's Kalos it includes the wait.
    (Kind::Recorded, &[
        (Id, "job_id"), (Gpus, "gpu_num"), (Gpus, "num_gpu"), (Submit, "submit_time"), (Start, "start_time"),
        (End, "end_time"), (State, "state"), (Limit, "time_limit"),
    ]),
    // This is an extract of those that has no start or end.
    (Kind::Recorded, &[
        (Id, "job_id"), (Gpus, "gpu_num"), (Submit, "submit_time"), (Duration, "duration"), (State, "state"),
        (Limit, "time_limit"),
    ]),
    // These are Alibaba's of 2020, 2023, 2025 and 2026.
    (Kind::Recorded, &[
        (Id, "job_name"), (Gpus, "plan_gpu"), (Submit, "start_time"), (Start, "start_time"), (End, "end_time"),
        (State, "status"),
    ]),
    (Kind::Recorded, &[
        (Id, "name"), (Gpus, "num_gpu"), (Submit, "creation_time"), (Start, "scheduled_time"), (End, "deletion_time"),
    ]),
    (Kind::Recorded, &[
        (Id, "instance_sn"), (Gpus, "gpu_request"), (Submit, "creation_time"), (Start, "scheduled_time"),
        (End, "deletion_time"),
    ]),
    (Kind::Recorded, &[(Id, "job_name"), (Gpus, "gpu_request"), (Submit, "submit_time"), (Duration, "duration")]),
];

/// Alibaba publishes `pai_task_table.csv` without this, its header.
const PAI_TASKS: &str =
    "job_name,task_name,inst_num,status,start_time,end_time,plan_cpu,plan_mem,plan_gpu,gpu_type";

impl fmt::Display for Field {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Columns {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut columns = Self::default();
        for pair in text.split(',') {
            let Some((field, title)) = pair.split_once('=').filter(|(_, title)| !plain(title).is_empty())
            else {
                return Err("write it like submit=NAME,duration=NAME,gpus=NAME".to_owned());
            };
            let field = one_of(field, &[Submit, Gpus, Duration, Start, End, Id, Limit])
                .map_err(|problem| format!("`{field}` isn't a field; {problem}"))?;
            if columns.has(field) {
                return Err(format!("{field} is given twice; name one column for it"));
            }
            columns.0.push((field, plain(title)));
        }
        Ok(columns)
    }
}

impl Columns {
    pub fn all(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(_, title)| title.as_str())
    }

    pub fn titles(&self, field: Field) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(own, _)| *own == field).map(|(_, title)| title.as_str())
    }

    pub fn title(&self, field: Field) -> Option<&str> {
        self.titles(field).next()
    }

    fn has(&self, field: Field) -> bool {
        self.title(field).is_some()
    }
}

impl Layout {
    /// The layout that the header comes nearest to, with the columns that the user `named` in place of its own.
    fn nearest(header: &Header, named: &Columns) -> Self {
        let unaided = Columns::default();
        let known = KNOWN.iter().min_by_key(|(kind, columns)| {
            let layout = Self::new(*kind, columns, header, named);
            let lacks_unaided = Self::new(*kind, columns, header, &unaided).lacking().len();
            (layout.lacking().len(), lacks_unaided, !layout.columns.has(Id))
        });
        let (kind, columns) = known.unwrap_or(&KNOWN[0]);
        Self::new(*kind, columns, header, named)
    }

    fn new(kind: Kind, known: &[(Field, &str)], header: &Header, named: &Columns) -> Self {
        let mut columns = named.clone();
        for (field, title) in known {
            let is_replaced = named.has(*field) || (*field == Duration && named.has(End));
            if !is_replaced {
                columns.0.push((*field, (*title).to_owned()));
            }
        }
        columns.0.retain(|(_, title)| header.has(title));
        // Any log may have columns called `submit` and `end`, so those don't make it Slurm's.
        let is_slurms = sacct::IDS.iter().chain(&sacct::RESOURCES).any(|title| header.has(title));
        let kind = match kind {
            Kind::Own if !named.0.is_empty() => Kind::Recorded,
            Kind::Sacct if !is_slurms => Kind::Recorded,
            kind => kind,
        };
        Self { kind, columns }
    }

    fn lacking(&self) -> Vec<Field> {
        let has = |field| self.columns.has(field);
        let mut lacking = Vec::new();
        // Without an id, each of Slurm's steps would pass for one more job.
        if !has(Id) && self.columns.titles(Gpus).any(|title| sacct::RESOURCES.contains(&title)) {
            lacking.push(Id);
        }
        if !has(Submit) {
            lacking.push(Submit);
        }
        if !(has(Duration) || (has(Start) && has(End))) {
            lacking.push(Duration);
        }
        if !has(Gpus) {
            lacking.push(Gpus);
        }
        lacking
    }

    pub fn find(source: &Source, named: &Columns) -> anyhow::Result<(Header, Self)> {
        let path = &source.path;
        let mut candidates = source.candidates()?;
        let first_line = candidates.first().map(|row| row.line);
        if let Some(row) = candidates.iter().find(|row| Some(row.line) == first_line && is_pai_task(row)) {
            candidates = vec![Header::new(PAI_TASKS.split(','), 0, row.separator)];
        }
        let lacks = |header: &Header| {
            let unknown = named.all().filter(|title| !header.has(title)).count();
            unknown + Self::nearest(header, named).lacking().len()
        };
        let Some(mut header) = source::likeliest(candidates, lacks) else {
            bail!("{path} is empty; it needs a header with job_id, num_gpu, submit_time and duration");
        };
        let place = format!("{path}:{}", header.line.max(1));
        let written = header.written.iter().filter(|title| !title.is_empty());
        let present = list(written.map(|title| shortened(title, 40)), 150);
        if let Some(title) = named.all().find(|title| !header.has(title)) {
            bail!("{place}: --columns names {title}, which is missing; the columns are {present}");
        }
        let layout = Self::nearest(&header, named);
        let lacking = layout.lacking();
        if !lacking.is_empty() {
            let example: Vec<String> = lacking.iter().map(|field| format!("{field}=NAME")).collect();
            let is_slurms =
                layout.kind == Kind::Sacct || header.separator == b'|' || source.line(1).contains("JobID");
            let export = if is_slurms {
                ", or export with sacct -P -o JobID,Submit,Start,End,Elapsed,AllocTRES"
            } else {
                ""
            };
            bail!(
                "{place}: no column is known to hold {}; the columns are {present}. Say which with --columns {}{export}",
                list(&lacking, usize::MAX),
                example.join(",")
            );
        }
        // `sacct` quotes nothing, though a program that saved its output again may have.
        if layout.kind == Kind::Sacct && header.separator == b'|' && !source.line(header.line).contains('"') {
            header.quoting = false;
        }
        Ok((header, layout))
    }
}

fn is_pai_task(row: &Header) -> bool {
    let is_number = |cell: &String| cell.is_empty() || cell.parse::<f64>().is_ok();
    match row.written.as_slice() {
        [_, _, instances, status, figures @ .., _] if figures.len() == 5 => {
            ["Terminated", "Failed", "Running", "Waiting"].contains(&status.as_str())
                && is_number(instances)
                && figures.iter().all(is_number)
        }
        _ => false,
    }
}
