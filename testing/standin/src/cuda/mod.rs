//! As much of the CUDA driver API as a job needs to find its devices and allocate on them.

mod allocations;
mod arrays;
mod contexts;
mod copies;
mod devices;
pub mod errors;
mod events;
mod lookup;
mod pools;
mod streams;
mod unsupported;
mod virtual_memory;
mod work;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::sync::{Condvar, Mutex};

pub use devices::uuid_of;
use errors::{INVALID_DEVICE, INVALID_VALUE, NOT_INITIALIZED, OUT_OF_MEMORY, UNKNOWN};

use crate::checkpoint::{Image, State};
use crate::node::{Address, Device, Node};
use crate::usage::{self, Presence};
use crate::{Code, Out, limits};

/// A context, stream, pool, array or piece of physical memory, as callers name it.
type Handle = usize;

#[derive(Default)]
pub struct Process {
    pub visible: Vec<Address>,
    /// What it holds on each device, by ordinal.
    pub presences: BTreeMap<usize, Presence>,
    pub state: State,
    pub images: Vec<Image>,
    /// A restore has failed in a way that no other can mend.
    pub is_beyond_help: bool,
    handles_made: usize,
    contexts: BTreeMap<Handle, contexts::Context>,
    /// How often each device's primary context is retained.
    retains: BTreeMap<usize, u32>,
    streams: BTreeMap<Handle, streams::Stream>,
    events: BTreeSet<Handle>,
    pools: BTreeMap<Handle, pools::Pool>,
    arrays: BTreeMap<Handle, arrays::Array>,
    physical: BTreeMap<Handle, virtual_memory::Physical>,
    /// These two are keyed by their first address.
    allocations: BTreeMap<u64, allocations::Allocation>,
    mappings: BTreeMap<u64, virtual_memory::Mapping>,
}

static PROCESS: Mutex<Option<Process>> = Mutex::new(None);
static STATE_CHANGED: Condvar = Condvar::new();

impl Process {
    /// Small numbers are left for primary contexts and default streams.
    fn new_handle(&mut self) -> Handle {
        self.handles_made += 1;
        0x10000 + self.handles_made * 16
    }

    fn device<'a>(&self, node: &'a Node, ordinal: usize) -> Result<Device<'a>, Code> {
        self.visible.get(ordinal).and_then(|address| node.device(*address)).ok_or(INVALID_DEVICE)
    }

    /// Takes memory from a device, where every other process sees it.
    fn take(&mut self, ordinal: usize, bytes: u64) -> Result<(), Code> {
        let node = Node::load().ok_or(UNKNOWN)?;
        let device = self.device(&node, ordinal)?;
        let _lock = make_room(&device, bytes)?;
        self.add(&device, ordinal, bytes)
    }

    /// The caller has made room.
    fn add(&mut self, device: &Device, ordinal: usize, bytes: u64) -> Result<(), Code> {
        match self.presences.entry(ordinal) {
            Entry::Occupied(present) => {
                let presence = present.into_mut();
                presence.bytes = presence.bytes.checked_add(bytes).ok_or(OUT_OF_MEMORY)?;
                presence.publish().map_err(|_| UNKNOWN)
            }
            Entry::Vacant(absent) => {
                absent.insert(Presence::create(device, bytes).map_err(|_| UNKNOWN)?);
                Ok(())
            }
        }
    }

    /// A process leaves a device once it has neither memory nor a context there.
    fn give_back(&mut self, ordinal: usize, bytes: u64) -> Result<(), Code> {
        let has_context = self.has_context_on(ordinal);
        let Some(presence) = self.presences.get_mut(&ordinal) else { return Ok(()) };
        presence.bytes -= bytes;
        presence.publish().map_err(|_| UNKNOWN)?;
        if presence.bytes == 0 && !has_context {
            self.presences.remove(&ordinal);
        }
        Ok(())
    }
}

/// A `CUmemLocation`.
#[repr(C)]
pub struct Location {
    kind: u32,
    id: c_int,
}

impl Location {
    /// `None` for the host.
    fn ordinal(&self, process: &Process) -> Result<Option<usize>, Code> {
        const DEVICE: u32 = 1;
        const HOST: u32 = 2;
        const HOST_NUMA: u32 = 3;
        match self.kind {
            DEVICE if (self.id as usize) < process.visible.len() => Ok(Some(self.id as usize)),
            DEVICE => Err(INVALID_DEVICE),
            HOST | HOST_NUMA => Ok(None),
            _ => Err(INVALID_VALUE),
        }
    }
}

/// `CU_MEM_ALLOCATION_TYPE_PINNED`.
const PINNED: u32 = 1;

fn require(is_valid: bool) -> Result<(), Code> {
    if is_valid { Ok(()) } else { Err(INVALID_VALUE) }
}

fn put<T>(out: &Out<T>, value: T) -> Result<(), Code> {
    out.set(value).ok_or(INVALID_VALUE)
}

/// Makes something and hands it to the caller. Nothing is made if the caller has no place for it.
fn create<T>(out: &Out<T>, make: impl FnOnce(&mut Process) -> Result<T, Code>) -> Result<(), Code> {
    with_process(|process| {
        require(!out.is_null())?;
        put(out, make(process)?)
    })
}

/// In whatever state it is.
pub fn with_any_process<T>(action: impl FnOnce(&mut Process) -> Result<T, Code>) -> Result<T, Code> {
    let result = action(PROCESS.lock().map_err(|_| UNKNOWN)?.as_mut().ok_or(NOT_INITIALIZED)?);
    STATE_CHANGED.notify_all();
    result
}

/// Blocks while it is locked.
fn with_process<T>(action: impl FnOnce(&mut Process) -> Result<T, Code>) -> Result<T, Code> {
    let is_held = |process: &mut Option<Process>| {
        process.as_ref().is_some_and(|process| process.state != State::Running)
    };
    let mut process =
        STATE_CHANGED.wait_while(PROCESS.lock().map_err(|_| UNKNOWN)?, is_held).map_err(|_| UNKNOWN)?;
    action(process.as_mut().ok_or(NOT_INITIALIZED)?)
}

fn with_device(
    ordinal: usize,
    action: impl FnOnce(&mut Process, Device) -> Result<(), Code>,
) -> Result<(), Code> {
    with_process(|process| {
        let node = Node::load().ok_or(UNKNOWN)?;
        let device = process.device(&node, ordinal)?;
        action(process, device)
    })
}

pub fn make_room(device: &Device, bytes: u64) -> Result<std::fs::File, Code> {
    let lock = usage::lock(device).map_err(|_| UNKNOWN)?;
    let rooms = [usage::free(device, &usage::on(device)), limits::room(device)];
    if rooms.into_iter().flatten().any(|room| room < bytes) { Err(OUT_OF_MEMORY) } else { Ok(lock) }
}
