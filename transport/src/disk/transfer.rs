//! Copies between a disk's extents and a plan's memory, and checks each page.

use std::{io, ops::Range, sync::atomic::Ordering::Relaxed};

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use shardwell_store::{AllocationId, DISK_PAGE};
use tokio::time::{Instant, timeout_at};
use twox_hash::XxHash3_64;

use super::{
    Area, Volume,
    store::{DiskStore, READS, WRITES, place_in},
    windows::{Cut, WINDOW_BYTES, Window, windows},
};
use crate::{Access, Engine, Owner, Plan, ReadOnly, TransferError, Writable, mapping::Mapping, pool::Pooled};

/// A window's pages in memory.
struct Staged {
    window: Window,
    node: u64,
    buffer: Pooled<Mapping>,
}

impl Staged {
    fn new(disk_store: &DiskStore, engine: &Engine, window: Window) -> io::Result<Self> {
        Ok(Self { window, node: disk_store.node.load(Relaxed), buffer: engine.pool.mapping(WINDOW_BYTES)? })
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
fn admit<A>(owner: &dyn Owner, transfers: &Transfers<'_, '_, A>) -> (Vec<Window>, Vec<bool>) {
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

/// Runs plans whose object offsets are offsets on the owner's disk, and says of each whether its memory now
/// holds the bytes of its extent.
pub async fn read(
    disk_store: &DiskStore,
    owner: &dyn Owner,
    transfers: &Transfers<'_, '_, Writable>,
    deadline: Instant,
) -> Result<Vec<bool>, TransferError> {
    let (windows, valid) = admit(owner, transfers);
    let valid = Mutex::new(valid);
    let load = |window| async {
        let (place, window): (_, Window) = (place_in(&disk_store.reads).await?, window);
        let mut staged = Staged::new(disk_store, owner.engine(), window)?;
        let ((intact, staged), _place) =
            disk_store.call(place, move |volume| (staged.load(volume), staged)).await?;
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
    disk_store: &DiskStore,
    owner: &dyn Owner,
    transfers: &Transfers<'_, '_, ReadOnly>,
    deadline: Instant,
) -> Result<Vec<bool>, TransferError> {
    let (windows, valid) = admit(owner, transfers);
    let store = |window| async {
        let (place, window): (_, Window) = (place_in(&disk_store.writes).await?, window);
        let mut staged = Staged::new(disk_store, owner.engine(), window.clone())?;
        for cut in &window.0 {
            // The rest of a last page would otherwise keep what the buffer held before.
            staged.pages(&(cut.range.end - DISK_PAGE..cut.range.end)).fill(0);
            staged.exchange(owner.engine(), cut, transfers[cut.transfer].1, deadline)?;
        }
        Ok::<_, TransferError>(disk_store.call(place, move |volume| staged.store(volume)).await?.0?)
    };
    let synced = async {
        stream::iter(windows).map(Ok).try_for_each_concurrent(WRITES, store).await?;
        disk_store.call(place_in(&disk_store.writes).await?, |volume| volume.sync()).await?.0?;
        Ok(valid)
    };
    timeout_at(deadline, synced).await.map_err(|_| TransferError::Deadline)?
}
