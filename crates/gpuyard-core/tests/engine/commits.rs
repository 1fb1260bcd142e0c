//! What waits for the disk.

use gpuyard_core::engine::{AttemptAction, Effect, Reply};
use gpuyard_core::job::{JobState, Options, Origin};
use gpuyard_core::outcome::Cause;
use gpuyard_core::rejection::ErrorCode;

use crate::rig::{Rig, share};

fn steps(rig: &Rig) -> Vec<&'static str> {
    let step = |effect: &Effect| match effect {
        Effect::Attempt { action: AttemptAction::Prepare { .. }, .. } => Some("prepare"),
        Effect::Attempt { action: AttemptAction::Launch, .. } => Some("launch"),
        Effect::Attempt { action: AttemptAction::Release { .. }, .. } => Some("release"),
        Effect::Attempt { action: AttemptAction::Discard, .. } => Some("discard"),
        Effect::Commit(_) => Some("commit"),
        Effect::Reply(_, Reply::Done(_)) => Some("acknowledge"),
        _ => None,
    };
    rig.effects.iter().filter_map(step).collect()
}

#[test]
fn a_job_costs_one_commit_to_start_and_one_to_end() {
    let mut rig = Rig::new();
    let job = rig.submit(Origin::Submitted, share(10), Options::default()).unwrap();
    rig.end(job, 0, Cause::Exited, false);
    assert_eq!(steps(&rig), ["prepare", "commit", "acknowledge", "launch", "release", "commit", "discard"]);
    assert_eq!(rig.disk[&job].label(), JobState::Succeeded);
}

#[test]
fn a_job_that_the_disk_refuses_is_refused_and_never_launched() {
    let mut rig = Rig::new();
    rig.is_disk_full = true;
    assert_eq!(
        rig.submit(Origin::Submitted, share(10), Options::default()).unwrap_err().code,
        ErrorCode::Storage
    );
    assert_eq!(steps(&rig), ["prepare", "commit", "release", "discard"]);
    assert!(rig.engine.jobs().is_empty());
}
