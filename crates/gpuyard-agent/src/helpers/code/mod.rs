//! Which code a job runs: recording a git checkout, and running a snapshot of one.
//!
//! All of this runs as the job's user, in a client or a shim, and never in the daemon.

mod checkout;
mod copy;
mod snapshot;
mod store;
mod write_back;

use std::fs::File;
use std::path::Path;
use std::time::SystemTime;

pub use self::checkout::Checkout;
pub use self::copy::outside_own_copy;
pub(crate) use self::copy::{WorkingCopy, forget_outer_copy};
pub use self::store::CodeStore;

/// By its name. Git may not know such a file yet, and it is code all the same, unlike a job's output.
fn is_source(path: &Path) -> bool {
    const ENDINGS: [&str; 11] = ["py", "pyx", "sh", "bash", "jl", "R", "c", "cc", "cpp", "cu", "h"];
    path.extension().is_some_and(|ending| ENDINGS.iter().any(|known| ending == *known))
}

/// Counts as a use of what is stored in it.
fn touch(folder: &Path) {
    _ = File::open(folder).and_then(|folder| folder.set_modified(SystemTime::now()));
}
