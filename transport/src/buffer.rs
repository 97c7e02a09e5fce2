//! Reusable host buffers, for results and for staging. They stay pinned once a GPU has used them.

use std::{
    fmt, io,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use crate::{
    mapping::Mapping,
    pool::{Pool, Pooled},
};

/// Smaller buffers come from the heap, which does its own pooling.
const SMALLEST_POOLED: u64 = 128 << 10;
const MAX_IDLE_BYTES: u64 = 1 << 30;

#[derive(Debug)]
pub(crate) struct Buffers(Arc<Pool<Mapping>>);

impl Default for Buffers {
    fn default() -> Self {
        Self(Pool::new(MAX_IDLE_BYTES))
    }
}

impl Buffers {
    pub fn buffer(&self, len: u64) -> io::Result<Buffer> {
        let storage = if len < SMALLEST_POOLED {
            Storage::Heap(vec![0; len.div_ceil(16) as usize])
        } else {
            Storage::Pooled(self.mapping(len)?)
        };
        Ok(Buffer { storage, len: len as usize })
    }

    pub fn mapping(&self, len: u64) -> io::Result<Pooled<Mapping>> {
        // Eight sizes to each doubling, so that similar requests share buffers.
        let class = len.checked_next_multiple_of(1 << (len.max(SMALLEST_POOLED).ilog2() - 3));
        let class = class.ok_or(io::ErrorKind::OutOfMemory)?;
        self.0.reuse(class..=class).map_or_else(|| Ok(self.0.adopt(class, Mapping::anonymous(class)?)), Ok)
    }
}

enum Storage {
    Heap(Vec<u128>),
    Pooled(Pooled<Mapping>),
}

/// Bytes that a read returned, aligned for any element type. Dropping it recycles the memory.
pub struct Buffer {
    storage: Storage,
    len: usize,
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let start = match &self.storage {
            Storage::Heap(words) => words.as_ptr().cast(),
            Storage::Pooled(mapping) => mapping.start() as *const u8,
        };
        // SAFETY: the storage is this buffer's alone, holds at least `len` bytes, and was zeroed when made.
        unsafe { std::slice::from_raw_parts(start, self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let start = match &mut self.storage {
            Storage::Heap(words) => words.as_mut_ptr().cast(),
            Storage::Pooled(mapping) => mapping.start() as *mut u8,
        };
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(start, self.len) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer of {} bytes", self.len)
    }
}
