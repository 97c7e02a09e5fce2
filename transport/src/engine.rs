//! Runs a plan against memory that this process has mapped.

use std::{io, sync::Arc, time::Instant};

use parking_lot::Mutex;
use shardwell_tensor::StridedCopy;

use crate::{
    Access, Buffer, Memory, Place, Placed, Plan, Segment, Target, TransferError, Writable,
    buffer::Buffers,
    compute::GpuBuffers,
    cuda,
    mapping::Mapping,
    plan::{Copies, Step, windows},
    rdma::Pinned,
    segment::Payload,
    shm::HostCopier,
};

/// Bytes that go through a pinned buffer at a time when a GPU cannot reach the other side.
pub(crate) const GPU_STAGING_BYTES: u64 = 4 << 20;

/// The copy threads and buffers of one client or node.
#[derive(Debug, Default)]
pub struct Engine {
    host: HostCopier,
    pub(crate) pool: Buffers,
    pub(crate) gpu_buffers: GpuBuffers,
}

impl Engine {
    /// A buffer for a read's result. Its contents are arbitrary.
    pub fn buffer(&self, len: u64) -> io::Result<Buffer> {
        self.pool.buffer(len)
    }

    /// Frees the idle buffers, which may be pinned.
    pub fn trim(&self) {
        self.pool.trim();
        self.gpu_buffers.trim();
    }

    /// Lets RDMA reach a segment of this process's own without a copy.
    pub fn adopt(&self, segment: &Segment) {
        segment.pinned().into_iter().for_each(|pinned| drop(self.pool.pins.add(pinned.clone())));
    }

    /// Lets RDMA reach memory without a copy, for as long as the result is kept. It is registered when first used.
    ///
    /// # Safety
    ///
    /// Host memory must stay mapped to the same pages until the result is dropped.
    pub unsafe fn pin(&self, memory: &Target<'_>) -> Arc<Pinned> {
        // SAFETY: the caller's promise. A plan keeps its memory borrowed, and so its owner from letting go.
        self.pool.pins.add(unsafe { Pinned::new(memory.range(), memory.place(), false, u64::MAX) })
    }

    /// Like `pin`, for GPU memory only. Host memory can be freed and its addresses reused with nothing to show for it.
    pub fn pin_if_on_gpu(&self, memory: &Target<'_>) -> Option<Arc<Pinned>> {
        // SAFETY: a GPU range is only used while it is still the same allocation.
        (memory.place() != Place::Host).then(|| unsafe { self.pin(memory) })
    }

    /// Waits for the GPU work that plans must follow. No path waits again, so a call that copies in many pieces is not held
    /// up by work that was submitted after it began.
    pub fn wait_for_gpus<'p, A: 'p>(
        plans: impl IntoIterator<Item = &'p Placed<'p, 'p, A>>,
        deadline: tokio::time::Instant,
    ) -> Result<(), TransferError> {
        let mut waited = Vec::new();
        for steps in plans.into_iter().flat_map(|plan| plan.unshifted().0.by_place()) {
            if let place @ Place::Cuda { ordinal, after } = steps[0].place
                && !waited.contains(&place)
            {
                // SAFETY: a stream stays valid for as long as the memory that names it is borrowed.
                unsafe { cuda::wait(ordinal, after, in_real_time(deadline)) }?;
                waited.push(place);
            }
        }
        Ok(())
    }

    /// Runs plans whose object offsets are offsets in `segment`, which [reaches](Segment::reaches) them. The caller has
    /// [waited for the GPUs](Self::wait_for_gpus). The copy is over when this returns.
    pub fn run<A: Access>(
        &self,
        segment: &Segment,
        plans: &[&Placed<'_, '_, A>],
        deadline: tokio::time::Instant,
    ) -> Result<(), TransferError> {
        let memory = match &segment.payload {
            Payload::Host(mapping) => return self.run_placed(mapping, plans, deadline),
            Payload::Gpu { memory, .. } => memory,
            Payload::Disk(_) => return Err(TransferError::OutOfBounds),
        };
        let deadline = in_real_time(deadline);
        for (place, copies) in Copies::sorted(plans.iter().copied(), segment.capacity())? {
            let unreachable = || TransferError::Device("a node's GPU memory is out of reach".into());
            let Place::Cuda { ordinal, .. } = place else { return Err(unreachable()) };
            let base = memory.address(ordinal).ok_or_else(unreachable)?;
            // SAFETY: a plan's memory is borrowed for its lifetime, and its offsets are within the segment.
            unsafe { cuda::copy_within_gpus::<A>(ordinal, base, &copies, deadline) }?;
        }
        Ok(())
    }

    /// Runs a plan against a small slice: fills the plan's memory from `bytes`, or `bytes` from its memory.
    pub fn run_on_bytes<A: Access>(
        &self,
        bytes: &mut [u8],
        plan: &Plan<'_, A>,
        deadline: tokio::time::Instant,
    ) -> Result<(), TransferError> {
        let staging = self.pool.mapping(bytes.len().max(1) as u64)?;
        let staged = staging.start() as *mut u8;
        // SAFETY: the staging buffer is ours alone and at least as long as `bytes`.
        unsafe { staged.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Self::wait_for_gpus([&plan.into()], deadline)?;
        self.run_on(&staging, plan, deadline)?;
        // SAFETY: as above.
        unsafe { staged.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    /// Does `work` for each item, on as many threads as are worth it for so many bytes.
    pub fn map<T: Sync, R: Send>(&self, items: &[T], bytes: u64, work: impl Fn(&T) -> R + Sync) -> Vec<R> {
        let mut results = Vec::from_iter(items.iter().map(|_| None));
        let pairs = Mutex::new(items.iter().zip(&mut results));
        let next = || pairs.lock().next();
        self.host
            .share(bytes, || std::iter::from_fn(next).for_each(|(item, result)| *result = Some(work(item))));
        results.into_iter().flatten().collect()
    }

    /// Runs plans whose object offsets are offsets in `object`, which is where their memory is.
    ///
    /// # Safety
    ///
    /// If the plans' memory is read, `object` must be writable.
    pub(crate) unsafe fn run_within<A: Access, B>(
        &self,
        object: &Memory<'_, B>,
        plans: &[&Placed<'_, '_, A>],
        deadline: tokio::time::Instant,
    ) -> Result<(), TransferError> {
        let deadline = in_real_time(deadline);
        for (place, copies) in Copies::sorted(plans.iter().copied(), object.len)? {
            match place.gpu() {
                gpu if gpu != object.place.gpu() => return Err(TransferError::OutOfBounds),
                Some(ordinal) => {
                    // SAFETY: the caller's promise, both sides are borrowed, and the offsets are within the object.
                    unsafe { cuda::copy_within_gpus::<A>(ordinal, object.start, &copies, deadline) }?
                }
                // SAFETY: as above.
                None => unsafe { self.host.run::<A>(object.start, &copies, deadline) }?,
            }
        }
        Ok(())
    }

    pub(crate) fn run_on<A: Access>(
        &self,
        mapping: &Mapping,
        plan: &Plan<'_, A>,
        deadline: tokio::time::Instant,
    ) -> Result<(), TransferError> {
        self.run_placed(mapping, &[&plan.into()], deadline)
    }

    pub(crate) fn run_placed<A: Access>(
        &self,
        mapping: &Mapping,
        plans: &[&Placed<'_, '_, A>],
        deadline: tokio::time::Instant,
    ) -> Result<(), TransferError> {
        let deadline = in_real_time(deadline);
        for (place, copies) in Copies::sorted(plans.iter().copied(), mapping.len())? {
            let Place::Cuda { ordinal, .. } = place else {
                // SAFETY: a plan's memory is borrowed for its lifetime, and its offsets are within the mapping.
                unsafe { self.host.run::<A>(mapping.start(), &copies, deadline) }?;
                continue;
            };
            // SAFETY: as for the host.
            match unsafe { cuda::copy_with_host::<A>(ordinal, mapping, &copies, deadline) } {
                Err(TransferError::CannotPin) => self.run_staged::<A>(ordinal, mapping, &copies, deadline)?,
                copied => copied?,
            }
        }
        Ok(())
    }

    /// The slow way round, for a mapping that CUDA refused to register.
    fn run_staged<A: Access>(
        &self,
        ordinal: u32,
        mapping: &Mapping,
        copies: &Copies<'_>,
        deadline: Instant,
    ) -> Result<(), TransferError> {
        let staging = self.pool.mapping(GPU_STAGING_BYTES)?;
        let step = |copy| Step { copy, place: Place::Host };
        let steps = copies
            .at(0)
            .map(|(shift, copy)| step(StridedCopy { object: copy.object + shift, ..copy.clone() }));
        for window in windows(steps, GPU_STAGING_BYTES) {
            let (mut position, mut on_gpu, mut on_host) = (0, Vec::new(), Vec::new());
            for Step { copy, .. } in window {
                on_gpu.push(step(copy.packed(position)));
                let stored = copy.mirrored().packed(position);
                on_host.push(step(StridedCopy { memory: stored.memory + mapping.start(), ..stored }));
                position += copy.len();
            }
            let (on_gpu, on_host) = (Copies::of(&on_gpu), Copies::of(&on_host));
            // SAFETY: a window fits the staging buffer, the GPU side is the plan's borrowed memory, and the
            // host side is the part of `mapping` that `run_placed` checked.
            unsafe {
                if A::FILLS_MEMORY {
                    self.host.run::<crate::ReadOnly>(staging.start(), &on_host, deadline)?;
                    cuda::copy_with_host::<A>(ordinal, &staging, &on_gpu, deadline)?;
                } else {
                    cuda::copy_with_host::<A>(ordinal, &staging, &on_gpu, deadline)?;
                    self.host.run::<Writable>(staging.start(), &on_host, deadline)?;
                }
            }
        }
        Ok(())
    }
}

/// The copy threads and the GPU run in real time, whatever clock the caller is on.
pub(crate) fn in_real_time(deadline: tokio::time::Instant) -> Instant {
    Instant::now() + deadline.saturating_duration_since(tokio::time::Instant::now())
}
