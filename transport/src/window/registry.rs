//! Which memory is registered with a communicator.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use super::WindowError;
use crate::{
    TransferError,
    cuda::nccl::{Allocation, Communicator},
    mapping::Mapping,
};

/// A description of a buffer. It holds nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    pub address: u64,
    /// Counts the communicator's buffers in the order of their making.
    pub number: u64,
    pub size: u64,
    /// The `ncclWindow_t`, or for host memory the address.
    pub token: u64,
}

#[derive(Debug)]
pub(super) enum Backend {
    Host,
    Nccl(Communicator),
}

#[derive(Debug)]
pub(super) struct Registry {
    backend: Option<Backend>,
    pub windows: BTreeMap<u64, Window>,
    made: u64,
}

/// Memory that is a window until it is dropped or its communicator cleans up.
#[derive(Debug)]
pub(super) struct Block {
    pub window: Window,
    registry: Arc<Mutex<Registry>>,
    _memory: (Option<Mapping>, Option<Allocation>),
}

impl Registry {
    pub fn new(backend: Backend) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self { backend: Some(backend), windows: BTreeMap::new(), made: 0 }))
    }

    pub fn backend(&self) -> Result<&Backend, WindowError> {
        self.backend.as_ref().ok_or(WindowError::Closed)
    }

    pub fn bytes(&self) -> u64 {
        self.windows.values().map(|window| window.size).sum()
    }

    /// In the order of their making, which is the same on all ranks. Returns how many they were.
    pub fn deregister_all(&mut self) -> usize {
        let mut all = Vec::from_iter(self.windows.values().copied());
        all.sort_by_key(|window| window.number);
        all.iter().for_each(|window| self.deregister(window.address));
        all.len()
    }

    pub fn close(&mut self) {
        self.deregister_all();
        self.backend = None;
    }

    fn deregister(&mut self, address: u64) {
        if let (Some(window), Some(Backend::Nccl(communicator))) =
            (self.windows.remove(&address), &self.backend)
        {
            // SAFETY: a window is in the map exactly while it is registered with this communicator.
            let deregistered = unsafe { communicator.deregister(window.token) };
            deregistered.unwrap_or_else(|error| tracing::warn!("cannot deregister a window: {error}"));
        }
    }
}

impl Block {
    pub fn new(shared: &Arc<Mutex<Registry>>, size: u64) -> Result<Self, WindowError> {
        let mut registry = shared.lock();
        let (address, token, memory) = match registry.backend()? {
            Backend::Host => {
                let mapping = Mapping::anonymous(size).map_err(TransferError::Io)?;
                (mapping.start(), mapping.start(), (Some(mapping), None))
            }
            Backend::Nccl(communicator) => {
                let (allocation, token) = communicator.allocate(size)?;
                (allocation.address, token, (None, Some(allocation)))
            }
        };
        let window = Window { address, number: registry.made, size, token };
        registry.made += 1;
        registry.windows.insert(address, window);
        Ok(Self { window, registry: shared.clone(), _memory: memory })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.registry.lock().deregister(self.window.address);
    }
}
