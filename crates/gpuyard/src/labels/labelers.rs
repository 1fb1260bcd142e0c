//! The labelers. Those that are given devices describe them as given, and the others read the machine at each call.

use gpuyard_core::inventory::Device;
use gpuyard_core::labels::resources::{self, Gpu, MigDeviceCounts};
use gpuyard_core::labels::{self, LabelConfig, MigStrategy, Sharing};
use gpuyard_probe::{host, pci, survey};

use super::{LabelError, Labeler, Labels, unlabelled};

fn now() -> u64 {
    host::now().0 / 1000
}

fn usable(device: &Device) -> Result<Gpu<'_>, LabelError> {
    Gpu::new(device, &[])
        .map_err(|cause| LabelError::Node(format!("GPU {} can't be labelled: {cause}", device.label())))
}

/// The `nvidia.com/gpu.*` labels of a node with some number of one GPU, as [`discover`](crate::discover) gives it.
#[derive(Debug, Clone)]
pub struct GpuLabeler {
    gpu: Device,
    count: usize,
    sharing: Option<Sharing>,
}

impl GpuLabeler {
    pub fn new(gpu: &Device, count: usize, sharing: &Sharing) -> Self {
        Self { gpu: gpu.clone(), count, sharing: Some(sharing.clone()) }
    }

    /// For a GPU that pods can't have whole, as in MIG mode. It has 0 replicas.
    pub fn without_sharing(gpu: &Device, count: usize) -> Self {
        Self { gpu: gpu.clone(), count, sharing: None }
    }
}

impl Labeler for GpuLabeler {
    fn labels(&self) -> Result<Labels, LabelError> {
        Ok(Labels::of(resources::whole_gpu(&usable(&self.gpu)?, self.count, self.sharing.as_ref())))
    }
}

/// The labels of some number of MIG devices like `instance`, under the resource name that a strategy gives them.
#[derive(Debug, Clone)]
pub struct MigLabeler {
    gpu: Device,
    instance: Device,
    count: usize,
    strategy: MigStrategy,
    sharing: Sharing,
}

impl MigLabeler {
    pub fn new(
        gpu: &Device,
        instance: &Device,
        count: usize,
        strategy: MigStrategy,
        sharing: &Sharing,
    ) -> Self {
        Self { gpu: gpu.clone(), instance: instance.clone(), count, strategy, sharing: sharing.clone() }
    }
}

impl Labeler for MigLabeler {
    fn labels(&self) -> Result<Labels, LabelError> {
        let gpu = usable(&self.gpu)?;
        let shape = gpu.shape_of(&self.instance).map_err(unlabelled)?;
        Ok(Labels::of(resources::mig_resource(&gpu, shape, self.count, self.strategy, &self.sharing)))
    }
}

/// The labels of every resource that these devices make under a MIG strategy. Each GPU is followed by its instances.
#[derive(Debug, Clone)]
pub struct ResourceLabeler {
    devices: Vec<Device>,
    strategy: MigStrategy,
    sharing: Sharing,
}

impl ResourceLabeler {
    pub fn new(devices: &[Device], strategy: MigStrategy, sharing: &Sharing) -> Self {
        Self { devices: devices.to_vec(), strategy, sharing: sharing.clone() }
    }

    /// # Errors
    /// When a MIG device's profile couldn't be read.
    pub fn mig_device_counts(&self) -> Result<MigDeviceCounts, LabelError> {
        resources::mig_device_counts(&resources::usable(&self.devices).0).map_err(unlabelled)
    }
}

impl Labeler for ResourceLabeler {
    fn labels(&self) -> Result<Labels, LabelError> {
        let (gpus, mut draft) = resources::usable(&self.devices);
        draft.overlay(resources::all(&gpus, self.strategy, &self.sharing).map_err(unlabelled)?);
        Ok(Labels::of(draft))
    }
}

/// All that comes from this machine's NVIDIA driver: versions, machine type and resources.
///
/// Like [`discover`](crate::discover), it loads the driver into this process for good, and blocks for as long as that
/// does. A service that must outlast a driver's upgrade should label from a new process each time, as the program does.
#[derive(Debug, Clone, Default)]
pub struct NvmlLabeler(LabelConfig);

impl NvmlLabeler {
    pub fn new(config: &LabelConfig) -> Self {
        let mut config = config.clone();
        config.extra_labels = false;
        Self(config)
    }
}

impl Labeler for NvmlLabeler {
    fn labels(&self) -> Result<Labels, LabelError> {
        labels::nvidia(&survey::take(&self.0)?, &self.0).map(Labels::of).map_err(unlabelled)
    }
}

/// `nvidia.com/gfd.timestamp`, with the time at which the labeler was made.
#[derive(Debug, Clone, Copy)]
pub struct TimestampLabeler(Option<u64>);

impl TimestampLabeler {
    /// One that isn't enabled gives no labels.
    pub fn new(enabled: bool) -> Self {
        Self(enabled.then(now))
    }
}

impl Labeler for TimestampLabeler {
    fn labels(&self) -> Result<Labels, LabelError> {
        Ok(Labels::of(self.0.map(labels::timestamp).unwrap_or_default()))
    }
}

/// `nvidia.com/vgpu.*`, from this machine's PCI bus. Without the privilege to read that, it gives only a warning.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct VgpuLabeler;

impl VgpuLabeler {
    pub fn new() -> Self {
        Self
    }
}

impl Labeler for VgpuLabeler {
    fn labels(&self) -> Result<Labels, LabelError> {
        labels::vgpu(&pci::configs(pci::DEVICES.as_ref())).map(Labels::of).map_err(unlabelled)
    }
}

/// Every label that a config asks for, as `gpuyard labels` writes them. It uses the driver as [`NvmlLabeler`] does.
///
/// ```
/// use gpuyard::{LabelConfig, Labeler, NodeLabeler};
///
/// let config = LabelConfig::from_yaml("flags: {migStrategy: mixed, failOnInitError: false}")?;
/// for (key, value) in NodeLabeler::new(&config).labels()? {
///     println!("{key} is {value}");
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
pub struct NodeLabeler {
    config: LabelConfig,
    made: u64,
}

impl NodeLabeler {
    pub fn new(config: &LabelConfig) -> Self {
        Self { config: config.clone(), made: now() }
    }
}

impl Labeler for NodeLabeler {
    fn labels(&self) -> Result<Labels, LabelError> {
        labels::all(&survey::take(&self.config)?, &self.config, self.made).map(Labels::of).map_err(unlabelled)
    }
}
