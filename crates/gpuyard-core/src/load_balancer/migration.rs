//! Costing, choosing and booking moves. The moving itself is the caller's.

use std::cmp::Ordering;
use std::time::Duration;

use super::device::Device;
use super::{Balance, BalanceError, MigratableWorkload, MigrationPlan, MigrationResult, Result};
use crate::moves::cost::choose;

const PREDICT_FROM: f32 = 0.5;
const PREDICTION_SAMPLES: usize = 20;
const RISING: f32 = 0.05;
/// One stalled move can price a pair out of all further ones, and then nothing but time would correct that.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Totals {
    pub attempts: usize,
    pub successes: usize,
    pub time: Duration,
}

/// A move that has been booked, and must be given to [`Balance::finish`].
#[derive(Debug, Clone)]
pub struct Transfer {
    pub workload: MigratableWorkload,
    /// Positions in the list.
    pub source: usize,
    pub target: usize,
}

/// The least important goes first; then the one whose leaving relieves most, and then the cheapest.
fn readiness(one: &&MigratableWorkload, other: &&MigratableWorkload) -> Ordering {
    let by_intensity = other.compute_intensity.total_cmp(&one.compute_intensity);
    one.priority.cmp(&other.priority).then(by_intensity).then(one.memory_size.cmp(&other.memory_size))
}

/// What a workload would take of another device's compute.
fn intensity_on(target: &Device, source: &Device, workload: &MigratableWorkload) -> f32 {
    workload.compute_intensity * source.performance / target.performance
}

impl Balance {
    /// Seconds. The configured estimate is corrected by how this pair's moves have really gone.
    pub fn transfer_cost(&self, source: usize, target: usize, bytes: u64, now: Duration) -> Result<f64> {
        let pair = (self.position(source)?, self.position(target)?);
        if source == target {
            return Ok(0.0);
        }
        Ok(self.costs.correct(&pair, self.estimate(bytes), now.saturating_sub(REMEMBERED_FOR)))
    }

    fn estimate(&self, bytes: u64) -> f64 {
        self.config.transfer_cost_base + self.config.transfer_cost_per_byte * bytes as f64
    }

    fn movable(&self, source: usize) -> impl Iterator<Item = &MigratableWorkload> {
        self.workloads.values().filter(move |workload| {
            let free_to_go = !workload.migrating && workload.dependencies.is_empty();
            workload.source_device == source
                && free_to_go
                && workload.memory_size >= self.config.min_migration_size
        })
    }

    pub fn first_to_move(&self, source: usize) -> Option<&MigratableWorkload> {
        self.movable(source).min_by(readiness)
    }

    /// The devices that could relieve `source` now.
    fn takers<'a>(&'a self, source: &'a Device, now: Duration) -> impl Iterator<Item = &'a Device> {
        self.devices.iter().filter(move |target| {
            let lighter = self.pressure(source) - self.pressure(target) > self.config.min_imbalance_threshold;
            lighter
                && self.is_underused(target)
                && !self.is_cooling(target, now)
                && !self.is_cooling(source, now)
        })
    }

    pub fn find_target(&self, source: usize, now: Duration) -> Result<Option<usize>> {
        let bytes = self.first_to_move(source).map_or(0, |workload| workload.memory_size);
        let takers =
            self.takers(&self.devices[self.position(source)?], now).filter(|target| target.free() >= bytes);
        Ok(takers
            .min_by(|one, other| self.pressure(one).total_cmp(&self.pressure(other)))
            .map(|target| target.index))
    }

    /// Checks that a move is possible, going by the registry rather than by what the caller holds.
    fn transfer(&self, id: u64, source: usize, target: usize) -> Result<Transfer> {
        let (workload, position) = (self.resting(source, id)?, self.position(target)?);
        let device = &self.devices[position];
        if source == target {
            Err(BalanceError::InvalidValue(format!("workload {id} is on device {target} already")))
        } else if !workload.dependencies.is_empty() {
            Err(BalanceError::HasDependencies(id))
        } else if device.reading.failed {
            Err(BalanceError::DeviceFailed(target))
        } else if device.free() < workload.memory_size {
            Err(BalanceError::NoRoom { needed: workload.memory_size, free: device.free() })
        } else {
            Ok(Transfer { workload: workload.clone(), source: self.position(source)?, target: position })
        }
    }

    pub fn plan(
        &self,
        id: u64,
        source_device: usize,
        target_device: usize,
        now: Duration,
    ) -> Result<MigrationPlan> {
        let Transfer { workload, source, target } = self.transfer(id, source_device, target_device)?;
        let (source, target) = (&self.devices[source], &self.devices[target]);
        let share = self.config.compute_share();
        let weight_on = |device: &Device| {
            share * intensity_on(device, source, &workload)
                + (1.0 - share) * device.fraction(workload.memory_size)
        };
        let (giver, taker) = (self.pressure(source), self.pressure(target));
        let relief = giver.max(taker) - (giver - weight_on(source)).max(taker + weight_on(target));
        // A move that only swaps the two loads gains nothing, whatever the rounding says.
        let expected_benefit =
            if relief.abs() < 1e-5 { 0.0 } else { f64::from(relief) * self.config.benefit_horizon_secs };
        let estimated_cost = self.transfer_cost(source_device, target_device, workload.memory_size, now)?;
        let ready = !self.is_cooling(source, now) && !self.is_cooling(target, now);
        Ok(MigrationPlan {
            source_device,
            target_device,
            estimated_cost,
            expected_benefit,
            net_benefit: expected_benefit - estimated_cost,
            created_at: now,
            approved: ready
                && expected_benefit > estimated_cost
                && workload.memory_size >= self.config.min_migration_size,
            workload,
        })
    }

    /// A device with readings is sampled by them. This gives the others a trend too.
    pub fn sample_unmeasured(&mut self) {
        let unmeasured = self.devices.iter_mut().filter(|device| device.reading.utilization.is_none());
        for device in unmeasured {
            device.sample(self.config.history_window_size);
        }
    }

    fn needs_relief(&self, device: &Device) -> bool {
        let rising = self.pressure(device) > PREDICT_FROM && device.trend(PREDICTION_SAMPLES) > RISING;
        self.is_overloaded(device) || (self.config.enable_predictive_migration && rising)
    }

    /// The next move that improves the balance: from the busiest device, of its least important workload that is
    /// worth moving, to where that gains most. No pair that failed in `done` is tried again.
    pub fn next_move(&self, done: &[MigrationResult], now: Duration) -> Option<MigrationPlan> {
        let mut sources: Vec<_> =
            self.working().map(|(_, device)| device).filter(|device| self.needs_relief(device)).collect();
        sources.sort_by(|one, other| self.pressure(other).total_cmp(&self.pressure(one)));
        sources.into_iter().filter(|_| self.pending() < self.config.max_pending_migrations).find_map(
            |source| {
                let failed = |target: &Device| {
                    done.iter().any(|result| {
                        !result.success
                            && (result.source_device, result.target_device) == (source.index, target.index)
                    })
                };
                let targets: Vec<_> = self.takers(source, now).filter(|target| !failed(target)).collect();
                let untried = self.movable(source.index).filter(|workload| {
                    self.rests.is_over(workload.id, self.config.benefit_horizon_secs, now)
                });
                let plans = untried.flat_map(|workload| {
                    targets.iter().flat_map(|target| self.plan(workload.id, source.index, target.index, now))
                });
                choose(plans.filter(|plan| plan.approved), |plan| {
                    (plan.workload.priority.into(), plan.net_benefit)
                })
            },
        )
    }

    /// Checks a plan against the present, and books the workload on both devices until it is finished.
    pub fn begin(&mut self, plan: &MigrationPlan, now: Duration) -> Result<Transfer> {
        let mut transfer = self.transfer(plan.workload.id, plan.source_device, plan.target_device)?;
        if !plan.approved {
            return Err(BalanceError::NotApproved);
        }
        if self.pending() >= self.config.max_pending_migrations {
            return Err(BalanceError::TooManyPending(self.pending()));
        }
        let overtaken = |end: usize| self.devices[end].last_moved > Some(plan.created_at);
        if (overtaken(transfer.source) || overtaken(transfer.target))
            && self.plan(plan.workload.id, plan.source_device, plan.target_device, now)?.net_benefit <= 0.0
        {
            return Err(BalanceError::Outdated);
        }
        transfer.workload.migrating = true;
        self.workloads.insert(transfer.workload.id, transfer.workload.clone());

        self.devices[transfer.source].moving += 1;
        self.devices[transfer.target].moving += 1;
        self.devices[transfer.target].incoming += transfer.workload.memory_size;
        Ok(transfer)
    }

    /// `outcome` is the bytes that were moved, or what went wrong.
    pub fn finish(
        &mut self,
        transfer: &Transfer,
        outcome: std::result::Result<u64, String>,
        took: Duration,
        now: Duration,
    ) -> MigrationResult {
        let Transfer { workload, source, target } = transfer;
        let (bytes, success) = (workload.memory_size, outcome.is_ok());

        self.devices[*target].incoming -= bytes;
        for end in [*source, *target] {
            self.devices[end].moving -= 1;
            self.devices[end].last_moved = Some(now);
        }
        self.costs.note(
            (*source, *target),
            self.estimate(bytes),
            success.then_some(took),
            now,
            self.config.history_window_size,
        );
        self.totals.attempts += 1;

        let (mut home, mut intensity) = (*source, workload.compute_intensity);
        if success {
            self.rests.begin(workload.id, now);
            self.totals.successes += 1;
            self.totals.time += took;
            (home, intensity) =
                (*target, intensity_on(&self.devices[*target], &self.devices[*source], workload).min(1.0));
            let giver = &mut self.devices[*source];
            giver.remove(bytes, workload.compute_intensity);
            giver.discount(bytes, workload.compute_intensity);
            giver.counts.moved_from += 1;
            let taker = &mut self.devices[*target];
            taker.add(bytes, intensity);
            taker.discount(0, -intensity);
            taker.counts.moved_to += 1;
        }
        if let Some(registered) = self.workloads.get_mut(&workload.id) {
            (registered.migrating, registered.source_device, registered.compute_intensity) =
                (false, self.devices[home].index, intensity);
        }
        MigrationResult {
            success,
            source_device: self.devices[*source].index,
            target_device: self.devices[*target].index,
            workload_id: workload.id,
            transfer_time: took,
            bytes_transferred: *outcome.as_ref().unwrap_or(&0),
            error_message: outcome.err(),
        }
    }
}
