//! Events, which some libraries make for every allocation. They have always happened, since no work is ever pending.

use super::errors::INVALID_HANDLE;
use super::{Handle, create, require, with_process};
use crate::{Code, Out, export};

fn check(event: Handle, stream: Handle) -> Result<(), Code> {
    with_process(|process| {
        process.stream(stream)?;
        process.events.contains(&event).then_some(()).ok_or(INVALID_HANDLE)
    })
}

export! {
    fn cuEventCreate(out: Out<Handle>, flags: u32) {
        const KNOWN_FLAGS: u32 = 0b111;
        create(&out, |process| {
            process.current()?;
            require(flags & !KNOWN_FLAGS == 0)?;
            let handle = process.new_handle();
            process.events.insert(handle);
            Ok(handle)
        })
    }

    fn cuEventDestroy_v2(event: Handle) {
        with_process(|process| process.events.remove(&event).then_some(()).ok_or(INVALID_HANDLE))
    }

    fn cuEventRecord(event: Handle, stream: Handle) {
        check(event, stream)
    }

    fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) {
        check(event, stream)
    }
}
