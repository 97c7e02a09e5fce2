//! What an endpoint has of its own, for its server and for its transfers.

use std::{
    any::Any,
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use futures::future::BoxFuture;
use shardwell_tensor::StridedCopy;
use tokio::time::Instant;

use super::{
    Descriptor, Exposure, Reach,
    clock::Clock,
    exposure::Kept,
    messages::Serial,
    regions::{MAX_REGIONS, Regions},
    sharing::Imports,
};
use crate::{
    Access, Engine, Memory, Place, Plan, Target, TransferError,
    mapping::Mapping,
    net::Network,
    rdma::{Exposed, Nics, Pinned},
};

/// A larger region is registered with the NICs when it is exposed, since that would stall its first transfer.
const LAZILY_REGISTERED_BYTES: u64 = 64 << 20;

pub struct Settings {
    pub id: u64,
    /// Where peers reach it.
    pub address: String,
    pub network: Arc<dyn Network>,
    pub nics: Nics,
    /// Whether peers on this host are reached without the network.
    pub is_sharing: bool,
    pub is_bound_to_rdma: bool,
    /// Whether peers may ask for its regions by their addresses.
    pub is_listed: bool,
    /// How many requests one transfer has under way to a peer.
    pub lanes: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Path {
    Gpu,
    Host,
    Rdma,
    Tcp,
}

/// Answers the questions of peers, for a protocol on top of regions.
pub trait Responder: Send + Sync {
    fn respond<'a>(&'a self, question: &'a [u8]) -> BoxFuture<'a, io::Result<Vec<u8>>>;
}

pub struct State {
    pub(crate) id: u64,
    pub(crate) engine: Engine,
    pub(crate) regions: Regions,
    pub(crate) exposed: Exposed,
    pub(crate) clock: Clock,
    pub(super) settings: Settings,
    pub(super) imports: Imports,
    pub responder: OnceLock<Arc<dyn Responder>>,
    address: Arc<str>,
    /// Numbers regions and exports.
    generations: AtomicU64,
    moved: [AtomicU64; 4],
}

impl State {
    pub(super) fn new(settings: Settings) -> Self {
        Self {
            id: settings.id,
            engine: Engine::default(),
            regions: Regions::default(),
            exposed: Exposed::without_segment(&settings.nics),
            clock: Clock::start(),
            imports: Imports::default(),
            responder: OnceLock::new(),
            address: settings.address.as_str().into(),
            generations: AtomicU64::new(1),
            moved: Default::default(),
            settings,
        }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// `owner` is dropped when nothing touches the memory any more. The error names what is wrong with the call.
    pub fn expose<A: Access>(
        &self,
        memory: Memory<'static, A>,
        reach: Reach,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<Arc<Exposure>, String> {
        if memory.is_empty() || memory.start.checked_add(memory.len).is_none() {
            return Err(format!("a region cannot have {} bytes", memory.len));
        }
        if reach == Reach::Write && !A::FILLS_MEMORY {
            return Err("read-only memory cannot be exposed for writing".into());
        }
        // SAFETY: the memory is borrowed for ever, and the registration ends before its owner does.
        let pinned =
            self.engine.pool.pins.add(unsafe { Pinned::new(memory.range(), memory.place, false, u64::MAX) });
        if memory.len > LAZILY_REGISTERED_BYTES {
            self.settings.nics.usable.iter().for_each(|nic| pinned.register_with(nic));
        }
        let (address, generation) = (self.address.clone(), self.generations.fetch_add(1, Relaxed));
        let descriptor = Descriptor {
            address,
            endpoint: self.id,
            generation,
            len: memory.len,
            reach,
            is_on_gpu: memory.place != Place::Host,
        };
        let kept = Kept { _pinned: pinned, _owner: owner };
        let region = Arc::new(Exposure::new(descriptor, memory.start, memory.place, A::FILLS_MEMORY, kept));
        let mut table = self.regions.0.write();
        if table.is_closed {
            return Err("the endpoint is closed".into());
        }
        if table.by_generation.len() >= MAX_REGIONS {
            return Err(format!("an endpoint has at most {MAX_REGIONS} regions"));
        }
        table.by_generation.insert(generation, region.clone());
        Ok(region)
    }

    /// The region is stale at once, and nothing touches its memory when the result has been awaited.
    pub fn release(&self, region: &Exposure) -> impl Future<Output = ()> + use<> {
        self.regions.0.write().by_generation.remove(&region.descriptor.generation);
        region.release()
    }

    /// Whether the region is one of this endpoint's.
    pub fn owns(&self, region: &Exposure) -> bool {
        region.descriptor.endpoint == self.id
    }

    /// Copies between a region and a slice: fills the region from `bytes`, or `bytes` from the region.
    pub fn run_on_bytes<A: Access>(
        &self,
        region: &Arc<Exposure>,
        offset: u64,
        bytes: &mut [u8],
        deadline: Instant,
    ) -> Result<(), TransferError> {
        let (used, mut plan) = (region.begin_use()?, Plan::<A>::default());
        if A::FILLS_MEMORY && !region.is_writable {
            return Err(TransferError::OutOfBounds);
        }
        plan.push(&used.memory(), StridedCopy::contiguous(0, offset, bytes.len() as u64))?;
        self.engine.run_on_bytes(bytes, &plan, deadline)
    }

    /// Exposes new host memory, which is zeroed.
    pub fn allocate(&self, len: u64, reach: Reach) -> io::Result<Result<Arc<Exposure>, String>> {
        let mapping = Mapping::anonymous(len.max(1))?;
        // SAFETY: the mapping is the region's owner, and nothing else refers to it.
        let memory = unsafe { Target::from_raw(mapping.start(), len, Place::Host) };
        Ok(self.expose(memory, reach, Box::new(mapping)))
    }

    /// Bytes that this endpoint's own transfers have moved.
    pub fn moved(&self, path: Path) -> u64 {
        self.moved[path as usize].load(Relaxed)
    }

    pub(super) fn next_serial(&self) -> Serial {
        (self.id, self.generations.fetch_add(1, Relaxed))
    }

    pub(super) fn count(&self, path: Path, bytes: u64) {
        self.moved[path as usize].fetch_add(bytes, Relaxed);
    }
}
