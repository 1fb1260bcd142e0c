//! Kubernetes node labels, as NVIDIA's gpu-feature-discovery makes them.

mod labelers;
mod map;

use std::path::PathBuf;
use std::sync::Arc;

use gpuyard_core::labels::Unlabelled;
use gpuyard_probe::DriverFault;

pub use self::labelers::{
    GpuLabeler, MigLabeler, NodeLabeler, NvmlLabeler, ResourceLabeler, TimestampLabeler, VgpuLabeler,
};
pub use self::map::Labels;

/// Why labels couldn't be made or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LabelError {
    #[error(transparent)]
    Driver(#[from] DriverFault),
    /// The node, or a device, is in a state that no labels describe.
    #[error("{0}")]
    Node(String),
    #[error(
        "Kubernetes would refuse the label {key:?} with the value {value:?}; each may have up to 63 letters, digits and `-_.`, with a letter or digit at both ends"
    )]
    Illegal { key: String, value: String },
    #[error("can't write the labels")]
    Write(#[source] std::io::Error),
    #[error("can't write the labels to {}", path.display())]
    File { path: PathBuf, source: std::io::Error },
    /// For labelers of your own.
    #[error(transparent)]
    Other(#[from] Box<dyn std::error::Error + Send + Sync>),
}

fn unlabelled(error: Unlabelled) -> LabelError {
    LabelError::Node(error.to_string())
}

/// A source of labels.
pub trait Labeler {
    /// # Errors
    /// When what it describes can't be read.
    fn labels(&self) -> Result<Labels, LabelError>;
}

macro_rules! forward {
    ($($pointer:ty),*) => {$(
        impl<T: Labeler + ?Sized> Labeler for $pointer {
            fn labels(&self) -> Result<Labels, LabelError> {
                T::labels(self)
            }
        }
    )*};
}

forward!(&T, Box<T>, Arc<T>);

/// Several labelers as one. See [`merge`].
#[derive(Debug, Clone)]
pub struct Merged<L>(Vec<L>);

/// Makes one labeler of many. Where two give the same key the later wins, and one error fails them all.
///
/// ```
/// use gpuyard::{Labeler, Labels, TimestampLabeler, merge};
///
/// let rack = Labels::from([("example.com/rack", "b7")]);
/// let labels = merge([&TimestampLabeler::new(true) as &dyn Labeler, &rack]).labels()?;
/// assert_eq!(labels.len(), 2);
/// labels.write_to(std::io::stdout())?;
/// # Ok::<(), gpuyard::LabelError>(())
/// ```
pub fn merge<L: Labeler>(labelers: impl IntoIterator<Item = L>) -> Merged<L> {
    Merged(labelers.into_iter().collect())
}

impl<L: Labeler> Labeler for Merged<L> {
    fn labels(&self) -> Result<Labels, LabelError> {
        let mut all = Labels::new();
        for labeler in &self.0 {
            all.overlay(labeler.labels()?);
        }
        Ok(all)
    }
}
