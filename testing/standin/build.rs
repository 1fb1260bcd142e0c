fn main() {
    // Otherwise the address of an export would be that of a proxy's function with the same name.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-Bsymbolic");
    println!("cargo::rerun-if-changed=build.rs");
}
