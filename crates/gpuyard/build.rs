//! Links the program at a fixed address, as Go's programs are. Libraries, the heap and the stack are still randomised.
//!
//! Every job starts the program twice. Relocating the tables of its Kubernetes client, which few starts use, would
//! add a tenth to the time that a job takes to start, and a quarter of a megabyte to each shim.

fn main() {
    println!("cargo::rustc-link-arg-bins=-no-pie");
    println!("cargo::rerun-if-changed=build.rs");
}
