//! Changing a job's request, and estimating when jobs start.

use gpuyard_core::engine::{AttemptAction, AttemptNews, Command, Effect, Event, PastJob, Setting, ShimOrder};
use gpuyard_core::job::{JobId, JobState, Mem, Options, Origin, Precedent, Update};
use gpuyard_core::policy::limits::UserLimits;
use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::request::Request;
use gpuyard_core::selector::Selector;
use gpuyard_core::units::{Bytes, Millis};

use crate::rig::{Rig, share};

fn hours(hours: u64) -> Millis {
    Millis::seconds(hours * 3600)
}

fn submit(rig: &mut Rig, request: Request) -> JobId {
    rig.submit(Origin::Submitted, request, Options::default()).unwrap()
}

fn whole(gpus: u32, limit: Option<u64>) -> Request {
    Request { gpus: Some(gpus), time: limit.map(hours), ..Request::default() }
}

fn update(rig: &mut Rig, jobs: &[JobId], update: Update) -> Result<(), Rejection> {
    let jobs = jobs.iter().map(|job| (*job, Precedent::default())).collect();
    rig.command(Command::Update { jobs, update: Box::new(update) })
}

fn time(limit: u64) -> Update {
    Update { time: Some(hours(limit)), ..Update::default() }
}

fn mem(gib: u64) -> Update {
    Update { mem: Some(Mem::Size(Bytes::gib(gib))), ..Update::default() }
}

/// To the hour.
fn starts_in(rig: &Rig, job: JobId, past: &[&PastJob]) -> Option<u64> {
    let start = rig.engine.forecast(past).starts.get(&job)?.start;
    Some(((start - rig.now.wall()).0 + hours(1).0 / 2) / hours(1).0)
}

#[test]
fn a_job_may_be_extended_only_as_far_as_it_delays_none_that_it_passed() {
    let mut rig = Rig::new();
    let first = submit(&mut rig, whole(1, Some(5)));
    let large = submit(&mut rig, whole(2, None));
    let passer = submit(&mut rig, whole(1, Some(2)));
    assert_eq!(rig.disk[&passer].label(), JobState::Running);
    update(&mut rig, &[passer], time(4)).unwrap();
    let order = |effect: &Effect| matches!(effect, Effect::Attempt { action: AttemptAction::Order(ShimOrder::TimeLimit(limit)), .. } if *limit == hours(4));
    assert!(rig.effects.iter().any(order));

    let refusal = update(&mut rig, &[passer], time(6)).unwrap_err();
    assert_eq!(refusal.code, ErrorCode::Forbidden);
    assert!(refusal.message.contains(&format!("would delay job {large}")), "{refusal}");
    // This one was there first.
    update(&mut rig, &[first], time(9)).unwrap();
    assert_eq!(starts_in(&rig, large, &[]), Some(9));
}

#[test]
fn an_extension_keeps_to_the_users_limit_and_a_drain() {
    let mut rig = Rig::new();
    let job = submit(&mut rig, whole(1, Some(1)));
    rig.limit(UserLimits { time: Some(hours(8)), ..UserLimits::default() });
    assert_eq!(update(&mut rig, &[job], time(9)).unwrap_err().code, ErrorCode::LimitReached);
    rig.tell(Event::Saved { request: None, setting: Setting::Closing(Some(rig.now.wall() + hours(3))) });
    assert_eq!(update(&mut rig, &[job], time(4)).unwrap_err().code, ErrorCode::Forbidden);
    update(&mut rig, &[job], time(2)).unwrap();
    rig.pass(5400);
    assert_eq!(update(&mut rig, &[job], time(1)).unwrap_err().code, ErrorCode::WrongState);
    assert_eq!(rig.disk[&job].request.time, Some(hours(2)));
}

#[test]
fn running_jobs_grow_together_or_not_at_all() {
    let mut rig = Rig::new();
    let jobs = [(); 2].map(|()| submit(&mut rig, Request { pin: vec![Selector::Index(0)], ..share(10) }));
    let booked = |rig: &Rig| jobs.map(|job| rig.disk[&job].booked().unwrap().0 >> 30);
    assert_eq!(update(&mut rig, &jobs, mem(50)).unwrap_err().code, ErrorCode::Unavailable);
    assert_eq!(booked(&rig), [10, 10]);
    update(&mut rig, &jobs, mem(40)).unwrap();
    assert_eq!(booked(&rig), [40, 40]);
    let more_gpus = Update { gpus: Some(2), ..Update::default() };
    assert_eq!(update(&mut rig, &jobs, more_gpus).unwrap_err().code, ErrorCode::WrongState);
}

#[test]
fn a_queued_job_passes_the_gate_again_and_starts_if_it_then_fits() {
    let mut rig = Rig::new();
    let holder = submit(&mut rig, whole(2, None));
    let job = submit(&mut rig, share(60));
    assert_eq!(update(&mut rig, &[job], mem(500)).unwrap_err().code, ErrorCode::Unsatisfiable);
    update(&mut rig, &[holder], mem(30)).unwrap();
    rig.turn();
    assert_eq!(rig.disk[&job].label(), JobState::Queued);
    update(&mut rig, &[job], mem(50)).unwrap();
    assert_eq!(rig.disk[&job].label(), JobState::Running);
}

#[test]
fn an_estimate_goes_by_limits_and_earlier_runs_and_is_otherwise_unknown() {
    let mut rig = Rig::new();
    let in_group = || Options { group: Some("g".to_owned()), ..Options::default() };
    submit(&mut rig, whole(2, Some(3)));
    let [second, third] =
        [(); 2].map(|()| rig.submit(Origin::Submitted, whole(2, None), in_group()).unwrap());
    assert_eq!([second, third].map(|job| starts_in(&rig, job, &[])), [Some(3), None]);
    let past = |uid| PastJob { uid, command_digest: None, group: Some("g".to_owned()), length: hours(4) };
    assert_eq!([1000, 1001].map(|uid| starts_in(&rig, third, &[&past(uid)])), [Some(7), None]);
}

#[test]
fn a_job_waits_for_its_begin_across_a_restart_and_keeps_nobody_out() {
    let mut rig = Rig::new();
    let options = Options { begin: Some(rig.now.wall() + hours(2)), ..Options::default() };
    let job = rig.submit(Origin::Submitted, whole(1, None), options).unwrap();
    let later = submit(&mut rig, whole(1, None));
    assert_eq!((rig.disk[&later].label(), starts_in(&rig, job, &[])), (JobState::Running, Some(2)));
    rig.restart(crate::rig::BOOT);
    for (seconds, state) in [(7100, JobState::Queued), (100, JobState::Running)] {
        rig.pass(seconds);
        rig.tell(Event::Tick);
        rig.turn();
        assert_eq!(rig.disk[&job].label(), state);
    }
}

#[test]
fn a_forecast_is_outdated_by_a_change_of_request_or_limits_but_not_by_warnings_or_charges() {
    let mut rig = Rig::new();
    let job = submit(&mut rig, whole(1, Some(2)));
    let before = rig.engine.revision();
    rig.pass(120);
    rig.tell(Event::SettleBooks);
    rig.hear(job, AttemptNews::Warning("its log is full".to_owned()));
    assert_eq!(rig.engine.jobs().get(job).unwrap().warnings, ["its log is full"]);
    assert_eq!(rig.engine.revision(), before);

    update(&mut rig, &[job], time(1)).unwrap();
    let updated = rig.engine.revision();
    assert_ne!(updated, before);
    rig.limit(UserLimits::default());
    assert_ne!(rig.engine.revision(), updated);
}
