//! Every way into the queue passes the same gate.

use gpuyard_core::engine::{Command, Event, RequestId, Settings};
use gpuyard_core::job::{Change, JobId, JobState, Options, Origin};
use gpuyard_core::outcome::Cause;
use gpuyard_core::policy::limits::{Caps, UserLimits};
use gpuyard_core::process::ProcessId;
use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::request::Request;
use gpuyard_core::selector::Selector;
use gpuyard_core::units::{Bytes, Millis};

use crate::rig::{Rig, alice, settings, share};

fn half_a_gpu() -> UserLimits {
    UserLimits { at_once: Caps { milli_gpus: Some(500), ..Caps::default() }, ..UserLimits::default() }
}

fn adopt(rig: &mut Rig, pid: u32, gib: u64) -> Result<JobId, Rejection> {
    let request = Request { pin: vec![Selector::Index(0)], ..share(gib) };
    rig.submit(Origin::Adopted(ProcessId { pid, start: 0, namespace: 0 }), request, Options::default())
}

#[test]
fn a_submission_a_rerun_and_an_adoption_are_refused_alike() {
    let mut rig = Rig::new();
    let failed = rig.submit(Origin::Submitted, share(60), Options::default()).unwrap();
    rig.end(failed, 1, Cause::Exited, false);
    rig.limit(half_a_gpu());
    let refusals = [
        rig.submit(Origin::Submitted, share(60), Options::default()).unwrap_err(),
        rig.command(Command::Amend { jobs: vec![rig.disk[&failed].clone()], change: Change::Rerun })
            .unwrap_err(),
        adopt(&mut rig, 7, 60).unwrap_err(),
    ];
    for Rejection { code, message } in refusals {
        assert_eq!(code, ErrorCode::LimitReached);
        assert!(message.ends_with("could never start, since alice may hold 0.5 GPUs at once"), "{message}");
    }
    assert_eq!(rig.disk[&failed].label(), JobState::Failed);
}

#[test]
fn a_retry_books_no_more_than_the_quota_allows() {
    let mut rig = Rig::new();
    rig.limit(half_a_gpu());
    let job = rig.submit(Origin::Submitted, share(30), Options { retries: 2, ..Options::default() }).unwrap();
    for _ in 0..2 {
        rig.end(job, 1, Cause::Exited, true);
        assert_eq!(rig.disk[&job].attempt().unwrap().grant.bookings[0].bytes, Bytes::gib(40));
    }
}

#[test]
fn an_adoption_must_fit_beside_its_owners_jobs_even_on_a_drained_server() {
    let mut rig = Rig::new();
    rig.limit(half_a_gpu());
    rig.command(Command::Close(Some(Millis::ZERO))).unwrap();
    adopt(&mut rig, 7, 30).unwrap();
    assert_eq!(adopt(&mut rig, 8, 30).unwrap_err().code, ErrorCode::LimitReached);
    adopt(&mut rig, 8, 10).unwrap();
}

#[test]
fn an_adoption_gets_no_room_that_the_last_pass_gave_out() {
    let mut rig = Rig::new();
    rig.submit(Origin::Submitted, Request { pin: vec![Selector::Index(0)], ..share(60) }, Options::default())
        .unwrap();
    let refusal = adopt(&mut rig, 7, 30).unwrap_err();
    assert_eq!(refusal.message, "GPU 0 has 20G for it beside job 1 (60G); give a --mem up to that");
}

#[test]
fn a_job_without_gpus_is_rerun_though_some_are_excluded_and_the_reading_is_old() {
    let mut rig = Rig::new();
    let exclude = vec![Selector::Index(0)];
    rig.tell(Event::Configure(Box::new(Settings { exclude, ..settings(UserLimits::default()) })));
    let job = rig
        .submit(Origin::Submitted, Request { gpus: Some(0), ..Request::default() }, Options::default())
        .unwrap();
    rig.end(job, 1, Cause::Exited, false);
    rig.pass(3600);
    rig.command(Command::Amend { jobs: vec![rig.disk[&job].clone()], change: Change::Rerun }).unwrap();
    assert_eq!(rig.disk[&job].label(), JobState::Running);
}

#[test]
fn no_job_starts_on_a_gpu_in_the_pass_that_drains_it() {
    let mut rig = Rig::new();
    let command = Command::Drain { gpus: vec![0, 1], undo: false };
    rig.tell(Event::Command { request: RequestId(1000), caller: Some(alice()), command });
    let job = rig.submit(Origin::Submitted, share(10), Options::default()).unwrap();
    rig.turn();
    assert_eq!((rig.disk[&job].label(), rig.engine.drained().len()), (JobState::Queued, 2));
}
