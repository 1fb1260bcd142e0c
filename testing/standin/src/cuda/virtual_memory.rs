//! Physical memory that is made apart from its addresses, and lasts while it has a handle or a mapping.

use super::allocations::{Allocation, Kind};
use super::errors::{INVALID_CONTEXT, INVALID_VALUE, NOT_SUPPORTED};
use super::{Handle, Location, PINNED, Process, create, put, require, with_process};
use crate::memory::Memory;
use crate::{Code, Out, export};

const GRANULARITY: u64 = 2 << 20;

pub struct Physical {
    /// `None` for the host's memory.
    ordinal: Option<usize>,
    size: u64,
    /// How many releases are still to come.
    handles: u32,
    mappings: u32,
    memory: Memory,
}

pub struct Mapping {
    physical: Handle,
    size: u64,
    is_accessible: bool,
}

/// The start of a `CUmemAllocationProp`.
#[repr(C)]
pub struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
}

/// A `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    location: Location,
    flags: u32,
}

fn is_granular(size: u64) -> bool {
    size > 0 && size.is_multiple_of(GRANULARITY)
}

impl Process {
    fn ordinal_in(&self, properties: &Out<Properties>) -> Result<Option<usize>, Code> {
        let properties = properties.get().ok_or(INVALID_VALUE)?;
        require(properties.kind == PINNED)?;
        properties.location.ordinal(self)
    }

    fn unreleased(&mut self, handle: Handle) -> Result<&mut Physical, Code> {
        self.physical.get_mut(&handle).filter(|physical| physical.handles > 0).ok_or(INVALID_VALUE)
    }

    /// Drops a handle or a mapping, and frees the memory if that was the last of both.
    fn let_go(&mut self, handle: Handle, edit: impl FnOnce(&mut Physical)) -> Result<(), Code> {
        let physical = self.physical.get_mut(&handle).ok_or(INVALID_VALUE)?;
        edit(physical);
        let &mut Physical { ordinal, size, handles: 0, mappings: 0, .. } = physical else { return Ok(()) };
        self.physical.remove(&handle);
        ordinal.map_or(Ok(()), |ordinal| self.give_back(ordinal, size))
    }

    /// The mapping that holds an address, and how far into it that is.
    fn mapping_at(&self, address: u64) -> Result<(&Mapping, u64), Code> {
        let (start, mapping) = self.mappings.range(..=address).next_back().ok_or(INVALID_VALUE)?;
        require(address - start < mapping.size)?;
        Ok((mapping, address - start))
    }

    fn is_unmapped(&self, address: u64, size: u64) -> bool {
        let last = self.mappings.range(..address.saturating_add(size)).next_back();
        last.is_none_or(|(start, mapping)| start + mapping.size <= address)
    }

    /// Where each mapping in a range starts. Whole mappings must fill the range.
    fn mappings_in(&self, address: u64, size: u64) -> Result<Vec<u64>, Code> {
        let (mut starts, mut covered) = (Vec::new(), 0);
        while covered < size {
            starts.push(address + covered);
            covered += self.mappings.get(&(address + covered)).ok_or(INVALID_VALUE)?.size;
        }
        require(size > 0 && covered == size)?;
        Ok(starts)
    }

    /// The memory behind these addresses, and their position in it.
    pub(super) fn mapped_memory(&mut self, address: u64, length: u64) -> Result<(&mut Memory, u64), Code> {
        let (&Mapping { physical, size, is_accessible }, position) = self.mapping_at(address)?;
        require(is_accessible && length <= size - position)?;
        Ok((&mut self.physical.get_mut(&physical).ok_or(INVALID_VALUE)?.memory, position))
    }
}

export! {
    fn cuMemGetAllocationGranularity(out: Out<usize>, properties: Out<Properties>, option: u32) {
        const RECOMMENDED: u32 = 1;
        with_process(|process| {
            process.ordinal_in(&properties)?;
            require(option <= RECOMMENDED)?;
            put(&out, GRANULARITY as usize)
        })
    }

    fn cuMemCreate(out: Out<u64>, size: usize, properties: Out<Properties>, flags: u64) {
        create(&out, |process| {
            let (ordinal, size) = (process.ordinal_in(&properties)?, size as u64);
            require(is_granular(size) && flags == 0)?;
            if let Some(ordinal) = ordinal {
                process.has_context_on(ordinal).then_some(()).ok_or(INVALID_CONTEXT)?;
                process.take(ordinal, size)?;
            }
            let handle = process.new_handle();
            process.physical.insert(handle, Physical { ordinal, size, handles: 1, mappings: 0, memory: Memory::default() });
            Ok(handle as u64)
        })
    }

    fn cuMemRelease(handle: u64) {
        with_process(|process| {
            process.unreleased(handle as Handle)?;
            process.let_go(handle as Handle, |physical| physical.handles -= 1)
        })
    }

    fn cuMemRetainAllocationHandle(out: Out<u64>, address: usize) {
        create(&out, |process| {
            let handle = process.mapping_at(address as u64)?.0.physical;
            process.physical.get_mut(&handle).ok_or(INVALID_VALUE)?.handles += 1;
            Ok(handle as u64)
        })
    }

    fn cuMemAddressReserve(out: Out<u64>, size: usize, alignment: usize, _hint: u64, flags: u64) {
        create(&out, |process| {
            let (size, alignment) = (size as u64, alignment as u64);
            require(is_granular(size) && (alignment == 0 || alignment.is_power_of_two()) && flags == 0)?;
            let address = process.find_addresses(size, alignment.max(GRANULARITY))?;
            process.allocations.insert(address, Allocation { size, kind: Kind::Reserved, host: None });
            Ok(address)
        })
    }

    fn cuMemAddressFree(address: u64, size: usize) {
        with_process(|process| {
            let is_whole = process.allocations.get(&address).is_some_and(|reserved| reserved.size == size as u64);
            require(is_whole && process.is_unmapped(address, size as u64))?;
            process.free(address, |kind| kind == Kind::Reserved)
        })
    }

    fn cuMemMap(address: u64, size: usize, offset: usize, handle: u64, flags: u64) {
        let (size, handle) = (size as u64, handle as Handle);
        with_process(|process| {
            (offset == 0).then_some(()).ok_or(NOT_SUPPORTED)?;
            require(is_granular(address) && is_granular(size) && flags == 0)?;
            require(process.allocation_at(address, size)?.kind == Kind::Reserved && process.is_unmapped(address, size))?;
            let physical = process.unreleased(handle)?;
            require(size <= physical.size)?;
            physical.mappings += 1;
            process.mappings.insert(address, Mapping { physical: handle, size, is_accessible: false });
            Ok(())
        })
    }

    fn cuMemUnmap(address: u64, size: usize) {
        with_process(|process| {
            for start in process.mappings_in(address, size as u64)? {
                let mapping = process.mappings.remove(&start).ok_or(INVALID_VALUE)?;
                process.let_go(mapping.physical, |physical| physical.mappings -= 1)?;
            }
            Ok(())
        })
    }

    // Access is all or nothing, whoever it is for.
    fn cuMemSetAccess(address: u64, size: usize, accesses: Out<Access>, count: usize) {
        const NONE: u32 = 0;
        const READ: u32 = 1;
        const READ_WRITE: u32 = 3;
        with_process(|process| {
            require(count > 0)?;
            let mut is_accessible = false;
            for position in 0..count {
                let access = accesses.get_at(position).ok_or(INVALID_VALUE)?;
                access.location.ordinal(process)?;
                require([NONE, READ, READ_WRITE].contains(&access.flags))?;
                is_accessible |= access.flags != NONE;
            }
            for start in process.mappings_in(address, size as u64)? {
                process.mappings.entry(start).and_modify(|mapping| mapping.is_accessible = is_accessible);
            }
            Ok(())
        })
    }
}
