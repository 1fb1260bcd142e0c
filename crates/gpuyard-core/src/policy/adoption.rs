//! What a process that runs already would book as a job.

use crate::inventory::{Device, GpuProcess, Inventory};
use crate::ledger::{Account, Booking, Holder, Owner};
use crate::rejection::{ErrorCode, Rejection};
use crate::request::{Needs, Portion, Request};
use crate::selector::{self, Selector};
use crate::text::list;
use crate::units::Bytes;
use crate::visibility::Viewpoint;

/// Those of a GPU's processes that are `root` or its descendants.
fn family_on(device: &Device, root: u32) -> impl Iterator<Item = &GpuProcess> {
    let descends = move |process: &&GpuProcess| {
        process.local.as_ref().is_some_and(|local| local.lineage.contains(&root))
    };
    device.processes.iter().flatten().filter(descends)
}

/// Makes `request` name the GPUs that the process is on, beside any that it pins. Returns their accounts.
pub fn pin_to_its_gpus<'a>(
    request: &mut Request,
    pid: u32,
    inventory: &Inventory,
    accounts: impl Iterator<Item = &'a Account>,
) -> Result<Vec<&'a Account>, Rejection> {
    let pinned = selector::selected(&request.pin, inventory);
    let is_its = |account: &&Account| {
        pinned.contains(&account.key) || family_on(&account.device, pid).next().is_some()
    };
    let accounts: Vec<_> = accounts.filter(|account| account.device.takes_jobs()).filter(is_its).collect();
    if accounts.is_empty() && request.pin.is_empty() {
        let message =
            format!("process {pid} isn't seen on any GPU; if it is yet to use one, say which with --pin");
        return Err(Rejection::new(ErrorCode::Invalid, message));
    }
    if let Some(account) = accounts.iter().find(|account| account.withheld) {
        let gpu = account.device.label();
        let message = format!("GPU {gpu} is kept out of the pool (gpus.exclude), so nothing is booked there");
        return Err(Rejection::new(ErrorCode::Unsatisfiable, message));
    }
    for account in accounts.iter().filter(|account| !pinned.contains(&account.key)) {
        request.pin.push(Selector::Index(account.device.index));
    }
    request.gpus = Some(accounts.len().max(1) as u32);
    request.viewpoint = Viewpoint::default();
    Ok(accounts)
}

/// What the process uses of the GPU is room that it has already.
pub fn book(account: &Account, pid: u32, needs: &Needs) -> Result<Booking, Rejection> {
    let device = &account.device;
    let gpu = device.label();
    let own: Vec<_> = family_on(device, pid).collect();
    let used: Bytes = own.iter().filter_map(|process| process.memory).sum();
    let is_own = |holder: &Holder| matches!(holder.owner, Owner::Process { pid, .. } if own.iter().any(|own| own.pid == pid));
    let others: Vec<_> = account.holders.iter().filter(|holder| !is_own(holder)).collect();
    let has_whole = others.iter().any(|holder| holder.whole);
    let room = if has_whole { Bytes::ZERO } else { account.available().unwrap_or_default() + used };
    let booking = |bytes, whole| Booking {
        device: account.key.clone(),
        bytes,
        whole,
        baseline: account.outside - used,
    };
    let problem = match needs.portion(device, &account.key) {
        Some(Portion::Share(mem)) if mem < used => {
            format!("it uses {used} of GPU {gpu} already; give a larger --mem")
        }
        Some(Portion::Share(mem)) if mem <= room => return Ok(booking(mem, false)),
        Some(Portion::Whole) if others.iter().all(|holder| holder.booked.is_none()) => {
            return Ok(booking(device.memory.map(|memory| memory.capacity()).unwrap_or_default(), true));
        }
        _ if others.is_empty() => format!("GPU {gpu} has no room for that"),
        _ if has_whole => format!("GPU {gpu} has no room for that, beside {}", list(&others, 3)),
        _ => format!("GPU {gpu} has {room} for it beside {}; give a --mem up to that", list(&others, 3)),
    };
    Err(Rejection::new(ErrorCode::Unavailable, problem))
}
