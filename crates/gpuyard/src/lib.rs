//! gpuyard keeps shared GPUs busy. This is its library; the `gpuyard` program is behind the default feature `cli`.
//!
//! [`LoadBalancer`] spreads a program's own work over GPUs, [`Collector`] measures the machine, and
//! [`NodeLabeler`] describes it to Kubernetes.
//! [`discover`] says what the machine has:
//!
//! ```
//! for device in gpuyard::discover()? {
//!     let free = device.memory.map_or("an unknown amount".to_owned(), |memory| memory.free.to_string());
//!     println!("GPU {} has {free} free", device.label());
//! }
//! # Ok::<(), gpuyard::DriverFault>(())
//! ```
#![forbid(unsafe_code)]

mod balancer;
mod collector;
mod detector;
mod labels;

pub use gpuyard_core::inventory::features::{Clique, Features, MigShape};
pub use gpuyard_core::inventory::{
    ComputeMode, Device, DeviceKind, DeviceLabel, GpuProcess, Health, Link, LocalProcess, Memory, PciePath,
};
pub use gpuyard_core::labels::config::ConfigError as LabelConfigError;
pub use gpuyard_core::labels::resources::MigDeviceCounts;
pub use gpuyard_core::labels::{Discovery, LabelConfig, MigStrategy, Sharing, SharingMethod};
pub use gpuyard_core::load_balancer::{
    BalanceError, DeviceLoad, LoadStats, MigratableWorkload, MigrationConfig, MigrationPlan, MigrationResult,
    SelectionStrategy,
};
pub use gpuyard_core::metrics::{GpuMetrics, Metrics, NodeMemoryStats, SystemMetrics};
pub use gpuyard_core::phases::WorkloadPhase;
pub use gpuyard_core::sensors::{Activity, RemappedRows, Sensors, Throttle, Xid};
pub use gpuyard_core::units::{Bytes, UnitError};
pub use gpuyard_probe::DriverFault;
use gpuyard_probe::{Depth, Gpus};

pub use self::balancer::{GpuDevice, LoadBalancer, Migrator, MigratorError};
#[cfg(feature = "migrators")]
pub use self::balancer::{LiveMigrator, RestartMigrator};
pub use self::collector::Collector;
pub use self::detector::{PhaseDetector, PhaseSource};
pub use self::labels::{
    GpuLabeler, LabelError, Labeler, Labels, Merged, MigLabeler, NodeLabeler, NvmlLabeler, ResourceLabeler,
    TimestampLabeler, VgpuLabeler, merge,
};

/// Reads every GPU of this machine, each followed by its MIG instances. Without a driver there are none.
///
/// The list ignores `CUDA_VISIBLE_DEVICES`. The driver is loaded into this process and stays loaded, and the call
/// blocks for as long as the driver as a whole does. A GPU that hangs beside others that answer is [`Device::stale`].
///
/// # Errors
/// When a driver is installed and does not work. A single failed GPU is no error: see [`Device::health`].
pub fn discover() -> Result<Vec<Device>, DriverFault> {
    let mut inventory = Gpus::default().read(Depth::Everything)?;
    inventory.remember(&Default::default());
    Ok(inventory.devices)
}
