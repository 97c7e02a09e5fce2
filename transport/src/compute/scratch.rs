//! Memory that a computation or a transfer borrows for a while, on the host or on a GPU.

use std::{collections::BTreeMap, io, sync::Arc};

use parking_lot::Mutex;

use crate::{
    After, Memory, Place, Source, Target,
    cuda::DeviceMemory,
    mapping::Mapping,
    pool::{Pool, Pooled},
};

/// What each GPU keeps between calls, since freeing its memory waits for all its work.
const MAX_IDLE_BYTES: u64 = 256 << 20;
const SMALLEST_BYTES: u64 = 2 << 20;

/// Its contents are arbitrary at first. Dropping it recycles the memory.
#[derive(Debug)]
pub struct Scratch {
    pub(super) storage: Storage,
    pub(super) len: u64,
}

#[derive(Debug)]
pub(super) enum Storage {
    Host(Pooled<Mapping>),
    Gpu(Pooled<DeviceMemory>),
}

#[derive(Debug, Default)]
pub(crate) struct GpuBuffers(Mutex<BTreeMap<u32, Arc<Pool<DeviceMemory>>>>);

impl GpuBuffers {
    pub(super) fn take(&self, ordinal: u32, len: u64) -> io::Result<Pooled<DeviceMemory>> {
        let pool = self.0.lock().entry(ordinal).or_insert_with(|| Pool::new(MAX_IDLE_BYTES)).clone();
        let class = len.max(SMALLEST_BYTES).checked_next_power_of_two().ok_or(io::ErrorKind::OutOfMemory)?;
        let fresh = || Ok(pool.adopt(class, DeviceMemory::new(ordinal, class).map_err(io::Error::other)?));
        pool.reuse(class..=u64::MAX).map_or_else(fresh, Ok)
    }

    pub fn trim(&self) {
        drop(std::mem::take(&mut *self.0.lock()));
    }
}

impl Scratch {
    /// Where each part should start, so that it suits any element and a GPU's widest loads.
    pub const ALIGNMENT: u64 = 256;

    pub fn source(&self) -> Source<'_> {
        // SAFETY: the memory is borrowed with `self`, and only read.
        unsafe { self.memory() }
    }

    pub fn target(&mut self) -> Target<'_> {
        // SAFETY: the memory is borrowed exclusively with `self`.
        unsafe { self.memory() }
    }

    /// Empty if it is on a GPU.
    pub fn bytes(&self) -> &[u8] {
        let Storage::Host(mapping) = &self.storage else { return &[] };
        // SAFETY: the mapping is this scratch's alone, holds at least `len` bytes, and was zeroed when made.
        unsafe { std::slice::from_raw_parts(mapping.start() as *const u8, self.len as usize) }
    }

    /// # Safety
    ///
    /// The result must not outlive `self`, and must be the only way to the memory while it is written to.
    pub(crate) unsafe fn memory<'a, A>(&self) -> Memory<'a, A> {
        let (start, place) = match &self.storage {
            Storage::Host(mapping) => (mapping.start(), Place::Host),
            Storage::Gpu(memory) => {
                (memory.start, Place::Cuda { ordinal: memory.ordinal, after: After::NOTHING })
            }
        };
        // SAFETY: the caller's promise, and the storage holds at least `len` bytes.
        unsafe { Memory::from_raw(start, self.len, place) }
    }
}
