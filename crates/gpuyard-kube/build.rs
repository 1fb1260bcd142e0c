//! Generates the code for the kubelet's gRPC APIs. `protox` reads the files, so no `protoc` is needed.

use std::error::Error;

const FILES: [&str; 4] = ["device_plugin.proto", "pod_resources.proto", "registration.proto", "dra.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let described = protox::compile(FILES, ["proto"])?;
    tonic_prost_build::configure().build_transport(false).btree_map(".").compile_fds(described)?;
    Ok(())
}
