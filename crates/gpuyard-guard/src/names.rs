//! The names by which the proxy is linked, and by which it must be installed.

/// The driver's own name, so that programs find the proxy in its place.
pub const PROXY: &str = "libcuda.so.1";
/// A link to the real driver. The proxy depends on it, so every call that it doesn't wrap goes straight there.
pub const DRIVER: &str = "libgpuyard-driver.so";
/// Where that link is looked for beside the proxy, in order. The later ones are for a sandbox with other paths.
pub const DRIVER_FOLDERS: [&str; 3] = ["driver", "debian", "redhat"];
/// Where a pod has the proxy's folder. The agent's `guard_loader.c` has this too.
pub const IN_CONTAINER: &str = "/opt/gpuyard/guard";
/// The file in that folder that a pod has as `/etc/ld.so.preload`.
pub const PRELOAD_LIST: &str = "preload-list";
