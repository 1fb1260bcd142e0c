//! As much of the CUDA driver API as a job needs to find its devices and allocate on them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{c_char, c_int};
use std::sync::{Condvar, Mutex};

use crate::checkpoint::{self, Image, State};
use crate::memory::Memory;
use crate::node::{Address, ComputeMode, Device, Node};
use crate::usage::{self, Context};
use crate::{Code, Out, export};

pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const NOT_INITIALIZED: Code = 3;
const DEVICE_UNAVAILABLE: Code = 46;
const NO_DEVICE: Code = 100;
const INVALID_DEVICE: Code = 101;
const INVALID_CONTEXT: Code = 201;
const SYSTEM_DRIVER_MISMATCH: Code = 803;
pub const UNKNOWN: Code = 999;

#[derive(Default)]
pub struct Process {
    pub visible: Vec<Address>,
    pub contexts: BTreeMap<usize, Context>,
    pub state: State,
    pub images: Vec<Image>,
    /// A restore has failed in a way that no other can mend.
    pub is_beyond_help: bool,
    /// Each allocation's device and size, by its address.
    allocations: BTreeMap<u64, (usize, u64)>,
}

static PROCESS: Mutex<Option<Process>> = Mutex::new(None);
static STATE_CHANGED: Condvar = Condvar::new();
thread_local! {
    /// A context's handle is its device's ordinal plus one.
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

/// The devices that this process sees, in CUDA's order: only those it can open, and fastest first by default.
fn enumerate(node: &Node) -> Vec<Address> {
    let files = std::env::var("STANDIN_DEVICE_FILES").ok();
    let opens = |device: &Device| {
        let has_file = files
            .as_ref()
            .is_none_or(|folder| std::fs::File::open(format!("{folder}/nvidia{}", device.minor())).is_ok());
        has_file && !device.gpu.errors.contains_key("handle") && !device.gpu.errors.contains_key("all")
    };
    let mut gpus: Vec<_> =
        node.devices().filter(|device| device.instance.is_none() && opens(device)).collect();
    gpus.sort_by_key(|device| device.gpu.pci.bus_id.to_ascii_uppercase());
    if std::env::var_os("CUDA_DEVICE_ORDER").is_none_or(|order| order != "PCI_BUS_ID") {
        gpus.sort_by_key(|device| std::cmp::Reverse(device.gpu.compute_capability));
    }
    let named = |entry: &str| match entry.trim().parse::<usize>() {
        Ok(number) => gpus.get(number).copied(),
        Err(_) => {
            node.devices().filter(opens).find(|device| entry.len() > 4 && device.uuid().starts_with(entry))
        }
    };
    let chosen = match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(mask) => mask.split(',').map_while(named).collect(),
        Err(_) => gpus.clone(),
    };
    // Once a MIG instance is in view, a process sees that one and nothing else.
    let instance = chosen.iter().find_map(|device| match device.instance {
        Some(_) => Some(*device),
        None => {
            node.devices().find(|other| other.address.gpu == device.address.gpu && other.instance.is_some())
        }
    });
    let whole =
        || chosen.iter().filter(|device| !device.is_partitioned()).map(|device| device.address).collect();
    instance.map_or_else(whole, |instance| vec![instance.address])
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

pub fn uuid_of(device: &Device) -> Option<[u8; 16]> {
    let digits: String = device.uuid().split('-').skip(1).collect();
    u128::from_str_radix(&digits, 16).ok().map(u128::to_be_bytes)
}

/// The memory that holds these addresses, if one allocation does.
fn memory_at(process: &mut Process, address: u64, length: usize) -> Option<&mut Memory> {
    let (start, (ordinal, size)) = process.allocations.range(..=address).next_back()?;
    (address + length as u64 <= start + size).then_some(&mut process.contexts.get_mut(ordinal)?.memory)
}

fn with_device(
    ordinal: usize,
    action: impl FnOnce(&mut Process, Device) -> Result<(), Code>,
) -> Result<(), Code> {
    with_process(|process| {
        let node = Node::load().ok_or(UNKNOWN)?;
        let address = *process.visible.get(ordinal).ok_or(INVALID_DEVICE)?;
        action(process, node.device(address).ok_or(INVALID_DEVICE)?)
    })
}

fn current() -> Result<usize, Code> {
    CURRENT.get().checked_sub(1).ok_or(INVALID_CONTEXT)
}

pub fn make_room(device: &Device, bytes: u64) -> Result<std::fs::File, Code> {
    let lock = usage::lock(device).map_err(|_| UNKNOWN)?;
    if usage::free(device, &usage::on(device)).is_some_and(|free| free < bytes) {
        Err(OUT_OF_MEMORY)
    } else {
        Ok(lock)
    }
}

fn change(process: &mut Process, ordinal: usize, edit: impl FnOnce(&mut Context)) -> Result<(), Code> {
    let context = process.contexts.get_mut(&ordinal).ok_or(INVALID_CONTEXT)?;
    edit(context);
    context.publish().map_err(|_| UNKNOWN)
}

export! {
    fn cuInit(_flags: u32) {
        const NVML_MISMATCH: Code = 18;
        let node = Node::for_call("init", None).map_err(|code| if code == NVML_MISMATCH { SYSTEM_DRIVER_MISMATCH } else { NO_DEVICE })?;
        let visible = enumerate(&node);
        visible.first().ok_or(NO_DEVICE)?;
        PROCESS.lock().map_err(|_| UNKNOWN)?.get_or_insert(Process { visible, ..Process::default() });
        Ok(())
    }

    fn cuDriverGetVersion(version: Out<c_int>) {
        version.set(Node::load().ok_or(UNKNOWN)?.cuda_version).ok_or(INVALID_VALUE)
    }

    fn cuDeviceGetCount(count: Out<c_int>) {
        with_process(|process| count.set(process.visible.len() as c_int).ok_or(INVALID_VALUE))
    }

    fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) {
        with_device(ordinal as usize, |_, _| device.set(ordinal).ok_or(INVALID_VALUE))
    }

    fn cuDeviceGetName(name: Out<c_char>, room: c_int, ordinal: c_int) {
        with_device(ordinal as usize, |_, device| name.set_text(&device.name(), room as usize).ok_or(INVALID_VALUE))
    }

    fn cuDeviceGetAttribute(value: Out<c_int>, attribute: c_int, ordinal: c_int) {
        const CAPABILITY_MAJOR: c_int = 75;
        with_device(ordinal as usize, |_, device| {
            let capability = device.gpu.compute_capability.ok_or(UNKNOWN)?;
            let part = capability.get((attribute - CAPABILITY_MAJOR) as usize).ok_or(INVALID_VALUE)?;
            value.set(*part).ok_or(INVALID_VALUE)
        })
    }

    fn cuDeviceTotalMem_v2(bytes: Out<usize>, ordinal: c_int) {
        with_device(ordinal as usize, |_, device| bytes.set(device.size().ok_or(UNKNOWN)?.0 as usize).ok_or(INVALID_VALUE))
    }

    fn cuDeviceTotalMem(bytes: Out<usize>, ordinal: c_int) {
        with_device(ordinal as usize, |_, device| bytes.set(device.size().ok_or(UNKNOWN)?.0 as usize).ok_or(INVALID_VALUE))
    }

    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, ordinal: c_int) {
        with_device(ordinal as usize, |_, device| uuid.set(uuid_of(&device).ok_or(UNKNOWN)?).ok_or(INVALID_VALUE))
    }

    fn cuDevicePrimaryCtxRetain(context: Out<usize>, ordinal: c_int) {
        let ordinal = ordinal as usize;
        with_device(ordinal, |process, device| {
            if let Entry::Vacant(absent) = process.contexts.entry(ordinal) {
                let _lock = make_room(&device, device.node.context_bytes())?;
                let in_use = usage::on(&device).iter().any(|other| !other.graphics);
                match device.gpu.compute_mode {
                    ComputeMode::Prohibited => return Err(DEVICE_UNAVAILABLE),
                    ComputeMode::ExclusiveProcess if in_use => return Err(DEVICE_UNAVAILABLE),
                    _ => absent.insert(Context::create(&device).map_err(|_| UNKNOWN)?),
                };
                checkpoint::listen();
            }
            context.set(ordinal + 1).ok_or(INVALID_VALUE)
        })
    }

    fn cuCtxSetCurrent(context: usize) {
        CURRENT.set(context);
        Ok(())
    }

    fn cuMemAlloc_v2(pointer: Out<u64>, bytes: usize) {
        let (ordinal, bytes) = (current()?, bytes as u64);
        with_device(ordinal, |process, device| {
            (bytes > 0).then_some(()).ok_or(INVALID_VALUE)?;
            let _lock = make_room(&device, bytes)?;
            change(process, ordinal, |context| context.bytes += bytes)?;
            let address = process.allocations.last_key_value().map_or(1 << 40, |(last, (_, size))| last + size);
            process.allocations.insert(address, (ordinal, bytes));
            pointer.set(address).ok_or(INVALID_VALUE)
        })
    }

    fn cuMemFree_v2(pointer: u64) {
        with_process(|process| {
            let (ordinal, bytes) = process.allocations.remove(&pointer).ok_or(INVALID_VALUE)?;
            change(process, ordinal, |context| context.bytes -= bytes)
        })
    }

    fn cuMemcpyHtoD_v2(address: u64, source: Out<u8>, length: usize) {
        // SAFETY: the caller gives that many bytes.
        let bytes = unsafe { std::slice::from_raw_parts(source.0, length) };
        with_process(|process| memory_at(process, address, length).map(|memory| memory.write(address, bytes)).ok_or(INVALID_VALUE))
    }

    fn cuMemcpyDtoH_v2(target: Out<u8>, address: u64, length: usize) {
        // SAFETY: the caller gives room for that many bytes.
        let bytes = unsafe { std::slice::from_raw_parts_mut(target.0, length) };
        with_process(|process| memory_at(process, address, length).map(|memory| memory.read(address, bytes)).ok_or(INVALID_VALUE))
    }

    // Not CUDA's: work that takes this long on a device with time to spare, and longer on one that is shared.
    fn standinWork(microseconds: u32) {
        let mut slowdown = 1.0;
        with_device(current()?, |_, device| {
            slowdown = usage::slowdown(&usage::on(&device));
            Ok(())
        })?;
        std::thread::sleep(std::time::Duration::from_micros(microseconds.into()).mul_f64(slowdown));
        Ok(())
    }

    // Not CUDA's: the stand-in runs no kernels, so a job says how busy it would keep its device.
    fn standinSetUtilization(percent: u32) {
        with_process(|process| change(process, current()?, |context| context.utilization = percent))
    }
}
