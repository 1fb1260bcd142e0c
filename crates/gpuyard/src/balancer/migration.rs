//! Planning and making moves.

use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use gpuyard_core::load_balancer::{
    BalanceError, MigratableWorkload, MigrationConfig, MigrationPlan, MigrationResult, Transfer,
};

use super::{GpuDevice, LoadBalancer, Result};

/// What a [`Migrator`] fails with.
pub type MigratorError = Box<dyn Error + Send + Sync>;

/// Moves a workload's data between devices. A closure with the arguments of [`Migrator::migrate`] is one.
pub trait Migrator: Send + Sync {
    /// Returns the bytes that it moved, once the workload can run on `target`.
    ///
    /// It runs on the thread that asked for the move, with no lock held, so it may call the balancer.
    ///
    /// # Errors
    /// After an error the workload must still be whole on `source`.
    fn migrate(
        &self,
        workload: &MigratableWorkload,
        source: &GpuDevice,
        target: &GpuDevice,
    ) -> std::result::Result<u64, MigratorError>;
}

impl<F> Migrator for F
where
    F: Fn(&MigratableWorkload, &GpuDevice, &GpuDevice) -> std::result::Result<u64, MigratorError>
        + Send
        + Sync,
{
    fn migrate(
        &self,
        workload: &MigratableWorkload,
        source: &GpuDevice,
        target: &GpuDevice,
    ) -> std::result::Result<u64, MigratorError> {
        self(workload, source, target)
    }
}

impl<M: Migrator + ?Sized> Migrator for Arc<M> {
    fn migrate(
        &self,
        workload: &MigratableWorkload,
        source: &GpuDevice,
        target: &GpuDevice,
    ) -> std::result::Result<u64, MigratorError> {
        M::migrate(self, workload, source, target)
    }
}

/// A move under way. If the migrator panics, dropping this records a failure, so that nothing stays booked.
struct Underway<'a> {
    balancer: &'a LoadBalancer,
    transfer: Transfer,
    begun: Instant,
    finished: bool,
}

impl Underway<'_> {
    fn finish(&mut self, outcome: std::result::Result<u64, String>) -> MigrationResult {
        self.finished = true;
        let took = self.begun.elapsed();
        self.balancer.current().balance.finish(&self.transfer, outcome, took, self.balancer.made.elapsed())
    }
}

impl Drop for Underway<'_> {
    fn drop(&mut self) {
        if !self.finished {
            self.finish(Err("the migrator panicked".to_owned()));
        }
    }
}

/// Moving workloads.
impl LoadBalancer {
    /// Sets what moves workloads. Without one, every move is an error.
    #[must_use]
    pub fn with_migrator(self, migrator: impl Migrator + 'static) -> Self {
        Self { migrator: Some(Box::new(migrator)), ..self }
    }

    /// The config in force.
    pub fn migration_config(&self) -> MigrationConfig {
        self.current().balance.config().clone()
    }

    /// Replaces the config.
    ///
    /// ```
    /// # use gpuyard::{LoadBalancer, MigrationConfig, SelectionStrategy};
    /// # let balancer = LoadBalancer::new(Vec::new(), SelectionStrategy::LeastLoaded);
    /// balancer.set_migration_config(MigrationConfig { migration_cooldown_secs: 30, ..Default::default() })?;
    /// assert!(balancer.set_migration_config(MigrationConfig { memory_weight: f32::NAN, ..Default::default() }).is_err());
    /// assert_eq!(balancer.migration_config().migration_cooldown_secs, 30);
    /// # Ok::<(), gpuyard::BalanceError>(())
    /// ```
    ///
    /// # Errors
    /// If a figure is NaN, negative or out of range. The old config then stays.
    pub fn set_migration_config(&self, config: MigrationConfig) -> Result<()> {
        self.current().balance.configure(config)
    }

    /// The seconds that moving `bytes` should take: the config's estimate, corrected by how long past moves from
    /// `source` to `target` took, and up to half as much again for those that failed.
    ///
    /// # Errors
    /// If either device is unknown.
    pub fn calculate_transfer_cost(&self, source: usize, target: usize, bytes: u64) -> Result<f64> {
        self.current().balance.transfer_cost(source, target, bytes, self.made.elapsed())
    }

    /// The workload of `source` that should go first: the least important, and of those the most intense. None is
    /// given that is moving, too small or held by a dependency, nor any for an unknown device.
    pub fn select_workload_for_migration(&self, source: usize) -> Option<MigratableWorkload> {
        self.current().balance.first_to_move(source).cloned()
    }

    /// The least loaded device that is underused, clearly lighter than `source`, and has room for the workload that
    /// should go first. There is none while either is cooling down.
    ///
    /// # Errors
    /// If `source` is unknown.
    pub fn find_migration_target(&self, source: usize) -> Result<Option<usize>> {
        self.current().balance.find_target(source, self.made.elapsed())
    }

    /// Costs moving a registered workload to `target`. [`MigrationPlan::approved`] says whether that pays.
    ///
    /// # Errors
    /// If the move is impossible: the workload is no longer where it says, or is moving or held by a dependency; or
    /// the target is unknown, has failed, lacks room or is where the workload is.
    pub fn create_migration_plan(
        &self,
        workload: MigratableWorkload,
        target: usize,
    ) -> Result<MigrationPlan> {
        self.current().balance.plan(workload.id, workload.source_device, target, self.made.elapsed())
    }

    /// Has the migrator make a move, and waits for it. The migrator's own failure is a result without `success`.
    ///
    /// ```
    /// # use std::sync::Arc;
    /// # use gpuyard::*;
    /// # let devices = (0..2).map(|index| Arc::new(GpuDevice::new(index, "L4", 24 << 30))).collect();
    /// # fn copy_tensors(_: u64, _: usize, _: usize) -> std::io::Result<u64> { Ok(8 << 30) }
    /// let balancer = LoadBalancer::new(devices, SelectionStrategy::LeastLoaded).with_migrator(
    ///     |workload: &MigratableWorkload, source: &GpuDevice, target: &GpuDevice| {
    ///         Ok(copy_tensors(workload.id, source.index(), target.index())?)
    ///     },
    /// );
    /// balancer.register_workload(0, 8 << 30, 0.7, 9)?;
    /// let minor = balancer.register_workload(0, 8 << 30, 0.7, 1)?;
    ///
    /// if let (Some(workload), Some(target)) = (balancer.select_workload_for_migration(0), balancer.find_migration_target(0)?) {
    ///     let plan = balancer.create_migration_plan(workload, target)?;
    ///     println!("{:.1} s to gain {:.1} s", plan.estimated_cost, plan.expected_benefit);
    ///     assert!(balancer.execute_migration(&plan)?.success);
    /// }
    /// assert_eq!(balancer.workload(minor)?.source_device, 1);
    /// # Ok::<(), BalanceError>(())
    /// ```
    ///
    /// # Errors
    /// If there is no migrator, the plan isn't approved or another move has made it pointless, too many moves are
    /// under way, or the move has become impossible as under [`Self::create_migration_plan`]. Nothing has then been tried.
    pub fn execute_migration(&self, plan: &MigrationPlan) -> Result<MigrationResult> {
        let migrator = self.migrator.as_deref().ok_or(BalanceError::NoMigrator)?;
        let transfer = self.current().balance.begin(plan, self.made.elapsed())?;
        Ok(self.carry_out(migrator, transfer))
    }

    /// Makes the moves that improve the balance, one after another, and returns how each went. Call it every few
    /// seconds. A device gives work away when it is overloaded, or is predicted to become so.
    ///
    /// # Errors
    /// If there is a move to make, and no migrator.
    pub fn rebalance(&self) -> Result<Vec<MigrationResult>> {
        self.current().balance.sample_unmeasured();
        let mut results = Vec::new();
        loop {
            // One lock covers choosing and booking, so that two threads can't choose the same move.
            let mut state = self.current();
            let Some(plan) = state.balance.next_move(&results, self.made.elapsed()) else {
                return Ok(results);
            };
            let migrator = self.migrator.as_deref().ok_or(BalanceError::NoMigrator)?;
            let transfer = state.balance.begin(&plan, self.made.elapsed())?;
            drop(state);
            results.push(self.carry_out(migrator, transfer));
        }
    }

    fn carry_out(&self, migrator: &dyn Migrator, transfer: Transfer) -> MigrationResult {
        let (source, target) = (&self.devices[transfer.source], &self.devices[transfer.target]);
        let mut underway = Underway { balancer: self, transfer, begun: Instant::now(), finished: false };
        let outcome = migrator.migrate(&underway.transfer.workload, source, target);
        underway.finish(outcome.map_err(|error| error.to_string()))
    }

    /// Moves attempted, moves that succeeded, and the mean seconds that those took.
    pub fn get_migration_stats(&self) -> (usize, usize, f64) {
        self.current().balance.migration_stats()
    }
}
