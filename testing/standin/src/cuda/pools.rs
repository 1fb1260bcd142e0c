//! Memory pools, and the stream-ordered calls that allocate from them. A pool never fragments.

use std::ffi::{c_int, c_void};

use super::allocations::{ALIGNMENT, Allocation, Kind, is_device_pointer};
use super::errors::{INVALID_DEVICE, INVALID_VALUE, OUT_OF_MEMORY};
use super::streams::per_thread;
use super::{Handle, Location, PINNED, Process, create, put, require, with_process};
use crate::{Code, Out, export};

const CHUNK: u64 = 32 << 20;

const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_MEM_CURRENT: u32 = 5;
const USED_MEM_CURRENT: u32 = 7;

#[derive(Default)]
pub struct Pool {
    /// `None` for a pool of the host's memory.
    pub ordinal: Option<usize>,
    reserved: u64,
    used: u64,
    threshold: u64,
    max_size: Option<u64>,
    is_default: bool,
    /// `cuDeviceSetMemPool` has put it in place of its device's default pool.
    is_chosen: bool,
    /// Its handle is dead, but it stays until its last allocation is freed.
    is_destroyed: bool,
}

/// The start of a `CUmemPoolProps`.
#[repr(C)]
pub struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
    windows_security: *const c_void,
    max_size: usize,
}

impl Process {
    fn pool(&mut self, handle: Handle) -> Result<&mut Pool, Code> {
        self.pools.get_mut(&handle).filter(|pool| !pool.is_destroyed).ok_or(INVALID_VALUE)
    }

    fn add_pool(&mut self, pool: Pool) -> Handle {
        let handle = self.new_handle();
        self.pools.insert(handle, pool);
        handle
    }

    fn find_pool(&self, ordinal: usize, is_wanted: impl Fn(&Pool) -> bool) -> Option<Handle> {
        let found = self.pools.iter().find(|(_, pool)| pool.ordinal == Some(ordinal) && is_wanted(pool));
        found.map(|(handle, _)| *handle)
    }

    fn default_pool(&mut self, ordinal: usize) -> Result<Handle, Code> {
        self.visible.get(ordinal).ok_or(INVALID_DEVICE)?;
        let fresh = Pool { ordinal: Some(ordinal), is_default: true, ..Pool::default() };
        Ok(self.find_pool(ordinal, |pool| pool.is_default).unwrap_or_else(|| self.add_pool(fresh)))
    }

    fn current_pool(&mut self, ordinal: usize) -> Result<Handle, Code> {
        let chosen = self.find_pool(ordinal, |pool| pool.is_chosen && !pool.is_destroyed);
        chosen.map_or_else(|| self.default_pool(ordinal), Ok)
    }

    fn allocate_from_pool(&mut self, handle: Handle, size: u64) -> Result<u64, Code> {
        let &mut Pool { ordinal, reserved, used, max_size, .. } = self.pool(handle)?;
        let needed = used.saturating_add(size).checked_next_multiple_of(CHUNK).ok_or(OUT_OF_MEMORY)?;
        if max_size.is_some_and(|most| needed.div_ceil(CHUNK) > most.div_ceil(CHUNK)) {
            return Err(OUT_OF_MEMORY);
        }
        let kind = Kind::Pooled { pool: handle };
        let address = match ordinal {
            Some(ordinal) => {
                let address = self.find_addresses(size, ALIGNMENT)?;
                if needed > reserved {
                    self.take(ordinal, needed - reserved)?;
                }
                self.allocations.insert(address, Allocation { size, kind, host: None });
                address
            }
            None => self.allocate_on_host(size, kind)?,
        };
        let pool = self.pool(handle)?;
        pool.reserved = reserved.max(needed);
        pool.used += size;
        Ok(address)
    }

    pub(super) fn return_to_pool(&mut self, handle: Handle, size: u64) -> Result<(), Code> {
        let pool = self.pools.get_mut(&handle).ok_or(INVALID_VALUE)?;
        pool.used -= size;
        if pool.is_destroyed && pool.used == 0 { self.remove_pool(handle) } else { Ok(()) }
    }

    fn remove_pool(&mut self, handle: Handle) -> Result<(), Code> {
        self.trim_pool(handle, 0)?;
        self.pools.remove(&handle);
        Ok(())
    }

    /// Gives back the chunks that are needed neither for `keep` bytes nor for what is in use.
    fn trim_pool(&mut self, handle: Handle, keep: u64) -> Result<(), Code> {
        let pool = self.pools.get_mut(&handle).ok_or(INVALID_VALUE)?;
        let spare = pool.reserved - keep.clamp(pool.used, pool.reserved).next_multiple_of(CHUNK);
        pool.reserved -= spare;
        match pool.ordinal {
            Some(ordinal) if spare > 0 => self.give_back(ordinal, spare),
            _ => Ok(()),
        }
    }

    /// What synchronising does: the device's pools, and the host's, shrink to their thresholds.
    pub(super) fn release_spare_memory(&mut self, ordinal: usize) -> Result<(), Code> {
        let pools = self.pools.iter().filter(|(_, pool)| pool.ordinal.is_none_or(|own| own == ordinal));
        let targets: Vec<_> = pools.map(|(handle, pool)| (*handle, pool.threshold / CHUNK * CHUNK)).collect();
        targets.into_iter().try_for_each(|(handle, keep)| self.trim_pool(handle, keep))
    }
}

/// With no pool given, it uses the current pool of the stream's device.
fn allocate(out: &Out<u64>, bytes: usize, pool: Option<Handle>, stream: Handle) -> Result<(), Code> {
    create(out, |process| {
        let (stream, size) = (process.stream(stream)?, bytes as u64);
        let pool = match pool {
            Some(pool) => process.pool(pool).map(|_| pool)?,
            None => process.current_pool(process.ordinal_of(stream.context)?)?,
        };
        if size == 0 {
            Ok(0)
        } else if stream.is_capturing {
            let address = process.find_addresses(size, ALIGNMENT)?;
            process.allocations.insert(address, Allocation { size, kind: Kind::Captured, host: None });
            Ok(address)
        } else {
            process.allocate_from_pool(pool, size)
        }
    })
}

fn free(address: u64, stream: Handle) -> Result<(), Code> {
    with_process(|process| {
        // A graph can free only what a graph allocates.
        if process.stream(stream)?.is_capturing {
            process.free(address, |kind| kind == Kind::Captured)
        } else {
            process.free(address, is_device_pointer)
        }
    })
}

export! {
    fn cuDeviceGetDefaultMemPool(out: Out<Handle>, ordinal: c_int) {
        create(&out, |process| process.default_pool(ordinal as usize))
    }

    fn cuDeviceGetMemPool(out: Out<Handle>, ordinal: c_int) {
        create(&out, |process| process.current_pool(ordinal as usize))
    }

    fn cuDeviceSetMemPool(ordinal: c_int, chosen: Handle) {
        let ordinal = Some(ordinal as usize);
        with_process(|process| {
            require(process.pool(chosen)?.ordinal == ordinal)?;
            for (handle, pool) in process.pools.iter_mut().filter(|(_, pool)| pool.ordinal == ordinal) {
                pool.is_chosen = *handle == chosen;
            }
            Ok(())
        })
    }

    fn cuMemPoolCreate(out: Out<Handle>, properties: Out<Properties>) {
        create(&out, |process| {
            let properties = properties.get().ok_or(INVALID_VALUE)?;
            require(properties.kind == PINNED)?;
            let ordinal = properties.location.ordinal(process)?;
            let max_size = Some(properties.max_size as u64).filter(|size| *size > 0);
            Ok(process.add_pool(Pool { ordinal, max_size, ..Pool::default() }))
        })
    }

    fn cuMemPoolDestroy(handle: Handle) {
        with_process(|process| {
            let pool = process.pool(handle)?;
            require(!pool.is_default)?;
            pool.is_destroyed = true;
            if pool.used == 0 { process.remove_pool(handle) } else { Ok(()) }
        })
    }

    fn cuMemPoolTrimTo(handle: Handle, keep: usize) {
        with_process(|process| {
            process.pool(handle)?;
            process.trim_pool(handle, keep as u64)
        })
    }

    fn cuMemPoolGetAttribute(handle: Handle, attribute: u32, out: Out<u64>) {
        with_process(|process| {
            let pool = process.pool(handle)?;
            match attribute {
                RELEASE_THRESHOLD => put(&out, pool.threshold),
                RESERVED_MEM_CURRENT => put(&out, pool.reserved),
                USED_MEM_CURRENT => put(&out, pool.used),
                _ => Err(INVALID_VALUE),
            }
        })
    }

    fn cuMemPoolSetAttribute(handle: Handle, attribute: u32, value: Out<u64>) {
        with_process(|process| {
            require(attribute == RELEASE_THRESHOLD)?;
            process.pool(handle)?.threshold = value.get().ok_or(INVALID_VALUE)?;
            Ok(())
        })
    }

    fn cuMemAllocAsync(out: Out<u64>, bytes: usize, stream: Handle) {
        allocate(&out, bytes, None, stream)
    }

    fn cuMemAllocAsync_ptsz(out: Out<u64>, bytes: usize, stream: Handle) {
        allocate(&out, bytes, None, per_thread(stream))
    }

    fn cuMemAllocFromPoolAsync(out: Out<u64>, bytes: usize, pool: Handle, stream: Handle) {
        allocate(&out, bytes, Some(pool), stream)
    }

    fn cuMemAllocFromPoolAsync_ptsz(out: Out<u64>, bytes: usize, pool: Handle, stream: Handle) {
        allocate(&out, bytes, Some(pool), per_thread(stream))
    }

    fn cuMemFreeAsync(address: u64, stream: Handle) {
        free(address, stream)
    }

    fn cuMemFreeAsync_ptsz(address: u64, stream: Handle) {
        free(address, per_thread(stream))
    }
}
