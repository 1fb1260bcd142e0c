//! Whether NVIDIA's real runtime can allocate through the proxy, under one driver.
//!
//! The test runs in a shim, so as the job's user and within the job's booking. Its result is kept in that user's folder,
//! and counts for nobody else.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use gpuyard_core::inventory::Vendor;
use gpuyard_core::raw::Raw;
use gpuyard_core::text::printable;
use gpuyard_core::units::{Bytes, Millis};
use gpuyard_guard::file::{self, Terms};
use gpuyard_guard::{GIVEN_MASK_VARIABLE, LEDGER_VARIABLE};
use serde::{Deserialize, Serialize};

use super::libraries;
use super::proxy::Proxy;
use crate::formats::guard_ledger::GuardLedger;
use crate::formats::home::{create_folder, read_plain, replace};
use crate::sys::invocation::set_mask;
use crate::sys::role::Role;
use crate::sys::subprocess;

const RESULT: &str = "self-test.json";
/// Holds the path of a runtime that one of the user's jobs had loaded.
const SEEN_RUNTIME: &str = "runtime";
const RUNTIMES: [&str; 3] = ["libcudart.so.13", "libcudart.so.12", "libcudart.so"];
const TOOLKIT: &str = "/usr/local/cuda/lib64";
const LONGEST_FILE: usize = 16 << 10;
const DEADLINE: Millis = Millis::seconds(20);
const TRY_AGAIN_AFTER: Millis = Millis::days(1);
const ALLOCATION: Bytes = Bytes::mib(64);
/// What the runtime is told the GPU has.
const SIZE: Bytes = Bytes::mib(999);

#[derive(Debug, Serialize, Deserialize)]
pub struct SelfTest {
    pub runtime: Raw,
    pub at: Millis,
    pub verdict: Verdict,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    /// Each has the rest of a sentence about the test process.
    Failed(String),
    /// The runtime didn't work without the proxy either.
    Inconclusive(String),
}

/// The GPU to test on.
pub struct TestGpu<'a> {
    /// Its UUID, as a mask has it.
    pub name: &'a str,
    pub uuid: [u8; 16],
}

impl SelfTest {
    pub fn load(proxy: &Proxy) -> Option<Self> {
        serde_json::from_slice(&read_plain(&proxy.folder.join(RESULT), LONGEST_FILE)).ok()
    }

    /// The next job then runs the test again.
    pub fn forget(proxy: &Proxy) {
        _ = fs::remove_file(proxy.folder.join(RESULT));
    }

    fn rules_out(&self, runtime: &Path) -> bool {
        self.runtime.as_path() == runtime && crate::now() - self.at < TRY_AGAIN_AFTER
    }

    /// `None` if another job is running it.
    pub fn run(proxy: &Proxy, runtime: &Path, gpu: &TestGpu, token: &str) -> Option<Self> {
        let lock = File::create(proxy.folder.join("self-test.lock")).ok()?;
        lock.try_lock().ok()?;
        let verdict = match try_through_proxy(proxy, runtime, gpu, token) {
            Ok(()) => Verdict::Passed,
            Err(problem) => {
                let path = std::env::join_paths(&proxy.others).unwrap_or_default();
                match subprocess::run(helper(runtime, gpu, &path), DEADLINE) {
                    Ok(_) => Verdict::Failed(problem),
                    Err(problem) => Verdict::Inconclusive(problem),
                }
            }
        };
        let result = Self { runtime: runtime.to_owned().into(), at: crate::now(), verdict };
        _ = replace(&proxy.folder.join(RESULT), &serde_json::to_vec(&result).ok()?);
        Some(result)
    }
}

/// One that a job has used, or else the system's. `last` is an inconclusive test, whose runtime is passed over.
pub fn runtime_to_try(parent: &Path, proxy: &Proxy, last: Option<&SelfTest>) -> Option<PathBuf> {
    let seen = serde_json::from_slice::<Raw>(&read_plain(&parent.join(SEEN_RUNTIME), LONGEST_FILE)).ok();
    let folders = [&proxy.others[..], &[TOOLKIT.into()]].concat();
    let installed = RUNTIMES.into_iter().filter_map(|name| libraries::find(name, &folders));
    let candidates = seen.map(|seen| seen.as_path().to_owned()).into_iter().chain(installed);
    let mut real = candidates.filter_map(|path| fs::canonicalize(path).ok());
    real.find(|path| may_load(path) && !last.is_some_and(|last| last.rules_out(path)))
}

/// Root loads only what nobody else could have changed.
fn may_load(runtime: &Path) -> bool {
    const WRITABLE_BY_OTHERS: u32 = 0o022;
    const STICKY: u32 = 0o1000;
    let is_roots = |path: &Path| {
        fs::metadata(path).is_ok_and(|found| {
            found.uid() == 0
                && (found.mode() & WRITABLE_BY_OTHERS == 0 || (found.is_dir() && found.mode() & STICKY != 0))
        })
    };
    !rustix::process::geteuid().is_root() || runtime.ancestors().all(is_roots)
}

pub fn remember_runtime(parent: &Path, runtime: PathBuf) {
    if let Ok(text) = serde_json::to_vec(&Raw::from(runtime))
        && create_folder(parent).is_ok()
    {
        _ = replace(&parent.join(SEEN_RUNTIME), &text);
    }
}

fn helper(runtime: &Path, gpu: &TestGpu, library_path: &OsStr) -> Command {
    let mut helper = Role::GuardTest.command();
    helper.arg(runtime).env("LD_LIBRARY_PATH", library_path).env_remove(LEDGER_VARIABLE).process_group(0);
    set_mask(&mut helper, Vendor::Nvidia, gpu.name);
    helper
}

fn try_through_proxy(proxy: &Proxy, runtime: &Path, gpu: &TestGpu, token: &str) -> Result<(), String> {
    let ledger = GuardLedger::of(&format!("{token}-test"), None);
    let terms = Terms { uuid: gpu.uuid, size: SIZE.0, is_guess: false, context: 0, limit: SIZE.0 };
    ledger.create(token, "".as_ref(), &[terms]).map_err(|error| format!("had no ledger: {error}"))?;
    let mut helper = helper(runtime, gpu, &proxy.library_path());
    // It finds its GPU as a script would that counts from zero.
    set_mask(&mut helper, Vendor::Nvidia, "0");
    helper.env(GIVEN_MASK_VARIABLE, gpu.name).env(LEDGER_VARIABLE, &ledger.path);
    let answer = subprocess::run(helper, DEADLINE);
    let counts = ledger.open().and_then(|ledger| file::read(&ledger)?.gpus.pop());
    ledger.remove();
    if answer? != format!("{} {}", SIZE.0, SIZE.0) {
        return Err("did not see its booking as the GPU's size".to_owned());
    }
    match counts {
        Some(counts) if counts.peak >= ALLOCATION.0 => Ok(()),
        _ => Err("allocated without being counted".to_owned()),
    }
}

/// The test process. It prints the GPU's size before it has allocated, and after it has freed that.
pub fn run_helper() -> ExitCode {
    let runtime = std::env::args_os().nth(1).unwrap_or_default();
    let (line, status) = match gpuyard_probe::nvidia::runtime::allocate(&runtime, ALLOCATION.0 as usize) {
        Ok([before, after]) => (format!("{before} {after}"), ExitCode::SUCCESS),
        Err(problem) => (printable(&problem).to_string(), ExitCode::FAILURE),
    };
    let output = if status == ExitCode::SUCCESS { rustix::stdio::stdout() } else { rustix::stdio::stderr() };
    _ = rustix::io::write(output, line.as_bytes());
    status
}
