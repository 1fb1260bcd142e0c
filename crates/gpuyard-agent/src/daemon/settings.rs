//! The files that keep what an administrator has set: drained GPUs, the deadline of a drained server, and reservations.

use std::path::Path;

use gpuyard_api::lines;
use gpuyard_core::engine::Setting;
use serde::de::DeserializeOwned;

use crate::formats::home::{Home, replace};
use crate::sys::error::Result;

pub fn load(home: &Home) -> Vec<Setting> {
    let drained = read(&home.drained(), "no GPU counts as drained").map(Setting::Drained);
    let closing = read(&home.maintenance(), "the server counts as open").map(Setting::Closing);
    let reservations = read(&home.reservations(), "no GPU counts as reserved").map(Setting::Reservations);
    [drained, closing, reservations].into_iter().flatten().collect()
}

fn read<T: DeserializeOwned>(path: &Path, otherwise: &str) -> Option<T> {
    let parsed = serde_json::from_slice(&std::fs::read(path).ok()?);
    parsed.inspect_err(|error| tracing::warn!("{} is damaged, so {otherwise}: {error}", path.display())).ok()
}

pub fn save(home: &Home, setting: &Setting) -> Result<()> {
    match setting {
        Setting::Drained(gpus) => replace(&home.drained(), &lines::encode(gpus)),
        Setting::Reservations(all) => replace(&home.reservations(), &lines::encode(all)),
        Setting::Closing(moment) => replace(&home.maintenance(), &lines::encode(moment)),
    }
}
