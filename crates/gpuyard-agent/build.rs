//! Compiles the hook's preloaded library, which the binary carries as bytes.

use std::error::Error;
use std::path::PathBuf;

const SOURCE: &str = "hook/preload.c";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let library =
        PathBuf::from(std::env::var_os("OUT_DIR").ok_or("cargo has set no OUT_DIR")?).join("preload.so");
    let mut compiler = cc::Build::new().opt_level(2).debug(false).pic(true).try_get_compiler()?.to_command();
    let status = compiler.args(["-shared", "-s", SOURCE, "-o"]).arg(library).status()?;
    if !status.success() {
        return Err(format!("the C compiler failed on {SOURCE}: {status}").into());
    }
    Ok(())
}
