//! Pods that get their GPUs together or not at all.

use std::collections::{BTreeSet, HashMap};

use gpuyard_core::units::Millis;
use kube::api::DynamicObject;

use super::objects::{ObjectName, Pod};
use super::records::{Uid, now};

const GROUP_LABELS: [&str; 3] = [
    "scheduling.x-k8s.io/pod-group",
    "pod-group.scheduling.sigs.k8s.io",
    "pod-group.scheduling.sigs.k8s.io/name",
];
const SIZE: &str = "pod-group.scheduling.sigs.k8s.io/min-available";
const INDEX: &str = "batch.kubernetes.io/job-completion-index";
const LARGEST: usize = 4096;
/// A group whose size isn't given is taken to be whole once no pod has joined it for this long.
const QUIET: Millis = Millis::seconds(3);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum GangName {
    Group(ObjectName),
    Job(Uid),
}

/// What a pod says of its gang.
#[derive(Debug, Clone)]
pub struct Membership {
    pub name: GangName,
    size: Result<Option<usize>, String>,
    /// The Job that has made it.
    job: Option<Uid>,
}

#[derive(Debug, Clone, Copy)]
pub struct Job {
    /// How many pods it still wants at one time.
    at_once: usize,
    /// Otherwise some of its pods start only when others have ended, so they can't depend on each other.
    runs_all_at_once: bool,
    has_finished_pods: bool,
}

#[derive(Default)]
struct Gang {
    members: BTreeSet<Uid>,
    last_joined: Millis,
}

#[derive(Default)]
pub struct Gangs {
    all: HashMap<GangName, Gang>,
    memberships: HashMap<Uid, Membership>,
    pub jobs: HashMap<Uid, Job>,
    /// Each PodGroup's `minMember`.
    pub groups: HashMap<ObjectName, usize>,
}

impl Job {
    pub fn of(job: &DynamicObject) -> Self {
        let number = |part: &str, field: &str| job.data[part][field].as_u64().map(|number| number as usize);
        let parallelism = number("spec", "parallelism").unwrap_or(1);
        let completions = number("spec", "completions").unwrap_or(parallelism);
        // With `backoffLimitPerIndex` an index can fail for good, and then its pod never comes.
        let failed = job.data["status"]["failedIndexes"].as_str().map_or(0, count_indexes);
        let left =
            completions.saturating_sub(number("status", "succeeded").unwrap_or(0).saturating_add(failed));
        Self {
            at_once: parallelism.min(left),
            runs_all_at_once: parallelism >= completions,
            has_finished_pods: left < completions,
        }
    }
}

/// In a list such as `1,3-5`.
fn count_indexes(list: &str) -> usize {
    let count = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(last.parse::<u32>().ok()?.checked_sub(first.parse().ok()?)? as usize + 1)
    };
    list.split(',').filter_map(count).sum()
}

impl Membership {
    pub fn of(pod: &Pod) -> Option<Self> {
        let label = |key: &str| pod.metadata.labels.as_ref()?.get(key).filter(|value| !value.is_empty());
        let mut owners = pod.metadata.owner_references.iter().flatten();
        let job = owners
            .find(|owner| owner.kind == "Job" && owner.api_version == "batch/v1")
            .map(|owner| owner.uid.clone());
        let name = match GROUP_LABELS.into_iter().find_map(label) {
            Some(group) => GangName::Group(ObjectName { name: group.clone(), ..pod.name() }),
            None => GangName::Job(job.clone().filter(|_| pod.annotation(INDEX).is_some())?),
        };
        let read = |text: &str| {
            let size = text.parse().ok().filter(|size| (1..=LARGEST).contains(size));
            size.ok_or_else(|| format!("{SIZE} must be a number from 1 to {LARGEST}"))
        };
        let size = label(SIZE).map(String::as_str).or(pod.annotation(SIZE)).map(read).transpose();
        Some(Self { name, size, job })
    }
}

impl Gangs {
    /// `None` takes the pod out of its gang.
    pub fn set(&mut self, uid: &str, membership: Option<Membership>) {
        let before = self.memberships.remove(uid).map(|known| known.name);
        if let Some(name) = before.filter(|before| membership.as_ref().is_none_or(|new| new.name != *before))
            && let Some(gang) = self.all.get_mut(&name)
            && gang.members.remove(uid)
            && gang.members.is_empty()
        {
            self.all.remove(&name);
        }
        let Some(membership) = membership else { return };
        let gang = self.all.entry(membership.name.clone()).or_default();
        if gang.members.insert(uid.to_owned()) {
            gang.last_joined = now();
        }
        self.memberships.insert(uid.to_owned(), membership);
    }

    /// The pods of its gang, and how many of them must run. The error says why the gang can't be placed yet.
    pub fn around(&self, uid: &str) -> Result<Option<(&BTreeSet<Uid>, usize)>, String> {
        let Some(own) = self.memberships.get(uid) else { return Ok(None) };
        let Some(gang) = self.all.get(&own.name) else { return Ok(None) };
        let declared = own.size.clone()?.or(match &own.name {
            GangName::Group(name) => self.groups.get(name).copied(),
            GangName::Job(_) => None,
        });
        let jobs: BTreeSet<_> =
            gang.members.iter().filter_map(|uid| self.memberships.get(uid)?.job.as_ref()).collect();
        let by_jobs = jobs.iter().filter_map(|uid| self.jobs.get(*uid)).map(|job| job.at_once).sum::<usize>();
        let size = match (&own.name, declared) {
            (_, Some(size))
                if jobs.iter().any(|uid| self.jobs.get(*uid).is_some_and(|job| job.has_finished_pods)) =>
            {
                size.min(by_jobs)
            }
            (_, Some(size)) => size,
            (GangName::Job(uid), None) => match self.jobs.get(uid) {
                Some(job) if job.runs_all_at_once => job.at_once,
                Some(_) => 1,
                None => return Err("its Job has yet to be read".to_owned()),
            },
            (GangName::Group(_), None) if now() - gang.last_joined < QUIET => {
                return Err("more pods may still join its gang".to_owned());
            }
            (GangName::Group(_), None) => by_jobs.max(gang.members.len()),
        };
        if size > LARGEST {
            return Err(format!("a gang is limited to {LARGEST} pods"));
        }
        Ok(Some((&gang.members, size)).filter(|_| size > 1))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn size(spec: Value, status: Value, labels: Value) -> Result<Option<usize>, String> {
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "job"});
        let metadata = json!({"annotations": {INDEX: "0"}, "labels": labels, "ownerReferences": [owner]});
        let job = serde_json::from_value(json!({"metadata": {}, "spec": spec, "status": status})).unwrap();
        let mut gangs = Gangs { jobs: [("job".to_owned(), Job::of(&job))].into(), ..Gangs::default() };
        gangs.set("pod", Membership::of(&serde_json::from_value(json!({"metadata": metadata})).unwrap()));
        gangs.around("pod").map(|gang| gang.map(|(_, size)| size))
    }

    #[test]
    fn an_indexed_job_is_a_gang_of_the_pods_that_it_still_wants_unless_they_run_in_turns() {
        let all = || json!({"parallelism": 8, "completions": 8});
        assert_eq!(size(all(), json!({}), json!({})), Ok(Some(8)));
        assert_eq!(size(all(), json!({"succeeded": 2, "failedIndexes": "1,3-5"}), json!({})), Ok(Some(2)));
        assert_eq!(size(json!({"parallelism": 8, "completions": 99}), json!({}), json!({})), Ok(None));
        assert_eq!(size(all(), json!({}), json!({SIZE: "1"})), Ok(None));
        assert_eq!(size(all(), json!({"succeeded": 7}), json!({SIZE: "8"})), Ok(None));
        assert!(size(all(), json!({}), json!({SIZE: "many"})).unwrap_err().contains("must be a number"));
    }
}
