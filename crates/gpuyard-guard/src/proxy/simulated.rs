//! The guard's own accounting without a driver, for `gpuyard demo`.

use super::account::Account;
use super::driver::SUCCESS;
use super::job::Job;

/// Counts `bytes` on the job's first GPU until this process ends, and calls `allocate` unless the guard refuses them.
/// `None` outside a guarded job.
pub fn allocate(bytes: u64, allocate: impl FnOnce()) -> Option<bool> {
    let account: &Account = Box::leak(Box::new(Job::get()?.join(0, 0)?));
    let Ok(call) = account.admit(bytes) else { return Some(false) };
    allocate();
    std::mem::forget(call.finish(SUCCESS, bytes));
    Some(true)
}
