//! Arrays, which take the size of their elements with no padding, and hold no bytes.

use super::errors::{INVALID_HANDLE, INVALID_VALUE, OUT_OF_MEMORY};
use super::{Handle, Process, create, require, with_process};
use crate::{Code, Out, export};

const LAYERED: u32 = 0x01;
const CUBEMAP: u32 = 0x04;
const SPARSE: u32 = 0x40;
const DEFERRED_MAPPING: u32 = 0x80;

pub struct Array {
    context: Handle,
    bytes: u64,
    is_mipmapped: bool,
}

/// A `CUDA_ARRAY_DESCRIPTOR`.
#[repr(C)]
pub struct FlatShape {
    width: usize,
    height: usize,
    format: u32,
    channels: u32,
}

/// A `CUDA_ARRAY3D_DESCRIPTOR`.
#[repr(C)]
pub struct Shape {
    width: usize,
    height: usize,
    depth: usize,
    format: u32,
    channels: u32,
    flags: u32,
}

impl Shape {
    /// Only the formats of plain and normalised numbers are known, and not the compressed and video ones.
    fn element_bytes(&self) -> Result<u64, Code> {
        require([1, 2, 4].contains(&self.channels))?;
        let channel_bytes = match self.format {
            0x01 | 0x08 | 0xc0..=0xc2 | 0xc6..=0xc8 => 1,
            0x02 | 0x09 | 0x10 | 0xc3..=0xc5 | 0xc9..=0xcb => 2,
            0x03 | 0x0a | 0x20 => 4,
            _ => return Err(INVALID_VALUE),
        };
        Ok(channel_bytes * u64::from(self.channels))
    }

    /// Each level halves every side, until all of them are 1. Layers and a cube's faces are not a side.
    fn bytes(&self, levels: u32) -> Result<u64, Code> {
        let element_bytes = self.element_bytes()?;
        let has_layers = self.flags & (LAYERED | CUBEMAP) != 0;
        require(
            self.width > 0 && if has_layers { self.depth > 0 } else { self.height > 0 || self.depth == 0 },
        )?;
        if self.flags & (SPARSE | DEFERRED_MAPPING) != 0 {
            return Ok(0);
        }
        let (depth, layers) = if has_layers { (1, self.depth) } else { (self.depth, 1) };
        let levels = levels.clamp(1, self.width.max(self.height).max(depth).ilog2() + 1);
        let level_bytes = |level: u32| {
            let mut factors = [self.width >> level, self.height >> level, depth >> level, layers].into_iter();
            factors.try_fold(element_bytes, |bytes, factor| bytes.checked_mul(factor.max(1) as u64))
        };
        (0..levels).try_fold(0, |sum, level| level_bytes(level)?.checked_add(sum)).ok_or(OUT_OF_MEMORY)
    }
}

impl Process {
    fn destroy_array(&mut self, handle: Handle, is_mipmapped: bool) -> Result<(), Code> {
        let array = self.arrays.get(&handle).filter(|array| array.is_mipmapped == is_mipmapped);
        let &Array { context, bytes, .. } = array.ok_or(INVALID_HANDLE)?;
        self.arrays.remove(&handle);
        self.give_back(self.ordinal_of(context)?, bytes)
    }

    pub(super) fn destroy_arrays_of(&mut self, context: Handle) -> Result<(), Code> {
        let own: Vec<_> = self.arrays.extract_if(.., |_, array| array.context == context).collect();
        own.into_iter().try_for_each(|(_, array)| self.give_back(self.ordinal_of(context)?, array.bytes))
    }
}

/// Only a mipmapped array has `levels`.
fn create_array(out: &Out<Handle>, shape: Option<Shape>, levels: Option<u32>) -> Result<(), Code> {
    create(out, |process| {
        let (context, ordinal) = process.current()?;
        let bytes = shape.ok_or(INVALID_VALUE)?.bytes(levels.unwrap_or(1))?;
        process.take(ordinal, bytes)?;
        let handle = process.new_handle();
        process.arrays.insert(handle, Array { context, bytes, is_mipmapped: levels.is_some() });
        Ok(handle)
    })
}

export! {
    fn cuArrayCreate_v2(out: Out<Handle>, shape: Out<FlatShape>) {
        let deepen = |FlatShape { width, height, format, channels }| Shape { width, height, depth: 0, format, channels, flags: 0 };
        create_array(&out, shape.get().map(deepen), None)
    }

    fn cuArray3DCreate_v2(out: Out<Handle>, shape: Out<Shape>) {
        create_array(&out, shape.get(), None)
    }

    fn cuMipmappedArrayCreate(out: Out<Handle>, shape: Out<Shape>, levels: u32) {
        create_array(&out, shape.get(), Some(levels))
    }

    fn cuArrayDestroy(handle: Handle) {
        with_process(|process| process.destroy_array(handle, false))
    }

    fn cuMipmappedArrayDestroy(handle: Handle) {
        with_process(|process| process.destroy_array(handle, true))
    }
}
