//! Memory that belongs to a context: plain allocations and arrays.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::account::{Account, Charge};
use super::driver::{self, Array3d, Code, Device, Handle, SUCCESS};
use super::lock;

/// An array's handle could be the same number as an address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Plain,
    Array,
}

struct Allocation {
    context: Option<Handle>,
    charge: Charge,
}

static ALLOCATIONS: Mutex<BTreeMap<(Kind, u64), Allocation>> = Mutex::new(BTreeMap::new());

/// `bytes` is what `call` is expected to take. After a success, `made` gives its handle and what it took.
pub fn allocate(
    kind: Kind,
    bytes: u64,
    call: impl FnOnce() -> Code,
    made: impl FnOnce() -> (u64, u64),
) -> Code {
    let Some(account) = driver::current_device().and_then(Account::of) else { return call() };
    let admitted = match account.admit(bytes) {
        Ok(admitted) => admitted,
        Err(refusal) => return refusal,
    };
    let code = call();
    let (handle, bytes) = if code == SUCCESS { made() } else { (0, 0) };
    if let Ok(charge) = admitted.finish(code, bytes) {
        let context = driver::current_context();
        lock(&ALLOCATIONS).insert((kind, handle), Allocation { context, charge });
    }
    code
}

pub fn free(kind: Kind, handle: u64, call: impl FnOnce() -> Code) -> Code {
    // It is taken out first, since another thread can be given the same address at once.
    let Some(allocation) = lock(&ALLOCATIONS).remove(&(kind, handle)) else { return call() };
    let _call = allocation.charge.account.begin(0);
    let code = call();
    if code == SUCCESS {
        drop(allocation);
    } else {
        lock(&ALLOCATIONS).insert((kind, handle), allocation);
    }
    code
}

pub fn forget_context(context: Handle) {
    lock(&ALLOCATIONS).retain(|_, allocation| allocation.context != Some(context));
}

/// This also forgets what other contexts have on the device. The daemon's next measure makes up for that.
pub fn forget_device(device: Device) {
    lock(&ALLOCATIONS).retain(|_, allocation| allocation.charge.account.device != device);
}

/// Its size without padding. It is 0 for an array that gets its memory later, or has a format that isn't plain.
pub fn size_of_array(shape: Array3d, levels: u32) -> u64 {
    const LAYERED_OR_CUBE: u32 = 0x01 | 0x04;
    const SPARSE_OR_DEFERRED: u32 = 0x40 | 0x80;
    let element: u64 = match shape.format {
        _ if shape.flags & SPARSE_OR_DEFERRED != 0 => 0,
        0x01 | 0x08 => 1,
        0x02 | 0x09 | 0x10 => 2,
        0x03 | 0x0a | 0x20 => 4,
        _ => 0,
    };
    let level = |level: u32| {
        let depth = if shape.flags & LAYERED_OR_CUBE == 0 { shape.depth >> level } else { shape.depth };
        let sides = [shape.width >> level, shape.height >> level, depth].map(|side| side.max(1) as u64);
        sides.into_iter().fold(element * u64::from(shape.channels), u64::saturating_mul)
    };
    (0..levels.clamp(1, 32)).map(level).fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_arrays_levels_halve_its_sides_but_not_its_layers() {
        let floats = Array3d { width: 8, height: 4, depth: 2, format: 0x20, channels: 2, flags: 0 };
        assert_eq!(size_of_array(floats, 1), 512);
        assert_eq!(size_of_array(floats, 2), 512 + 64);
        assert_eq!(size_of_array(Array3d { flags: 1, ..floats }, 2), 512 + 128);
        assert_eq!(size_of_array(Array3d { height: 0, depth: 0, ..floats }, 1), 64);
        assert_eq!(size_of_array(Array3d { flags: 0x40, ..floats }, 1), 0);
        assert_eq!(size_of_array(Array3d { width: usize::MAX, ..floats }, 99), u64::MAX);
    }
}
