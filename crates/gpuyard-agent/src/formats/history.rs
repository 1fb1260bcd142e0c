//! The machine's past, in tiers that are coarser the longer they are kept.
//!
//! Each tier is two files of JSON lines, a [`Point`] to a line: `NAME.jsonl`, which grows, and `NAME.old.jsonl`, which
//! it replaces when it is old or large enough. A line that can't be read is passed over, so readers need no lock, and
//! a crash costs one line. Fields are only added.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use gpuyard_api::lines;
use gpuyard_core::metrics::history::Point;
use gpuyard_core::units::Millis;

use crate::sys::error::{Doing, Result};

const LARGEST_FILE: u64 = 4 << 20;

struct Tier {
    name: &'static str,
    step: Millis,
    keep: Millis,
}

const TIERS: [Tier; 4] = [
    Tier { name: "1s", step: Millis::seconds(1), keep: Millis::seconds(15 * 60) },
    Tier { name: "15s", step: Millis::seconds(15), keep: Millis::seconds(6 * 3600) },
    Tier { name: "5m", step: Millis::seconds(300), keep: Millis::seconds(7 * 86_400) },
    Tier { name: "1h", step: Millis::seconds(3600), keep: Millis::seconds(90 * 86_400) },
];

impl Tier {
    /// The older one first.
    fn files(&self, folder: &Path) -> [PathBuf; 2] {
        [".old", ""].map(|age| folder.join(format!("{}{age}.jsonl", self.name)))
    }

    /// Those that end after `after`, in order.
    fn read(&self, folder: &Path, after: Millis) -> Vec<Point> {
        let mut points: Vec<_> = self.files(folder).iter().flat_map(|file| read_file(file, after)).collect();
        points.sort_by_key(Point::end);
        points
    }
}

/// It goes from the end, so that a recent stretch costs little.
fn read_file(path: &Path, after: Millis) -> Vec<Point> {
    points_from_the_end(&contents(path)).take_while(|point| point.end() > after).collect()
}

fn contents(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    _ = File::open(path).and_then(|file| file.take(2 * LARGEST_FILE).read_to_end(&mut bytes));
    bytes
}

fn points_from_the_end(bytes: &[u8]) -> impl DoubleEndedIterator<Item = Point> {
    bytes.rsplit(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok())
}

/// Everything after `since`, oldest first, each stretch from the finest tier that still has it.
pub fn read(folder: &Path, since: Millis) -> Vec<Point> {
    let mut points: Vec<Point> = Vec::new();
    for tier in &TIERS {
        let covered_from = points.first().map_or(Millis(u64::MAX), Point::end);
        if points.first().is_some_and(|first| first.start() <= since) {
            break;
        }
        // The finer points begin part of the way through a coarse one, which then stands for them.
        let finer = std::mem::replace(&mut points, tier.read(folder, since));
        let bucket = |end: Millis| end.0 / tier.step.0;
        points.retain(|point| bucket(point.end()) <= bucket(covered_from));
        if let Some(last) = points.last() {
            let within: Millis =
                finer.iter().take_while(|point| point.end() <= last.end()).map(|point| point.span_ms).sum();
            points.pop_if(|last| within >= last.span_ms);
        }
        let end = points.last().map_or(Millis::ZERO, Point::end);
        points.extend(finer.into_iter().filter(|point| point.end() > end));
    }
    points
}

pub(crate) struct Recorder {
    folder: PathBuf,
    /// Empty until the first point, and after a failure.
    writers: Vec<Writer>,
}

struct Writer {
    tier: &'static Tier,
    file: File,
    bytes: u64,
    began: Option<Millis>,
    /// The finer tier's points that its next one will stand for.
    pending: Vec<Point>,
}

impl Recorder {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, writers: Vec::new() }
    }

    pub fn record(&mut self, point: Point) -> Result<()> {
        self.try_record(point).inspect_err(|_| self.writers.clear()).doing_to("write to", &self.folder)
    }

    fn try_record(&mut self, point: Point) -> io::Result<()> {
        if self.writers.is_empty() {
            // Not its parents: a home that has been deleted must stay so.
            _ = fs::create_dir(&self.folder);
            self.writers = (0..TIERS.len())
                .map(|position| Writer::open(&self.folder, position))
                .collect::<Result<_, _>>()?;
        }
        let mut carried = point;
        for (position, writer) in self.writers.iter_mut().enumerate() {
            if position > 0 {
                let bucket = |point: &Point| point.end().0 / writer.tier.step.0;
                let is_over = writer.pending.last().is_some_and(|last| bucket(last) != bucket(&carried));
                let merged = is_over.then(|| Point::merge(&std::mem::take(&mut writer.pending)));
                writer.pending.push(carried);
                let Some(merged) = merged else { break };
                carried = merged;
            }
            writer.append(&self.folder, &carried)?;
        }
        Ok(())
    }
}

impl Writer {
    /// What an earlier daemon had yet to merge is still in the finer tier.
    fn open(folder: &Path, position: usize) -> io::Result<Self> {
        let tier = &TIERS[position];
        let [old, current] = tier.files(folder);
        let mut file = File::options().append(true).create(true).open(&current)?;
        crate::formats::home::open_up(&current);
        let bytes = contents(&current);
        if bytes.last().is_some_and(|last| *last != b'\n') {
            file.write_all(b"\n")?;
        }
        let last = points_from_the_end(&bytes).next().or_else(|| points_from_the_end(&contents(&old)).next());
        let finer = position
            .checked_sub(1)
            .map(|finer| TIERS[finer].read(folder, last.map_or(Millis::ZERO, |last| last.end())));
        let began = points_from_the_end(&bytes).next_back().map(|first| first.end());
        Ok(Self { tier, file, bytes: bytes.len() as u64, began, pending: finer.unwrap_or_default() })
    }

    fn append(&mut self, folder: &Path, point: &Point) -> io::Result<()> {
        let line = lines::encode(point);
        let is_old = self.began.is_some_and(|began| point.end() - began > self.tier.keep);
        if is_old || self.bytes + line.len() as u64 > LARGEST_FILE {
            let [old, current] = self.tier.files(folder);
            fs::rename(&current, old)?;
            self.file = File::create(&current)?;
            self.bytes = 0;
            self.began = None;
            crate::formats::home::open_up(&current);
        }
        self.began.get_or_insert(point.end());
        self.bytes += line.len() as u64;
        self.file.write_all(&line)
    }
}

#[cfg(test)]
mod tests {
    use gpuyard_core::metrics::SystemMetrics;

    use super::*;

    fn point(second: u64, span: u64) -> Point {
        let system = SystemMetrics {
            cpu_utilization: Some((second / span % 2 * 100) as f32),
            timestamp_ms: second * 1000,
            ..Default::default()
        };
        Point {
            span_ms: Millis::seconds(span),
            system,
            memory_peak_mb: Some(if second == 1000 { 999 } else { 1 }),
            ..Point::default()
        }
    }

    #[test]
    fn a_day_is_thinned_with_no_gap_overlap_or_lost_peak_across_restarts() {
        let home = tempfile::tempdir().unwrap();
        let folder = home.path().join("history");
        for stretch in (1..=8640).collect::<Vec<u64>>().chunks(1237) {
            let mut recorder = Recorder::new(folder.clone());
            for step in stretch {
                recorder.record(point(step * 10, 10)).unwrap();
            }
            File::options()
                .append(true)
                .open(folder.join("1s.jsonl"))
                .unwrap()
                .write_all(b"{\"span_ms\":10")
                .unwrap();
        }
        let points = read(&folder, Millis::ZERO);
        assert!(
            points.len() < 8640 / 2 && points[0].span_ms > Millis::seconds(60),
            "{} points",
            points.len()
        );
        assert!(points.windows(2).all(|pair| pair[0].end() == pair[1].start()));
        let whole = Point::merge(&points);
        assert_eq!((whole.span_ms, whole.memory_peak_mb), (Millis::seconds(86_400), Some(999)));
        assert!((whole.system.cpu_utilization.unwrap() - 50.0).abs() < 0.1);
        assert_eq!(
            read(&folder, Millis::seconds(86_400 - 60)),
            (8635..=8640).map(|step| point(step * 10, 10)).collect::<Vec<_>>()
        );
    }

    #[test]
    fn many_gpus_make_it_shorter_and_not_larger() {
        let folder = tempfile::tempdir().unwrap();
        let mut recorder = Recorder::new(folder.path().to_owned());
        for second in 1..400 {
            let gpus = (0..256)
                .map(|index| gpuyard_core::metrics::history::GpuPoint { index, ..Default::default() })
                .collect();
            recorder.record(Point { gpus, ..point(second, 1) }).unwrap();
        }
        let sizes = TIERS[0].files(folder.path()).map(|file| fs::metadata(file).unwrap().len());
        assert!(sizes.iter().all(|size| *size <= LARGEST_FILE), "{sizes:?}");
    }
}
