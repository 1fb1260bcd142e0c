//! The real engine in a seeded world where everything around it fails.
//!
//! `FAULTS_SEED=N` replays one run and prints each event and effect. `FAULTS=N` injects that many faults.
#![allow(
    clippy::disallowed_methods,
    clippy::expect_used,
    clippy::panic,
    clippy::print_stdout,
    clippy::unwrap_used
)]

mod checks;
mod daemon;
mod dice;
mod guards;
mod machine;
mod movers;
mod users;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

use dice::{Fault, Tally};
use world::World;

/// What a number of runs must have come to, or they have tested less than they claim.
const MUST_HAPPEN: &[&str] = &[
    "succeeded",
    "failed",
    "cancelled",
    "lost",
    "submission refused",
    "attempt voided",
    "orphans asked to save",
    "run started",
    "adopted",
    "rerun",
    "moved by restart",
    "moved live",
    "move failed",
    "resumed",
    "moved unasked",
    "waited for a quota",
    "limited in the driver",
    "booking grown",
    "sized by a guess",
    "guessed too low",
    "started on its reservation",
    "started before a reservation",
    "gave way to a reservation",
];

/// A failure on one thread ends the other's runs too.
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap())
}

fn run(seed: u64, is_traced: bool) -> (Tally, u64) {
    catch_unwind(AssertUnwindSafe(|| World::new(seed, is_traced).run())).unwrap_or_else(|_| {
        HAS_FAILED.store(true, Ordering::Relaxed);
        panic!("to replay this, run `FAULTS_SEED={seed} cargo test --test faults -- --nocapture seeded`")
    })
}

#[test]
fn no_rule_is_broken_among_seeded_faults() {
    if let Some(seed) = setting("FAULTS_SEED") {
        run(seed, true);
        return;
    }
    let wanted = setting("FAULTS").unwrap_or(100_000);
    let half = |first_seed: u64| {
        let mut tally = Tally::default();
        for seed in (first_seed..).step_by(2) {
            tally.add(&run(seed, false).0);
            if tally.faults() * 2 >= wanted || HAS_FAILED.load(Ordering::Relaxed) {
                break;
            }
        }
        tally
    };
    let tally = std::thread::scope(|threads| {
        let odd = threads.spawn(|| half(1));
        let mut tally = half(0);
        tally.add(&odd.join().unwrap());
        tally
    });
    println!("{} faults\n{tally:#?}", tally.faults());
    for fault in Fault::ALL {
        assert!(tally.injected.contains_key(&fault), "{fault:?} was never injected");
    }
    for event in MUST_HAPPEN {
        assert!(tally.seen.contains_key(event), "never seen: {event}");
    }
}

#[test]
fn a_seed_gives_the_same_run_each_time() {
    let digests: Vec<_> = [7, 7, 8].into_iter().map(|seed| run(seed, false).1).collect();
    assert_eq!(digests[0], digests[1]);
    assert_ne!(digests[0], digests[2]);
}
