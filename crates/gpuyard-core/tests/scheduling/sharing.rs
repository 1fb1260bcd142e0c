//! Fair shares, quotas and a closing time.

use std::collections::BTreeMap;

use gpuyard_core::job::JobId;
use gpuyard_core::request::Needs;
use gpuyard_core::scheduler::{FairShare, Limit, OwnerId, Quota, Wait, decayed};
use gpuyard_core::units::Millis;

use crate::machine::{Machine, limited, share, whole};

const GPUS: u32 = 8;
const STEP: Millis = Millis::seconds(600);

struct Person {
    weight: f64,
    /// How many jobs they keep queued.
    backlog: usize,
    /// Their jobs are these in turn, each with its length in steps.
    jobs: Vec<(Needs, u64)>,
}

/// Each one's part of the GPU time that was given out in 60 days, and how much of all there was that is.
fn simulate(people: &[Person], seed: u64) -> (Vec<f64>, f64) {
    const STEPS: u64 = 60 * 144;
    let (mut machine, mut random) = (Machine::new(GPUS), fastrand::Rng::with_seed(seed));
    let mut jobs: BTreeMap<u64, (usize, f64, u64)> = BTreeMap::new();
    let (mut recent, mut total, mut queued) =
        (vec![0.0; people.len()], vec![0.0; people.len()], vec![0; people.len()]);
    for _ in 0..STEPS {
        let terms = |(who, person): (usize, &Person)| {
            (
                who as OwnerId,
                FairShare { weight: person.weight, gpu_seconds: recent[who], quotas: Vec::new() },
            )
        };
        machine.scheduler.set_shares(people.iter().enumerate().map(terms).collect());
        for (who, person) in people.iter().enumerate() {
            for _ in std::mem::replace(&mut queued[who], person.backlog)..person.backlog {
                let (needs, longest) = random.choice(&person.jobs).unwrap().clone();
                let gpus =
                    f64::from(needs.gpus) * needs.mem.map_or(1.0, |mem| mem.0 as f64 / (80_u64 << 30) as f64);
                jobs.insert(machine.enqueue_as(who as OwnerId, needs), (who, gpus, random.u64(1..=longest)));
            }
        }
        let mut started = machine.step();
        machine.now += STEP;
        for used in &mut recent {
            *used = decayed(*used, STEP, Millis::days(7));
        }
        for job in machine.running.keys().copied().collect::<Vec<_>>() {
            let (who, gpus, left) = jobs.get_mut(&job).unwrap();
            (recent[*who], total[*who], *left) =
                (recent[*who] + *gpus * 600.0, total[*who] + *gpus, *left - 1);
            if *left == 0 {
                started.extend(machine.finish(job));
            }
        }
        for job in &started {
            queued[jobs[job].0] -= 1;
        }
    }
    let given: f64 = total.iter().sum();
    (total.iter().map(|own| own / given).collect(), given / (STEPS * u64::from(GPUS)) as f64)
}

#[test]
fn greedy_users_get_their_shares_however_many_jobs_they_submit() {
    let person = |weight, backlog, jobs: &[(Needs, u64)]| Person { weight, backlog, jobs: jobs.to_vec() };
    let (short, long) = ([(whole(1), 6)], [(whole(1), 288)]);
    let (wide, shares) = ([(whole(4), 48), (whole(8), 24)], [(share(20), 24), (share(40), 24)]);
    let labs = [
        [person(1.0, 1000, &short), person(1.0, 10, &short), person(1.0, 10, &short)],
        [person(1.0, 1000, &short), person(2.0, 10, &long), person(5.0, 10, &short)],
        [person(1.0, 1000, &shares), person(1.0, 10, &wide), person(2.0, 10, &long)],
    ];
    // In the last, a job of two days decides much, and the whole server must be emptied again and again.
    for ((people, tolerance), seed) in labs.iter().zip([0.05, 0.05, 0.1]).zip(1..) {
        let ((parts, busy), weights) =
            (simulate(people, seed), people.iter().map(|person| person.weight).sum::<f64>());
        let errors: Vec<_> =
            parts.iter().zip(people).map(|(part, person)| part * weights / person.weight - 1.0).collect();
        println!("off their shares by {errors:.3?}, with the GPUs {busy:.3} booked");
        assert!(errors.iter().all(|error| error.abs() < tolerance), "{errors:?}");
    }
}

fn with_quota(gpus: u32, owners: &[OwnerId], limit: Limit) -> Machine {
    let mut machine = Machine::new(gpus);
    let terms =
        FairShare { weight: 1.0, gpu_seconds: 0.0, quotas: vec![Quota { holder: "lab".to_owned(), limit }] };
    machine.scheduler.set_shares(owners.iter().map(|owner| (*owner, terms.clone())).collect());
    machine
}

#[test]
fn gpus_that_come_free_together_are_dealt_out_in_turn() {
    let mut machine = with_quota(4, &[1, 2], Limit::Jobs(99));
    for owner in [1, 1, 1, 1, 2, 2, 2, 2] {
        machine.enqueue_as(owner, whole(1));
    }
    assert_eq!(machine.scheduler.order().take(4).map(|job| job.0).collect::<Vec<_>>(), [1, 5, 2, 6]);
    assert_eq!(machine.step(), [1, 5, 2, 6]);
}

#[test]
fn a_quota_is_shared_keeps_no_gpu_idle_and_starves_no_large_job() {
    let mut machine = with_quota(8, &[1, 2], Limit::MilliGpus(2000));
    let [first, large, small, other] =
        [(1, 1), (1, 2), (1, 1), (3, 6)].map(|(owner, gpus)| machine.enqueue_as(owner, whole(gpus)));
    assert_eq!(machine.step().len(), 3);
    assert!(machine.runs(first) && machine.runs(small) && machine.runs(other));
    let later = machine.enqueue_as(1, whole(1));
    assert!(matches!(machine.scheduler.explain(JobId(later), machine.now), Some(Wait::Quota(..))));
    assert_eq!(machine.finish(first), [0_u64; 0]);
    assert_eq!(machine.finish(small), [large]);
    machine.enqueue_as(2, share(1));
    assert_eq!(machine.finish(other), [0_u64; 0]);
}

#[test]
fn before_closing_only_what_will_have_ended_starts() {
    let mut machine = Machine::new(3);
    machine.scheduler.close_at(Some(machine.now + Millis::seconds(100)));
    let [endless, long, short] =
        [whole(1), limited(whole(1), 101), limited(whole(1), 100)].map(|needs| machine.submit(needs));
    assert!(machine.runs(short) && machine.running.len() == 1);
    machine.scheduler.close_at(None);
    assert_eq!(machine.step(), [endless, long]);
}

#[test]
fn a_job_that_was_too_long_for_closing_starts_once_the_clock_is_set_back() {
    let mut machine = Machine::new(1);
    machine.now += Millis::seconds(60);
    machine.scheduler.close_at(Some(machine.now + Millis::seconds(100)));
    let job = machine.submit(limited(whole(1), 130));
    assert!(!machine.runs(job));
    machine.now = machine.now - Millis::seconds(60);
    assert_eq!(machine.step(), [job]);
}
