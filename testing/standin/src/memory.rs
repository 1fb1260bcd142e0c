//! The bytes in a device's memory. Only pages that have been written take space, so a test can allocate 70G.

use std::collections::BTreeMap;

const PAGE: u64 = 64 << 10;

#[derive(Default)]
pub struct Memory(BTreeMap<u64, Vec<u8>>);

/// The page, the offset in it, and the range of the caller's bytes, for each page that `length` bytes touch.
fn spans(address: u64, length: usize) -> impl Iterator<Item = (u64, usize, std::ops::Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let at = address + done as u64;
        let count = (length - done).min((PAGE - at % PAGE) as usize);
        done += count;
        (count > 0).then(|| (at / PAGE, (at % PAGE) as usize, done - count..done))
    })
}

impl Memory {
    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        for (page, offset, range) in spans(address, bytes.len()) {
            let page = self.0.entry(page).or_insert_with(|| vec![0; PAGE as usize]);
            page[offset..offset + range.len()].copy_from_slice(&bytes[range]);
        }
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) {
        for (page, offset, range) in spans(address, bytes.len()) {
            match self.0.get(&page) {
                Some(page) => bytes[range.clone()].copy_from_slice(&page[offset..offset + range.len()]),
                None => bytes[range].fill(0),
            }
        }
    }

    pub fn corrupt(&mut self) {
        for page in self.0.values_mut().take(1) {
            page[0] ^= 1;
        }
    }
}

/// Host memory that the caller can really use. It too takes space only where it is written.
pub struct HostMemory {
    pub address: u64,
    length: usize,
}

impl HostMemory {
    pub fn map(length: usize) -> Option<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping, at an address that the kernel chooses, overlaps nothing.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), length, access, flags, -1, 0) };
        (start != libc::MAP_FAILED).then(|| Self { address: start.expose_provenance() as u64, length })
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` made, and the caller has freed it.
        unsafe { libc::munmap(std::ptr::with_exposed_provenance_mut(self.address as usize), self.length) };
    }
}
