//! Primary contexts, which the runtime and every framework use. One takes some hundreds of megabytes.
//!
//! `cuCtxCreate` is left alone, since its arguments change between versions. Its contexts show in the next reading.

use std::sync::atomic::Ordering::SeqCst;

use super::account::Account;
use super::daemon;
use super::driver::{self, Code, Device, SUCCESS};
use crate::sys;

/// What one is taken to need at least, where the job's others can't be measured.
const SMALLEST: u64 = 256 << 20;

pub fn retain(device: Device, call: impl FnOnce() -> Code) -> Code {
    if driver::has_primary_context(device) {
        return call();
    }
    let Some(account) = Account::of(device) else { return call() };
    account.slot.joined_at.store(0, SeqCst);
    let plainly_fits = account.begin_if(account.gpu.context, |holding| holding.likely);
    let admitted = match plainly_fits.map_or_else(|| account.admit(measured_size(account)), Ok) {
        Ok(admitted) => admitted,
        Err(refusal) => return refusal,
    };
    let code = call();
    if code == SUCCESS {
        let now = sys::now();
        account.slot.joined_at.store(now, SeqCst);
        account.gpu.changed_at.store(now, SeqCst);
        account.has_asked_for_measure.store(false, SeqCst);
    }
    _ = admitted.finish(code, 0);
    code
}

/// What each of the job's other processes has beyond its allocations. A job's first context is always allowed.
fn measured_size(Account { job, position, gpu, .. }: &Account) -> u64 {
    let contexts =
        || job.ledger.slots_of(*position).map(|(_, slot)| slot.joined_at.load(SeqCst)).filter(|at| *at > 0);
    job.clear_the_dead(*position, gpu);
    if contexts().any(|made_at| made_at > gpu.measured_at.load(SeqCst)) {
        _ = daemon::ask_for(job.ledger, *position, 0);
    }
    if contexts().next().is_none() && job.ledger.holding(*position, gpu).counted == 0 {
        return 0;
    }
    let measured = contexts().filter(|made_at| *made_at <= gpu.measured_at.load(SeqCst)).count() as u64;
    let each = (gpu.correction.load(SeqCst).max(0) as u64).checked_div(measured).unwrap_or(0);
    each.max(SMALLEST).min(gpu.context)
}
