//! Pools, from which stream-ordered allocations come. A pool is charged what it has reserved, as the driver reports it.
//!
//! It gives memory back when a stream is synchronised, which isn't wrapped. So pools are counted again before any
//! refusal.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use super::account::{Account, Charge};
use super::driver::{self, Code, Device, Handle, POOL_RESERVED, POOL_USED, SUCCESS, query};
use super::lock;

/// A pool reserves no less than this at a time.
const CHUNK: u64 = 32 << 20;

/// Those that are alive, with no charge for one whose memory isn't that of one of the job's GPUs.
static POOLS: Mutex<BTreeMap<Handle, Option<Charge>>> = Mutex::new(BTreeMap::new());

/// The table's lock must be held, or the pool be one that the caller has just given to the driver.
fn attribute(pool: Handle, attribute: c_int) -> Option<u64> {
    // SAFETY: the pool is alive, and both attributes are 64 bits wide.
    query(|value| unsafe { driver::cuMemPoolGetAttribute(pool, attribute, value) })
}

pub fn note_created(pool: Handle, device: Option<Device>) {
    let charge = device.and_then(Account::of).map(Charge::nothing);
    lock(&POOLS).insert(pool, charge);
}

pub fn destroy(pool: Handle, call: impl FnOnce() -> Code) -> Code {
    let charge = lock(&POOLS).remove(&pool);
    let code = call();
    if let Some(charge) = charge.filter(|_| code != SUCCESS) {
        lock(&POOLS).insert(pool, charge);
    }
    code
}

/// A reset may have taken them along. One that is used again is found again.
pub fn forget_device(device: Device) {
    lock(&POOLS).retain(|_, charge| charge.as_ref().is_none_or(|charge| charge.account.device != device));
}

pub fn recount() {
    for (pool, charge) in lock(&POOLS).iter_mut() {
        if let Some(charge) = charge
            && let Some(reserved) = attribute(*pool, POOL_RESERVED)
        {
            charge.set(reserved);
        }
    }
}

pub fn current() -> Option<Handle> {
    let device = driver::current_device()?;
    // SAFETY: the pointer is to a live value, and the device is the current one.
    query(|pool| unsafe { driver::cuDeviceGetMemPool(pool, device) })
}

/// A device's default pool is never seen being created.
fn account_of(pool: Handle) -> Option<&'static Account> {
    if let Some(known) = lock(&POOLS).get(&pool) {
        return known.as_ref().map(|charge| charge.account);
    }
    let device = driver::current_device()?;
    // SAFETY: the pointer is to a live value, and the device is the current one.
    if query(|default| unsafe { driver::cuDeviceGetDefaultMemPool(default, device) })? != pool {
        return None;
    }
    let account = Account::of(device)?;
    lock(&POOLS).entry(pool).or_insert_with(|| Some(Charge::nothing(account)));
    Some(account)
}

pub fn allocate(pool: Option<Handle>, bytes: u64, call: impl FnOnce() -> Code) -> Code {
    let Some((pool, account)) = pool.zip(pool.and_then(account_of)) else { return call() };
    let Some((reserved, used)) = attribute(pool, POOL_RESERVED).zip(attribute(pool, POOL_USED)) else {
        return call();
    };
    set_charge(pool, reserved);
    let lacking = bytes.saturating_sub(reserved.saturating_sub(used));
    let admitted = match account.admit(lacking.checked_next_multiple_of(CHUNK).unwrap_or(lacking)) {
        Ok(admitted) => admitted,
        Err(refusal) => return refusal,
    };
    let code = call();
    set_charge(pool, attribute(pool, POOL_RESERVED).unwrap_or(reserved));
    _ = admitted.finish(code, 0);
    code
}

fn set_charge(pool: Handle, reserved: u64) {
    if let Some(Some(charge)) = lock(&POOLS).get_mut(&pool) {
        charge.set(reserved);
    }
}
