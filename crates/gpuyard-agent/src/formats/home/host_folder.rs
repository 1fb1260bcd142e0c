//! Which folder of a home that servers may share is this host's, whatever it is called by now.

use std::fs;
use std::path::{Path, PathBuf};

use gpuyard_core::text::digest;
use gpuyard_probe::host;
use serde::{Deserialize, Serialize};

use super::{Home, plain, read_plain, replace, variable};

const STAMP: &str = "host.json";
const LARGEST_STAMP: usize = 4096;

/// The host on which a daemon last used a folder.
#[derive(PartialEq, Serialize, Deserialize)]
struct Stamp {
    boot: String,
    /// Containers share their host's boot, and each has its name from a namespace of its own.
    namespace: u64,
    /// A digest of the network cards' addresses. A container has none of its own.
    #[serde(default)]
    cards: Option<u32>,
}

impl Stamp {
    /// Without the cards, which take longer to read.
    fn of_this_boot() -> Option<Self> {
        Some(Self { boot: host::boot_id()?, namespace: host::name_namespace()?.0, cards: None })
    }

    fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&read_plain(&folder.join(STAMP), LARGEST_STAMP)).ok()
    }

    fn has_boot_of(&self, other: &Self) -> bool {
        self.boot == other.boot && self.namespace == other.namespace
    }
}

fn cards() -> Option<u32> {
    let (_, is_machines) = host::name_namespace()?;
    let addresses = host::card_addresses().join(" ");
    (is_machines && !addresses.is_empty()).then(|| digest(&[&addresses]))
}

/// The machine id is confidential, so only a digest is used.
fn suffix() -> String {
    format!("-{:08x}", digest(&[&host::machine_id().unwrap_or_default()]))
}

/// The folders with this machine's id and another name: its own earlier ones, or those of its clones.
fn same_machine_folders(own: &Path) -> Vec<PathBuf> {
    let suffix = suffix();
    let entries = own.parent().into_iter().flat_map(fs::read_dir).flatten().flatten();
    let similar = entries.filter(|entry| entry.file_name().to_string_lossy().ends_with(&suffix));
    let mut folders: Vec<_> = similar.map(|entry| entry.path()).filter(|folder| folder != own).collect();
    folders.sort();
    folders
}

/// Names alone can repeat (`localhost`), and so can the machine ids of cloned images; the two together rarely do.
pub fn find(hosts: &Path) -> PathBuf {
    if let Some(chosen) = variable("GPUYARD_HOST") {
        return hosts.join(plain(&chosen.to_string_lossy()));
    }
    let named = hosts.join(plain(&(host::name() + &suffix())));
    let Some(present) = Stamp::of_this_boot() else { return named };
    let is_in_use = |folder: &Path| Stamp::read(folder).is_some_and(|stamp| stamp.has_boot_of(&present));
    if is_in_use(&named) {
        return named;
    }
    let others = same_machine_folders(&named);
    if let Some(folder) = others.iter().find(|folder| is_in_use(folder)) {
        return folder.clone();
    }
    if named.exists() || others.is_empty() {
        return named;
    }
    let cards = cards();
    let has_our_cards = |folder: &PathBuf| Stamp::read(folder).is_some_and(|stamp| stamp.cards == cards);
    others.into_iter().find(|folder| cards.is_some() && has_our_cards(folder)).unwrap_or(named)
}

impl Home {
    fn is_found_by_host(&self) -> bool {
        variable("GPUYARD_HOST").is_none() && self.state.to_string_lossy().ends_with(&suffix())
    }

    /// Notes that the state folder is this host's, so that it is found under any later name.
    pub(crate) fn stamp(&self) {
        let Some(present) = Stamp::of_this_boot().filter(|_| self.is_found_by_host()) else { return };
        let present = Stamp { cards: cards(), ..present };
        if Stamp::read(&self.state).as_ref() != Some(&present) {
            _ = replace(&self.state.join(STAMP), &gpuyard_api::lines::encode(&present));
        }
    }

    /// For a host that is about to get a new queue: one that may have been its own under another name.
    pub(crate) fn possible_earlier_name(&self) -> Option<String> {
        if self.database().exists() || !self.is_found_by_host() {
            return None;
        }
        let folder =
            same_machine_folders(&self.state).into_iter().find(|folder| folder.join("jobs.db").exists())?;
        Some(folder.file_name()?.to_string_lossy().into_owned())
    }
}
