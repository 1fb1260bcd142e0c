//! `--after` and `--after-group`: finding the jobs that a submission waits for, and whether one has failed already.

use gpuyard_core::engine::Blocker;
use gpuyard_core::identity::Identity;
use gpuyard_core::job::{Dependencies, JobId};
use gpuyard_core::policy::outcome::never_succeeded;
use gpuyard_core::rejection::Rejection;

use crate::daemon::shared::Shared;

fn of_option(option: &str) -> impl Fn(Rejection) -> Rejection {
    move |Rejection { code, message }| Rejection::new(code, format!("{option}: {message}"))
}

pub fn resolve(
    shared: Shared,
    caller: Option<&Identity>,
    named: Vec<JobId>,
    groups: &[String],
) -> Result<(Option<Dependencies>, Option<Blocker>), Rejection> {
    let store = shared.store();
    let mut members = Vec::new();
    let mut suspects = named.clone();
    let mut blocker = None;
    for name in groups {
        let group = shared.find_group(caller, name).map_err(of_option("--after-group"))?;
        members.extend(store.members(&group, true, JobId(0), usize::MAX)?);
        suspects.extend(store.unsuccessful_members(&group)?);
        if store.group(&group)?.is_some_and(|stored| stored.forgotten_others > 0) {
            // No job has this id, so no rerun ever clears it.
            let reason = format!("it was to run after group {name}, of which a job did not succeed");
            blocker = Some(Blocker { job: JobId(0), reason });
        }
    }
    // These may have ended since the last commit.
    suspects.extend(members.iter().filter(|id| shared.engine.jobs().get(**id).is_some()));
    for id in suspects {
        if shared.find(id).map_err(of_option("--after"))?.has_ended_badly() && blocker.is_none() {
            blocker = Some(Blocker { job: id, reason: never_succeeded(id) });
        }
    }
    Ok((Dependencies::new(named, members), blocker))
}
