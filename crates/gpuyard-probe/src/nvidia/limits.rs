//! Driver 615's limit on what a version 2 cgroup may take of a GPU's memory. Only root can set it.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::fs;
use std::mem::ManuallyDrop;
use std::path::Path;

use gpuyard_core::units::Bytes;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::nvml_try;
use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlReturn_t};

use super::install::LIBRARY;
use super::raw;

/// An `nvmlSetMemoryLimits_v1_t`.
#[repr(C)]
struct Limits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
}

type SetLimits = unsafe extern "C" fn(nvmlDevice_t, *mut Limits) -> nvmlReturn_t;

/// This can hang with the GPU.
pub fn set(cgroup: &str, uuid: &str, bytes: Bytes) -> Result<(), Box<dyn std::error::Error>> {
    enable_controller(Path::new(cgroup));
    let nvml = ManuallyDrop::new(Nvml::init()?);
    let (device, cgroup) = (nvml.device_by_uuid(uuid)?, CString::new(cgroup)?);
    // A soft limit would stay on the cgroup's ancestors after it is gone.
    let mut limits = Limits { cgroup: cgroup.as_ptr(), soft: 0, hard: bytes.0 };
    // SAFETY: this is the library that `nvml-wrapper` has loaded, and `nvml.h` declares the function so. The struct and
    // its text outlive the call.
    let code = unsafe {
        let library = libloading::Library::new(LIBRARY)?;
        library.get::<SetLimits>(b"nvmlDeviceSetMemoryLimits_v1")?(raw::handle(&device), &raw mut limits)
    };
    Ok(nvml_try(code)?)
}

/// From Linux 6.14 the driver uses the `dmem` controller, which every ancestor has to pass down.
fn enable_controller(cgroup: &Path) {
    for folder in cgroup.ancestors().skip(1).collect::<Vec<_>>().into_iter().rev() {
        let has_it =
            |file| crate::files::text(folder.join(file)).split_whitespace().any(|name| name == "dmem");
        if has_it("cgroup.controllers") && !has_it("cgroup.subtree_control") {
            _ = fs::write(folder.join("cgroup.subtree_control"), "+dmem");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_controller_is_passed_down_only_above_the_job_and_where_there_is_one() {
        let root = tempfile::tempdir().unwrap();
        let folders = ["", "old", "old/slice", "old/slice/job"].map(|name| root.path().join(name));
        for (folder, controllers) in folders.iter().zip(["cpu dmem", "cpu", "dmem cpu", "dmem"]) {
            fs::create_dir_all(folder).unwrap();
            fs::write(folder.join("cgroup.controllers"), controllers).unwrap();
            fs::write(folder.join("cgroup.subtree_control"), "cpu").unwrap();
        }
        enable_controller(&folders[3]);
        let written =
            folders.map(|folder| fs::read_to_string(folder.join("cgroup.subtree_control")).unwrap());
        assert_eq!(written, ["+dmem", "cpu", "+dmem", "cpu"]);
    }
}
