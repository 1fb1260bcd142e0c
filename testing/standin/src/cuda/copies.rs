//! Copies between the host and one allocation or mapping.

use super::allocations::Kind;
use super::errors::INVALID_VALUE;
use super::{Process, require, with_process};
use crate::memory::Memory;
use crate::{Code, Out, export};

enum Place<'a> {
    Host(*mut u8),
    /// A memory, and the position in it.
    Device(&'a mut Memory, u64),
}

fn place_of(process: &mut Process, address: u64, length: usize) -> Result<Place<'_>, Code> {
    let allocation = process.allocation_at(address, length as u64)?;
    if allocation.host.is_some() {
        return Ok(Place::Host(std::ptr::with_exposed_provenance_mut(address as usize)));
    }
    let ordinal = match allocation.kind {
        Kind::Device { context } => process.ordinal_of(context).ok(),
        Kind::Pooled { pool } => process.pools.get(&pool).and_then(|pool| pool.ordinal),
        Kind::Reserved => {
            let (memory, position) = process.mapped_memory(address, length as u64)?;
            return Ok(Place::Device(memory, position));
        }
        _ => None,
    };
    let presence = ordinal.and_then(|ordinal| process.presences.get_mut(&ordinal)).ok_or(INVALID_VALUE)?;
    Ok(Place::Device(&mut presence.memory, address))
}

export! {
    fn cuMemcpyHtoD_v2(address: u64, source: Out<u8>, length: usize) {
        require(!source.is_null())?;
        with_process(|process| {
            match place_of(process, address, length)? {
                // SAFETY: the caller gives that many bytes, and the allocation has room for them.
                Place::Host(target) => unsafe { target.copy_from(source.0, length) },
                // SAFETY: the caller gives that many bytes.
                Place::Device(memory, at) => memory.write(at, unsafe { std::slice::from_raw_parts(source.0, length) }),
            }
            Ok(())
        })
    }

    fn cuMemcpyDtoH_v2(target: Out<u8>, address: u64, length: usize) {
        require(!target.is_null())?;
        with_process(|process| {
            match place_of(process, address, length)? {
                // SAFETY: the allocation has that many bytes, and the caller gives room for them.
                Place::Host(source) => unsafe { source.copy_to(target.0, length) },
                // SAFETY: the caller gives room for that many bytes.
                Place::Device(memory, at) => memory.read(at, unsafe { std::slice::from_raw_parts_mut(target.0, length) }),
            }
            Ok(())
        })
    }
}
