//! Submits copies to one GPU in bounded slices, and never returns with any in flight.

use std::{
    ffi::c_void,
    ops::RangeInclusive,
    ptr::null_mut,
    time::{Duration, Instant},
};

use cudarc::driver::sys::{self, CUresult};
use shardwell_store::size::format_size;
use shardwell_tensor::StridedCopy;

use super::{
    check,
    device::{Current, Device, Lane, TILE_CAPACITY},
    driver,
    tile::{self, Tile},
};
use crate::{Access, After, TransferError, mapping::Mapping, plan::Copies};

/// A run this long is worth a DMA call of its own, which leaves the GPU's cores to the caller.
const SHORTEST_DMA: u64 = 1 << 20;
/// Launching early lets the GPU work while the rest of the tiles are made. Later launches grow.
const LAUNCH_TILES: RangeInclusive<usize> = 256..=4096;
const THREADS_PER_BLOCK: u32 = 256;

/// What suits the other side of a copy.
#[derive(Debug)]
struct Pace {
    blocks: u32,
    /// Submitted work cannot be cancelled, so this bounds how far a copy can overrun its deadline.
    slice_bytes: u64,
}

/// These blocks fill a PCIe link, and leave room for the caller's kernels.
const HOST: Pace = Pace { blocks: 128, slice_bytes: 512 << 20 };
const GPU: Pace = Pace { blocks: 1024, slice_bytes: 4 << 30 };

/// Host memory that is pinned and mapped for every GPU.
#[derive(Debug)]
pub(crate) struct Registration {
    device: &'static Device,
    start: u64,
    process: u32,
}

impl Drop for Registration {
    fn drop(&mut self) {
        // CUDA does not survive a fork.
        if self.process == std::process::id()
            && let Ok(_current) = self.device.enter()
        {
            // SAFETY: the range was registered, and no copy outlives its borrow of the mapping.
            unsafe { driver!(cuMemHostUnregister(self.start as *mut c_void)) }.ok();
        }
    }
}

#[derive(Debug)]
pub(crate) struct Queue {
    device: &'static Device,
    lane: Lane,
    deadline: Instant,
    /// Tiles written to the lane, and how many of them are launched.
    written: usize,
    launched: usize,
    submitted_bytes: u64,
    pace: Pace,
    _current: Current,
}

impl Queue {
    /// Waits until the caller's earlier work on the device is done.
    pub fn open(ordinal: u32, after: After, deadline: Instant) -> Result<Self, TransferError> {
        let device = Device::get(ordinal)?;
        let current = device.enter()?;
        let lane = device.take_lane(&current)?;
        let queue = Self {
            device,
            lane,
            deadline,
            written: 0,
            launched: 0,
            submitted_bytes: 0,
            pace: HOST,
            _current: current,
        };
        match after {
            // SAFETY: the context is current.
            After::Device => unsafe { driver!(cuCtxSynchronize()) }?,
            After::Stream(stream) => queue.wait_for(stream)?,
        }
        Ok(queue)
    }

    /// For copies whose other side is GPU memory too.
    pub fn within_gpus(mut self) -> Self {
        self.pace = GPU;
        self
    }

    /// Polls instead of making our stream wait, so that the deadline can still end the call.
    fn wait_for(&self, stream: u64) -> Result<(), TransferError> {
        // SAFETY: the event is ours, and whoever named the stream promised that it is valid.
        unsafe { driver!(cuEventRecord(self.lane.event, stream as sys::CUstream)) }?;
        let spin_until = Instant::now() + Duration::from_micros(200);
        loop {
            // SAFETY: the event is ours.
            match (unsafe { sys::cuEventQuery(self.lane.event) }, Instant::now()) {
                (CUresult::CUDA_ERROR_NOT_READY, now) if now >= self.deadline => {
                    return Err(TransferError::Deadline);
                }
                (CUresult::CUDA_ERROR_NOT_READY, now) if now < spin_until => std::hint::spin_loop(),
                (CUresult::CUDA_ERROR_NOT_READY, _) => std::thread::sleep(Duration::from_micros(50)),
                (result, _) => return check("cuEventQuery", result),
            }
        }
    }

    /// The mapping's address on this GPU, or `None` if CUDA refuses to register it.
    pub fn address_of(&self, mapping: &Mapping) -> Option<u64> {
        let start = mapping.start() as *mut c_void;
        let register = || {
            let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
            // SAFETY: the range is the mapping, which drops its registration before it is unmapped.
            let registered = unsafe { driver!(cuMemHostRegister_v2(start, mapping.len() as usize, flags)) };
            if let Err(error) = &registered {
                let size = format_size(mapping.len());
                tracing::warn!(
                    "GPU copies will be staged, and slower: cannot pin {size} of host memory: {error}"
                );
            }
            registered.ok().map(|()| Registration {
                device: self.device,
                start: mapping.start(),
                process: std::process::id(),
            })
        };
        mapping.registration.get_or_init(register).as_ref()?;
        let mut address = 0;
        // SAFETY: the range is registered, and the out-pointer is a local.
        unsafe { driver!(cuMemHostGetDevicePointer_v2(&mut address, start, 0)) }.ok().map(|()| address)
    }

    /// # Safety
    ///
    /// Each copy's memory side must be valid memory of this GPU, and its object side, counted from `base`,
    /// must be memory that this GPU can address.
    pub unsafe fn run<A: Access>(&mut self, base: u64, copies: &Copies<'_>) -> Result<(), TransferError> {
        let tile_bytes = tile::size_for(copies.len());
        // SAFETY: the caller's promise.
        let submitted =
            copies.at(base).try_for_each(|(base, copy)| unsafe { self.submit::<A>(base, copy, tile_bytes) });
        let launched = submitted.and_then(|()| self.launch());
        launched.and(self.drain())
    }

    /// # Safety
    ///
    /// As for `run`.
    unsafe fn submit<A: Access>(
        &mut self,
        base: u64,
        copy: &StridedCopy,
        tile_bytes: u64,
    ) -> Result<(), TransferError> {
        let mut result = Ok(());
        if copy.run < SHORTEST_DMA {
            tile::cut::<A>(base, copy, tile_bytes, &mut |tile| {
                if result.is_ok() {
                    result = self.push(tile);
                }
            });
            return result;
        }
        copy.for_each_run(&mut |object, memory| {
            let (from, to) = if A::FILLS_MEMORY { (base + object, memory) } else { (memory, base + object) };
            for at in (0..copy.run).step_by(self.pace.slice_bytes as usize) {
                let len = self.pace.slice_bytes.min(copy.run - at);
                if result.is_ok() {
                    result = self.make_room(len).and_then(|()| {
                        // SAFETY: the caller's promise covers this part of a run, and `run` drains the stream.
                        unsafe { driver!(cuMemcpyAsync(to + at, from + at, len as usize, self.lane.stream)) }
                    });
                }
            }
        });
        result
    }

    fn push(&mut self, tile: Tile) -> Result<(), TransferError> {
        self.make_room(tile.len())?;
        // SAFETY: `make_room` leaves `written` below the capacity, and the GPU reads only launched tiles.
        unsafe { self.lane.tiles.add(self.written).write(tile) };
        self.written += 1;
        let due = (3 * self.launched).clamp(*LAUNCH_TILES.start(), *LAUNCH_TILES.end());
        if self.written - self.launched == due { self.launch() } else { Ok(()) }
    }

    /// Ends the current slice if it is full.
    fn make_room(&mut self, bytes: u64) -> Result<(), TransferError> {
        if self.written == TILE_CAPACITY || self.submitted_bytes + bytes > self.pace.slice_bytes {
            self.launch()?;
            self.drain()?;
            if Instant::now() >= self.deadline {
                return Err(TransferError::Deadline);
            }
        }
        self.submitted_bytes += bytes;
        Ok(())
    }

    fn launch(&mut self) -> Result<(), TransferError> {
        let (mut first, mut count) =
            (self.lane.tiles.wrapping_add(self.launched), (self.written - self.launched) as u32);
        if count == 0 {
            return Ok(());
        }
        self.launched = self.written;
        let (kernel, stream, blocks) = (self.device.kernel, self.lane.stream, count.min(self.pace.blocks));
        let mut arguments: [*mut c_void; 2] = [(&raw mut first).cast(), (&raw mut count).cast()];
        // SAFETY: the arguments match `copy_tiles`, and the tiles stay untouched until `drain`.
        unsafe {
            driver!(cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                THREADS_PER_BLOCK,
                1,
                1,
                0,
                stream,
                arguments.as_mut_ptr(),
                null_mut()
            ))
        }
    }

    fn drain(&mut self) -> Result<(), TransferError> {
        (self.written, self.launched, self.submitted_bytes) = (0, 0, 0);
        // SAFETY: the stream is ours.
        unsafe { driver!(cuStreamSynchronize(self.lane.stream)) }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.device.return_lane(self.lane);
    }
}
