//! How much a job books after it has turned out to need more. The gate has the last word.

use super::admission::Gate;
use crate::rejection::Rejection;
use crate::request::Needs;
use crate::units::Bytes;

/// For a retry after running out of GPU memory. `None` if the job has all that a GPU has or its quota allows, or
/// wasn't sharing one.
pub fn after_running_out(gate: &Gate, needs: &Needs, peak: Option<Bytes>) -> Option<Needs> {
    let wanted = needs.larger_share(peak, gate.host, gate.inventory?, &gate.withheld)?;
    let larger =
        gate.scheduler.largest_share(&gate.quotas, needs.gpus).map_or(wanted, |most| most.min(wanted));
    if Some(larger) <= needs.mem {
        return None;
    }
    gate.resize(needs, larger).ok()
}

/// For a job that has outgrown its booking: a tenth more than it uses, or else just that.
pub fn after_outgrowing(gate: &Gate, needs: &Needs, used: Bytes) -> Result<Needs, Rejection> {
    gate.resize(needs, used + Bytes(used.0 / 10)).or_else(|_| gate.resize(needs, used))
}
