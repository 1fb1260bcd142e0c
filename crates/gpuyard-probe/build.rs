//! Takes NVIDIA's entries from the PCI id database, for machines that have no copy of it.
//!
//! As one text they cost nothing until they are read. Linking `pci-ids` itself would make every start of the
//! program relocate the tables of every vendor.

use std::fmt::Write;
use std::path::Path;

use pci_ids::{FromId, Vendor};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut text = "10de  NVIDIA\n".to_owned();
    for device in Vendor::from_id(0x10de).ok_or("the PCI id database lacks NVIDIA")?.devices() {
        writeln!(text, "\t{:04x}  {}", device.id(), device.name())?;
    }
    std::fs::write(Path::new(&std::env::var("OUT_DIR")?).join("nvidia.ids"), text)?;
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
