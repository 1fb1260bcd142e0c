//! What `ps` shows of a long queue: its head, and counts of the rest. So it costs about the same however long that is.

use std::collections::BTreeMap;

use gpuyard_api::view::{MOST_UNFOLDED, Omitted};
use gpuyard_core::job::{JobId, JobState};

use super::Daemon;
use super::views::Positions;
use crate::job::Job;

/// A queue of up to this many is shown whole.
const LONGEST_SHOWN: usize = 200;
/// Of a longer one, the users have this many lines between them, and at least two each.
const LINES: usize = 20;

#[derive(Default)]
pub struct Overview {
    pub shown: Vec<JobId>,
    pub omitted: Vec<Omitted>,
}

/// A user, and one of their large groups or else the rest of their jobs.
type Bucket<'a> = (Option<u32>, Option<&'a String>);

impl Daemon {
    pub(super) fn overview(&self, positions: &Positions) -> Overview {
        let (mut queued, mut shown): (Vec<(usize, &Job)>, _) = (Vec::new(), Vec::new());
        let mut sizes: BTreeMap<Bucket, usize> = BTreeMap::new();
        for job in self.jobs.values().filter(|job| !job.state.is_final()) {
            *sizes.entry((job.uid(), job.options.group.as_ref())).or_default() += 1;
            match job.state {
                JobState::Queued => {
                    queued.push((positions.of(job.id, &self.scheduler).unwrap_or(usize::MAX), job))
                }
                _ => shown.push(job.id),
            }
        }
        if queued.len() <= LONGEST_SHOWN {
            shown.extend(queued.iter().map(|(_, job)| job.id));
            return Overview { shown, omitted: Vec::new() };
        }
        queued.sort_by_key(|(position, _)| *position);
        let mut lines: BTreeMap<Option<u32>, usize> = sizes.keys().map(|(uid, _)| (*uid, 0)).collect();
        let each = (LINES / lines.len().max(1)).max(2);
        // A group is here once its first waiting job is shown.
        let mut omitted: BTreeMap<Bucket, Omitted> = BTreeMap::new();
        for (_, job) in queued {
            let (uid, group) = (job.uid(), job.options.group.as_ref());
            let none_yet = |group: Option<&String>| Omitted {
                user: self.user_of(job),
                group: group.cloned(),
                queued: 0,
                held: 0,
                ids: (job.id, job.id),
            };
            let used = lines.entry(uid).or_default();
            let rest = match omitted.get_mut(&(uid, group)).filter(|_| group.is_some()) {
                Some(rest) => rest,
                None if *used < each => {
                    *used += 1;
                    shown.push(job.id);
                    if group.is_some() && sizes.get(&(uid, group)) > Some(&MOST_UNFOLDED) {
                        omitted.insert((uid, group), none_yet(group));
                    }
                    continue;
                }
                None => omitted.entry((uid, None)).or_insert_with(|| none_yet(None)),
            };
            *(if job.is_held { &mut rest.held } else { &mut rest.queued }) += 1;
            rest.ids = (rest.ids.0.min(job.id), rest.ids.1.max(job.id));
        }
        Overview { shown, omitted: omitted.into_values().collect() }
    }
}
