//! Learning, from the first jobs of a sweep, which words of their commands matter to their memory.
//!
//! Any word may matter until two jobs that differ in it have had about the same peak. So a job with a batch size that
//! has not been seen is unknown, and one with a new seed is not.

use std::collections::BTreeSet;

use super::{Estimate, Run};
use crate::units::Bytes;

const MOST_RUNS: usize = 64;
/// Once a word that matters has been seen with this many values, as in a random search, a new value is taken to need
/// no more than the largest of those.
const MANY_VALUES: usize = 6;

#[derive(Debug, Default)]
pub struct Siblings {
    /// Oldest first, each with its command's words.
    runs: Vec<(Vec<u32>, Run)>,
    /// Positions among those words.
    ignored: BTreeSet<usize>,
    matter: BTreeSet<usize>,
}

fn is_clearly_above(one: Bytes, other: Bytes) -> bool {
    one > other + Bytes(other.0 / 20)
}

fn differences<'a>(one: &'a [u32], other: &'a [u32]) -> impl Iterator<Item = usize> + 'a {
    (0..one.len().max(other.len())).filter(|position| one.get(*position) != other.get(*position))
}

impl Siblings {
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// A later run of the same job adds to what its first showed.
    pub fn observe(&mut self, words: &[u32], mut run: Run) {
        for (_, earlier) in self.runs.extract_if(.., |(_, earlier)| earlier.job == run.job) {
            run.peak = run.peak.max(earlier.peak);
            run.busy_percent = run.busy_percent.max(earlier.busy_percent);
            run.is_complete |= earlier.is_complete;
        }
        for (other_words, other) in &self.runs {
            let differing: Vec<usize> = differences(words, other_words).collect();
            let is_unlike = (other.is_complete && is_clearly_above(run.peak, other.peak))
                || (run.is_complete && is_clearly_above(other.peak, run.peak));
            if is_unlike {
                let suspects: Vec<usize> =
                    differing.iter().copied().filter(|position| !self.ignored.contains(position)).collect();
                if let [position] = suspects[..] {
                    self.matter.insert(position);
                } else if let [position] = differing[..] {
                    self.ignored.remove(&position);
                    self.matter.insert(position);
                }
            } else if run.is_complete && other.is_complete {
                self.ignored.extend(differing.iter().filter(|position| !self.matter.contains(position)));
            }
        }
        self.runs.push((words.to_vec(), run));
        if self.runs.len() > MOST_RUNS {
            let needless = (0..self.runs.len()).find(|index| self.is_needless(*index));
            self.runs.remove(needless.unwrap_or(0));
        }
    }

    /// Whether another run of the same kind says as much.
    fn is_needless(&self, index: usize) -> bool {
        let (words, run) = &self.runs[index];
        self.runs.iter().any(|(other_words, other)| {
            other.job != run.job
                && (other.is_complete && other.peak >= run.peak && other.busy_percent >= run.busy_percent)
                && differences(words, other_words).all(|position| self.ignored.contains(&position))
        })
    }

    pub fn estimate(&self, words: &[u32]) -> Option<Estimate> {
        let alike = |is_free: &dyn Fn(usize) -> bool| {
            let runs = self.runs.iter().filter(|(other, _)| differences(words, other).all(is_free));
            Estimate::of(runs.map(|(_, run)| *run))
        };
        alike(&|position| self.ignored.contains(&position)).or_else(|| {
            let varied: BTreeSet<usize> =
                (0..words.len()).filter(|position| self.has_many_values(*position)).collect();
            alike(&|position| self.ignored.contains(&position) || varied.contains(&position))
        })
    }

    fn has_many_values(&self, position: usize) -> bool {
        let values: BTreeSet<_> = self.runs.iter().map(|(words, _)| words.get(position)).collect();
        values.len() >= MANY_VALUES
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::JobId;

    /// Each is a batch size, a seed and a peak in gigabytes.
    fn after(runs: &[(u32, u32, u64)]) -> Siblings {
        let mut siblings = Siblings::default();
        for (job, (batch, seed, gib)) in runs.iter().enumerate() {
            let run =
                Run { job: JobId(job as u64), peak: Bytes::gib(*gib), busy_percent: 0, is_complete: true };
            siblings.observe(&[0, *batch, *seed], run);
        }
        siblings
    }

    fn peak(siblings: &Siblings, batch: u32, seed: u32) -> Option<u64> {
        siblings.estimate(&[0, batch, seed]).map(|estimate| estimate.peak.0 >> 30)
    }

    #[test]
    fn a_word_may_matter_until_two_runs_have_shown_that_it_does_not() {
        assert_eq!(peak(&after(&[(16, 1, 4)]), 16, 2), None);
        let siblings = after(&[(16, 1, 4), (16, 2, 4)]);
        assert_eq!([peak(&siblings, 16, 3), peak(&siblings, 32, 1)], [Some(4), None]);
    }

    #[test]
    fn each_value_of_a_word_that_matters_has_its_own_size() {
        let siblings = after(&[(16, 1, 4), (32, 1, 8), (64, 1, 16), (16, 2, 4)]);
        assert_eq!(
            [16, 32, 64, 128].map(|batch| peak(&siblings, batch, 9)),
            [Some(4), Some(8), Some(16), None]
        );
    }

    #[test]
    fn a_word_that_seemed_not_to_matter_can_turn_out_to() {
        let siblings = after(&[(1, 1, 4), (2, 1, 4), (1, 2, 4), (64, 1, 16)]);
        assert_eq!([1, 64, 128].map(|batch| peak(&siblings, batch, 9)), [Some(4), Some(16), None]);
    }

    #[test]
    fn a_random_search_is_sized_by_its_largest_after_a_few_runs() {
        let runs: Vec<_> = (1..=6).map(|number| (number, number, u64::from(number) * 2)).collect();
        assert_eq!([peak(&after(&runs[..5]), 9, 9), peak(&after(&runs), 9, 9)], [None, Some(12)]);
    }

    #[test]
    fn many_small_runs_do_not_push_out_a_large_one() {
        let mut runs = vec![(64, 0, 16)];
        runs.extend((0..500).map(|seed| (16, seed, 4)));
        let siblings = after(&runs);
        assert_eq!((peak(&siblings, 64, 999), siblings.runs.len()), (Some(16), MOST_RUNS));
    }
}
