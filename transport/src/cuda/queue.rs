//! Runs one copy on a GPU's slots, and never returns with any of it in flight.

use std::{cell::Cell, collections::VecDeque, ffi::c_void, ops::Range, ptr::null_mut, time::Instant};

use shardwell_tensor::StridedCopy;

use super::{
    context::Current,
    device::Device,
    device_range,
    dma::Dma,
    driver,
    pinning::Pinning,
    schedule::{Limits, Scheduler, Submission},
    slots::{Claim, SLOT_BYTES, SLOT_TILES, SLOTS, Slot},
    tile::{self, Tile},
};
use crate::{Access, TransferError, compute::Step, mapping::Mapping, plan::Copies};

/// The shortest runs that go by DMA alone. A batched run costs the driver about 0.5 µs, and a call of its own ten
/// times that.
const SHORTEST_BATCHED_RUN: u64 = 64 << 10;
const SHORTEST_LONE_RUN: u64 = 1 << 20;
/// Submissions of plain DMA that keep the link busy.
const DMA_DEPTH: usize = 2;
/// For the kernel that gathers or scatters a slot's staging memory: the size of a tile, and its blocks.
const STAGED_TILE_BYTES: u64 = 32 << 10;
const STAGED_BLOCKS: u32 = 64;
const THREADS_PER_BLOCK: u32 = 256;
/// For a copy within GPU memory: the payload of a submission, which takes a fraction of a millisecond, and its blocks.
const LOCAL_BYTES: u64 = 256 << 20;
const LOCAL_BLOCKS: u32 = 1024;
/// The longest run that one block of the kernel takes whole.
pub(crate) const LONGEST_PAGE: u64 = 256 << 10;

/// Copies between registered host memory and a GPU. It fails with [`TransferError::CannotPin`] if CUDA refuses the mapping.
///
/// # Safety
///
/// Each copy's memory side must be valid memory of this GPU, and its object side must lie in the mapping.
pub(crate) unsafe fn copy_with_host<A: Access>(
    ordinal: u32,
    mapping: &Mapping,
    copies: &Copies<'_>,
    deadline: Instant,
) -> Result<(), TransferError> {
    let mut queue = Queue::open(ordinal, A::FILLS_MEMORY, deadline)?;
    let (host, allocations) = (mapping.pinning(), Allocations::default());
    host.start(ordinal);
    let limits = Limits {
        submission_bytes: SLOT_BYTES,
        direct_run: if queue.device.has_batch { SHORTEST_BATCHED_RUN } else { SHORTEST_LONE_RUN },
        direct_rows: SHORTEST_LONE_RUN,
        max_pitch: queue.device.max_pitch,
        has_staging: queue.has_staging,
    };
    // SAFETY: the caller's promise, and the queue is drained before this returns.
    let mut submit = |submission: &Submission| unsafe { queue.submit::<A>(submission, host, &allocations) };
    let mut is_one_allocation = |range| allocations.has(range);
    let submitted = Scheduler::new(limits, A::FILLS_MEMORY, &mut is_one_allocation, &mut submit)
        .run(mapping.start(), copies);
    submitted.and(queue.drain())
}

/// Copies within GPU memory.
///
/// # Safety
///
/// Each copy's memory side, and its object side counted from the address `base`, must be memory that this GPU can
/// address.
pub(crate) unsafe fn copy_within_gpus<A: Access>(
    ordinal: u32,
    base: u64,
    copies: &Copies<'_>,
    deadline: Instant,
) -> Result<(), TransferError> {
    let mut queue = Queue::open(ordinal, A::FILLS_MEMORY, deadline)?;
    let (mut parts, mut bytes, tile_bytes) = (Vec::new(), 0, tile::size_for(copies.len()));
    let mut submit = |parts: &mut Vec<StridedCopy>| {
        let (device, has_staging) = (queue.device, queue.has_staging);
        let (slot, is_long) = (queue.next_slot(2)?, |part: &mut StridedCopy| part.run >= SHORTEST_LONE_RUN);
        let mut dma = Dma::new(device, slot.stream, A::FILLS_MEMORY, None, &|_| true);
        // SAFETY: the caller's promise, and the queue is drained before this function returns.
        unsafe {
            parts.extract_if(.., |part| is_long(part) || !has_staging).try_for_each(|part| dma.add(&part))?;
            dma.flush()?;
            launch::<A>(device, slot, 0, &std::mem::take(parts), tile_bytes, LOCAL_BLOCKS)
        }
    };
    let submitted = copies.at(base).try_for_each(|(base, copy)| {
        (0..copy.len()).step_by(LOCAL_BYTES as usize).try_for_each(|start| {
            copy.slice(start..start + LOCAL_BYTES, &mut |part| {
                bytes += part.len();
                parts.push(StridedCopy { object: base + part.object, ..part });
            });
            if bytes < LOCAL_BYTES {
                return Ok(());
            }
            bytes = 0;
            submit(&mut parts)
        })
    });
    submitted.and_then(|()| submit(&mut parts)).and(queue.drain())
}

/// Copies short runs within GPU memory, at little cost to the CPU. Each is its source, its target and its length.
///
/// # Safety
///
/// Both sides must be memory that this GPU can address, and no run may be longer than [`LONGEST_PAGE`].
pub(crate) unsafe fn copy_pages(
    ordinal: u32,
    pages: &[[u64; 3]],
    deadline: Instant,
) -> Result<(), TransferError> {
    if pages.is_empty() {
        return Ok(());
    }
    let mut queue = Queue::open(ordinal, true, deadline)?;
    let (device, has_staging) = (queue.device, queue.has_staging);
    let submitted = pages.chunks(SLOT_TILES).try_for_each(|pages| {
        let slot = queue.next_slot(2)?;
        if !has_staging {
            let mut dma = Dma::new(device, slot.stream, true, None, &|_| true);
            // SAFETY: the caller's promise, and the queue is drained before this function returns.
            pages.iter().try_for_each(|&[from, to, len]| unsafe {
                dma.add(&StridedCopy::contiguous(from, to, len))
            })?;
            return dma.flush();
        }
        // SAFETY: as above, and the slot is idle and has room for so many tiles.
        unsafe {
            for (position, &[from, to, len]) in pages.iter().enumerate() {
                slot.host_tiles.add(position).write(Tile::contiguous(from, to, len as u32));
            }
            launch_tiles(device, slot, pages.len(), LOCAL_BLOCKS)
        }
    });
    submitted.and(queue.drain())
}

/// Runs steps in no order, and returns the result of each.
///
/// # Safety
///
/// Their addresses must be aligned memory of this GPU for their operations, and nothing else may use what they write.
pub(crate) unsafe fn run_steps(
    ordinal: u32,
    steps: &[Step],
    deadline: Instant,
) -> Result<Vec<u64>, TransferError> {
    const _: () = assert!(size_of::<Step>() <= size_of::<Tile>());
    let (mut queue, mut results) = (Queue::open(ordinal, true, deadline)?, Vec::with_capacity(steps.len()));
    if !queue.has_staging {
        return Err(TransferError::Device("the GPU has no room for a kernel's lists".into()));
    }
    for steps in steps.chunks(SLOT_TILES) {
        let (kernel, slot) = (queue.device.compute_kernel, queue.next_slot(1)?);
        let (mut list, mut count, mut answers) = (slot.gpu_tiles, steps.len() as u32, slot.staging);
        let mut arguments: [*mut c_void; 3] =
            [(&raw mut list).cast(), (&raw mut count).cast(), (&raw mut answers).cast()];
        let (blocks, threads, arguments) =
            (count.min(LOCAL_BLOCKS), THREADS_PER_BLOCK, arguments.as_mut_ptr());
        // SAFETY: the caller's promise. The slot is idle, its lists have room for as many steps, the arguments match
        // `run_steps` in compute.cu, and the results are read once the stream is idle again.
        unsafe {
            slot.host_tiles.cast::<Step>().copy_from_nonoverlapping(steps.as_ptr(), steps.len());
            driver!(cuMemcpyAsync(slot.gpu_tiles, slot.host_tiles as u64, size_of_val(steps), slot.stream))?;
            driver!(cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                slot.stream,
                arguments,
                null_mut()
            ))?;
            driver!(cuMemcpyAsync(slot.host_tiles as u64, slot.staging, 8 * steps.len(), slot.stream))?;
            driver!(cuStreamSynchronize(slot.stream))?;
            results.extend_from_slice(std::slice::from_raw_parts(slot.host_tiles.cast::<u64>(), steps.len()));
        }
    }
    queue.drain().map(|()| results)
}

/// Remembers the last GPU allocation that it asked the driver about.
#[derive(Default)]
struct Allocations(Cell<(u64, u64)>);

impl Allocations {
    /// Whether the addresses lie in one allocation.
    fn has(&self, addresses: Range<u64>) -> bool {
        let (start, end) = self.0.get();
        if !(start..end).contains(&addresses.start) {
            self.0.set(device_range(addresses.start).map_or((0, 0), |(range, _)| (range.start, range.end)));
        }
        addresses.end <= self.0.get().1
    }
}

struct Queue {
    device: &'static Device,
    has_staging: bool,
    claim: Claim<'static>,
    /// Oldest first. Submitted work cannot be cancelled, so these bound how far a copy can overrun its deadline.
    in_flight: VecDeque<Slot>,
    deadline: Instant,
    _current: Current,
}

impl Queue {
    fn open(ordinal: u32, is_load: bool, deadline: Instant) -> Result<Self, TransferError> {
        let device = Device::get(ordinal)?;
        let current = device.enter()?;
        let slots = device.slots(&current)?;
        Ok(Self {
            device,
            has_staging: slots.has_staging,
            claim: slots.join(is_load),
            in_flight: VecDeque::new(),
            deadline,
            _current: current,
        })
    }

    /// # Safety
    ///
    /// The submission's addresses must stay valid until the queue is drained.
    unsafe fn submit<A: Access>(
        &mut self,
        Submission { direct, images, scattered, .. }: &Submission,
        host: &Pinning,
        allocations: &Allocations,
    ) -> Result<(), TransferError> {
        let device = self.device;
        let slot =
            self.next_slot(if scattered.is_empty() && !A::FILLS_MEMORY { DMA_DEPTH } else { SLOTS })?;
        let is_one_allocation = |range| allocations.has(range);
        let mut dma = Dma::new(device, slot.stream, A::FILLS_MEMORY, Some(host), &is_one_allocation);
        let staged =
            images.iter().map(|image| StridedCopy { memory: slot.staging + image.memory, ..image.clone() });
        // SAFETY: the caller's promise, and the staging memory is this slot's own.
        unsafe {
            if !A::FILLS_MEMORY {
                launch::<A>(device, slot, slot.staging, scattered, STAGED_TILE_BYTES, STAGED_BLOCKS)?;
            }
            direct.iter().cloned().chain(staged).try_for_each(|copy| dma.add(&copy))?;
            dma.flush()?;
            if A::FILLS_MEMORY {
                launch::<A>(device, slot, slot.staging, scattered, STAGED_TILE_BYTES, STAGED_BLOCKS)?;
            }
        }
        Ok(())
    }

    /// An idle slot, which counts as in flight from now on. At most `depth` are.
    fn next_slot(&mut self, depth: usize) -> Result<&Slot, TransferError> {
        let slot = loop {
            if self.in_flight.is_empty() {
                break self.claim.take(self.deadline)?;
            }
            if let Some(slot) = (self.in_flight.len() < depth).then(|| self.claim.try_take()).flatten() {
                break slot;
            }
            self.finish_oldest()?;
            if Instant::now() >= self.deadline {
                return Err(TransferError::Deadline);
            }
        };
        Ok(self.in_flight.push_back_mut(slot))
    }

    fn finish_oldest(&mut self) -> Result<(), TransferError> {
        let Some(slot) = self.in_flight.pop_front() else { return Ok(()) };
        // SAFETY: the stream is ours.
        let finished = unsafe { driver!(cuStreamSynchronize(slot.stream)) };
        self.claim.give_back(slot);
        finished
    }

    fn drain(&mut self) -> Result<(), TransferError> {
        (0..self.in_flight.len()).map(|_| self.finish_oldest()).fold(Ok(()), Result::and)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.drain().ok();
    }
}

/// Runs copies within GPU memory by the kernel. Their object sides count from the address `base`.
///
/// # Safety
///
/// Both sides must stay valid until the slot's stream is idle, and no earlier launch of the slot's may be in flight.
unsafe fn launch<A: Access>(
    device: &Device,
    slot: &Slot,
    base: u64,
    copies: &[StridedCopy],
    tile_bytes: u64,
    most_blocks: u32,
) -> Result<(), TransferError> {
    // SAFETY: the caller's promise, and it is only called with that many tiles written.
    let launch = |count| unsafe { launch_tiles(device, slot, count, most_blocks) };
    let (mut count, mut result) = (0, Ok(()));
    for copy in copies {
        tile::cut::<A>(base, copy, tile_bytes, &mut |tile| {
            if count == SLOT_TILES && result.is_ok() {
                // SAFETY: the stream is ours. Once it is idle, the list is free again.
                result = launch(count).and_then(|()| unsafe { driver!(cuStreamSynchronize(slot.stream)) });
                count = 0;
            }
            if result.is_ok() {
                // SAFETY: `count` is below the list's capacity, and no copy of the list is in flight.
                unsafe { slot.host_tiles.add(count).write(tile) };
                count += 1;
            }
        });
    }
    result.and_then(|()| if count > 0 { launch(count) } else { Ok(()) })
}

/// # Safety
///
/// The slot's first `count` tiles must be written, and name memory that stays valid until its stream is idle.
unsafe fn launch_tiles(
    device: &Device,
    slot: &Slot,
    count: usize,
    most_blocks: u32,
) -> Result<(), TransferError> {
    let (mut tiles, mut count, bytes) = (slot.gpu_tiles, count as u32, count * size_of::<Tile>());
    let blocks = count.min(most_blocks);
    let mut arguments: [*mut c_void; 2] = [(&raw mut tiles).cast(), (&raw mut count).cast()];
    let (kernel, threads, arguments) = (device.copy_kernel, THREADS_PER_BLOCK, arguments.as_mut_ptr());
    // SAFETY: the caller's promise, both lists are the slot's own, and the arguments match `copy_tiles`.
    unsafe {
        driver!(cuMemcpyAsync(slot.gpu_tiles, slot.host_tiles as u64, bytes, slot.stream))?;
        driver!(cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, slot.stream, arguments, null_mut()))
    }
}
