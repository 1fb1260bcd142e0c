//! What a new daemon makes of the attempts that it finds.

use gpuyard_core::engine::{AttemptAction, AttemptNews, Command, Effect, Event, Inspection};
use gpuyard_core::job::{JobState, Options, Origin};
use gpuyard_core::outcome::Cause;
use gpuyard_core::policy::outcome::Risk;
use gpuyard_core::process::ProcessId;
use gpuyard_core::request::Request;
use gpuyard_core::units::Millis;

use crate::rig::{BOOT, Rig, share};

fn for_a_minute() -> Request {
    Request { time: Some(Millis::seconds(60)), ..share(10) }
}

fn foreground() -> Origin {
    Origin::Foreground { client: ProcessId { pid: 7, start: 0, namespace: 0 }, boot_id: BOOT.to_owned() }
}

#[test]
fn a_job_that_ended_well_is_not_failed_for_a_limit_that_passed_while_no_daemon_ran() {
    let mut rig = Rig::new();
    let job = rig.submit(Origin::Submitted, for_a_minute(), Options::default()).unwrap();
    rig.pass(3600);
    rig.restart(BOOT);
    rig.tell(Event::Tick);
    rig.end(job, 0, Cause::Exited, false);
    assert_eq!(rig.disk[&job].label(), JobState::Succeeded);
}

#[test]
fn a_job_that_still_runs_after_its_limit_is_killed_ten_seconds_later() {
    let mut rig = Rig::new();
    let job = rig.submit(Origin::Submitted, for_a_minute(), Options::default()).unwrap();
    rig.pass(3600);
    rig.restart(BOOT);
    for (seconds, is_killed) in [(0, false), (9, false), (1, true)] {
        rig.pass(seconds);
        rig.tell(Event::Tick);
        rig.hear(job, AttemptNews::OrphansRemain);
        let is_kill = |effect: &Effect| matches!(effect, Effect::Attempt { action: AttemptAction::Kill, .. });
        assert_eq!(rig.effects.iter().any(is_kill), is_killed);
    }
}

#[test]
fn a_run_that_a_reboot_cut_off_is_lost() {
    let mut rig = Rig::new();
    let job = rig.submit(foreground(), share(10), Options::default()).unwrap();
    rig.restart("another");
    rig.tell(Event::Tick);
    rig.hear(job, AttemptNews::Inspected(Inspection::Abandoned));
    rig.hear(job, AttemptNews::OrphansGone { exit: None, log_bytes: None, risk: Risk::Untouched });
    rig.turn();
    assert_eq!(rig.disk[&job].label(), JobState::Lost);
}

#[test]
fn a_start_that_was_postponed_before_a_reboot_is_queued() {
    let mut rig = Rig::new();
    let job = rig.submit(Origin::Submitted, share(10), Options::default()).unwrap();
    rig.restart("another");
    rig.end(job, 125, Cause::Postponed("no processes are left".to_owned()), false);
    assert_eq!(rig.disk[&job].label(), JobState::Queued);
}

#[test]
fn a_job_that_is_cancelled_before_its_shim_took_it_never_started() {
    let mut rig = Rig::new();
    let job = rig.submit(foreground(), share(10), Options::default()).unwrap();
    rig.command(Command::Cancel { jobs: vec![job], reason: None }).unwrap();
    rig.hear(job, AttemptNews::Inspected(Inspection::Void));
    rig.turn();
    let job = &rig.disk[&job];
    assert_eq!((job.label(), job.started, job.devices.len()), (JobState::Cancelled, None, 0));
}

#[test]
fn an_end_that_is_found_at_the_services_deadline_counts() {
    let mut rig = Rig::new();
    let job = rig.submit(Origin::Submitted, for_a_minute(), Options::default()).unwrap();
    rig.restart(BOOT);
    for seconds in [3600, 10] {
        rig.pass(seconds);
        rig.tell(Event::Tick);
    }
    rig.end(job, 0, Cause::Exited, false);
    assert_eq!(rig.disk[&job].label(), JobState::Succeeded);
}
