//! Evicting pods that have opted in: off GPUs that have failed, and out of the way of a pod that waits.

mod plan;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use gpuyard_core::text::list;
use gpuyard_core::units::Millis;
use serde::Serialize;

use self::plan::{Plan, Victim};
use crate::Error;
use crate::api::{Cluster, Server};
use crate::classic::booking::OpenLedger;
use crate::metrics::{Metric, Metrics};
use crate::model::records::{Booking, Uid, now};
use crate::retry::{Failure, persist};
use crate::watch::Watched;

const PATIENCE: Duration = Duration::from_secs(10);
const LIST_WITHIN: Duration = Duration::from_secs(60);
/// A pod that didn't take the room that was made for it has something else in its way.
const REST_AFTER_VAIN_HOLD: Millis = Millis::seconds(1800);
/// For each waiting pod in a round: each try leaves out the pods that a budget protected in the last.
const MOST_TRIES: usize = 8;

const EVICTIONS: Metric = ("gpuyard_rebalancer_evictions_total", "Pods that it has evicted.");
const REFUSALS: Metric =
    ("gpuyard_rebalancer_refusals_total", "Evictions that were refused, as by a disruption budget.");
const LAST_ROUND: Metric = ("gpuyard_rebalancer_last_round_timestamp_seconds", "When its last round ended.");
const FOR_ROOM: &str = r#"cause="room""#;
const FOR_FAULT: &str = r#"cause="fault""#;

#[derive(Debug, Clone)]
pub struct Settings {
    /// Room is made only for this scheduler's pods, since no other honours a hold.
    pub scheduler_name: String,
    /// How long a pod waits before its equals are moved for it.
    pub patience: Millis,
    pub hold: Millis,
    /// `None` makes one round.
    pub interval: Option<Duration>,
    pub dry_run: bool,
    pub metrics: Option<SocketAddr>,
}

#[derive(Debug, Serialize)]
pub struct Eviction {
    pub pod: String,
    pub node: String,
    pub reason: String,
    pub dry_run: bool,
}

struct Rebalancer<'a> {
    server: Server,
    view: Watched,
    settings: Settings,
    metrics: Metrics,
    report: &'a mut dyn FnMut(Eviction),
    /// Until when room was last held for each pod.
    held: BTreeMap<Uid, Millis>,
    /// In this round, those that may not be evicted, or have been.
    spared: BTreeSet<Uid>,
}

pub fn run(cluster: Cluster, settings: Settings, report: &mut dyn FnMut(Eviction)) -> Result<(), Error> {
    crate::connection::runtime()?.block_on(async {
        let server = Server::connect(cluster).await?;
        let (view, began) = (Watched::classic(&server), Instant::now());
        let metrics = Metrics::served_at(settings.metrics).await?;
        for (metric, labels) in [(EVICTIONS, FOR_ROOM), (EVICTIONS, FOR_FAULT), (REFUSALS, "")] {
            metrics.add(metric, labels, 0.0);
        }
        while !view.is_ready() {
            if settings.interval.is_none() && began.elapsed() > LIST_WITHIN {
                return Err(Error::Unreachable {
                    action: "read the cluster".to_owned(),
                    cause: "see above".to_owned(),
                });
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        let mut rebalancer = Rebalancer {
            server,
            view,
            settings,
            metrics,
            report,
            held: BTreeMap::new(),
            spared: BTreeSet::new(),
        };
        loop {
            rebalancer.round().await;
            rebalancer.metrics.set(LAST_ROUND, "", now().as_duration().as_secs_f64());
            let Some(interval) = rebalancer.settings.interval else { return Ok(()) };
            tokio::time::sleep(interval).await;
        }
    })
}

impl Rebalancer<'_> {
    async fn round(&mut self) {
        self.spared.clear();
        self.held.retain(|_, until| *until + REST_AFTER_VAIN_HOLD > now());
        let stranded = plan::on_failed_gpus(&self.view.lock());
        for (victim, reason) in stranded {
            self.evict(&victim, &reason, FOR_FAULT).await;
        }
        let waiting = plan::waiting(&self.view.lock(), &self.settings);
        for uid in waiting {
            // One at a time, since where the evicted pods go changes what is best for the next.
            if self.held.get(&uid).is_none_or(|until| *until > now()) && self.make_room(&uid).await {
                break;
            }
        }
    }

    /// Returns whether it evicted anything.
    async fn make_room(&mut self, uid: &Uid) -> bool {
        for _ in 0..MOST_TRIES {
            let plans = plan::room_for(&mut self.view.lock(), uid, &self.spared, self.settings.patience);
            let Some(plans) = plans else { return false };
            let before = self.spared.len();
            for victim in plans.iter().flat_map(|plan| &plan.victims) {
                if let Err(refusal) = self.server.evict(&victim.name, &victim.uid, true).await {
                    tracing::warn!("{refusal}");
                    self.metrics.add(REFUSALS, "", 1.0);
                    self.spared.insert(victim.uid.clone());
                }
            }
            if self.spared.len() > before {
                continue;
            }
            if !self.settings.dry_run && !self.hold_all(uid, &plans).await {
                return false;
            }
            for plan in &plans {
                for victim in &plan.victims {
                    self.evict(victim, &format!("to make room for pod {}", plan.hold.pod), FOR_ROOM).await;
                }
            }
            return true;
        }
        false
    }

    /// Returns whether every place is held. If one can't be, those before it are let go.
    async fn hold_all(&mut self, uid: &Uid, plans: &[Plan]) -> bool {
        let until = *self.held.get(uid).unwrap_or(&(now() + self.settings.hold));
        for (position, plan) in plans.iter().enumerate() {
            if let Err(failure) = persist(PATIENCE, || hold(&self.server, plan, until)).await {
                tracing::warn!("can't hold room on {} for pod {}: {failure}", plan.node, plan.hold.pod);
                for earlier in &plans[..position] {
                    _ = persist(PATIENCE, || hold(&self.server, earlier, Millis::ZERO)).await;
                }
                return false;
            }
        }
        for plan in plans {
            self.held.insert(plan.waiter.clone(), until);
            if !plan.victims.is_empty() {
                let names = list(plan.victims.iter().map(|victim| &victim.name), 8);
                let message = format!("GPUs on {} are held for it while {names} leave", plan.node);
                self.server.tell(&plan.hold.pod, &plan.waiter, "MakingRoom", &message).await;
            }
        }
        true
    }

    /// One that a budget protects now is tried again in the next round.
    async fn evict(&mut self, victim: &Victim, reason: &str, cause: &'static str) {
        let dry_run = self.settings.dry_run;
        self.spared.insert(victim.uid.clone());
        if let Err(refusal) = self.server.evict(&victim.name, &victim.uid, dry_run).await {
            tracing::warn!("{refusal}");
            self.metrics.add(REFUSALS, "", 1.0);
            return;
        }
        if !dry_run {
            self.metrics.add(EVICTIONS, cause, 1.0);

            self.server.tell(&victim.name, &victim.uid, "Rebalanced", &format!("evicted {reason}")).await;
        }
        (self.report)(Eviction {
            pod: victim.name.to_string(),
            node: victim.node.clone(),
            reason: reason.to_owned(),
            dry_run,
        });
    }
}

/// Keeps the room from every other pod, the evicted ones' successors above all.
async fn hold(server: &Server, plan: &Plan, until: Millis) -> Result<(), Failure> {
    let uid = &plan.waiter;
    let mut book = OpenLedger::open(server, &plan.node).await?;
    // A ledger with only the hold in it would say that the other GPUs are free.
    if !book.exists() {
        return Err(Failure::Refused("its bookings have been deleted".to_owned()));
    }
    let is_new = |(other, booking): (&Uid, &Booking)| {
        other != uid
            && !plan.known.contains(other)
            && booking.gpus.iter().any(|gpu| plan.hold.gpus.contains(gpu))
    };
    if book.ledger.bookings.iter().any(is_new)
        || book.ledger.bookings.get(uid).is_some_and(|own| !own.is_hold)
    {
        return Err(Failure::Refused("those GPUs have just been booked".to_owned()));
    }
    book.ledger.bookings.insert(uid.clone(), Booking { until, ..plan.hold.clone() });
    book.save(server, None).await.map(drop)
}
