//! Compiles the two preloaded libraries, the hook's and the guard's loader, which the binary carries as bytes.

use std::error::Error;
use std::path::PathBuf;

fn main() -> Result<(), Box<dyn Error>> {
    compile("preload", &[])?;
    compile("guard_loader", &["-nostdlib", "-fno-stack-protector"])
}

fn compile(name: &str, flags: &[&str]) -> Result<(), Box<dyn Error>> {
    let source = format!("hook/{name}.c");
    println!("cargo::rerun-if-changed={source}");
    let library = PathBuf::from(std::env::var_os("OUT_DIR").ok_or("cargo has set no OUT_DIR")?)
        .join(format!("{name}.so"));
    let mut compiler = cc::Build::new().opt_level(2).debug(false).pic(true).try_get_compiler()?.to_command();
    let status = compiler.args(flags).args(["-shared", "-s", &source, "-o"]).arg(library).status()?;
    if !status.success() {
        return Err(format!("the C compiler failed on {source}: {status}").into());
    }
    Ok(())
}
