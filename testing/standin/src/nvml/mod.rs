//! NVML: start-up, handles and versions. A call that isn't here is a missing symbol, as in an older driver.

mod contents;
mod events;
mod gpm;
mod identity;
mod limits;
mod mig;
mod sensors;
mod topology;
mod unsupported;

use std::ffi::{c_char, c_int};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::node::{Address, Device, Node};
use crate::{Code, Out, export};

const UNINITIALIZED: Code = 1;
const INVALID_ARGUMENT: Code = 2;
const NOT_SUPPORTED: Code = 3;
const NO_PERMISSION: Code = 4;
const NOT_FOUND: Code = 6;
const INSUFFICIENT_SIZE: Code = 7;
const ARGUMENT_VERSION_MISMATCH: Code = 25;

static INITIALISATIONS: AtomicU32 = AtomicU32::new(0);

/// An `nvmlDevice_t`: an [`Address`] packed into a pointer-sized number that is never zero.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Handle(usize);

impl Handle {
    fn of(address: Address) -> Self {
        Self((address.gpu + 1) << 8 | address.slot.map_or(0, |slot| slot as usize + 1))
    }

    fn address(self) -> Result<Address, Code> {
        Ok(Address {
            gpu: (self.0 >> 8).checked_sub(1).ok_or(INVALID_ARGUMENT)?,
            slot: (self.0 as u32 & 0xff).checked_sub(1),
        })
    }

    /// Runs a call on this device, unless a fault is injected under the name `call`.
    fn call(self, call: &str, action: impl FnOnce(Device) -> Result<(), Code>) -> Result<(), Code> {
        let address = self.address()?;
        action(node_for(call, Some(address.gpu))?.device(address).ok_or(INVALID_ARGUMENT)?)
    }

    /// The same, for a call with one result, which the device may not have.
    fn answer<T>(self, call: &str, out: Out<T>, value: impl FnOnce(Device) -> Option<T>) -> Result<(), Code> {
        self.call(call, |device| put(&out, value(device).ok_or(NOT_SUPPORTED)?))
    }
}

fn node_for(call: &str, gpu: Option<usize>) -> Result<Arc<Node>, Code> {
    if INITIALISATIONS.load(Ordering::SeqCst) == 0 { Err(UNINITIALIZED) } else { Node::for_call(call, gpu) }
}

fn put<T>(out: &Out<T>, value: T) -> Result<(), Code> {
    out.set(value).ok_or(INVALID_ARGUMENT)
}

fn put_text(out: &Out<c_char>, room: u32, text: &str) -> Result<(), Code> {
    out.set_text(text, room as usize).ok_or(INSUFFICIENT_SIZE)
}

fn initialise() -> Result<(), Code> {
    Node::for_call("init", None)?;
    INITIALISATIONS.fetch_add(1, Ordering::SeqCst);
    Ok(())
}

fn open(out: &Out<Handle>, missing: Code, wanted: impl Fn(&Device) -> bool) -> Result<(), Code> {
    let address = node_for("count", None)?.devices().find(wanted).ok_or(missing)?.address;
    node_for("handle", Some(address.gpu))?;
    crate::usage::look_again();
    put(out, Handle::of(address))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlErrorString(_code: Code) -> *const c_char {
    c"error from the stand-in driver".as_ptr()
}

export! {
    fn nvmlInit_v2() {
        initialise()
    }

    fn nvmlInitWithFlags(_flags: u32) {
        initialise()
    }

    fn nvmlShutdown() {
        let released = INITIALISATIONS.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |count| count.checked_sub(1));
        released.map(drop).map_err(|_| UNINITIALIZED)
    }

    fn nvmlSystemGetDriverVersion(out: Out<c_char>, room: u32) {
        put_text(&out, room, &node_for("driver_version", None)?.driver_version)
    }

    fn nvmlSystemGetNVMLVersion(out: Out<c_char>, room: u32) {
        let node = Node::load().ok_or(NOT_FOUND)?;
        put_text(&out, room, &format!("{}.{}", node.cuda_version / 1000, node.library_version.as_ref().unwrap_or(&node.driver_version)))
    }

    fn nvmlSystemGetCudaDriverVersion(out: Out<c_int>) {
        put(&out, node_for("cuda_version", None)?.cuda_version)
    }

    fn nvmlSystemGetCudaDriverVersion_v2(out: Out<c_int>) {
        put(&out, node_for("cuda_version", None)?.cuda_version)
    }

    fn nvmlDeviceGetCount_v2(out: Out<u32>) {
        put(&out, node_for("count", None)?.gpus.iter().filter(|gpu| !gpu.unlisted).count() as u32)
    }

    fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: Out<Handle>) {
        open(&out, INVALID_ARGUMENT, |device| device.index() == index)
    }

    fn nvmlDeviceGetHandleByUUID(uuid: Out<c_char>, out: Out<Handle>) {
        let uuid = uuid.text().ok_or(INVALID_ARGUMENT)?;
        open(&out, NOT_FOUND, |device| device.uuid() == uuid)
    }

    fn nvmlDeviceGetHandleByPciBusId_v2(bus_id: Out<c_char>, out: Out<Handle>) {
        let bus_id = bus_id.text().ok_or(INVALID_ARGUMENT)?;
        open(&out, NOT_FOUND, |device| device.gpu.pci.bus_id.eq_ignore_ascii_case(&bus_id))
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex(parent: Handle, slot: u32, out: Out<Handle>) {
        parent.call("mig_handle", |gpu| {
            let instance = gpu.node.device(Address { slot: Some(slot), ..gpu.address }).ok_or(NOT_FOUND)?;
            put(&out, Handle::of(instance.address))
        })
    }

    fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance: Handle, out: Out<Handle>) {
        instance.answer("mig_handle", out, |device| device.instance.map(|_| Handle::of(Address { slot: None, ..device.address })))
    }
}
