use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::WorkloadPhase::*;
use super::ring::{self, Ring};
use super::samples::{self, MainThread, Sampled, Signs};
use super::*;

const SECOND: u64 = 1_000_000_000;

/// A rank after 100 steps in 100 seconds. Times are in the ring's order: other, data, compute, comms, optimizer.
#[derive(Clone, Copy, Default)]
struct Run {
    host: [u64; 5],
    device: Option<[u64; 5]>,
    /// Evaluation's part of the host's times, and of the GPU's.
    evaluating: [[u64; 5]; 2],
    /// An event's low bits, and how long it has lasted.
    current: (u64, u64),
    /// For how long it has shown no sign of life.
    silent: u64,
    /// Those that it has begun since its last step.
    exchanges: u64,
}

fn rings(runs: &[Run]) -> Vec<Ring> {
    let ring = |(rank, run): (u64, &Run)| {
        let mut words = vec![0; ring::SIZE / 8];
        let (flags, current) =
            (if run.device.is_some() { 1 << 6 } else { 0 }, (101 * SECOND) << 5 | run.current.0);
        words[..9].copy_from_slice(&[
            u64::from_le_bytes(*b"gyring02"),
            7,
            rank,
            runs.len() as u64,
            flags,
            SECOND,
            0,
            current,
            100,
        ]);
        words[13] = (101 + run.current.1 - run.silent) * SECOND;
        words[25] = 100;
        words[21] = run.exchanges;
        words[26..31].copy_from_slice(&run.host.map(|time| time * SECOND));
        words[31..36].copy_from_slice(&run.device.unwrap_or_default().map(|time| time * SECOND));
        for (word, time) in words[36..46].iter_mut().zip(run.evaluating.as_flattened()) {
            *word = time * SECOND;
        }
        let bytes: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
        Ring::parse(&bytes, (101 + run.current.1) * SECOND).unwrap()
    };
    (0..).zip(runs).map(ring).collect()
}

fn on_cpu(host: [u64; 5]) -> Run {
    Run { host, ..Run::default() }
}

#[track_caller]
fn assert_verdict(runs: &[Run], verdict: Verdict, evidence: &str) {
    let (report, live) = (Report::of(&rings(runs)), Training::of(&rings(runs)).unwrap());
    assert_eq!((report.verdict, live.verdict), (verdict, verdict), "{}", report.evidence);
    assert!(report.evidence.contains(evidence), "{}", report.evidence);
}

#[test]
fn a_gpu_job_is_starved_only_if_its_gpu_is_idle() {
    let host = [0, 60, 30, 0, 10];
    assert_verdict(&[on_cpu(host)], Verdict::StarvedForData, "60%");
    assert_verdict(
        &[Run { device: Some([0, 2, 90, 0, 8]), ..on_cpu(host) }],
        Verdict::Healthy,
        "2% of the time (the host waited 60%)",
    );
    assert_verdict(
        &[Run { device: Some([0, 30, 62, 0, 8]), ..on_cpu(host) }],
        Verdict::StarvedForData,
        "30%",
    );
    assert_verdict(&[Run { device: Some([0; 5]), ..on_cpu(host) }], Verdict::Unknown, "is unknown");
}

#[test]
fn ranks_that_wait_for_one_differ_from_ranks_that_all_wait() {
    let (waiting, fine) = (on_cpu([0, 0, 45, 50, 5]), on_cpu([0, 2, 83, 10, 5]));
    assert_verdict(
        &[waiting, on_cpu([0, 45, 45, 5, 5]), waiting],
        Verdict::StragglingRank,
        "rank 1 spends 45% on data",
    );
    assert_verdict(&[waiting, waiting], Verdict::CommunicationBound, "at least 50%");
    assert_verdict(&[fine, fine], Verdict::Healthy, "more than 10%");
    assert_verdict(&[on_cpu([70, 1, 24, 0, 5])], Verdict::Unknown, "70%");
}

#[test]
fn starving_in_evaluation_is_told_from_starving_in_training() {
    let run = |host, evaluating| Run { evaluating: [evaluating, [0; 5]], ..on_cpu(host) };
    let slow_validation = run([0, 50, 45, 0, 5], [0, 48, 12, 0, 0]);
    assert_verdict(
        &[slow_validation],
        Verdict::StarvedForData,
        "validation's loader: 80% of evaluation's time",
    );
    assert_eq!(
        Report::of(&rings(&[slow_validation])).evaluation_phases.map(|times| times.total()),
        Some(60.0)
    );
    assert_verdict(
        &[run([0, 15, 80, 0, 5], [0, 0, 70, 0, 0])],
        Verdict::StarvedForData,
        "50% of training's own",
    );
    assert_verdict(&[run([0, 6, 90, 0, 4], [0, 5, 1, 0, 0])], Verdict::Healthy, "6%");
    let on_gpu =
        Run { device: Some([0, 30, 65, 0, 5]), evaluating: [[0; 5], [0, 29, 29, 0, 0]], ..slow_validation };
    assert_verdict(&[on_gpu], Verdict::StarvedForData, "validation's loader: 50%");
}

#[test]
fn time_that_cannot_be_told_apart_is_never_healthy() {
    let no_loader = on_cpu([0, 0, 95, 0, 5]);
    assert_verdict(&[no_loader], Verdict::Unknown, "no DataLoader");
    assert_verdict(&[Run { device: Some([0, 0, 95, 0, 5]), ..no_loader }], Verdict::Unknown, "no DataLoader");
    assert_verdict(&[no_loader, on_cpu([0, 2, 93, 0, 5])], Verdict::Unknown, "no DataLoader");
    let loader_only_validates = Run { evaluating: [[0, 2, 9, 0, 0], [0; 5]], ..on_cpu([0, 2, 93, 0, 5]) };
    assert_verdict(&[loader_only_validates], Verdict::Unknown, "no DataLoader");
    assert_verdict(&[on_cpu([25, 2, 68, 0, 5])], Verdict::Unknown, "25% of its time");

    let signs = Signs { has_collective_threads: true, ..Signs::default() };
    let states = ByPhase::from_fn(|phase| if phase == GpuCompute { 100.0 } else { 0.0 });
    let sampled = samples::report(&[Sampled { signs, states, ..Sampled::default() }], 30.0, Vec::new());
    assert_eq!(sampled.verdict, Verdict::Unknown);
}

#[test]
fn a_ring_of_the_first_format_opens_whole() {
    let mut words = vec![0; ring::SIZE / 8];
    words[..8].copy_from_slice(&[
        u64::from_le_bytes(*b"gyring01"),
        7,
        0,
        1,
        0,
        SECOND,
        0,
        (101 * SECOND) << 5,
    ]);
    words[11] = 13;
    words[12] = 2;
    // The totals, the first step's, the oldest of the recent ones, and the overview's second.
    for (start, [at, steps, data, compute]) in
        [(24, [101, 100, 50, 50]), (36, [21, 1, 20, 0]), (60, [91, 80, 49, 41]), (204, [51, 40, 30, 20])]
    {
        words[start..start + 5].copy_from_slice(&[at * SECOND, steps, 0, data * SECOND, compute * SECOND]);
    }
    let bytes: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
    let ring = Ring::parse(&bytes, 0).unwrap();
    let found = [ring.total(), ring.steady(), ring.recent(), ring.overview()[1]];
    assert_eq!(
        found.map(|it| (it.steps, it.host[DataLoading])),
        [(100, 50.0), (99, 30.0), (20, 1.0), (40, 30.0)]
    );
    assert_eq!(ring.total().host_evaluating.total(), 0.0);
    assert_eq!(ring.into_bytes(), bytes);
}

#[test]
fn a_gpu_rank_that_has_begun_an_exchange_alone_is_stalled_though_no_wait_is_seen() {
    let times = [0, 2, 83, 10, 5];
    let after = |exchanges| Run { current: (2, 12), device: Some(times), exchanges, ..on_cpu(times) };
    assert_verdict(&[after(1), after(0)], Verdict::StalledCollective, "rank 1 has been in GpuCompute");
    assert_verdict(&[after(1), after(1)], Verdict::Healthy, "");
    assert_verdict(
        &[Run { device: None, ..after(1) }, Run { device: None, ..after(0) }],
        Verdict::Healthy,
        "",
    );
}

#[test]
fn a_stall_is_ten_steps_long_and_under_nccl_is_a_wait_for_the_gpu() {
    let at = |bits, seconds| Run { current: (bits, seconds), ..on_cpu([0, 2, 83, 10, 5]) };
    assert_verdict(&[at(3, 8), at(1, 8)], Verdict::Healthy, "");
    assert_verdict(
        &[at(3, 12), at(1, 12)],
        Verdict::StalledCollective,
        "rank 1 has been in DataLoading for 12s",
    );
    assert_verdict(&[at(2 | 8, 12), at(2 | 8, 12)], Verdict::StalledCollective, "every rank here waits");
    assert_verdict(&[at(2 | 8, 12)], Verdict::Healthy, "");
    assert_verdict(
        &[at(3, 12), Run { silent: 12, ..at(2, 12) }],
        Verdict::StalledCollective,
        "rank 1 ended or was stopped",
    );
    let killed_long_ago = rings(&[Run { silent: 500, ..at(1, 500) }]);
    assert_eq!(
        (Report::of(&killed_long_ago).verdict, Training::of(&killed_long_ago)),
        (Verdict::Healthy, None)
    );
}

#[test]
fn stacks_are_read_from_the_inside_and_ddps_wait_from_the_threads_state() {
    let stacks = "thread (1);fit (a.py);step (/x/torch/optim/adam.py);backward (/x/torch/autograd/graph.py) 60\n\
        thread (1);fit (a.py);step (/x/torch/optim/adam.py) 10\n\
        thread (1);next (/x/torch/utils/data/dataloader.py);forward (/x/torch/nn/module.py) 25\n\
        thread (1);fit (a.py) 5\nthread (2);pin (/x/torch/utils/data/pin.py) 100\ntorn";
    let states = ByPhase::from_fn(|phase| [0.0, 8.0, 2.0, 0.0, 0.0][phase as usize]);
    let report = samples::report(
        &[Sampled { stacks: Some(stacks.to_owned()), states, ..Sampled::default() }],
        100.0,
        Vec::new(),
    );
    assert_eq!(WorkloadPhase::ALL.map(|phase| report.phases[phase].round()), [25.0, 40.0, 20.0, 10.0, 5.0]);
    assert_eq!((report.source, report.steps), (Source::Stacks, None));
}

#[test]
fn a_threads_state_means_nothing_without_a_sign_of_training() {
    let loading = Signs { has_loader_workers: true, ..Signs::default() };
    let phases = |signs| {
        [MainThread::Running, MainThread::Polling, MainThread::OnFutex]
            .map(|state| samples::from_thread(state, signs))
    };
    assert_eq!(phases(Signs::default()), [Unknown; 3]);
    assert_eq!(phases(loading), [GpuCompute, DataLoading, Unknown]);
    assert_eq!(phases(Signs { has_collective_threads: true, ..loading })[2], NcclCollective);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_rings_give_a_report_that_survives_json(
        files in prop::collection::vec((prop::collection::vec(prop_oneof![0..4_u64, Just(u64::MAX), any::<u64>()], 1..97), 0..ring::SIZE * 2), 1..4),
        name in prop_oneof![Just(b"gyring01"), Just(b"gyring02")],
        now: u64,
    ) {
        let parse = |(words, size): &(Vec<u64>, usize)| {
            let rest = words.iter().cycle().flat_map(|word| word.to_le_bytes());
            Ring::parse(&name.iter().copied().chain(rest).take(*size).collect::<Vec<_>>(), now)
        };
        let rings: Vec<_> = files.iter().filter_map(parse).collect();
        prop_assert!(timeline::lanes(&rings).iter().all(|lane| lane.spans.len() <= 4096));
        // A number that isn't finite would be written as null, and the daemon's answer would be unreadable.
        prop_assert!(serde_json::from_str::<Report>(&serde_json::to_string(&Report::of(&rings)).unwrap()).is_ok());
        prop_assert!(serde_json::from_str::<Option<Training>>(&serde_json::to_string(&Training::of(&rings)).unwrap()).is_ok());
    }
}
