//! Streams. Everything on one is done at once, so its only state is whether it is capturing.

use std::cell::Cell;
use std::ffi::c_int;

use super::errors::{ILLEGAL_STATE, INVALID_HANDLE, STREAM_CAPTURE_UNSUPPORTED};
use super::{Handle, Process, create, put, require, with_process};
use crate::{Code, Out, export};

const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;

#[derive(Clone, Copy)]
pub struct Stream {
    pub context: Handle,
    pub is_capturing: bool,
}

thread_local! {
    static OWN_STREAM_IS_CAPTURING: Cell<bool> = const { Cell::new(false) };
}

/// What a handle means in a `_ptsz` call, where null is the thread's own stream and not the legacy one.
pub fn per_thread(stream: Handle) -> Handle {
    if stream == 0 { PER_THREAD } else { stream }
}

impl Process {
    pub(super) fn stream(&self, handle: Handle) -> Result<Stream, Code> {
        match handle {
            0 | LEGACY => Ok(Stream { context: self.current()?.0, is_capturing: false }),
            PER_THREAD => {
                Ok(Stream { context: self.current()?.0, is_capturing: OWN_STREAM_IS_CAPTURING.get() })
            }
            _ => self.streams.get(&handle).copied().ok_or(INVALID_HANDLE),
        }
    }

    fn set_capturing(&mut self, handle: Handle, is_capturing: bool) -> Result<(), Code> {
        if self.stream(handle)?.is_capturing == is_capturing {
            return Err(ILLEGAL_STATE);
        }
        match self.streams.get_mut(&handle) {
            Some(stream) => stream.is_capturing = is_capturing,
            None if handle == PER_THREAD => OWN_STREAM_IS_CAPTURING.set(is_capturing),
            None => return Err(STREAM_CAPTURE_UNSUPPORTED),
        }
        Ok(())
    }
}

fn synchronize(handle: Handle) -> Result<(), Code> {
    with_process(|process| match process.stream(handle)? {
        Stream { is_capturing: true, .. } => Err(STREAM_CAPTURE_UNSUPPORTED),
        Stream { context, .. } => process.release_spare_memory(process.ordinal_of(context)?),
    })
}

fn get_context(handle: Handle, out: &Out<Handle>) -> Result<(), Code> {
    with_process(|process| put(out, process.stream(handle)?.context))
}

fn get_device(handle: Handle, out: &Out<c_int>) -> Result<(), Code> {
    with_process(|process| put(out, process.ordinal_of(process.stream(handle)?.context)? as c_int))
}

fn get_capture_status(handle: Handle, out: &Out<u32>) -> Result<(), Code> {
    with_process(|process| put(out, process.stream(handle)?.is_capturing.into()))
}

fn begin_capture(handle: Handle, mode: u32) -> Result<(), Code> {
    const RELAXED: u32 = 2;
    require(mode <= RELAXED)?;
    with_process(|process| process.set_capturing(handle, true))
}

/// The graph is only a handle, since nothing can launch it.
fn end_capture(handle: Handle, graph: &Out<Handle>) -> Result<(), Code> {
    with_process(|process| {
        process.set_capturing(handle, false)?;
        graph.set(process.new_handle());
        Ok(())
    })
}

export! {
    fn cuStreamCreate(out: Out<Handle>, flags: u32) {
        const NON_BLOCKING: u32 = 1;
        create(&out, |process| {
            let (context, _) = process.current()?;
            require(flags <= NON_BLOCKING)?;
            let handle = process.new_handle();
            process.streams.insert(handle, Stream { context, is_capturing: false });
            Ok(handle)
        })
    }

    fn cuStreamDestroy_v2(stream: Handle) {
        with_process(|process| process.streams.remove(&stream).map(drop).ok_or(INVALID_HANDLE))
    }

    fn cuStreamSynchronize(stream: Handle) {
        synchronize(stream)
    }

    fn cuStreamSynchronize_ptsz(stream: Handle) {
        synchronize(per_thread(stream))
    }

    fn cuStreamGetCtx(stream: Handle, out: Out<Handle>) {
        get_context(stream, &out)
    }

    fn cuStreamGetCtx_v2(stream: Handle, out: Out<Handle>, green_context: Out<Handle>) {
        green_context.set(0);
        get_context(stream, &out)
    }

    fn cuStreamGetDevice(stream: Handle, out: Out<c_int>) {
        get_device(stream, &out)
    }

    fn cuStreamGetDevice_ptsz(stream: Handle, out: Out<c_int>) {
        get_device(per_thread(stream), &out)
    }

    fn cuStreamIsCapturing(stream: Handle, out: Out<u32>) {
        get_capture_status(stream, &out)
    }

    fn cuStreamIsCapturing_ptsz(stream: Handle, out: Out<u32>) {
        get_capture_status(per_thread(stream), &out)
    }

    fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) {
        begin_capture(stream, mode)
    }

    fn cuStreamBeginCapture_v2_ptsz(stream: Handle, mode: u32) {
        begin_capture(per_thread(stream), mode)
    }

    fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        end_capture(stream, &graph)
    }

    fn cuStreamEndCapture_ptsz(stream: Handle, graph: Out<Handle>) {
        end_capture(per_thread(stream), &graph)
    }

    fn cuGraphDestroy(graph: Handle) {
        with_process(|_| require(graph != 0))
    }
}
