//! Sets up a folder as a stand-in GPU node.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Parser;
use gpuyard_core::units::Bytes;
use serde_json::{Value, json};

/// Makes FOLDER a stand-in GPU node: programs run with LD_LIBRARY_PATH=FOLDER see its GPUs.
#[derive(Parser)]
struct Options {
    folder: PathBuf,
    #[arg(long, default_value_t = 8)]
    gpus: u32,
    #[arg(long, default_value = "80G")]
    memory: Bytes,
    /// Take the description from this file instead
    #[arg(long, value_name = "NODE.JSON")]
    node: Option<PathBuf>,
    /// Export only these NVML symbols, like an old or cut-down driver
    #[arg(long, value_name = "SYMBOL,...", value_delimiter = ',')]
    only: Vec<String>,
    /// Also install a fake CUDA runtime, libcudart.so.13
    #[arg(long)]
    runtime: bool,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let folder = &options.folder;
    let node = match &options.node {
        Some(path) => {
            serde_json::from_slice(&fs::read(path).with_context(|| format!("reading {}", path.display()))?)?
        }
        None => describe(options.gpus, options.memory),
    };
    let gpus = node["gpus"].as_array().into_iter().flatten();
    let instances = gpus.clone().flat_map(|gpu| gpu["mig"]["devices"].as_array().into_iter().flatten());
    // Jobs of any user allocate here.
    for name in [""].into_iter().chain(gpus.chain(instances).filter_map(|device| device["uuid"].as_str())) {
        let path = folder.join("contexts").join(name);
        fs::create_dir_all(&path)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o777))?;
    }
    fs::write(folder.join("node.json"), serde_json::to_vec_pretty(&node)?)?;

    let built = std::env::current_exe()?.with_file_name("libgpuyard_standin.so");
    let hint = || format!("installing {}; build it with `cargo build -p gpuyard-standin`", built.display());
    install(&built, &folder.join("libcuda.so.1")).with_context(hint)?;
    drop(fs::remove_file(folder.join("libcuda.so")));
    symlink("libcuda.so.1", folder.join("libcuda.so"))?;
    let nvml = folder.join("libnvidia-ml.so.1");
    install(&built, &nvml).with_context(hint)?;
    if !options.only.is_empty() {
        let is_wanted = |name: &[u8]| options.only.iter().any(|symbol| symbol.as_bytes() == name);
        hide_symbols(&nvml, |name| name.starts_with(b"nvml") && !is_wanted(name))?;
    }
    if options.runtime {
        let runtime = folder.join("libcudart.so.13");
        install(&built, &runtime).with_context(hint)?;
        // A program that links both libraries must get the driver's calls from the driver.
        hide_symbols(&runtime, is_driver_call)?;
    }
    Ok(())
}

/// UUIDs are random, so that two stand-in nodes on one machine never honour each other's claims.
fn describe(count: u32, memory: Bytes) -> Value {
    let gpu = |index: u32| {
        let hex = format!("{:032x}", fastrand::u128(..));
        let numa_node = index * 2 / count;
        json!({
            "name": "Stand-in H100",
            "uuid": format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]),
            "memory_bytes": memory.0,
            "compute_capability": [9, 0],
            "celsius": 34 + index % 8,
            "memory_celsius": 40,
            "milliwatts": 70_000,
            "limit_milliwatts": 700_000,
            "clocks_mhz": [1980, 2619],
            "throttle_reasons": 0,
            "ecc_errors": [0, 0],
            "gpm": true,
            "pci": {"bus_id": format!("00000000:{:02X}:00.0", 0x10 + index)},
            "numa_node": numa_node,
            "cpus": (numa_node * 4..numa_node * 4 + 4).collect::<Vec<_>>(),
            "pcie_switch": index / 2,
            "nvlinks": vec![Value::Null; 18],
        })
    };
    json!({"driver_version": "580.95.05", "cuda_version": 13000, "gpus": (0..count).map(gpu).collect::<Vec<_>>()})
}

fn install(built: &Path, target: &Path) -> anyhow::Result<()> {
    // Processes that have the old file mapped keep it.
    drop(fs::remove_file(target));
    Ok(fs::copy(built, target).map(drop)?)
}

/// An unwanted symbol is misspelt in the file, so that looking it up really fails.
fn hide_symbols(file: &Path, is_unwanted: impl Fn(&[u8]) -> bool) -> anyhow::Result<()> {
    let mut library = fs::read(file)?;
    for text in library.split_mut(|byte| *byte == 0) {
        if is_unwanted(text) {
            text[0] = b'x';
        }
    }
    Ok(fs::write(file, library)?)
}

fn is_driver_call(name: &[u8]) -> bool {
    let is_identifier = || name.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_');
    (matches!(name, [b'c', b'u', b'A'..=b'Z', _, _, _, ..]) || name.starts_with(b"standin"))
        && is_identifier()
}
