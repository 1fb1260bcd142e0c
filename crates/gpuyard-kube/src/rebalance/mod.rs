//! Evicting pods that have opted in: off GPUs that have failed, and out of the way of a pod that waits.

mod plan;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use gpuyard_core::text::list;
use gpuyard_core::units::Millis;
use serde::Serialize;

use self::plan::{Plan, Victim};
use crate::Error;
use crate::api::{Cluster, Server};
use crate::booking::{Failure, OpenLedger, persist};
use crate::records::{Booking, Uid, now};
use crate::watch::Watched;

const PATIENCE: Duration = Duration::from_secs(10);
const LIST_WITHIN: Duration = Duration::from_secs(60);
/// A pod that didn't take the room that was made for it has something else in its way.
const REST_AFTER_VAIN_HOLD: Millis = Millis::seconds(1800);
/// For each waiting pod in a round: each try leaves out the pods that a budget protected in the last.
const MOST_TRIES: usize = 8;

#[derive(Debug, Clone)]
pub struct Settings {
    /// Room is made only for this scheduler's pods, since no other honours a hold.
    pub scheduler_name: String,
    /// How long a pod waits by itself first.
    pub patience: Millis,
    pub hold: Millis,
    /// `None` makes one round.
    pub interval: Option<Duration>,
    pub dry_run: bool,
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
    report: &'a mut dyn FnMut(Eviction),
    /// Until when room was last held for each pod.
    held: BTreeMap<Uid, Millis>,
    /// In this round, those that may not be evicted, or have been.
    spared: BTreeSet<Uid>,
}

pub fn run(cluster: Cluster, settings: Settings, report: &mut dyn FnMut(Eviction)) -> Result<(), Error> {
    crate::connection::runtime()?.block_on(async {
        let server = Server::connect(cluster).await?;
        let (view, began) = (Watched::start(&server), Instant::now());
        while view.lock().awaited_lists > 0 {
            if settings.interval.is_none() && began.elapsed() > LIST_WITHIN {
                return Err(Error::Unreachable {
                    action: "read the cluster".to_owned(),
                    cause: "see above".to_owned(),
                });
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        let mut rebalancer =
            Rebalancer { server, view, settings, report, held: BTreeMap::new(), spared: BTreeSet::new() };
        loop {
            rebalancer.round().await;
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
            self.evict(&victim, &reason).await;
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
            let Some(plan) = plan::room_for(&mut self.view.lock(), uid, &self.spared) else { return false };
            let before = self.spared.len();
            for victim in &plan.victims {
                if let Err(refusal) = self.server.evict(&victim.name, &victim.uid, true).await {
                    tracing::warn!("{refusal}");
                    self.spared.insert(victim.uid.clone());
                }
            }
            if self.spared.len() > before {
                continue;
            }
            let until = *self.held.get(uid).unwrap_or(&(now() + self.settings.hold));
            if !self.settings.dry_run {
                if let Err(failure) = persist(PATIENCE, || hold(&self.server, uid, &plan, until)).await {
                    tracing::warn!("can't hold room on {} for pod {}: {failure}", plan.node, plan.waiter);
                    return false;
                }
                self.held.insert(uid.clone(), until);
                let names = list(plan.victims.iter().map(|victim| &victim.name), 8);
                self.server
                    .tell(
                        &plan.waiter,
                        uid,
                        "MakingRoom",
                        &format!("GPUs on {} are held for it while {names} leave", plan.node),
                    )
                    .await;
            }
            for victim in &plan.victims {
                self.evict(victim, &format!("to make room for pod {}", plan.waiter)).await;
            }
            return true;
        }
        false
    }

    /// One that a budget protects now is tried again in the next round.
    async fn evict(&mut self, victim: &Victim, reason: &str) {
        let dry_run = self.settings.dry_run;
        self.spared.insert(victim.uid.clone());
        if let Err(refusal) = self.server.evict(&victim.name, &victim.uid, dry_run).await {
            tracing::warn!("{refusal}");
            return;
        }
        if !dry_run {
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
async fn hold(server: &Server, uid: &Uid, plan: &Plan, until: Millis) -> Result<(), Failure> {
    let mut book = OpenLedger::open(server, &plan.node).await?;
    // A ledger with only the hold in it would say that the other GPUs are free.
    if !book.exists() {
        return Err(Failure::Refused("its bookings have been deleted".to_owned()));
    }
    let is_new = |(other, booking): (&Uid, &Booking)| {
        other != uid && !plan.known.contains(other) && booking.gpus.iter().any(|gpu| plan.gpus.contains(gpu))
    };
    if book.ledger.bookings.iter().any(is_new)
        || book.ledger.bookings.get(uid).is_some_and(|own| !own.is_hold)
    {
        return Err(Failure::Refused("those GPUs have just been booked".to_owned()));
    }
    book.ledger.bookings.insert(
        uid.clone(),
        Booking {
            pod: plan.waiter.clone(),
            gpus: plan.gpus.clone(),
            memory: plan.memory,
            until,
            is_hold: true,
        },
    );
    book.save(server, None).await.map(drop)
}
