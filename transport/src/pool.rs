//! Reuses memory that is slow to make: pages to fault in, to pin, or to register with a communicator.

use std::{
    collections::BTreeMap,
    ops::{Deref, RangeInclusive},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

/// Blocks are never split or merged. One that is in use belongs to its user, and may outlive the pool.
#[derive(Debug)]
pub(crate) struct Pool<T> {
    max_idle_bytes: u64,
    state: Mutex<State<T>>,
}

#[derive(Debug)]
struct State<T> {
    /// By length and age. Each has the moment of its return.
    idle: BTreeMap<(u64, u64), (u64, T)>,
    idle_bytes: u64,
    clock: u64,
}

impl<T> Pool<T> {
    pub fn new(max_idle_bytes: u64) -> Arc<Self> {
        Arc::new(Self {
            max_idle_bytes,
            state: Mutex::new(State { idle: BTreeMap::new(), idle_bytes: 0, clock: 0 }),
        })
    }

    /// The shortest idle block with one of these lengths, and of equals the oldest.
    pub fn reuse(self: &Arc<Self>, lens: RangeInclusive<u64>) -> Option<Pooled<T>> {
        let state = &mut *self.state.lock();
        let key = *state.idle.range((*lens.start(), 0)..).next().filter(|((len, _), _)| len <= lens.end())?.0;
        state.idle_bytes -= key.0;
        state.idle.remove(&key).map(|(_, block)| self.lend(key, block))
    }

    /// Makes a new block one of the pool's.
    pub fn adopt(self: &Arc<Self>, len: u64, block: T) -> Pooled<T> {
        self.lend((len, self.state.lock().tick()), block)
    }

    /// How many blocks are idle, and their bytes.
    pub fn idle(&self) -> (usize, u64) {
        let state = self.state.lock();
        (state.idle.len(), state.idle_bytes)
    }

    /// Frees the blocks that have been idle longest, until at most `bytes` are.
    pub fn trim(&self, bytes: u64) {
        // Freeing is slow, so it happens outside the lock.
        while let Some(block) = self.take_surplus(bytes) {
            drop(block);
        }
    }

    fn take_surplus(&self, bytes: u64) -> Option<T> {
        let mut state = Some(self.state.lock()).filter(|state| state.idle_bytes > bytes)?;
        let key = *state.idle.iter().min_by_key(|(_, (returned, _))| returned)?.0;
        state.idle_bytes -= key.0;
        state.idle.remove(&key).map(|(_, block)| block)
    }

    fn lend(self: &Arc<Self>, key: (u64, u64), block: T) -> Pooled<T> {
        Pooled { block: Some(block), key, pool: Arc::downgrade(self), process: std::process::id() }
    }

    fn give_back(&self, key: (u64, u64), block: T) {
        let mut state = self.state.lock();
        let now = state.tick();
        state.idle.insert(key, (now, block));
        state.idle_bytes += key.0;
        drop(state);
        self.trim(self.max_idle_bytes);
    }
}

impl<T> State<T> {
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }
}

/// A block that returns to its pool when dropped.
#[derive(Debug)]
pub(crate) struct Pooled<T> {
    block: Option<T>,
    key: (u64, u64),
    pool: Weak<Pool<T>>,
    process: u32,
}

impl<T> Deref for Pooled<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.block.as_ref().expect("the block is only taken on drop")
    }
}

impl<T> Drop for Pooled<T> {
    fn drop(&mut self) {
        // In a forked child the pool's lock may be held by a thread that no longer exists.
        if self.process == std::process::id()
            && let (Some(pool), Some(block)) = (self.pool.upgrade(), self.block.take())
        {
            pool.give_back(self.key, block);
        }
    }
}
