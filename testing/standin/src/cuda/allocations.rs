//! A process's address space, and the plain calls that allocate in it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::errors::{INVALID_VALUE, OUT_OF_MEMORY, UNKNOWN};
use super::{Handle, Process, create, put, require, with_process};
use crate::memory::HostMemory;
use crate::node::Node;
use crate::{Code, Out, export, limits, usage};

/// Device addresses are made up, and lie below the host's mappings.
const DEVICE_ADDRESSES: Range<u64> = 1 << 40..1 << 46;
const UNCOUNTED_ADDRESSES: Range<u64> = 1 << 46..5 << 44;
pub const ALIGNMENT: u64 = 512;

/// The node's `free_allocations`, as it was at `cuInit`, since to read it again would be file I/O.
pub static ARE_UNCOUNTED: AtomicBool = AtomicBool::new(false);

pub struct Allocation {
    pub size: u64,
    pub kind: Kind,
    /// Where this is present, the allocation's address is the host's.
    pub host: Option<HostMemory>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device {
        context: Handle,
    },
    Managed {
        context: Handle,
    },
    Pinned {
        context: Handle,
    },
    Pooled {
        pool: Handle,
    },
    /// It was asked for during a capture, so it has only an address.
    Captured,
    /// Addresses for `cuMemMap`.
    Reserved,
}

impl Kind {
    pub fn context(self) -> Option<Handle> {
        match self {
            Self::Device { context } | Self::Managed { context } | Self::Pinned { context } => Some(context),
            Self::Pooled { .. } | Self::Captured | Self::Reserved => None,
        }
    }
}

impl Process {
    /// The addresses after the last allocation. So a freed address soon comes again, as with the real driver.
    pub(super) fn find_addresses(&self, size: u64, alignment: u64) -> Result<u64, Code> {
        let last = self.allocations.range(DEVICE_ADDRESSES).next_back();
        let end = last.map_or(DEVICE_ADDRESSES.start, |(start, allocation)| start + allocation.size);
        let fits = |start: &u64| start.saturating_add(size) <= DEVICE_ADDRESSES.end;
        end.checked_next_multiple_of(alignment).filter(fits).ok_or(OUT_OF_MEMORY)
    }

    /// The allocation that holds all these addresses.
    pub(super) fn allocation_at(&self, address: u64, length: u64) -> Result<&Allocation, Code> {
        let (start, allocation) = self.allocations.range(..=address).next_back().ok_or(INVALID_VALUE)?;
        require((address - start).saturating_add(length) <= allocation.size)?;
        Ok(allocation)
    }

    fn allocate_on_device(&mut self, size: u64) -> Result<u64, Code> {
        let (context, ordinal) = self.current()?;
        require(size > 0)?;
        let address = self.find_addresses(size, ALIGNMENT)?;
        self.take(ordinal, size)?;
        self.allocations.insert(address, Allocation { size, kind: Kind::Device { context }, host: None });
        Ok(address)
    }

    pub(super) fn allocate_on_host(&mut self, size: u64, kind: Kind) -> Result<u64, Code> {
        require(size > 0)?;
        let host = HostMemory::map(size as usize).ok_or(OUT_OF_MEMORY)?;
        let address = host.address;
        self.allocations.insert(address, Allocation { size, kind, host: Some(host) });
        Ok(address)
    }

    /// Frees an allocation, if it is of a kind that the call may free. A null pointer is no error.
    pub(super) fn free(&mut self, address: u64, may_free: impl Fn(Kind) -> bool) -> Result<(), Code> {
        if address == 0 {
            return Ok(());
        }
        let &Allocation { size, kind, .. } = self.allocations.get(&address).ok_or(INVALID_VALUE)?;
        require(may_free(kind))?;
        self.allocations.remove(&address);
        match kind {
            Kind::Device { context } => self.give_back(self.ordinal_of(context)?, size),
            Kind::Pooled { pool } => self.return_to_pool(pool, size),
            _ => Ok(()),
        }
    }

    pub(super) fn free_allocations_of(&mut self, context: Handle) -> Result<(), Code> {
        let own =
            self.allocations.iter().filter(|(_, allocation)| allocation.kind.context() == Some(context));
        let addresses: Vec<_> = own.map(|(address, _)| *address).collect();
        addresses.into_iter().try_for_each(|address| self.free(address, |_| true))
    }
}

/// Whether `cuMemFree_v2` and `cuMemFreeAsync` take it.
pub fn is_device_pointer(kind: Kind) -> bool {
    !matches!(kind, Kind::Pinned { .. } | Kind::Reserved)
}

/// Takes no lock, so that threads contend only in the proxy that is being measured.
fn uncounted_address() -> u64 {
    static USED: AtomicU64 = AtomicU64::new(0);
    let Range { start, end } = UNCOUNTED_ADDRESSES;
    start + USED.fetch_add(ALIGNMENT, Ordering::Relaxed) % (end - start)
}

fn allocate_pinned(out: &Out<usize>, bytes: usize) -> Result<(), Code> {
    create(out, |process| {
        let (context, _) = process.current()?;
        Ok(process.allocate_on_host(bytes as u64, Kind::Pinned { context })? as usize)
    })
}

export! {
    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        with_process(|process| {
            let node = Node::load().ok_or(UNKNOWN)?;
            let device = process.device(&node, process.current()?.1)?;
            let ((size, _), room) = device.size().zip(usage::free(&device, &usage::on(&device))).ok_or(UNKNOWN)?;
            let (limit, left) = limits::shown(&device).unwrap_or((size, room));
            // Either pointer may be null.
            free.set(room.min(left) as usize);
            total.set(size.min(limit) as usize);
            Ok(())
        })
    }

    fn cuMemAlloc_v2(out: Out<u64>, bytes: usize) {
        if ARE_UNCOUNTED.load(Ordering::Relaxed) {
            require(bytes > 0)?;
            return put(&out, uncounted_address());
        }
        create(&out, |process| process.allocate_on_device(bytes as u64))
    }

    fn cuMemAllocPitch_v2(out: Out<u64>, pitch: Out<usize>, width: usize, height: usize, element_bytes: u32) {
        create(&out, |process| {
            require(!pitch.is_null() && [4, 8, 16].contains(&element_bytes))?;
            let row = width.checked_next_multiple_of(ALIGNMENT as usize).ok_or(OUT_OF_MEMORY)?;
            let address = process.allocate_on_device(row.saturating_mul(height) as u64)?;
            put(&pitch, row)?;
            Ok(address)
        })
    }

    // No kernel ever touches managed memory, so it stays on the host.
    fn cuMemAllocManaged(out: Out<u64>, bytes: usize, flags: u32) {
        const ATTACH_GLOBAL: u32 = 1;
        const ATTACH_HOST: u32 = 2;
        create(&out, |process| {
            let (context, _) = process.current()?;
            require(flags == ATTACH_GLOBAL || flags == ATTACH_HOST)?;
            process.allocate_on_host(bytes as u64, Kind::Managed { context })
        })
    }

    fn cuMemFree_v2(address: u64) {
        if ARE_UNCOUNTED.load(Ordering::Relaxed) && UNCOUNTED_ADDRESSES.contains(&address) {
            return Ok(());
        }
        with_process(|process| process.free(address, is_device_pointer))
    }

    fn cuMemAllocHost_v2(out: Out<usize>, bytes: usize) {
        allocate_pinned(&out, bytes)
    }

    fn cuMemHostAlloc(out: Out<usize>, bytes: usize, flags: u32) {
        const KNOWN_FLAGS: u32 = 0b111;
        require(flags & !KNOWN_FLAGS == 0)?;
        allocate_pinned(&out, bytes)
    }

    fn cuMemFreeHost(address: usize) {
        with_process(|process| process.free(address as u64, |kind| matches!(kind, Kind::Pinned { .. })))
    }
}
