//! Xid events. `nvml-wrapper` frees the whole set when one GPU can't join it, and panics if it can't free it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use gpuyard_core::inventory::Device;
use gpuyard_core::sensors::xid;
use nvml_wrapper::Device as Handle;
use nvml_wrapper_sys::bindings::{nvmlEventData_t, nvmlEventSet_t};

use super::{Session, raw};
use crate::host;

const XID_EVENT: u64 = 8;
/// In a storm, the rest wait for the next reading.
const MOST_AT_ONCE: usize = 1024;

pub struct Events {
    nvml: Session,
    /// The driver's handles are kept as addresses: its calls are thread-safe, and nothing here looks behind them.
    set: Option<usize>,
    members: Mutex<Members>,
}

/// A GPU's index changes when another drops off the list, and its handle doesn't.
#[derive(Default)]
struct Members {
    handles: BTreeMap<u32, usize>,
    /// Each handle that has been tried, and whether it has joined.
    joined: BTreeMap<usize, bool>,
}

impl Events {
    pub fn new(nvml: Session) -> Self {
        let mut set: nvmlEventSet_t = std::ptr::null_mut();
        let library = nvml.lib();
        let create = library.nvmlEventSetCreate.as_ref().ok().filter(|_| library.nvmlEventSetWait_v2.is_ok());
        // SAFETY: the call writes one handle.
        let created = create.is_some_and(|create| unsafe { create(&mut set) } == 0);
        Self { set: created.then(|| set.expose_provenance()), members: Mutex::default(), nvml }
    }

    fn set(&self) -> Option<nvmlEventSet_t> {
        self.set.map(std::ptr::with_exposed_provenance_mut)
    }

    fn members(&self) -> std::sync::MutexGuard<'_, Members> {
        self.members.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has the driver keep this GPU's Xids from now on. The lock is not held meanwhile, since the call may hang.
    pub fn follow(&self, index: u32, gpu: &Handle) {
        let (Some(set), Ok(register)) = (self.set(), &self.nvml.lib().nvmlDeviceRegisterEvents) else {
            return;
        };
        let handle = raw::handle(gpu);
        self.members().handles.insert(index, handle.addr());
        let is_new = !self.members().joined.contains_key(&handle.addr());
        if is_new {
            // SAFETY: both handles are the library's own.
            let joined = unsafe { register(handle, XID_EVENT, set) } == 0;
            self.members().joined.insert(handle.addr(), joined);
        }
    }

    /// Gives each GPU its Xids since the last call.
    pub fn deliver(&self, devices: &mut [Device]) {
        let (Some(set), Ok(wait)) = (self.set(), &self.nvml.lib().nvmlEventSetWait_v2) else { return };
        let next = || {
            // SAFETY: the struct is numbers and a pointer, and the call fills it. With no timeout it doesn't wait.
            unsafe {
                let mut event: nvmlEventData_t = std::mem::zeroed();
                (wait(set, &mut event, 0) == 0).then_some(event)
            }
        };
        let events: Vec<_> = std::iter::from_fn(next)
            .take(MOST_AT_ONCE)
            .filter(|event| event.eventType == XID_EVENT)
            .collect();
        let (members, now) = (self.members(), host::now().0);
        for gpu in devices.iter_mut().filter(|device| !device.is_mig_instance()) {
            let handle = members.handles.get(&gpu.index).copied();
            gpu.xids = handle.filter(|handle| members.joined.get(handle) == Some(&true)).map(|handle| {
                let own = events.iter().filter(|event| event.device.addr() == handle);
                own.map(|event| xid(event.eventData.try_into().unwrap_or(u32::MAX), now)).collect()
            });
        }
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        if let (Some(set), Ok(free)) = (self.set(), &self.nvml.lib().nvmlEventSetFree) {
            // SAFETY: the set is the library's own, and nothing else has it now.
            unsafe { free(set) };
        }
    }
}
