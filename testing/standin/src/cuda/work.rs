//! Calls that are not CUDA's. The stand-in runs no kernels, so a job says what its kernels would do.

use std::time::Duration;

use super::errors::{INVALID_CONTEXT, UNKNOWN};
use super::with_process;
use crate::node::Node;
use crate::{export, usage};

export! {
    // Work that takes this long on a device with time to spare, and longer on one that is shared.
    fn standinWork(microseconds: u32) {
        let slowdown = with_process(|process| {
            let node = Node::load().ok_or(UNKNOWN)?;
            Ok(usage::slowdown(&usage::on(&process.device(&node, process.current()?.1)?)))
        })?;
        std::thread::sleep(Duration::from_micros(microseconds.into()).mul_f64(slowdown));
        Ok(())
    }

    // How busy the job would keep its device.
    fn standinSetUtilization(percent: u32) {
        with_process(|process| {
            let (_, ordinal) = process.current()?;
            let presence = process.presences.get_mut(&ordinal).ok_or(INVALID_CONTEXT)?;
            presence.utilization = percent;
            presence.publish().map_err(|_| UNKNOWN)
        })
    }
}
