//! What follows the end of an attempt.

use gpuyard_core::engine::{Effect, Event};
use gpuyard_core::job::{JobState, NotifyEvent, Options, Origin, Subscription};
use gpuyard_core::outcome::Cause;

use crate::rig::{Rig, share};

#[test]
fn only_a_failure_of_the_jobs_own_is_retried() {
    let cases = [
        (0, Cause::Exited, JobState::Succeeded),
        (1, Cause::Exited, JobState::Running),
        (137, Cause::Lost, JobState::Running),
        (0, Cause::TimeLimit, JobState::Failed),
        (127, Cause::Unstartable("not found".to_owned()), JobState::Failed),
        (0, Cause::Cancelled, JobState::Cancelled),
        (130, Cause::Interrupted(2), JobState::Cancelled),
        (0, Cause::Interrupted(2), JobState::Succeeded),
    ];
    for (exit_code, cause, state) in cases {
        let mut rig = Rig::new();
        let job =
            rig.submit(Origin::Submitted, share(10), Options { retries: 1, ..Options::default() }).unwrap();
        rig.end(job, exit_code, cause.clone(), false);
        assert_eq!(rig.disk[&job].label(), state, "after {cause:?} with status {exit_code}");
    }
}

#[test]
fn a_start_that_is_postponed_is_announced_once_and_uses_no_retry() {
    let mut rig = Rig::new();
    let notify = Some(Box::new(Subscription { line: "true".to_owned(), events: vec![NotifyEvent::Start] }));
    let job = rig.submit(Origin::Submitted, share(10), Options { notify, ..Options::default() }).unwrap();
    rig.end(job, 125, Cause::Postponed("no processes are left".to_owned()), false);
    assert_eq!(rig.disk[&job].label(), JobState::Queued);
    rig.pass(3);
    rig.tell(Event::Tick);
    rig.turn();
    assert_eq!((rig.disk[&job].label(), rig.disk[&job].restarts), (JobState::Running, 0));
    assert_eq!(rig.effects.iter().filter(|effect| matches!(effect, Effect::Notify(_))).count(), 1);
}
