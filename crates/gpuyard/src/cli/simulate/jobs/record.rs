//! One row of a file of jobs, as a job or as the reason why it isn't one.

use std::collections::BTreeSet;

use gpuyard_core::simulation::queue::Job;
use gpuyard_core::units::Millis;
use jiff::tz::TimeZone;

use super::layout::{Field, Kind, Layout};
use super::sacct;
use super::time::{self, Form, Time, TimeConventions};
use crate::cli::simulate::number::MILLION;
use crate::cli::simulate::sheet::{Column, Row, Sheet};
use crate::cli::simulate::trace::MOST_GPUS;

/// Columns of Alibaba's traces that are read beside those of the layout.
pub const COMPANIONS: [&str; 4] = ["task_name", "inst_num", "worker_num", "gpu_milli"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LeftOut {
    NeverStarted,
    Unfinished,
    NoSubmitTime,
    OutOfOrder,
    NoGpu,
    TooLarge,
    Repeated,
}

pub enum Outcome {
    /// Times are in millionths of the file's unit. `is_rounded` says that it asked for part of a GPU.
    Job {
        job: Job,
        is_rounded: bool,
    },
    Step,
    LeftOut(LeftOut),
}

/// How a row says how many GPUs it takes.
enum Gpus {
    Whole(Column),
    /// The first of Slurm's lists of resources that has any.
    Listed(Vec<Column>),
    /// So many for each instance, where `per_gpu` make one GPU.
    Shares {
        each: Column,
        per_gpu: u64,
        instances: Column,
        milli: Column,
    },
}

pub struct Reader {
    kind: Kind,
    conventions: TimeConventions,
    pub id: Column,
    /// In Slurm's records this tells steps and repeats, whichever column names the jobs.
    pub slurm_id: Column,
    /// With the id, this names a row of Alibaba's 2020 trace.
    task: Column,
    submit: Column,
    start: Column,
    end: Column,
    duration: Column,
    limit: Column,
    state: Column,
    allocated: Column,
    gpus: Gpus,
    /// Slurm's raw fields are numbers with a known unit, given here in seconds.
    duration_unit: Option<u64>,
    limit_unit: Option<u64>,
    /// The form of the first moment read, which all others must share.
    pub moment_form: Option<Form>,
    /// The forms of all the times read.
    pub forms: BTreeSet<Form>,
}

impl Gpus {
    fn new(sheet: &Sheet, layout: &Layout) -> anyhow::Result<Self> {
        let title = layout.columns.title(Field::Gpus).unwrap_or_default();
        if layout.kind == Kind::Own {
            let [column] = sheet.whole_columns([title])?;
            return Ok(Self::Whole(column));
        }
        let column = sheet.column(title)?;
        let is_list = |row: Row| row.text(column).contains('=') || row.text(column).starts_with("gpu:");
        if sacct::RESOURCES.contains(&title) || sheet.rows().any(is_list) {
            let lists = layout.columns.titles(Field::Gpus).map(|title| sheet.column(title));
            return Ok(Self::Listed(lists.collect::<Result<_, _>>()?));
        }
        let (per_gpu, instances) = match title {
            "plan_gpu" => (100, sheet.decimal_column("inst_num")?),
            "gpu_request" => (1, sheet.decimal_column("worker_num")?),
            _ => (1, Column::default()),
        };
        let [milli] = sheet.whole_columns(["gpu_milli"])?;
        Ok(Self::Shares { each: sheet.decimal_column(title)?, per_gpu, instances, milli })
    }

    /// The whole GPUs that the row takes, and whether that is more than it asked for.
    fn read(&self, row: Row) -> anyhow::Result<(u64, bool)> {
        match self {
            Self::Whole(column) => Ok((row.whole(*column, MOST_GPUS)?, false)),
            Self::Listed(columns) => {
                for column in columns {
                    let gpus = sacct::gpus(row.text(*column)).ok_or_else(|| {
                        row.invalid(*column, "has no readable count of GPUs; write one like gres/gpu=2")
                    })?;
                    if gpus > 0 {
                        return Ok((gpus, false));
                    }
                }
                Ok((0, false))
            }
            Self::Shares { each, .. } if time::is_absent(row.text(*each)) => Ok((0, false)),
            Self::Shares { each, per_gpu, instances, milli } => {
                let instances =
                    if time::is_absent(row.text(*instances)) { 1 } else { row.whole(*instances, MOST_GPUS)? };
                let asked = row.decimal(*each)?.0.saturating_mul(instances);
                let is_share = !time::is_absent(row.text(*milli)) && row.whole(*milli, u64::MAX)? < 1000;
                Ok((asked.div_ceil(per_gpu * MILLION), is_share || !asked.is_multiple_of(per_gpu * MILLION)))
            }
        }
    }
}

impl Reader {
    pub fn new(sheet: &Sheet, layout: &Layout) -> anyhow::Result<Self> {
        let title = |field| layout.columns.title(field);
        let text = |field| title(field).map_or(Ok(Column::default()), |title| sheet.column(title));
        let time = |field| title(field).map_or(Ok(Column::default()), |title| sheet.decimal_column(title));
        let is_sacct = layout.kind == Kind::Sacct;
        // `sacct` prints local time. Where other files come from is unknown, so their clocks never change.
        let zone = if is_sacct { TimeZone::system() } else { TimeZone::UTC };
        let gpus = Gpus::new(sheet, layout)?;
        let mut slurm_id = Column::default();
        if is_sacct || matches!(gpus, Gpus::Listed(_)) {
            for title in sacct::IDS.into_iter().chain(title(Field::Id)) {
                if !slurm_id.exists() {
                    slurm_id = sheet.column(title)?;
                }
            }
        }
        Ok(Self {
            kind: layout.kind,
            slurm_id,
            conventions: TimeConventions { zone, omits_hours: is_sacct },
            id: text(Field::Id)?,
            task: if title(Field::Id) == Some("job_name") {
                sheet.column("task_name")?
            } else {
                Column::default()
            },
            submit: time(Field::Submit)?,
            start: time(Field::Start)?,
            end: time(Field::End)?,
            duration: time(Field::Duration)?,
            limit: time(Field::Limit)?,
            state: text(Field::State)?,
            allocated: sheet.column("alloctres")?,
            gpus,
            duration_unit: (title(Field::Duration) == Some("elapsedraw")).then_some(1),
            limit_unit: (title(Field::Limit) == Some("timelimitraw")).then_some(60),
            moment_form: None,
            forms: BTreeSet::new(),
        })
    }

    /// The row's id, or its line if it has none.
    pub fn name(&self, row: Row) -> String {
        match (row.text(self.id), row.text(self.task)) {
            ("", _) => row.line().to_string(),
            (id, "") => id.to_owned(),
            (id, task) => format!("{id}/{task}"),
        }
    }

    pub fn read(&mut self, row: Row) -> anyhow::Result<Outcome> {
        if sacct::is_step(row.text(self.slurm_id)) {
            return Ok(Outcome::Step);
        }
        let (submitted, duration) = match self.times(row)? {
            Ok(times) => times,
            Err(reason) => return Ok(Outcome::LeftOut(reason)),
        };
        let (gpus, is_rounded) = self.gpus.read(row)?;
        let mut limit = self.limit(row)?;
        if self.kind == Kind::Sacct {
            // Slurm lets a job overrun, and the job held its GPUs for all of that time.
            limit = limit.map(|limit| limit.max(duration));
        }
        let gpus = gpus.try_into().unwrap_or(u32::MAX);
        Ok(Outcome::Job { job: Job { gpus, submitted, duration, limit }, is_rounded })
    }

    /// When the job was submitted, and for how long it ran.
    fn times(&mut self, row: Row) -> anyhow::Result<Result<(Millis, Millis), LeftOut>> {
        let state = row.text(self.state).split([' ', '+']).next().unwrap_or_default().to_ascii_lowercase();
        match state.as_str() {
            "pending" | "waiting" => return Ok(Err(LeftOut::NeverStarted)),
            "running" | "suspended" => return Ok(Err(LeftOut::Unfinished)),
            _ => {}
        }
        let Some(submitted) = self.moment(row, self.submit)? else { return Ok(Err(LeftOut::NoSubmitTime)) };
        let start = self.moment(row, self.start)?;
        if self.start.exists() && start.is_none() {
            return Ok(Err(LeftOut::NeverStarted));
        }
        let end = self.moment(row, self.end)?;
        if self.end.exists() && end.is_none() {
            return Ok(Err(LeftOut::Unfinished));
        }
        let duration = match (self.length(row, self.duration, self.duration_unit)?, start.zip(end)) {
            (Some(duration), _) => duration,
            (None, Some((start, end))) if submitted <= start && start <= end => end - start,
            (None, Some(_)) => return Ok(Err(LeftOut::OutOfOrder)),
            (None, None) => return Ok(Err(LeftOut::Unfinished)),
        };
        // Older versions of Slurm give a job that is cancelled in the queue a start, equal to its end.
        let has_nothing = self.kind == Kind::Sacct && state.is_empty() && row.text(self.allocated).is_empty();
        if duration == Millis::ZERO && (state == "cancelled" || has_nothing) {
            return Ok(Err(LeftOut::NeverStarted));
        }
        Ok(Ok((submitted, duration)))
    }

    fn limit(&mut self, row: Row) -> anyhow::Result<Option<Millis>> {
        let text = row.text(self.limit);
        if time::is_absent(text)
            || ["unlimited", "partition_limit"].iter().any(|word| text.eq_ignore_ascii_case(word))
        {
            return Ok(None);
        }
        Ok(self.length(row, self.limit, self.limit_unit)?.filter(|limit| limit.0 > 0))
    }

    fn time(&self, row: Row, column: Column) -> anyhow::Result<Option<Time>> {
        let text = row.text(column);
        if !column.exists() || (self.kind != Kind::Own && time::is_absent(text)) {
            return Ok(None);
        }
        match time::read(text, &self.conventions).map_err(|problem| row.invalid(column, problem))? {
            Some(time) => Ok(Some(time)),
            None => Ok(Some(Time { form: Form::Number, value: row.decimal(column)?.0 })),
        }
    }

    fn moment(&mut self, row: Row, column: Column) -> anyhow::Result<Option<Millis>> {
        let Some(time) = self.time(row, column)? else { return Ok(None) };
        if self.kind == Kind::Sacct && time.form == Form::Number && !time.value.is_multiple_of(MILLION) {
            return Err(row
                .invalid(column, "looks like a spreadsheet's count of days; use the file that sacct wrote"));
        }
        let first = *self.moment_form.get_or_insert(time.form);
        if time.form != first {
            let problem = format!(
                "is {}, but the first job's time is {}; write all in one way",
                time.form.name(),
                first.name()
            );
            return Err(row.invalid(column, problem));
        }
        self.forms.insert(time.form);
        Ok(Some(Millis(time.value)))
    }

    fn length(&mut self, row: Row, column: Column, unit: Option<u64>) -> anyhow::Result<Option<Millis>> {
        let Some(time) = self.time(row, column)? else { return Ok(None) };
        if time.form.is_date() {
            return Err(
                row.invalid(column, "is a date; it must be a length of time, such as 5400 or 01:30:00")
            );
        }
        if let Some(seconds) = unit.filter(|_| time.form == Form::Number) {
            return Ok(Some(Millis(time.value.saturating_mul(seconds))));
        }
        // Zero is the same in every unit.
        if time.value > 0 {
            self.forms.insert(time.form);
        }
        Ok(Some(Millis(time.value)))
    }
}
