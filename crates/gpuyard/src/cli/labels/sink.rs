//! Where a pass's labels go.

use std::path::PathBuf;
use std::time::Duration;

use gpuyard::Labels;

use super::flags::Given;
use super::plan::Destination;
use super::signals::Signals;
use crate::cli::output;

pub enum Sink {
    #[cfg(feature = "kube")]
    NodeFeature(Box<gpuyard_kube::NodeFeature>),
    File(PathBuf),
    StandardOutput,
}

pub enum Delivery {
    /// With what to tell the operator, if there is news.
    Done(Option<String>),
    #[cfg_attr(not(feature = "kube"), expect(dead_code))]
    Retry(Duration, String),
}

#[cfg_attr(not(feature = "kube"), expect(unused_variables, clippy::ptr_arg))]
impl Sink {
    /// A connection that was open before a reload is kept, with what it has learnt of the server.
    pub fn open(destination: &Destination, given: &Given, before: Option<Self>) -> anyhow::Result<Self> {
        Ok(match destination {
            #[cfg(feature = "kube")]
            Destination::NodeFeature => match before {
                Some(kept @ Self::NodeFeature(_)) => kept,
                _ => Self::NodeFeature(Box::new(super::api::open(given)?)),
            },
            #[cfg(not(feature = "kube"))]
            Destination::NodeFeature => {
                anyhow::bail!(
                    "this gpuyard was built without the feature `kube`; add --use-node-feature-api=false"
                )
            }
            Destination::File(path) => Self::File(path.clone()),
            Destination::StandardOutput => Self::StandardOutput,
        })
    }

    pub fn deliver(
        &mut self,
        labels: &Labels,
        is_new: bool,
        signals: &Signals,
        warnings: &mut Vec<String>,
    ) -> anyhow::Result<Delivery> {
        let count = gpuyard_core::text::count(labels.len(), "label");
        Ok(match self {
            #[cfg(feature = "kube")]
            Self::NodeFeature(object) => {
                use gpuyard_kube::Outcome;
                let title = object.title();
                match object.publish(labels, |warning| warnings.push(warning))? {
                    Outcome::Created => Delivery::Done(Some(format!("created {title} with {count}"))),
                    Outcome::Updated => Delivery::Done(Some(format!("updated {title} to {count}"))),
                    Outcome::Unchanged => {
                        Delivery::Done(is_new.then(|| format!("{title} has the right {count}")))
                    }
                    Outcome::Retry(pause, error) => Delivery::Retry(pause, error.to_string()),
                }
            }
            Self::File(path) => {
                let _no_stop_meanwhile = signals.at_stop();
                labels.write_to_file(&path)?;
                Delivery::Done(is_new.then(|| format!("wrote {count} to {}", path.display())))
            }
            Self::StandardOutput => {
                let mut lines = Vec::new();
                labels.write_to(&mut lines)?;
                output::bytes(&lines)?;
                Delivery::Done(None)
            }
        })
    }
}
