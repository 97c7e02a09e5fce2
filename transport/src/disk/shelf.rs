//! Reads and writes a volume's extents through bounded queues.

use std::{
    io,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use shardwell_store::{AllocationId, DISK_PAGE, NodeId};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout_at},
};
use twox_hash::XxHash3_64;

use super::{
    Area, Volume, label,
    windows::{Cut, WINDOW_BYTES, Window, windows},
};
use crate::{
    Access, Engine, Plan, ReadOnly, TransferError, Writable, mapping::Mapping, pool::Pooled, tcp::Owner,
};

/// Calls on the volume at a time, each with a thread and a staging buffer. A call that hangs keeps its place.
const READS: usize = 16;
const WRITES: usize = 4;
/// Bytes that are gathered for answers over the network at a time.
const ANSWER_BYTES: usize = 128 << 20;

#[derive(Debug)]
pub struct Shelf {
    volume: Arc<dyn Volume>,
    /// The node that the checksums are made for.
    node: AtomicU64,
    reads: Arc<Semaphore>,
    writes: Arc<Semaphore>,
    pub(crate) answers: Semaphore,
}

impl Shelf {
    pub fn new(volume: Arc<dyn Volume>) -> Self {
        let [reads, writes] = [READS, WRITES].map(|places| Arc::new(Semaphore::new(places)));
        Self { volume, node: AtomicU64::new(0), reads, writes, answers: Semaphore::new(ANSWER_BYTES) }
    }

    pub fn capacity(&self) -> u64 {
        self.volume.capacity()
    }

    /// The node that it was last, if any.
    pub async fn label(&self) -> io::Result<Option<NodeId>> {
        let node = self.call(place_in(&self.reads).await?, label::read).await?.0?;
        self.node.store(node.map_or(0, |node| node.0), Relaxed);
        Ok(node)
    }

    /// Makes it another node, and so empty.
    pub async fn relabel(&self, node: NodeId) -> io::Result<()> {
        self.node.store(node.0, Relaxed);
        self.call(place_in(&self.writes).await?, move |volume| label::write(volume, node)).await?.0
    }

    /// Whether a write is under way, which may be one that was given up.
    pub fn is_writing(&self) -> bool {
        self.writes.available_permits() < WRITES
    }

    async fn call<T: Send + 'static>(
        &self,
        place: OwnedSemaphorePermit,
        work: impl FnOnce(&dyn Volume) -> T + Send + 'static,
    ) -> io::Result<(T, OwnedSemaphorePermit)> {
        let volume = self.volume.clone();
        let Some(latency) = volume.pretended_latency() else {
            return Ok(tokio::task::spawn_blocking(move || (work(&*volume), place)).await?);
        };
        tokio::time::sleep(latency).await;
        Ok((work(&*volume), place))
    }
}

async fn place_in(queue: &Arc<Semaphore>) -> io::Result<OwnedSemaphorePermit> {
    queue.clone().acquire_owned().await.map_err(io::Error::other)
}

/// A window's pages in memory.
struct Staged {
    window: Window,
    node: u64,
    buffer: Pooled<Mapping>,
}

impl Staged {
    fn new(shelf: &Shelf, engine: &Engine, window: Window) -> io::Result<Self> {
        Ok(Self { window, node: shelf.node.load(Relaxed), buffer: engine.pool.mapping(WINDOW_BYTES)? })
    }

    fn pages(&mut self, range: &Range<u64>) -> &mut [u8] {
        let start = self.buffer.start() + (range.start - self.window.range().start);
        // SAFETY: the range is the window's or a cut's, which fit the buffer. That is ours alone, was zeroed when
        // made, and is borrowed with `self`.
        unsafe { std::slice::from_raw_parts_mut(start as *mut u8, (range.end - range.start) as usize) }
    }

    fn checksums(&mut self, cut: &Cut) -> Vec<u8> {
        let node = self.node;
        let pages = (cut.range.start / DISK_PAGE..).zip(self.pages(&cut.range).chunks(DISK_PAGE as usize));
        let checksum = |(number, page)| {
            let words = [XxHash3_64::oneshot(page), number, node, cut.id.0].map(u64::to_le_bytes);
            XxHash3_64::oneshot(words.as_flattened()).to_le_bytes()
        };
        pages.flat_map(checksum).collect()
    }

    fn store(&mut self, volume: &dyn Volume) -> io::Result<()> {
        let (range, cuts) = (self.window.range(), self.window.0.clone());
        let checksums: Vec<_> = cuts.iter().flat_map(|cut| self.checksums(cut)).collect();
        volume.write(Area::Pages, range.start, self.pages(&range))?;
        volume.write(Area::Checksums, range.start / DISK_PAGE * 8, &checksums)
    }

    /// Says of each cut whether it is intact.
    fn load(&mut self, volume: &dyn Volume) -> Vec<bool> {
        let (range, cuts) = (self.window.range(), self.window.0.clone());
        let mut stored = self.fetch(volume, &range);
        let intact = |cut: &Cut| {
            let within = |offset| ((offset - range.start) / DISK_PAGE * 8) as usize;
            let own = match &mut stored {
                Ok(stored) => Ok(stored[within(cut.range.start)..within(cut.range.end)].to_vec()),
                // One bad sector need not cost its neighbours.
                Err(_) => self.fetch(volume, &cut.range),
            };
            own.is_ok_and(|own| own == self.checksums(cut))
        };
        cuts.iter().map(intact).collect()
    }

    /// Reads pages, and returns their stored checksums.
    fn fetch(&mut self, volume: &dyn Volume, range: &Range<u64>) -> io::Result<Vec<u8>> {
        let mut checksums = vec![0; ((range.end - range.start) / DISK_PAGE * 8) as usize];
        volume.read(Area::Checksums, range.start / DISK_PAGE * 8, &mut checksums)?;
        volume.read(Area::Pages, range.start, self.pages(range)).map(|()| checksums)
    }

    /// Copies between a cut and its transfer's memory.
    fn exchange<A: Access>(
        &self,
        engine: &Engine,
        cut: &Cut,
        plan: &Plan<'_, A>,
        deadline: Instant,
    ) -> Result<(), TransferError> {
        let placed = plan.placed(cut.range.clone(), cut.range.start - self.window.range().start);
        engine.run_placed(&self.buffer, &[&placed], deadline)
    }
}

type Transfers<'p, 'a, A> = [(AllocationId, &'p Plan<'a, A>)];

/// The windows of the transfers that lie in a live extent, and which those are.
fn admit<A>(owner: &impl Owner, transfers: &Transfers<'_, '_, A>) -> (Vec<Window>, Vec<bool>) {
    let inside = |(id, plan): &(AllocationId, &Plan<'_, A>)| {
        owner.extent(*id).is_some_and(|extent| {
            plan.steps()
                .iter()
                .all(|step| extent.start <= step.copy.object && step.copy.object_end() <= extent.end)
        })
    };
    let valid: Vec<_> = transfers.iter().map(inside).collect();
    let admitted = transfers.iter().enumerate().filter(|(position, _)| valid[*position]);
    (windows(admitted.map(|(position, (id, plan))| (position, *id, *plan))), valid)
}

/// Runs plans whose object offsets are offsets on the owner's shelf, and says of each whether its memory now
/// holds the bytes of its extent.
pub async fn read(
    shelf: &Shelf,
    owner: &impl Owner,
    transfers: &Transfers<'_, '_, Writable>,
    deadline: Instant,
) -> Result<Vec<bool>, TransferError> {
    let (windows, valid) = admit(owner, transfers);
    let valid = Mutex::new(valid);
    let load = |window| async {
        let (place, window): (_, Window) = (place_in(&shelf.reads).await?, window);
        let mut staged = Staged::new(shelf, owner.engine(), window)?;
        let ((intact, staged), _place) =
            shelf.call(place, move |volume| (staged.load(volume), staged)).await?;
        for (cut, intact) in staged.window.0.iter().zip(intact) {
            if intact {
                staged.exchange(owner.engine(), cut, transfers[cut.transfer].1, deadline)?;
            } else {
                valid.lock()[cut.transfer] = false;
                owner.damaged(cut.id);
            }
        }
        Ok::<_, TransferError>(())
    };
    let loaded = stream::iter(windows).map(Ok).try_for_each_concurrent(READS, load);
    timeout_at(deadline, loaded).await.map_err(|_| TransferError::Deadline)??;
    Ok(valid.into_inner())
}

/// Like [`read`], the other way. Each plan must cover its extent. The pages are synced when it returns.
pub async fn write(
    shelf: &Shelf,
    owner: &impl Owner,
    transfers: &Transfers<'_, '_, ReadOnly>,
    deadline: Instant,
) -> Result<Vec<bool>, TransferError> {
    let (windows, valid) = admit(owner, transfers);
    let store = |window| async {
        let (place, window): (_, Window) = (place_in(&shelf.writes).await?, window);
        let mut staged = Staged::new(shelf, owner.engine(), window.clone())?;
        for cut in &window.0 {
            // The rest of a last page would otherwise keep what the buffer held before.
            staged.pages(&(cut.range.end - DISK_PAGE..cut.range.end)).fill(0);
            staged.exchange(owner.engine(), cut, transfers[cut.transfer].1, deadline)?;
        }
        Ok::<_, TransferError>(shelf.call(place, move |volume| staged.store(volume)).await?.0?)
    };
    let synced = async {
        stream::iter(windows).map(Ok).try_for_each_concurrent(WRITES, store).await?;
        shelf.call(place_in(&shelf.writes).await?, |volume| volume.sync()).await?.0?;
        Ok(valid)
    };
    timeout_at(deadline, synced).await.map_err(|_| TransferError::Deadline)?
}
