//! Reusable host buffers, for results and for staging. They stay pinned once a GPU or a NIC has used them.

use std::{
    fmt, io,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use crate::{
    mapping::Mapping,
    pool::{Pool, Pooled},
    rdma::Pins,
};

/// Smaller buffers come from the heap, which does its own pooling.
const SMALLEST_POOLED: u64 = 128 << 10;
const MAX_IDLE_BYTES: u64 = 1 << 30;
const MAX_IDLE_STAGING_BYTES: u64 = 256 << 20;

#[derive(Debug)]
pub(crate) struct Buffers {
    plain: Arc<Pool<Mapping>>,
    /// For RDMA. They are kept apart so that few buffers count against the limit on locked memory.
    staging: Arc<Pool<Mapping>>,
    pub pins: Pins,
}

impl Default for Buffers {
    fn default() -> Self {
        Self {
            plain: Pool::new(MAX_IDLE_BYTES),
            staging: Pool::new(MAX_IDLE_STAGING_BYTES),
            pins: Pins::default(),
        }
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
        let fresh = || {
            let mapping = Mapping::anonymous(class)?;
            self.pins.add(mapping.pinned.clone());
            Ok(self.plain.adopt(class, mapping))
        };
        self.plain.reuse(class..=class).map_or_else(fresh, Ok)
    }

    pub fn trim(&self) {
        [&self.plain, &self.staging].into_iter().for_each(|pool| pool.trim(0));
    }

    pub fn staging(&self, len: u64) -> io::Result<Pooled<Mapping>> {
        self.staging
            .reuse(len..=len)
            .map_or_else(|| Ok(self.staging.adopt(len, Mapping::for_staging(len)?)), Ok)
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
