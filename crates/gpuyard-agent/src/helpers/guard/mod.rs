//! Giving a job the guard, which is the proxy driver in `gpuyard-guard`.

mod libraries;
pub mod pods;
mod proxy;
pub mod self_test;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use gpuyard_api::order::Order;
use gpuyard_core::guard::{GuardStatus, uuid_bytes};
use gpuyard_core::raw::Raw;
use gpuyard_core::shortfall::context_margin;
use gpuyard_core::units::Bytes;
use gpuyard_guard::{LEDGER_VARIABLE, file};
use gpuyard_probe::{inspect, tasks};

pub use self::proxy::Proxy;
use self::self_test::{SelfTest, TestGpu, Verdict};
use super::allowance;
use crate::formats::guard_ledger::GuardLedger;
use crate::sys::role::INDEPENDENT;

const PATH_VARIABLE: &str = "LD_LIBRARY_PATH";
/// Looks for a runtime are a tenth of the job's age apart, within these bounds.
const PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(30)];

/// What a shim has done about its job's guard.
#[derive(Default)]
pub(crate) struct Guard {
    pub is_on: bool,
    /// What the driver shows as the GPU's size to a process that goes around the guard, if not the true one.
    pub driver_limit: Option<Bytes>,
    pub search: Option<RuntimeSearch>,
}

/// Looking among a job's processes for a runtime with which the next job can run the self-test.
pub(crate) struct RuntimeSearch {
    folder: PathBuf,
    started: Instant,
    pub look_at: Instant,
}

impl Guard {
    /// `folder` is the user's for the guard. `submitters` looks a variable up in the environment that the job would have had.
    pub fn apply(
        order: &Order,
        folder: &Path,
        is_container: bool,
        job: &mut Command,
        submitters: impl Fn(&str) -> Option<Raw>,
    ) -> Self {
        let path = submitters(PATH_VARIABLE).unwrap_or("".into());
        if submitters(LEDGER_VARIABLE).is_some() {
            drop_outer_guard(job, path.as_os_str());
        }
        let ledger = GuardLedger::of(&order.token, None);
        let Some(file) = order.guard.and_then(|_| ledger.open()) else { return Self::default() };
        let mut search = None;
        let proxy = if is_container {
            Err(GuardStatus::Container)
        } else if allowance::is_turned_off(&submitters) {
            Err(GuardStatus::Disabled)
        } else {
            ready_proxy(order, folder, path.as_os_str(), &mut search)
        };
        _ = file::set_status(&file, proxy.as_ref().err().copied().unwrap_or(GuardStatus::On) as u64);
        if let Ok(proxy) = &proxy {
            job.env(PATH_VARIABLE, proxy.library_path()).env(LEDGER_VARIABLE, &ledger.path);
        }
        let awaits_limit = proxy.is_ok() && order.guard.is_some_and(|guard| guard.awaits_driver_limit);
        let driver_limit = if awaits_limit { file::await_driver_limit(&file).map(Bytes) } else { None };
        Self { is_on: proxy.is_ok(), driver_limit, search }
    }
}

/// A job that another has submitted must not count in that one's ledger.
fn drop_outer_guard(job: &mut Command, path: &OsStr) {
    job.env_remove(LEDGER_VARIABLE);
    match std::env::join_paths(proxy::own_folders(path)) {
        Ok(own) if !own.is_empty() => job.env(PATH_VARIABLE, own),
        _ => job.env_remove(PATH_VARIABLE),
    };
}

fn ready_proxy(
    order: &Order,
    folder: &Path,
    path: &OsStr,
    search: &mut Option<RuntimeSearch>,
) -> Result<Proxy, GuardStatus> {
    let proxy = Proxy::locate(folder, path).ok_or(GuardStatus::Unavailable)?;
    let install = || proxy.install().map_err(|_| GuardStatus::Unavailable);
    if order.guard.is_some_and(|guard| guard.needs_test) {
        let mut test = SelfTest::load(&proxy);
        if test.as_ref().is_none_or(|test| matches!(test.verdict, Verdict::Inconclusive(_))) {
            let Some(runtime) = self_test::runtime_to_try(folder, &proxy, test.as_ref()) else {
                let started = Instant::now();
                *search =
                    Some(RuntimeSearch { folder: folder.to_owned(), started, look_at: started + PAUSES[0] });
                return Err(GuardStatus::Untested);
            };
            install()?;
            test = test_gpu(order).and_then(|gpu| SelfTest::run(&proxy, &runtime, &gpu, &order.token));
        }
        match test.map(|test| test.verdict) {
            Some(Verdict::Passed) => {}
            Some(Verdict::Failed(_)) => return Err(GuardStatus::FailedTest),
            Some(Verdict::Inconclusive(_)) | None => return Err(GuardStatus::Untested),
        }
    }
    install()?;
    Ok(proxy)
}

/// `None` if the job's booking has no room for the test's context.
fn test_gpu(order: &Order) -> Option<TestGpu<'_>> {
    if order.smallest_booking.is_none_or(|booked| booked < context_margin(1)) {
        return None;
    }
    let name = order.uuids.first()?;
    Some(TestGpu { name, uuid: uuid_bytes(name)? })
}

impl RuntimeSearch {
    /// Returns whether it has found one below `shim`.
    pub fn look(&mut self, shim: u32) -> bool {
        self.look_at = Instant::now() + (self.started.elapsed() / 10).clamp(PAUSES[0], PAUSES[1]);
        let found = tasks::descendants(shim, &INDEPENDENT).into_iter().find_map(inspect::cuda_runtime);
        found.map(|runtime| self_test::remember_runtime(&self.folder, runtime)).is_some()
    }
}
