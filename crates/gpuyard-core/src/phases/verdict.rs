//! What holds a job back, if anything does.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::WorkloadPhase::{DataLoading, NcclCollective, Unknown};
use super::ring::Event;
use super::{ByPhase, percent, short_name};
use crate::text::list;
use crate::units::Millis;

pub const LEAST_STEPS: u64 = 5;
const STARVED: f64 = 0.2;
/// A GPU's idle time is all loss, while a host that waits may have had nothing better to do.
const GPU_STARVED: f64 = 0.1;
/// This much time in no known phase could hide a starved job.
const UNEXPLAINED: f64 = STARVED;
const BOUND_BY_COMMUNICATION: f64 = 0.4;
/// How much more of its time one rank must wait than another, for that other to be a straggler.
const STRAGGLING: f64 = 0.2;
/// A stall is at least this many seconds, and this many steps' time.
const STALLED: (f64, f64) = (5.0, 10.0);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Healthy,
    StarvedForData,
    CommunicationBound,
    StragglingRank,
    StalledCollective,
    /// There is too little evidence.
    Unknown,
}

impl Verdict {
    pub const ALARMS: [(Self, &str); 4] = [
        (Self::StarvedForData, "starved_for_data"),
        (Self::CommunicationBound, "communication_bound"),
        (Self::StragglingRank, "straggling_rank"),
        (Self::StalledCollective, "stalled_collective"),
    ];

    pub fn is_alarm(self) -> bool {
        !matches!(self, Self::Healthy | Self::Unknown)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Healthy => "healthy",
            Self::StarvedForData => "starved for data",
            Self::CommunicationBound => "bound by communication",
            Self::StragglingRank => "a straggling rank",
            Self::StalledCollective => "a stalled collective",
            Self::Unknown => "no verdict",
        })
    }
}

/// What is known of where training's batches come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loading {
    Seen,
    /// The device's idle time before each batch stands for it.
    Jax,
    /// A thread of the job's own fetches them, so the wait for them is hidden in its compute.
    OnAnotherThread,
    Unseen,
}

/// One rank over some time.
pub struct Observed {
    pub rank: u32,
    pub is_distributed: bool,
    pub has_enough: bool,
    pub uses_gpu: bool,
    pub loading: Loading,
    pub host: ByPhase,
    pub device: Option<ByPhase>,
    /// The parts of those two that went to evaluation.
    pub host_evaluating: ByPhase,
    pub device_evaluating: ByPhase,
    pub steps_per_second: Option<f64>,
    pub standing: Option<Standing>,
}

/// Where a rank is, or was at its end.
#[derive(Clone, Copy)]
pub struct Standing {
    pub event: Event,
    pub dwell: f64,
    pub steps: u64,
    /// Those that it has begun since its last step.
    pub exchanges: u64,
    pub has_ended: bool,
}

pub struct Finding {
    pub verdict: Verdict,
    pub evidence: String,
    pub advice: Option<String>,
}

fn finding(verdict: Verdict, evidence: String, advice: &str) -> Finding {
    Finding { verdict, evidence, advice: (!advice.is_empty()).then(|| advice.to_owned()) }
}

const FEED_JAX: &str = "prepare batches ahead, in other threads or processes, \
    and read results such as the loss less often, so that the next batch is made while the device works";
const FEED_IT: &str = "raise the DataLoader's num_workers if there are CPUs to spare, set persistent_workers=True, \
    and do less for each sample: decode or tokenise beforehand, and keep the data on a local disk";

impl Observed {
    /// The GPU's own account where there is one, since a host that runs ahead of its GPU can wait at no cost.
    fn shares(&self) -> ByPhase {
        self.device.unwrap_or(self.host).shares().unwrap_or_default()
    }

    /// Training's time and evaluation's, on the side that [`Self::shares`] is of.
    fn parts(&self) -> [ByPhase; 2] {
        let evaluation = if self.device.is_some() { self.device_evaluating } else { self.host_evaluating };
        let training = self.device.unwrap_or(self.host).since(evaluation);
        [training, self.device.unwrap_or(self.host).since(training)]
    }

    /// A long evaluation must not hide that training starves, unless there was hardly any training to see.
    fn training_hunger(&self) -> f64 {
        let [training, evaluation] = self.parts();
        if training.total() < 0.1 * evaluation.total() {
            return 0.0;
        }
        training.shares().unwrap_or_default()[DataLoading]
    }

    fn worst_hunger(&self) -> f64 {
        self.shares()[DataLoading].max(self.training_hunger())
    }

    fn hunger(&self) -> String {
        let host = percent(self.host.shares().unwrap_or_default()[DataLoading]);
        let whole = match self.device {
            Some(_) => format!(
                "the GPU was idle for lack of data {} of the time (the host waited {host})",
                percent(self.shares()[DataLoading])
            ),
            None if self.host[DataLoading] == 0.0 && self.loading != Loading::Jax => {
                return "no loading of data was seen".to_owned();
            }
            None => format!("it waited for data {host} of the time"),
        };
        let [training, evaluation] = self.parts();
        if !self.is_starved() || evaluation.total() == 0.0 {
            return whole;
        }
        let own = |part: ByPhase| percent(part.shares().unwrap_or_default()[DataLoading]);
        if self.starves_in_training() {
            format!("{whole}, and {} of training's own", own(training))
        } else {
            format!("{whole}, because of validation's loader: {} of evaluation's time", own(evaluation))
        }
    }

    fn starved_from(&self) -> f64 {
        if self.device.is_some() { GPU_STARVED } else { STARVED }
    }

    fn is_starved(&self) -> bool {
        self.worst_hunger() >= self.starved_from()
    }

    fn starves_in_training(&self) -> bool {
        self.training_hunger() >= self.starved_from()
    }

    fn starvation(&self, whose: &str) -> Finding {
        let remedy = if self.loading == Loading::Jax { FEED_JAX } else { FEED_IT };
        let advice = if self.starves_in_training() {
            remedy.to_owned()
        } else {
            format!("evaluate less often, or for validation's batches {remedy}")
        };
        finding(Verdict::StarvedForData, format!("{whose}{}", self.hunger()), &advice)
    }
}

pub fn judge(ranks: &[Observed]) -> Finding {
    if let Some(stall) = stall(ranks) {
        return stall;
    }
    let most = |phase, sign: f64| {
        ranks
            .iter()
            .max_by(|one, other| (sign * one.shares()[phase]).total_cmp(&(sign * other.shares()[phase])))
    };
    let hungriest = ranks.iter().max_by(|one, other| one.worst_hunger().total_cmp(&other.worst_hunger()));
    let (Some(hungriest), Some(waiter), Some(awaited)) =
        (hungriest, most(NcclCollective, 1.0), most(NcclCollective, -1.0))
    else {
        return finding(Verdict::Unknown, "no training was seen".to_owned(), "");
    };
    if !ranks.iter().all(|rank| rank.has_enough) {
        return finding(Verdict::Unknown, "too little training was seen to judge it".to_owned(), "");
    }
    let (longest, shortest) = (waiter.shares()[NcclCollective], awaited.shares()[NcclCollective]);
    if longest - shortest >= STRAGGLING {
        let (slow, shares) = (awaited.rank, awaited.shares());
        let excess = shares.since(waiter.shares()).largest();
        let evidence = format!(
            "rank {} waits for other ranks {} of the time, and rank {slow} only {}; rank {slow} spends {} on {}, against {}",
            waiter.rank,
            percent(longest),
            percent(shortest),
            percent(shares[excess]),
            short_name(excess),
            percent(waiter.shares()[excess]),
        );
        let advice = match excess {
            DataLoading => "check its share of the data, its disk and the CPUs that its workers get",
            Unknown => "look for what it alone does between steps, such as logging or saving",
            _ => {
                "check whether its GPU is throttled or shared (`gpuyard metrics`), and whether its batches are larger"
            }
        };
        return finding(
            Verdict::StragglingRank,
            evidence,
            &format!("every rank waits for rank {slow}: {advice}"),
        );
    }
    let whose = if ranks.len() > 1 { format!("on rank {}, ", hungriest.rank) } else { String::new() };
    if hungriest.is_starved() && hungriest.uses_gpu && hungriest.device.is_none() {
        let evidence =
            format!("{whose}{}, but whether its GPU was idle meanwhile is unknown", hungriest.hunger());
        return finding(
            Verdict::Unknown,
            evidence,
            "start it with `gpuyard run` or `gpuyard profile`, which time the GPU too",
        );
    }
    if hungriest.is_starved() && hungriest.shares()[DataLoading] >= shortest {
        return hungriest.starvation(&whose);
    }
    if shortest >= BOUND_BY_COMMUNICATION {
        let evidence = format!(
            "every rank spends at least {} of its time exchanging with the others",
            percent(shortest)
        );
        let advice = "do more between exchanges, with a larger batch or by accumulating gradients under no_sync(); \
            send less, with a 16-bit communication hook; and keep the ranks on linked GPUs";
        return finding(Verdict::CommunicationBound, evidence, advice);
    }
    if hungriest.is_starved() {
        return hungriest.starvation(&whose);
    }
    if let Some(doubt) = ranks.iter().find_map(doubt) {
        return doubt;
    }
    let exchanges = if waiter.is_distributed {
        format!(", and no rank waited for others more than {}", percent(longest))
    } else {
        String::new()
    };
    finding(Verdict::Healthy, format!("{whose}{}{exchanges}", hungriest.hunger()), "")
}

/// Time that can't be told apart is never healthy.
fn doubt(rank: &Observed) -> Option<Finding> {
    let mark = "put `with gpuyard.phase(\"DataLoading\")` around the wait for each batch";
    let unexplained = rank.shares()[Unknown];
    let (evidence, advice) = match rank.loading {
        Loading::OnAnotherThread => (
            "its DataLoader runs on another thread, so any wait for it is hidden in compute".to_owned(),
            mark,
        ),
        Loading::Unseen => (
            "it trains on batches from no DataLoader that was seen, so making them is hidden in compute"
                .to_owned(),
            mark,
        ),
        Loading::Seen | Loading::Jax if unexplained >= UNEXPLAINED => (
            format!("{} of its time is in no phase that can be told", percent(unexplained)),
            "look at what it does between steps, such as logging or saving",
        ),
        Loading::Seen | Loading::Jax => return None,
    };
    Some(finding(Verdict::Unknown, evidence, advice))
}

/// Under NCCL the host doesn't block in the collective, but in its next wait for the GPU.
fn stall(ranks: &[Observed]) -> Option<Finding> {
    let standings: Vec<_> = ranks.iter().filter_map(|rank| Some((rank, rank.standing?))).collect();
    let is_stuck = |(rank, at): &&(&Observed, Standing)| {
        let moving = (rank.host.total() - at.dwell).max(0.0);
        let step = rank.steps_per_second.map_or(0.0, |rate| moving / (rate * rank.host.total()));
        // Most waits for a GPU can't be seen, but it can't finish an exchange that another rank has yet to begin.
        let is_ahead =
            standings.iter().any(|(_, other)| (other.steps, other.exchanges) < (at.steps, at.exchanges));
        let waits = at.event.phase == NcclCollective
            || at.event.waits_for_gpu
            || (rank.uses_gpu && is_ahead && rank.host[NcclCollective] > 0.0);
        rank.is_distributed && waits && at.dwell >= STALLED.0.max(STALLED.1 * step)
    };
    let stuck: Vec<_> = standings.iter().filter(is_stuck).collect();
    let longest = stuck.iter().map(|(_, at)| at.dwell).reduce(f64::max)?;
    let time = |seconds: f64| Millis::seconds(seconds.min(1e9) as u64);
    let describe = |(rank, at): &(&Observed, Standing)| match at.has_ended && at.dwell < longest / 2.0 {
        true => format!("rank {} ended or was stopped after step {}", rank.rank, at.steps),
        false => format!(
            "rank {} has been in {} for {} after step {}",
            rank.rank,
            at.event.phase,
            time(at.dwell),
            at.steps
        ),
    };
    let others: Vec<_> = standings.iter().filter(|each| !is_stuck(each)).map(describe).collect();
    let waiting =
        list(stuck.iter().map(|(rank, at)| format!("rank {} (after step {})", rank.rank, at.steps)), 4);
    let (cause, advice) = match others.is_empty() {
        true => (
            "every rank here waits".to_owned(),
            "look for a rank elsewhere that has stopped, a broken link, or ranks that call different collectives; nothing is killed for you",
        ),
        false => (
            list(others, 3),
            "see where that rank is with `py-spy dump --pid`, and in its log; nothing is killed for you",
        ),
    };
    Some(finding(
        Verdict::StalledCollective,
        format!("{waiting} waited {} for the others; {cause}", time(longest)),
        advice,
    ))
}
