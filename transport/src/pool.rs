//! Reusable host buffers. Faulting in fresh pages costs more than copying into them.

use std::{
    collections::VecDeque,
    fmt, io,
    ops::{Deref, DerefMut},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use crate::mapping::Mapping;

/// Smaller buffers come from the heap, which does its own pooling.
const SMALLEST_POOLED: u64 = 128 << 10;
const MAX_IDLE_BYTES: u64 = 1 << 30;

#[derive(Debug, Default)]
pub(crate) struct Pool {
    /// Oldest first.
    idle: Mutex<VecDeque<Mapping>>,
}

impl Pool {
    pub fn buffer(self: &Arc<Self>, len: u64) -> io::Result<Buffer> {
        let storage = if len < SMALLEST_POOLED {
            Storage::Heap(vec![0; len.div_ceil(16) as usize])
        } else {
            Storage::Pooled(self.mapping(len)?)
        };
        Ok(Buffer { storage, len: len as usize })
    }

    pub fn mapping(self: &Arc<Self>, len: u64) -> io::Result<Pooled> {
        // Eight sizes to each doubling, so that similar requests share buffers.
        let class = len.checked_next_multiple_of(1 << (len.max(SMALLEST_POOLED).ilog2() - 3));
        let class = class.ok_or(io::ErrorKind::OutOfMemory)?;
        let reused = {
            let mut idle = self.idle.lock();
            idle.iter().rposition(|mapping| mapping.len() == class).and_then(|position| idle.remove(position))
        };
        let mapping = reused.map_or_else(|| Mapping::anonymous(class), Ok)?;
        Ok(Pooled { mapping: Some(mapping), pool: Arc::downgrade(self), process: std::process::id() })
    }

    fn give_back(&self, mapping: Mapping) {
        let mut idle = self.idle.lock();
        idle.push_back(mapping);
        let mut bytes: u64 = idle.iter().map(Mapping::len).sum();
        let mut surplus = Vec::new();
        while bytes > MAX_IDLE_BYTES
            && let Some(oldest) = idle.pop_front()
        {
            bytes -= oldest.len();
            surplus.push(oldest);
        }
        // Unmapping is slow, so it happens after the lock is released.
        drop(idle);
    }
}

/// A mapping that returns to its pool when dropped.
#[derive(Debug)]
pub(crate) struct Pooled {
    mapping: Option<Mapping>,
    pool: Weak<Pool>,
    process: u32,
}

impl Deref for Pooled {
    type Target = Mapping;

    fn deref(&self) -> &Mapping {
        self.mapping.as_ref().expect("the mapping is only taken on drop")
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        // In a forked child the pool's lock may be held by a thread that no longer exists.
        if self.process == std::process::id()
            && let (Some(pool), Some(mapping)) = (self.pool.upgrade(), self.mapping.take())
        {
            pool.give_back(mapping);
        }
    }
}

enum Storage {
    Heap(Vec<u128>),
    Pooled(Pooled),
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
