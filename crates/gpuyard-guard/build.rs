//! Compiles this crate a second time, as the `libcuda.so.1` that the program carries as bytes.
//!
//! Cargo can't yet make one crate depend on another's shared library, so this calls rustc itself.

use std::env;
use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

#[allow(dead_code)]
#[path = "src/names.rs"]
mod names;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(proxy)");
    let out = PathBuf::from(env::var("OUT_DIR")?);

    // The linker records a dependency only on a library that it has seen.
    let empty = out.join("empty.rs");
    std::fs::write(&empty, "")?;
    let driver = out.join(names::DRIVER);
    compile(&empty, &driver, &[format!("-Wl,-soname,{}", names::DRIVER)])?;

    let folders = names::DRIVER_FOLDERS.map(|folder| format!("$ORIGIN/{folder}")).join(":");
    let flags = [
        format!("-Wl,-soname,{}", names::PROXY),
        format!("-Wl,--enable-new-dtags,-rpath,{folders}"),
        // Its wrappers' addresses must be its own, whatever else has their names, and stay valid after `dlclose`.
        "-Wl,-Bsymbolic-functions,-z,nodelete,--no-as-needed".to_owned(),
        driver.to_string_lossy().into_owned(),
    ];
    let proxy = out.join("proxy.so");
    compile("src/lib.rs".as_ref(), &proxy, &flags)?;

    let mut hasher = DefaultHasher::new();
    hasher.write(&std::fs::read(proxy)?);
    println!("cargo::rustc-env=PROXY_DIGEST={:08x}", hasher.finish() as u32);
    Ok(())
}

fn compile(source: &Path, library: &Path, linker_flags: &[String]) -> Result<(), Box<dyn Error>> {
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args(["--edition=2024", "--crate-type=cdylib", "--cfg=proxy", "--target", &env::var("TARGET")?]);
    rustc.args(["-Copt-level=2", "-Clto", "-Ccodegen-units=1", "-Cpanic=abort", "-Cstrip=symbols"]);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    rustc.args(linker_flags.iter().map(|flag| format!("-Clink-arg={flag}")));
    let status = rustc.arg(source).arg("-o").arg(library).status()?;
    if !status.success() {
        return Err(format!("rustc failed on {}: {status}", source.display()).into());
    }
    Ok(())
}
