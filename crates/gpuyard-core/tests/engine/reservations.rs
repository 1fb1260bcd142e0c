//! Bob's reservations, among Alice's jobs.

use gpuyard_core::engine::{Command, Event, NewReservation};
use gpuyard_core::job::{JobId, JobState, MoveMethod, Options, Origin, Precedent, Update};
use gpuyard_core::outcome::Cause;
use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::request::Request;
use gpuyard_core::reservation::Beneficiary;
use gpuyard_core::units::Millis;

use crate::rig::{BOOT, Rig, alice};

fn hours(count: u64) -> Millis {
    Millis::seconds(count * 3600)
}

fn bob() -> Beneficiary {
    Beneficiary::User { uid: 2000, name: "bob".to_owned() }
}

fn reserve(
    rig: &mut Rig,
    beneficiary: Beneficiary,
    gpus: u32,
    (from, until): (u64, u64),
) -> Result<(), Rejection> {
    let [from, until] = [from, until].map(|later| rig.now.wall() + hours(later));
    rig.command(Command::Reserve(NewReservation {
        ticket: from.0,
        beneficiary,
        gpus,
        models: Vec::new(),
        from,
        until,
    }))
}

fn submit(rig: &mut Rig, time: Option<u64>, means: MoveMethod) -> JobId {
    let request = Request { time: time.map(hours), ..Request::default() };
    rig.submit(Origin::Submitted, request, Options { means, ..Options::default() }).unwrap()
}

fn runs(rig: &Rig, job: JobId) -> bool {
    rig.disk[&job].label() == JobState::Running
}

fn in_the_way(rig: &Rig) -> Vec<JobId> {
    rig.engine.jobs_in_the_way(rig.engine.reservations().next().unwrap())
}

#[test]
fn until_it_begins_others_may_have_its_gpus_if_they_end_first_or_can_give_way() {
    let mut rig = Rig::new();
    reserve(&mut rig, bob(), 2, (5, 9)).unwrap();
    let jobs = [
        (None, MoveMethod::Never),
        (Some(5), MoveMethod::Never),
        (Some(4), MoveMethod::Never),
        (None, MoveMethod::Restart),
    ];
    let jobs = jobs.map(|(time, means)| submit(&mut rig, time, means));
    assert_eq!(jobs.map(|job| runs(&rig, job)), [false, false, true, true]);
    assert_eq!(in_the_way(&rig), []);
}

#[test]
fn it_outlasts_a_restart_and_a_waiting_job_is_told_of_it_and_starts_at_its_end() {
    let mut rig = Rig::new();
    reserve(&mut rig, bob(), 2, (0, 3)).unwrap();
    rig.restart(BOOT);
    let job = submit(&mut rig, Some(1), MoveMethod::Restart);
    let reason = rig.engine.wait_of(job).unwrap().to_string();
    assert_eq!(reason, "it needs GPUs that reservation 1 keeps for bob for another 2h59m");
    assert_eq!(rig.engine.forecast(&[]).starts[&job].start, rig.engine.reservations().next().unwrap().until);
    rig.pass(3 * 3600);
    rig.tell(Event::Tick);
    rig.turn();
    assert!(runs(&rig, job));
}

#[test]
fn a_member_of_its_group_takes_its_gpu_first() {
    let mut rig = Rig::new();
    let first = submit(&mut rig, None, MoveMethod::Never);
    reserve(&mut rig, bob(), 1, (100, 101)).unwrap();
    rig.end(first, 0, Cause::Exited, false);
    reserve(&mut rig, Beneficiary::Group { gid: alice().gid, name: "lab".to_owned() }, 1, (0, 200)).unwrap();
    let job = submit(&mut rig, Some(1), MoveMethod::Never);
    let own = &rig.engine.reservations().last().unwrap().gpus;
    assert!(rig.disk[&job].attempt().unwrap().grant.devices().eq(own));
}

#[test]
fn a_gpu_that_comes_free_takes_the_place_of_one_with_a_job_in_the_way() {
    let mut rig = Rig::new();
    let jobs = [(); 3].map(|()| submit(&mut rig, None, MoveMethod::Never));
    reserve(&mut rig, bob(), 1, (5, 9)).unwrap();
    let [blocker] = in_the_way(&rig)[..] else { panic!("one job is in the way") };
    rig.end(if blocker == jobs[0] { jobs[1] } else { jobs[0] }, 0, Cause::Exited, false);
    assert_eq!((in_the_way(&rig), runs(&rig, jobs[2])), (vec![], false));
}

#[test]
fn a_clock_that_is_set_back_revives_none_whose_gpu_has_gone_to_another() {
    let mut rig = Rig::new();
    submit(&mut rig, None, MoveMethod::Never);
    reserve(&mut rig, bob(), 1, (0, 2)).unwrap();
    reserve(&mut rig, bob(), 1, (1, 9)).unwrap();
    rig.pass(3 * 3600);
    rig.turn();
    assert_eq!(in_the_way(&rig), []);
    rig.now.offset -= hours(2).0 as i64;
    let ids = |rig: &Rig| rig.engine.reservations().map(|reservation| reservation.id).collect::<Vec<_>>();
    rig.turn();
    assert_eq!(ids(&rig), [2]);
    rig.restart(BOOT);
    assert_eq!(ids(&rig), [2]);
}

#[test]
fn no_gpu_is_reserved_twice_and_a_bad_period_is_refused() {
    let mut rig = Rig::new();
    reserve(&mut rig, bob(), 2, (5, 9)).unwrap();
    let mut code = |gpus, period| reserve(&mut rig, bob(), gpus, period).err().map(|refusal| refusal.code);
    assert_eq!(code(1, (8, 12)), Some(ErrorCode::Unsatisfiable));
    assert_eq!(code(3, (20, 22)), Some(ErrorCode::Unsatisfiable));
    assert_eq!([code(1, (12, 11)), code(0, (11, 12)), code(1, (11, 20_000))], [Some(ErrorCode::Invalid); 3]);
    assert_eq!(code(2, (9, 12)), None);
}

#[test]
fn a_job_cannot_be_extended_into_it() {
    let mut rig = Rig::new();
    reserve(&mut rig, bob(), 2, (5, 9)).unwrap();
    let job = submit(&mut rig, Some(1), MoveMethod::Never);
    let mut extend = |limit| {
        let update = Box::new(Update { time: Some(hours(limit)), ..Update::default() });
        rig.command(Command::Update { jobs: vec![(job, Precedent::default())], update })
    };
    assert_eq!(extend(4), Ok(()));
    assert!(extend(6).unwrap_err().message.contains("reservation 1, for bob"));
}
