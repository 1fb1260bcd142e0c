//! The guard for the containers of a Kubernetes node.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gpuyard_core::guard::{self, GuardMode, uuid_bytes};
use gpuyard_core::inventory::{Device, Inventory};
use gpuyard_core::shortfall::context_margin;
use gpuyard_guard::names::{IN_CONTAINER, PRELOAD_LIST};

use super::self_test::{self, SelfTest, TestGpu, Verdict};
use super::{PATH_VARIABLE, Proxy};
use crate::formats::home::replace;

const LOADER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guard_loader.so"));
const LOADER_NAME: &str = "loader.so";

/// Installs it below `state`, and gives the folder to mount. The error says why pods go without.
pub fn install(mode: GuardMode, state: &Path, inventory: &Inventory) -> Result<PathBuf, String> {
    if mode == GuardMode::Never {
        return Err("it is turned off".to_owned());
    }
    if !guard::suits_driver(inventory)
        || inventory.devices.iter().any(|gpu| gpu.memory.is_some_and(|memory| memory.unified))
    {
        return Err(
            "it needs NVIDIA GPUs with memory of their own, and a driver for CUDA 12 or later".to_owned()
        );
    }
    let path = std::env::var_os(PATH_VARIABLE).unwrap_or_default();
    let proxy =
        Proxy::locate(&state.join("guard"), &path).ok_or("the node agent's container has no libcuda.so.1")?;
    let failed = |error: std::io::Error| format!("{} can't be made: {error}", proxy.folder.display());
    // A container's user can be anybody, and what is made in a folder gets that folder's readers.
    fs::create_dir_all(state)
        .and_then(|()| fs::set_permissions(state, fs::Permissions::from_mode(0o755)))
        .map_err(failed)?;
    proxy.install().map_err(failed)?;
    if mode == GuardMode::Auto {
        pass_self_test(&proxy, state, inventory)?;
    }
    let list = format!("{IN_CONTAINER}/{LOADER_NAME}\n");
    for (name, contents) in [(LOADER_NAME, LOADER), (PRELOAD_LIST, list.as_bytes())] {
        replace(&proxy.folder.join(name), contents).map_err(|error| error.to_string())?;
    }
    Ok(proxy.folder)
}

fn pass_self_test(proxy: &Proxy, state: &Path, inventory: &Inventory) -> Result<(), String> {
    let mut test = SelfTest::load(proxy);
    if test.as_ref().is_none_or(|test| matches!(test.verdict, Verdict::Inconclusive(_))) {
        let runtime = self_test::runtime_to_try(state, proxy, test.as_ref())
            .ok_or("the node agent's image has no libcudart that it can be tested with; build that on a CUDA image, or set node.guard=always")?;
        // The test has no booking, so it keeps off every GPU that a pod is using.
        let is_idle = |gpu: &&Device| {
            gpu.takes_jobs()
                && gpu.problem().is_none()
                && gpu.memory.is_some_and(|memory| {
                    memory.used() < context_margin(1) && memory.free > context_margin(2)
                })
        };
        let name = inventory.devices.iter().filter(is_idle).find_map(|gpu| gpu.uuid.as_deref());
        let (name, uuid) =
            name.zip(name.and_then(uuid_bytes)).ok_or("its self-test waits for an idle GPU")?;
        test = SelfTest::run(proxy, &runtime, &TestGpu { name, uuid }, &format!("{:x}", crate::random()));
    }
    match test.map(|test| test.verdict) {
        Some(Verdict::Passed) => Ok(()),
        Some(Verdict::Failed(problem) | Verdict::Inconclusive(problem)) => {
            Err(format!("its self-test's process {problem}"))
        }
        None => Err("its self-test could not be run".to_owned()),
    }
}
