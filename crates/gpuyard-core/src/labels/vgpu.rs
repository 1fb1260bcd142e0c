//! Whether this is a guest with a vGPU, which its host says in a vendor-specific PCI capability.

use serde::{Deserialize, Serialize};

use super::{Draft, Unlabelled};

const HAS_CAPABILITIES: u8 = 0x10;
const STATUS: usize = 0x06;
const FIRST_CAPABILITY: usize = 0x34;
const VENDOR_SPECIFIC: u8 = 0x09;
const NO_DEVICE: u8 = 0xff;
const FIRST_RECORD: usize = 5;
const HOST_DRIVER_RECORD: u8 = 0;

/// The first 256 bytes of an NVIDIA device's configuration space.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PciConfig {
    pub address: String,
    pub bytes: Vec<u8>,
}

enum Flaw {
    Malformed,
    /// The host's record is there, and is cut short.
    ShortRecord,
}

pub fn vgpu(scan: &Result<Vec<PciConfig>, String>) -> Result<Draft, Unlabelled> {
    let devices = match scan {
        Ok(devices) => devices,
        Err(cause) => return Ok(Draft::warning(format!("there are no vGPU labels: {cause}"))),
    };
    let mut draft = Draft::default();
    draft.set("vgpu.present", false);
    for PciConfig { address, bytes } in devices {
        let Some(rest) = vendor_capability(bytes) else { continue };
        let is_vgpu = matches!(rest, [_, _, length, b'V', b'F', ..] if usize::from(*length) >= FIRST_RECORD);
        if is_vgpu {
            draft.set("vgpu.present", true);
        }
        let length = rest.get(2).map(|length| usize::from(*length)).filter(|length| *length < rest.len());
        let found = match length {
            Some(length) if is_vgpu => host_driver(&rest[..length]),
            Some(_) => continue,
            None => Err(Flaw::Malformed),
        };
        match found {
            Ok([version, branch]) => {
                draft.set("vgpu.host-driver-version", version);
                draft.set("vgpu.host-driver-branch", branch);
            }
            Err(Flaw::ShortRecord) => return Err(Unlabelled::VgpuRecord(address.clone())),
            Err(Flaw::Malformed) => draft.warnings.push(format!(
                "the device at {address} has a malformed PCI capability, so no vGPU host driver is labelled for it"
            )),
        }
    }
    Ok(draft)
}

/// From the first vendor-specific capability to the end of the space.
fn vendor_capability(config: &[u8]) -> Option<&[u8]> {
    let mut position = *config.get(FIRST_CAPABILITY).filter(|_| config[STATUS] & HAS_CAPABILITIES != 0)?;
    // A longer chain is a loop.
    for _ in 0..config.len() {
        match config.get(usize::from(position)..)? {
            _ if position == 0 => return None,
            rest @ [VENDOR_SPECIFIC, ..] => return Some(rest),
            [id, next, ..] if *id != NO_DEVICE => position = *next,
            _ => return None,
        }
    }
    None
}

/// Its version and branch.
fn host_driver(capability: &[u8]) -> Result<[String; 2], Flaw> {
    let mut records = capability.get(FIRST_RECORD..).ok_or(Flaw::Malformed)?;
    while records.first() != Some(&HOST_DRIVER_RECORD) {
        let length = records.get(1).filter(|length| **length > 0);
        records = length.and_then(|length| records.get(usize::from(*length)..)).ok_or(Flaw::Malformed)?;
    }
    let (version, branch) = records.get(2..22).ok_or(Flaw::ShortRecord)?.split_at(10);
    Ok([version, branch].map(|text| String::from_utf8_lossy(text).trim_matches('\0').to_owned()))
}
