//! What is particular to the output of Slurm's `sacct`.

use crate::cli::simulate::sheet::Sheet;
use crate::cli::simulate::source::{Header, Source};

pub const IDS: [&str; 2] = ["jobid", "jobidraw"];
/// The fields that list a job's resources, in the order in which they are believed.
pub const RESOURCES: [&str; 3] = ["alloctres", "allocgres", "reqtres"];
/// The fields whose text may hold a bar, which `sacct` doesn't escape.
const FREE_TEXT: [&str; 11] = [
    "jobname",
    "constraints",
    "comment",
    "admincomment",
    "systemcomment",
    "extra",
    "submitline",
    "workdir",
    "stdin",
    "stdout",
    "stderr",
];

/// Reads bar-separated rows, in which nothing is quoted. It also counts the lines whose fields can't be told apart.
pub fn load(source: &Source, header: &Header, wanted: &[&str]) -> anyhow::Result<(Sheet, usize)> {
    let titles = &header.titles;
    let is_free = |title: &String| FREE_TEXT.contains(&title.as_str());
    let first_free = titles.iter().position(is_free);
    let last_free = titles.iter().rposition(is_free);
    // Fields are counted from the left up to the free text, and from the right after it.
    let may_skip_bars = first_free.zip(last_free).is_some_and(|(first, last)| {
        !titles[first..=last].iter().any(|title| wanted.contains(&title.as_str()))
    });
    let named = titles.iter().rposition(|title| !title.is_empty()).map_or(0, |last| last + 1);
    let mut sheet = Sheet::empty(&source.path, header, wanted);
    let mut broken = 0;
    source.scan(header.separator, false, |record| {
        let cells = record.cells;
        if record.line <= header.line || header.is_repeated_by(cells) {
            return Ok(true);
        }
        let extra = cells.len().saturating_sub(titles.len());
        if cells.len() < named || (extra > 0 && !may_skip_bars) {
            broken += 1;
            return Ok(true);
        }
        sheet.push(record.line, |position| {
            let shift = if Some(position) > last_free { extra } else { 0 };
            cells.get(position + shift).unwrap_or_default()
        })?;
        Ok(true)
    })?;
    Ok((sheet, broken))
}

/// Whether an id such as `101.batch`, `102_3.0` or `103+1.extern` names a part of a job that has its own row.
pub fn is_step(id: &str) -> bool {
    id.split_once('.').is_some_and(|(job, _)| {
        !job.is_empty() && job.bytes().all(|byte| byte.is_ascii_digit() || matches!(byte, b'_' | b'+'))
    })
}

/// The GPUs in a list such as `cpu=8,gres/gpu:a100=2,gres/gpu=2` or `gpu:a100:2`, or `None` if a count is unreadable.
pub fn gpus(resources: &str) -> Option<u64> {
    let mut total = None;
    let mut typed = 0u64;
    for entry in resources.split(',') {
        // Older versions add the devices, as in `gpu:2(IDX:0-1)`.
        let entry = entry.split('(').next().unwrap_or_default().trim();
        let entry = entry.strip_prefix("gres/").or(entry.strip_prefix("gres:")).unwrap_or(entry);
        // They also print this number for `gpu` where they can't look the name up.
        let Some(rest) = entry.strip_prefix("gpu").or(entry.strip_prefix("7696487")) else { continue };
        if let Some(count) = rest.strip_prefix('=') {
            total = Some(count.parse().ok()?);
        } else if let Some(model_and_count) = rest.strip_prefix(':') {
            let count = match model_and_count.rsplit_once(['=', ':']) {
                Some((_, count)) => count.parse().ok()?,
                None => model_and_count.parse().unwrap_or(1),
            };
            typed = typed.saturating_add(count);
        } else if rest.is_empty() {
            typed = typed.saturating_add(1);
        }
    }
    Some(total.unwrap_or(typed))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_gpu_is_counted_once() {
        for (resources, count) in [
            ("billing=8,cpu=8,gres/gpu=2,mem=64G,node=1", 2),
            ("gres/gpu:a100=2,gres/gpu=2", 2),
            ("gres/gpu=3,gres/gpu:a100=2", 3),
            ("gres/gpu:a100=2,gres/gpu:1g.10gb=1", 3),
            ("gres/gpumem=80G,gres/gpuutil=97,gres/gpu=1", 1),
            ("cpu=4,gres/gpumem=512,gres/gpuutil=97,gres/shard=2", 0),
            ("gpu:4", 4),
            ("gpu:v100:2(IDX:0,2),mic:1", 2),
            ("gpu:v100", 1),
            ("7696487:2", 2),
            ("", 0),
        ] {
            assert_eq!(gpus(resources), Some(count), "{resources}");
        }
        assert_eq!(gpus("cpu=8,gres/gpu="), None);
    }

    #[test]
    fn steps_are_told_from_jobs() {
        for id in ["101.batch", "101.0", "102_3.extern", "103+1.0"] {
            assert!(is_step(id), "{id}");
        }
        for id in ["101", "102_3", "102_[4-9%2]", "103+1", "run.1"] {
            assert!(!is_step(id), "{id}");
        }
    }
}
