//! What `ps` shows of a long queue: its head, and counts of the rest. So it costs about the same however long that is.

use std::collections::BTreeMap;

use gpuyard_api::view::{MOST_UNFOLDED, Omitted};
use gpuyard_core::engine::Engine;
use gpuyard_core::job::{JobId, JobState};

/// A queue of up to this many is shown whole.
const LONGEST_SHOWN: usize = 200;
/// Of a longer one, the users have this many lines between them, and at least two each.
const LINES: usize = 20;

pub struct Overview {
    pub shown: Vec<JobId>,
    pub omitted: Vec<Omitted>,
}

/// A user, and one of their large groups or else the rest of their jobs.
type Bucket<'a> = (Option<u32>, Option<&'a String>);

impl Overview {
    pub fn of(engine: &Engine, position: impl Fn(JobId) -> Option<usize>) -> Self {
        let mut queued = Vec::new();
        let mut shown = Vec::new();
        let mut sizes: BTreeMap<Bucket, usize> = BTreeMap::new();
        for job in engine.jobs().live() {
            *sizes.entry((job.uid(), job.options.group.as_ref())).or_default() += 1;
            if job.label() == JobState::Queued {
                queued.push(job);
            } else {
                shown.push(job.id);
            }
        }
        if queued.len() <= LONGEST_SHOWN {
            shown.extend(queued.iter().map(|job| job.id));
            return Self { shown, omitted: Vec::new() };
        }

        queued.sort_by_cached_key(|job| position(job.id).unwrap_or(usize::MAX));
        let mut lines: BTreeMap<Option<u32>, usize> = sizes.keys().map(|(uid, _)| (*uid, 0)).collect();
        let each = (LINES / lines.len().max(1)).max(2);
        // A group is here once its first waiting job is shown.
        let mut omitted: BTreeMap<Bucket, Omitted> = BTreeMap::new();
        for job in queued {
            let uid = job.uid();
            let group = job.options.group.as_ref();
            let none_yet = |group: Option<&String>| Omitted {
                user: engine.users().owner_name(job),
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
            if job.is_held() {
                rest.held += 1;
            } else {
                rest.queued += 1;
            }
            rest.ids = (rest.ids.0.min(job.id), rest.ids.1.max(job.id));
        }
        Self { shown, omitted: omitted.into_values().collect() }
    }
}
