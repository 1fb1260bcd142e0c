//! One report from the tasks of an `srun`. Each leaves its rings in a folder that all share, and the last to end merges them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use gpuyard_core::phases::ring::{self, Ring};
use gpuyard_probe::rings::{MOST_RINGS, now_ns};

const SUFFIX: &str = "rings";
const MOST_TASKS: usize = 4096;

pub struct Folder(pub PathBuf);

impl Folder {
    /// A file is how far the machine's calendar is ahead of the rings' clock, in nanoseconds, and then the rings.
    pub fn add(&self, task: u32, rings: &[Ring]) -> anyhow::Result<()> {
        let ahead = (gpuyard_agent::now().0 * 1_000_000).saturating_sub(now_ns());
        let bytes: Vec<u8> =
            ahead.to_le_bytes().into_iter().chain(rings.iter().cloned().flat_map(Ring::into_bytes)).collect();
        let (draft, file) = (self.0.join(format!("{task}.draft")), self.0.join(format!("{task}.{SUFFIX}")));
        let write = fs::create_dir_all(&self.0)
            .and_then(|()| fs::write(&draft, bytes))
            .and_then(|()| fs::rename(&draft, &file));
        write.with_context(|| format!("can't write {}", file.display()))
    }

    fn files(&self) -> anyhow::Result<Vec<PathBuf>> {
        let entries = fs::read_dir(&self.0).with_context(|| format!("can't read {}", self.0.display()))?;
        Ok(entries
            .flatten()
            .map(|entry| entry.path())
            .filter(|path| path.extension() == Some(SUFFIX.as_ref()) && path.is_file())
            .collect())
    }

    /// True for just one of the tasks, and only once all have added theirs.
    pub fn falls_to_us(&self, tasks: usize) -> bool {
        self.files().is_ok_and(|files| files.len() >= tasks) && fs::create_dir(self.0.join("merging")).is_ok()
    }

    pub fn merge(&self) -> anyhow::Result<Vec<Ring>> {
        let files = self.files()?;
        ensure!(
            !files.is_empty(),
            "{} has no rank's phases; `profile` leaves them there under `srun`",
            self.0.display()
        );
        ensure!(files.len() <= MOST_TASKS, "at most {MOST_TASKS} tasks can be merged");
        let tasks = files.iter().map(|file| read(file)).collect::<anyhow::Result<Vec<_>>>()?;
        let earliest = tasks.iter().map(|(ahead, _)| *ahead).min().unwrap_or(0);
        Ok(tasks
            .into_iter()
            .flat_map(|(ahead, rings)| rings.into_iter().map(move |ring| ring.later_by(ahead - earliest)))
            .collect())
    }
}

fn read(file: &Path) -> anyhow::Result<(u64, Vec<Ring>)> {
    let bytes = gpuyard_probe::read_up_to(file, 8 + MOST_RINGS * ring::SIZE)
        .with_context(|| format!("can't read {}", file.display()))?;
    let parsed = bytes.split_first_chunk().and_then(|(ahead, rings)| {
        Some((
            u64::from_le_bytes(*ahead),
            rings.chunks(ring::SIZE).map(|ring| Ring::parse(ring, 0)).collect::<Option<_>>()?,
        ))
    });
    parsed.with_context(|| format!("{} is damaged; remove it to merge the others", file.display()))
}
