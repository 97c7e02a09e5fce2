//! The streams and the staging memory that all of a process's copies to one GPU share.
//!
//! A slot has one submission in flight at a time. A copy engine stays with a stream for as long as that has work, so
//! a deep queue would hold up the engine's own small copies: by 19 ms behind 1 GiB, against 0.2 ms this way.

use std::{collections::BTreeSet, ptr::null_mut, time::Instant};

use cudarc::driver::sys::{self, CUstream};
use parking_lot::{Condvar, Mutex};
use shardwell_store::size::format_size;

use super::{context::Current, driver, tile::Tile};
use crate::TransferError;

/// More streams than this share hardware queues, and then their kernels wait for one of the engine's each.
pub(super) const SLOTS: usize = 4;
/// The payload of one submission. Together the slots hold what arrives during a long kernel of the engine's, which
/// ours cannot interrupt.
pub(super) const SLOT_BYTES: u64 = 32 << 20;
/// Tiles in one launch.
pub(super) const SLOT_TILES: usize = 4096;
const TILE_BYTES: usize = SLOT_TILES * size_of::<Tile>();

#[derive(Debug)]
pub(super) struct Slot {
    pub stream: CUstream,
    /// Pinned memory for [`SLOT_TILES`] tiles.
    pub host_tiles: *mut Tile,
    /// GPU memory for as many, if the slots [have staging memory](Slots::has_staging).
    pub gpu_tiles: u64,
    /// GPU memory for [`SLOT_BYTES`], likewise.
    pub staging: u64,
}

#[derive(Debug)]
pub(super) struct Slots {
    /// False if the GPU had no room.
    pub has_staging: bool,
    state: Mutex<State>,
    returned: Condvar,
}

#[derive(Debug, Default)]
struct State {
    idle: Vec<Slot>,
    /// The copies that wait for a slot, in the order of service: whether each is a save, and its arrival.
    waiting: BTreeSet<(bool, u64)>,
    arrivals: u64,
    loads: usize,
}

impl Slots {
    pub fn create(_current: &Current) -> Result<Self, TransferError> {
        let (mut host_tiles, mut gpu_memory, mut lowest, mut highest) = (null_mut(), 0, 0, 0);
        let gpu_bytes = SLOTS * (SLOT_BYTES as usize + TILE_BYTES);
        // SAFETY: the context is current, and each out-pointer is a local.
        let allocated = unsafe {
            driver!(cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
            driver!(cuMemHostAlloc(&mut host_tiles, SLOTS * TILE_BYTES, 0))?;
            driver!(cuMemAlloc_v2(&mut gpu_memory, gpu_bytes))
        };
        if let Err(error) = &allocated {
            let size = format_size(gpu_bytes as u64);
            tracing::warn!(
                "GPU copies of short runs will be slow: cannot allocate {size} to stage them: {error}"
            );
        }
        let slot = |number: usize| {
            let (mut stream, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
            // The priority lets a short kernel of ours run as soon as one of the engine's ends.
            // SAFETY: the context is current, and the out-pointer is a local.
            unsafe { driver!(cuStreamCreateWithPriority(&mut stream, flags, highest)) }?;
            let staging = gpu_memory + number as u64 * (SLOT_BYTES + TILE_BYTES as u64);
            let host_tiles = host_tiles.cast::<Tile>().wrapping_add(number * SLOT_TILES);
            Ok(Slot { stream, host_tiles, gpu_tiles: staging + SLOT_BYTES, staging })
        };
        let idle = (0..SLOTS).map(slot).collect::<Result<_, TransferError>>()?;
        Ok(Self {
            has_staging: allocated.is_ok(),
            state: Mutex::new(State { idle, ..State::default() }),
            returned: Condvar::new(),
        })
    }

    pub fn join(&self, is_load: bool) -> Claim<'_> {
        self.state.lock().loads += usize::from(is_load);
        Claim { slots: self, is_load }
    }
}

/// One copy's right to slots. Loads go first: they are served first, and a save gets one slot while any is running.
#[derive(Debug)]
pub(super) struct Claim<'a> {
    slots: &'a Slots,
    is_load: bool,
}

impl Claim<'_> {
    /// Another slot for a copy that has some already, unless others need it more.
    pub fn try_take(&self) -> Option<Slot> {
        let mut state = self.slots.state.lock();
        (state.waiting.is_empty() && (self.is_load || state.loads == 0)).then(|| state.idle.pop()).flatten()
    }

    /// A slot for a copy that has none.
    pub fn take(&self, deadline: Instant) -> Result<Slot, TransferError> {
        let mut state = self.slots.state.lock();
        state.arrivals += 1;
        let place = (!self.is_load, state.arrivals);
        state.waiting.insert(place);
        let must_wait = |state: &mut State| state.idle.is_empty() || state.waiting.first() != Some(&place);
        self.slots.returned.wait_while_until(&mut state, must_wait, deadline);
        let slot = (!must_wait(&mut state)).then(|| state.idle.pop()).flatten();
        state.waiting.remove(&place);
        self.slots.returned.notify_all();
        slot.ok_or(TransferError::Deadline)
    }

    /// The slot's stream must be idle.
    pub fn give_back(&self, slot: Slot) {
        self.slots.state.lock().idle.push(slot);
        self.slots.returned.notify_all();
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.slots.state.lock().loads -= usize::from(self.is_load);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn pool(count: u64) -> Slots {
        let slot = |staging| Slot { stream: null_mut(), host_tiles: null_mut(), gpu_tiles: 0, staging };
        let state = Mutex::new(State { idle: (0..count).map(slot).collect(), ..State::default() });
        Slots { has_staging: true, state, returned: Condvar::new() }
    }

    #[test]
    fn a_save_gets_no_second_slot_while_a_load_runs() {
        let slots = pool(3);
        let (save, load) = (slots.join(false), slots.join(true));
        assert!(save.take(Instant::now()).is_ok() && save.try_take().is_none() && load.try_take().is_some());
        drop(load);
        assert!(save.try_take().is_some() && save.take(Instant::now()).is_err());
    }

    #[test]
    fn a_waiting_load_is_served_before_a_save_that_came_earlier() {
        struct Shared(Slots);
        // SAFETY: these slots hold no real handle.
        unsafe impl Sync for Shared {}

        let (shared, served) = (&Shared(pool(1)), &Mutex::new(Vec::new()));
        let holder = shared.0.join(true);
        let slot = holder.try_take().unwrap();
        std::thread::scope(|scope| {
            for (earlier, is_load) in [(0, false), (1, true)] {
                scope.spawn(move || {
                    let claim = shared.0.join(is_load);
                    let slot = claim.take(Instant::now() + Duration::from_secs(60)).unwrap();
                    served.lock().push(is_load);
                    claim.give_back(slot);
                });
                while shared.0.state.lock().waiting.len() == earlier {
                    std::thread::yield_now();
                }
            }
            holder.give_back(slot);
        });
        assert_eq!(*served.lock(), [true, false]);
    }
}
