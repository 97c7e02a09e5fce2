//! Buffers that are registered with a communicator, pooled for as long as it lives.

mod error;
mod registry;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
pub use registry::Window;
use registry::{Backend, Block, Registry};
use shardwell_store::{limits::MAX_OBJECT_BYTES, size::format_size};

pub use self::error::WindowError;
pub use crate::cuda::nccl::{UNIQUE_ID_BYTES, unique_id};
use crate::{
    cuda::nccl::Communicator,
    pool::{Pool, Pooled},
};

#[derive(Debug, Clone, Copy, Default)]
pub struct Limits {
    /// Bytes in all buffers. Idle ones are freed to stay within it.
    pub bytes: Option<u64>,
    /// How many times larger than a request its buffer may be.
    pub oversize: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stats {
    pub resources: usize,
    pub buffers: usize,
    pub in_use: usize,
    pub bytes: u64,
}

pub type Cleanup = Box<dyn FnOnce() -> Result<(), String> + Send>;

enum Resource {
    Callback(String, Cleanup),
    Windows,
}

/// A buffer in use. It goes back to its pool when dropped, and its memory stays until then whatever else happens.
#[derive(Debug)]
pub struct Lent(Pooled<Block>);

impl Lent {
    pub fn window(&self) -> Window {
        self.0.window
    }
}

/// The owner of a pool. What a request gets follows from the earlier calls alone, so ranks that make the same calls
/// register together.
pub struct Comm {
    id: u64,
    limits: Limits,
    registry: Arc<Mutex<Registry>>,
    /// Locked for the whole of a request.
    pool: Mutex<Option<Arc<Pool<Block>>>>,
    resources: Mutex<Vec<Resource>>,
    /// Buffers that CUDA graphs use, by address.
    captured: Mutex<BTreeMap<u64, Arc<Lent>>>,
}

impl Comm {
    /// For host memory, which needs no registration.
    pub fn host(limits: Limits) -> Self {
        Self::new(Backend::Host, limits)
    }

    /// Returns when all ranks have joined.
    pub fn nccl(
        ordinal: u32,
        (rank, ranks): (i32, i32),
        id: [u8; UNIQUE_ID_BYTES],
        limits: Limits,
    ) -> Result<Self, WindowError> {
        if !(0..ranks).contains(&rank) {
            return Err(WindowError::Invalid(format!("there is no rank {rank} of {ranks}")));
        }
        Ok(Self::new(Backend::Nccl(Communicator::join(ordinal, rank, ranks, id)?), limits))
    }

    fn new(backend: Backend, limits: Limits) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let (registry, (pool, resources, captured)) = (Registry::new(backend), Default::default());
        Self { id: NEXT.fetch_add(1, Relaxed), limits, registry, pool, resources, captured }
    }

    /// A new communicator of the ranks with the same colour, with a pool of its own.
    pub fn split(&self, colour: i32, key: i32) -> Result<Self, WindowError> {
        if colour < 0 {
            return Err(WindowError::Invalid(format!("a colour cannot be {colour}")));
        }
        let backend = match self.registry.lock().backend()? {
            Backend::Host => Backend::Host,
            Backend::Nccl(parent) => Backend::Nccl(parent.split(colour, key)?),
        };
        Ok(Self::new(backend, self.limits))
    }

    /// No other in this process ever has the same.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its `ncclComm_t`, if it is NCCL's and open.
    pub fn nccl_handle(&self) -> Option<u64> {
        match self.registry.lock().backend() {
            Ok(Backend::Nccl(communicator)) => Some(communicator.handle() as u64),
            _ => None,
        }
    }

    /// The best fit among the idle buffers, or else a new one. While a CUDA graph is being captured nothing can be
    /// allocated, so that gives `None`; a buffer that it does give is [`capture`](Self::capture)d.
    pub fn request(&self, size: u64, capturing: bool) -> Result<Option<Arc<Lent>>, WindowError> {
        if !(1..=MAX_OBJECT_BYTES).contains(&size) {
            return Err(WindowError::Invalid(format!(
                "a buffer has from 1 to {MAX_OBJECT_BYTES} bytes, not {size}"
            )));
        }
        let mut pool = self.pool.lock();
        self.registry.lock().backend()?;
        let pool = pool.get_or_insert_with(|| {
            self.resources.lock().push(Resource::Windows);
            Pool::new(u64::MAX)
        });
        let largest = self.limits.oversize.map_or(u64::MAX, |times| size.saturating_mul(times.max(1)));
        let lent = Arc::new(Lent(match pool.reuse(size..=largest) {
            Some(block) => block,
            None if capturing => return Ok(None),
            None => {
                self.make_room(pool, size)?;
                pool.adopt(size, Block::new(&self.registry, size)?)
            }
        }));
        if capturing {
            self.capture(&lent);
        }
        Ok(Some(lent))
    }

    fn make_room(&self, pool: &Pool<Block>, size: u64) -> Result<(), WindowError> {
        let Some(limit) = self.limits.bytes else { return Ok(()) };
        let in_use = self.registry.lock().bytes().saturating_sub(pool.idle().1);
        let spare = limit.checked_sub(in_use + size).ok_or_else(|| {
            let [size, in_use, limit] = [size, in_use, limit].map(format_size);
            WindowError::Full(format!("no room for a buffer of {size}: {in_use} of {limit} are in use"))
        })?;
        pool.trim(spare);
        Ok(())
    }

    /// Keeps a buffer in use until [`release_captured`](Self::release_captured), since a graph may replay at any time.
    pub fn capture(&self, lent: &Arc<Lent>) {
        self.captured.lock().insert(lent.window().address, lent.clone());
    }

    pub fn release_captured(&self) {
        self.captured.lock().clear();
    }

    /// The buffer that starts at `address`, idle or not.
    pub fn search(&self, address: u64) -> Option<Window> {
        self.registry.lock().windows.get(&address).copied()
    }

    /// Frees idle buffers until at most `bytes` of them are left.
    pub fn trim(&self, bytes: u64) {
        self.pool.lock().iter().for_each(|pool| pool.trim(bytes));
    }

    pub fn stats(&self) -> Stats {
        let pool = self.pool.lock();
        let (idle, registry) = (pool.as_ref().map_or(0, |pool| pool.idle().0), self.registry.lock());
        let (resources, buffers) = (self.resources.lock().len(), registry.windows.len());
        Stats { resources, buffers, in_use: buffers.saturating_sub(idle), bytes: registry.bytes() }
    }

    /// Adds to what [`clean_up`](Self::clean_up) runs.
    pub fn on_cleanup(&self, name: String, cleanup: Cleanup) -> Result<(), WindowError> {
        self.registry.lock().backend()?;
        self.resources.lock().push(Resource::Callback(name, cleanup));
        Ok(())
    }

    /// Runs each callback once, oldest first, and frees the pool at the place of its first request. Callbacks may
    /// use the communicator.
    pub fn clean_up(&self) {
        let next = || Some(self.resources.lock()).filter(|all| !all.is_empty()).map(|mut all| all.remove(0));
        while let Some(resource) = next() {
            match resource {
                Resource::Callback(name, cleanup) => {
                    cleanup()
                        .unwrap_or_else(|cause| tracing::warn!("cleaning up {name:?} failed: {cause:?}"));
                }
                Resource::Windows => self.free_windows(),
            }
        }
    }

    /// Cleans up, and then destroys the communicator.
    pub fn close(&self) {
        self.clean_up();
        let _no_request = self.pool.lock();
        self.registry.lock().close();
    }

    fn free_windows(&self) {
        let mut pool = self.pool.lock();
        self.release_captured();
        drop(pool.take());
        match self.registry.lock().deregister_all() {
            0 => {}
            left => tracing::warn!("{left} buffers are still in use; they are no longer windows"),
        }
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        self.close();
    }
}
