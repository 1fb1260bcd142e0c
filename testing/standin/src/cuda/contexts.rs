//! Contexts, and each thread's stack of them. A primary context's handle is its device's ordinal plus one.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};

use super::errors::{CONTEXT_IS_DESTROYED, DEVICE_UNAVAILABLE, INVALID_CONTEXT, UNKNOWN};
use super::{Handle, Process, create, make_room, put, require, with_device, with_process};
use crate::node::{ComputeMode, Node};
use crate::{Code, Out, checkpoint, export, usage};

pub struct Context {
    ordinal: usize,
    /// What it takes beside its allocations.
    bytes: u64,
}

thread_local! {
    /// The top of the stack is kept apart, where it can still be read while the thread ends.
    static CURRENT: Cell<Handle> = const { Cell::new(0) };
    static BELOW: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

fn push(context: Handle) {
    let before = CURRENT.replace(context);
    if before != 0 {
        _ = BELOW.try_with(|below| below.borrow_mut().push(before));
    }
}

fn pop() -> Handle {
    CURRENT.replace(BELOW.try_with(|below| below.borrow_mut().pop()).ok().flatten().unwrap_or(0))
}

impl Process {
    /// This thread's context, and its device's ordinal.
    pub(super) fn current(&self) -> Result<(Handle, usize), Code> {
        match CURRENT.get() {
            0 => Err(INVALID_CONTEXT),
            context => Ok((context, self.ordinal_of(context).map_err(|_| CONTEXT_IS_DESTROYED)?)),
        }
    }

    pub(super) fn ordinal_of(&self, context: Handle) -> Result<usize, Code> {
        self.contexts.get(&context).map(|context| context.ordinal).ok_or(INVALID_CONTEXT)
    }

    /// Newer calls take a context, where null means this thread's.
    fn ordinal_of_given(&self, context: Handle) -> Result<usize, Code> {
        if context == 0 { Ok(self.current()?.1) } else { self.ordinal_of(context) }
    }

    pub(super) fn has_context_on(&self, ordinal: usize) -> bool {
        self.contexts.values().any(|context| context.ordinal == ordinal)
    }

    fn create_context(&mut self, handle: Handle, ordinal: usize) -> Result<(), Code> {
        let node = Node::load().ok_or(UNKNOWN)?;
        let (device, bytes) = (self.device(&node, ordinal)?, node.context_bytes());
        let _lock = make_room(&device, bytes)?;
        let is_anothers =
            !self.presences.contains_key(&ordinal) && usage::on(&device).iter().any(|other| !other.graphics);
        match device.gpu.compute_mode {
            ComputeMode::Prohibited => return Err(DEVICE_UNAVAILABLE),
            ComputeMode::ExclusiveProcess if is_anothers => return Err(DEVICE_UNAVAILABLE),
            _ => self.add(&device, ordinal, bytes)?,
        }
        self.contexts.insert(handle, Context { ordinal, bytes });
        checkpoint::listen();
        Ok(())
    }

    /// Memory from pools and `cuMemCreate` belongs to no context, so it stays, as `cuda.h` says.
    fn destroy_context(&mut self, handle: Handle) -> Result<(), Code> {
        self.free_allocations_of(handle)?;
        self.destroy_arrays_of(handle)?;
        self.streams.retain(|_, stream| stream.context != handle);
        self.contexts.remove(&handle).map_or(Ok(()), |context| self.give_back(context.ordinal, context.bytes))
    }
}

fn create_and_push(out: &Out<Handle>, ordinal: c_int) -> Result<(), Code> {
    create(out, |process| {
        let handle = process.new_handle();
        process.create_context(handle, ordinal as usize)?;
        push(handle);
        Ok(handle)
    })
}

export! {
    fn cuDevicePrimaryCtxRetain(out: Out<Handle>, ordinal: c_int) {
        let ordinal = ordinal as usize;
        with_device(ordinal, |process, _| {
            require(!out.is_null())?;
            if !process.contexts.contains_key(&(ordinal + 1)) {
                process.create_context(ordinal + 1, ordinal)?;
            }
            *process.retains.entry(ordinal).or_default() += 1;
            put(&out, ordinal + 1)
        })
    }

    fn cuDevicePrimaryCtxRelease_v2(ordinal: c_int) {
        let ordinal = ordinal as usize;
        with_device(ordinal, |process, _| {
            let retains = process.retains.entry(ordinal).or_default();
            *retains = retains.checked_sub(1).ok_or(INVALID_CONTEXT)?;
            if *retains == 0 { process.destroy_context(ordinal + 1) } else { Ok(()) }
        })
    }

    // A reset releases nothing, and the next retain makes the context again.
    fn cuDevicePrimaryCtxReset_v2(ordinal: c_int) {
        with_device(ordinal as usize, |process, _| process.destroy_context(ordinal as usize + 1))
    }

    fn cuDevicePrimaryCtxGetState(ordinal: c_int, flags: Out<u32>, is_active: Out<c_int>) {
        with_device(ordinal as usize, |process, _| {
            put(&flags, 0)?;
            put(&is_active, process.contexts.contains_key(&(ordinal as usize + 1)).into())
        })
    }

    fn cuCtxCreate_v2(out: Out<Handle>, _flags: u32, ordinal: c_int) {
        create_and_push(&out, ordinal)
    }

    fn cuCtxCreate_v3(out: Out<Handle>, _affinities: *const c_void, _count: c_int, _flags: u32, ordinal: c_int) {
        create_and_push(&out, ordinal)
    }

    fn cuCtxCreate_v4(out: Out<Handle>, _parameters: *const c_void, _flags: u32, ordinal: c_int) {
        create_and_push(&out, ordinal)
    }

    fn cuCtxDestroy_v2(context: Handle) {
        with_process(|process| {
            require(context != 0)?;
            // A primary context can only be released or reset.
            if process.ordinal_of(context)? + 1 == context {
                return Err(INVALID_CONTEXT);
            }
            if CURRENT.get() == context {
                pop();
            }
            process.destroy_context(context)
        })
    }

    fn cuCtxSetCurrent(context: Handle) {
        if context == 0 {
            pop();
        } else {
            CURRENT.set(context);
        }
        Ok(())
    }

    fn cuCtxGetCurrent(out: Out<Handle>) {
        with_process(|_| put(&out, CURRENT.get()))
    }

    fn cuCtxPushCurrent_v2(context: Handle) {
        with_process(|process| {
            require(context != 0)?;
            process.ordinal_of(context).map(|_| push(context))
        })
    }

    fn cuCtxPopCurrent_v2(out: Out<Handle>) {
        with_process(|_| match pop() {
            0 => Err(INVALID_CONTEXT),
            context => {
                // The caller need not ask which it was.
                out.set(context);
                Ok(())
            }
        })
    }

    fn cuCtxGetDevice(out: Out<c_int>) {
        with_process(|process| put(&out, process.current()?.1 as c_int))
    }

    fn cuCtxGetDevice_v2(out: Out<c_int>, context: Handle) {
        with_process(|process| put(&out, process.ordinal_of_given(context)? as c_int))
    }

    fn cuCtxSynchronize() {
        with_process(|process| process.release_spare_memory(process.current()?.1))
    }

    fn cuCtxSynchronize_v2(context: Handle) {
        with_process(|process| process.release_spare_memory(process.ordinal_of_given(context)?))
    }

    // Not CUDA's: memory that no allocation call asks for, as with modules and graphs. It goes with its context.
    fn standinAllocateUnseen(bytes: u64) {
        with_process(|process| {
            let (context, ordinal) = process.current()?;
            process.take(ordinal, bytes)?;
            process.contexts.entry(context).and_modify(|context| context.bytes += bytes);
            Ok(())
        })
    }
}
