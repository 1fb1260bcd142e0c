//! Physical memory from `cuMemCreate`. It lasts until its handle is released and its last mapping is gone, and programs
//! often release the handle as soon as they have mapped it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::account::{Account, Charge};
use super::driver::{Code, Device, Handle, Pointer, SUCCESS};
use super::lock;

struct Blocks {
    /// With an entry for each release that the handle is owed.
    handles: BTreeMap<Handle, Vec<Arc<Charge>>>,
    /// By address, each with its length.
    mappings: BTreeMap<Pointer, (u64, Arc<Charge>)>,
}

static BLOCKS: Mutex<Blocks> = Mutex::new(Blocks { handles: BTreeMap::new(), mappings: BTreeMap::new() });

/// After a success, `made` gives the handle.
pub fn create(
    device: Option<Device>,
    bytes: u64,
    call: impl FnOnce() -> Code,
    made: impl FnOnce() -> Handle,
) -> Code {
    let Some(account) = device.and_then(Account::of) else { return call() };
    match account.admit(bytes).and_then(|admitted| admitted.finish(call(), bytes)) {
        Ok(charge) => {
            lock(&BLOCKS).handles.insert(made(), vec![Arc::new(charge)]);
            SUCCESS
        }
        Err(code) => code,
    }
}

pub fn release(handle: Handle, call: impl FnOnce() -> Code) -> Code {
    let mut blocks = lock(&BLOCKS);
    let charge = blocks.handles.get_mut(&handle).and_then(Vec::pop);
    if blocks.handles.get(&handle).is_some_and(Vec::is_empty) {
        blocks.handles.remove(&handle);
    }
    drop(blocks);
    let Some(charge) = charge else { return call() };
    let _call = charge.account.begin(0);
    let code = call();
    if code == SUCCESS {
        drop(charge);
    } else {
        lock(&BLOCKS).handles.entry(handle).or_default().push(charge);
    }
    code
}

pub fn note_retained(handle: Handle, address: Pointer) {
    let mut blocks = lock(&BLOCKS);
    if let Some((start, (length, charge))) = blocks.mappings.range(..=address).next_back()
        && address - start < *length
    {
        let charge = charge.clone();
        blocks.handles.entry(handle).or_default().push(charge);
    }
}

/// Memory that was imported from another process has no charge, and gets none.
pub fn note_mapped(address: Pointer, length: u64, handle: Handle) {
    let mut blocks = lock(&BLOCKS);
    if let Some(charge) = blocks.handles.get(&handle).and_then(|charges| charges.first()).cloned() {
        blocks.mappings.insert(address, (length, charge));
    }
}

pub fn unmap(address: Pointer, length: u64, call: impl FnOnce() -> Code) -> Code {
    let range = address..address.saturating_add(length);
    let mappings: Vec<_> = lock(&BLOCKS).mappings.extract_if(range, |_, _| true).collect();
    let _calls: Vec<_> = mappings.iter().map(|(_, (_, charge))| charge.account.begin(0)).collect();
    let code = call();
    if code == SUCCESS {
        drop(mappings);
    } else {
        lock(&BLOCKS).mappings.extend(mappings);
    }
    code
}
