//! Hands copies to the GPU's copy engines, in as few driver calls as their shapes allow.

use cudarc::driver::sys::{self, CUmemorytype::CU_MEMORYTYPE_UNIFIED, CUresult, CUstream};
use shardwell_tensor::{Dim, StridedCopy};

use super::{check, device::Device, driver, pinning::Pinning, schedule::as_rows};
use crate::TransferError;

/// The driver is locked for a whole batch, at about 0.5 µs for each run, and the engine's launches wait meanwhile.
const BATCH_RUNS: usize = 256;
/// Shorter runs go as the rows of a two-dimensional copy where they can, and longer ones are cheaper in a batch.
const SHORTEST_PLAIN_RUN: u64 = 64 << 10;

/// Collects runs for one stream.
pub(super) struct Dma<'a> {
    device: &'static Device,
    stream: CUstream,
    fills_memory: bool,
    /// The object's side, if that is host memory.
    host: Option<&'a Pinning>,
    is_one_allocation: &'a dyn Fn(std::ops::Range<u64>) -> bool,
    sources: Vec<u64>,
    targets: Vec<u64>,
    sizes: Vec<usize>,
}

impl<'a> Dma<'a> {
    pub fn new(
        device: &'static Device,
        stream: CUstream,
        fills_memory: bool,
        host: Option<&'a Pinning>,
        is_one_allocation: &'a dyn Fn(std::ops::Range<u64>) -> bool,
    ) -> Self {
        Self {
            device,
            stream,
            fills_memory,
            host,
            is_one_allocation,
            sources: Vec::new(),
            targets: Vec::new(),
            sizes: Vec::new(),
        }
    }

    /// # Safety
    ///
    /// Both sides of the copy are addresses, which must stay valid until the stream is idle.
    pub unsafe fn add(&mut self, copy: &StridedCopy) -> Result<(), TransferError> {
        let (mut start, end, mut result) = (copy.object, copy.object_end(), Ok(()));
        while start < end && result.is_ok() {
            let part_end = self.host.map_or(Ok(end), |host| host.reach(start, self.device))?;
            copy.clip(start..part_end, &mut |part| {
                if result.is_ok() {
                    // SAFETY: the caller's promise covers any part of the copy.
                    result = unsafe { self.add_within_part(&part) };
                }
            });
            start = part_end;
        }
        result
    }

    /// # Safety
    ///
    /// As for `add`.
    unsafe fn add_within_part(&mut self, copy: &StridedCopy) -> Result<(), TransferError> {
        let rows = as_rows(copy, self.device.max_pitch).filter(|_| {
            copy.run < SHORTEST_PLAIN_RUN && copy.memory_bounds().is_some_and(self.is_one_allocation)
        });
        let mut result = Ok(());
        copy.for_each_outer(copy.dims.len() - usize::from(rows.is_some()), &mut |object, memory| {
            if result.is_ok() {
                // SAFETY: the caller's promise covers any part of the copy.
                result = unsafe {
                    match rows {
                        Some(rows) => self.add_rows(object, memory, copy.run, rows),
                        None => self.add_run(object, memory, copy.run),
                    }
                };
            }
        });
        result
    }

    /// # Safety
    ///
    /// As for `add`.
    unsafe fn add_rows(
        &mut self,
        object: u64,
        memory: u64,
        run: u64,
        rows: &Dim,
    ) -> Result<(), TransferError> {
        let (stored, held) = ((object, rows.object_stride as usize), (memory, rows.memory_stride as usize));
        let (source, target) = if self.fills_memory { (stored, held) } else { (held, stored) };
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CU_MEMORYTYPE_UNIFIED,
            srcHost: std::ptr::null(),
            srcDevice: source.0,
            srcArray: std::ptr::null_mut(),
            srcPitch: source.1,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CU_MEMORYTYPE_UNIFIED,
            dstHost: std::ptr::null_mut(),
            dstDevice: target.0,
            dstArray: std::ptr::null_mut(),
            dstPitch: target.1,
            WidthInBytes: run as usize,
            Height: rows.count as usize,
        };
        // SAFETY: the caller's promise.
        match unsafe { sys::cuMemcpy2DAsync_v2(&copy, self.stream) } {
            // The driver may refuse a pitch, or rows with unmapped addresses between them.
            CUresult::CUDA_ERROR_INVALID_VALUE => (0..rows.count).try_for_each(|row| {
                let (object, memory) = rows.advance(object, memory, row);
                // SAFETY: the caller's promise.
                unsafe { self.add_run(object, memory, run) }
            }),
            result => check("cuMemcpy2DAsync", result),
        }
    }

    /// # Safety
    ///
    /// As for `add`.
    unsafe fn add_run(&mut self, object: u64, memory: u64, run: u64) -> Result<(), TransferError> {
        let (source, target) = if self.fills_memory { (object, memory) } else { (memory, object) };
        self.sources.push(source);
        self.targets.push(target);
        self.sizes.push(run as usize);
        if self.sizes.len() == BATCH_RUNS { self.flush() } else { Ok(()) }
    }

    /// Submits the runs that are still collected.
    pub fn flush(&mut self) -> Result<(), TransferError> {
        let Self { sources, targets, sizes, stream, .. } = self;
        let result = if self.device.has_batch && sizes.len() > 1 {
            let nowhere =
                sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_INVALID, id: 0 };
            let mut attributes = sys::CUmemcpyAttributes {
                srcAccessOrder: sys::CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
                srcLocHint: nowhere,
                dstLocHint: nowhere,
                flags: sys::CUmemcpyFlags::CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE as u32,
            };
            let (to, from, count) = (targets.as_mut_ptr(), sources.as_mut_ptr(), sizes.len());
            // SAFETY: the driver has the call, the three lists are equally long, and `add`'s caller vouched for the runs.
            unsafe {
                driver!(cuMemcpyBatchAsync(
                    to,
                    from,
                    sizes.as_mut_ptr(),
                    count,
                    &mut attributes,
                    &mut 0,
                    1,
                    &mut 0,
                    *stream
                ))
            }
        } else {
            // SAFETY: `add`'s caller vouched for the runs.
            (0..sizes.len()).try_for_each(|n| unsafe {
                driver!(cuMemcpyAsync(targets[n], sources[n], sizes[n], *stream))
            })
        };
        sources.clear();
        targets.clear();
        sizes.clear();
        result
    }
}
