//! Computes on tensors where they lie: on a GPU if that has all the operands, and else on the copy threads.

mod rows;
mod scratch;
mod step;
mod task;

use std::{collections::BTreeMap, io};

pub use rows::{FP8_SCRATCH_BYTES, Rows};
pub(crate) use scratch::GpuBuffers;
pub use scratch::Scratch;
use scratch::Storage;
use shardwell_tensor::changes::Updates;
pub use step::Float;
use step::Operation;
pub(crate) use step::Step;
pub use task::Task;
use tokio::time::Instant;

use crate::{
    Access, After, Alias, Engine, Memory, Place, Placed, Plan, ReadOnly, Source, Target, TransferError,
    Writable, cuda, engine::in_real_time,
};

/// Tasks run in groups that close at this size, which bounds the copies of operands that have gaps.
const GROUP_BYTES: u64 = 160 << 20;

/// Where tasks run, and the operands that must be copied there and back.
struct Site<'t, 'a> {
    gpu: Option<u32>,
    /// The address of each operand, or its offset among the copies.
    operands: Vec<Result<u64, u64>>,
    copied_in: Vec<Placed<'t, 'a, ReadOnly>>,
    copied_out: Vec<Placed<'t, 'a, Writable>>,
    copied_bytes: u64,
}

impl<'t, 'a> Site<'t, 'a> {
    fn new(gpu: Option<u32>, tasks: &[&'t Task<'a>]) -> Self {
        let (copied_in, copied_out) = (Vec::new(), Vec::new());
        let mut site = Self { gpu, operands: Vec::new(), copied_in, copied_out, copied_bytes: 0 };
        for task in tasks {
            for (plan, size) in &task.inputs {
                let copy = site.add(plan, *size);
                site.copied_in.extend(copy);
            }
            for (plan, size) in &task.outputs {
                let copy = site.add(plan, *size);
                site.copied_out.extend(copy);
            }
        }
        site
    }

    fn add<A>(&mut self, plan: &'t Plan<'a, A>, element: u64) -> Option<Placed<'t, 'a, A>> {
        if let [only] = plan.steps()
            && (only.place.gpu() == self.gpu && only.copy.dims.is_empty())
            && only.copy.memory.is_multiple_of(element)
        {
            self.operands.push(Ok(only.copy.memory));
            return None;
        }
        let offset = self.copied_bytes;
        self.operands.push(Err(offset));
        self.copied_bytes += plan.len().next_multiple_of(Scratch::ALIGNMENT);
        Some(plan.placed(0..u64::MAX, offset))
    }
}

/// The GPU that has all of a task's operands, if its kernels can run.
fn gpu_of(task: &Task<'_>) -> Option<u32> {
    let inputs = task.inputs.iter().flat_map(|(plan, _)| plan.steps());
    let mut gpus =
        inputs.chain(task.outputs.iter().flat_map(|(plan, _)| plan.steps())).map(|step| step.place.gpu());
    let first = gpus.next()??;
    (gpus.all(|gpu| gpu == Some(first)) && cuda::can_compute(first)).then_some(first)
}

impl Engine {
    /// On the GPU if one is named and has room, and else on the host.
    pub fn scratch(&self, gpu: Option<u32>, len: u64) -> io::Result<Scratch> {
        let storage = match gpu.and_then(|ordinal| self.gpu_buffers.take(ordinal, len).ok()) {
            Some(memory) => Storage::Gpu(memory),
            None => Storage::Host(self.pool.mapping(len.max(1))?),
        };
        Ok(Scratch { storage, len })
    }

    /// Copies from a plan's memory to its offsets in a scratch, which is on the host or on that memory's GPU.
    pub fn fill(
        &self,
        scratch: &mut Scratch,
        plan: &Plan<'_, ReadOnly>,
        deadline: Instant,
    ) -> Result<(), TransferError> {
        Self::wait_for_gpus([&plan.into()], deadline)?;
        self.run_on_scratch(scratch, &[plan.into()], deadline)
    }

    /// The reverse of [`fill`](Self::fill).
    pub fn drain(
        &self,
        scratch: &Scratch,
        plan: &Plan<'_, Writable>,
        deadline: Instant,
    ) -> Result<(), TransferError> {
        Self::wait_for_gpus([&plan.into()], deadline)?;
        self.run_on_scratch(scratch, &[plan.into()], deadline)
    }

    /// Like [`fill`](Self::fill), into any memory that is where the plan's is. A scratch on the host is not enough for that.
    pub fn gather(
        &self,
        into: &Target<'_>,
        plan: &Plan<'_, ReadOnly>,
        deadline: Instant,
    ) -> Result<(), TransferError> {
        Self::wait_for_gpus([&plan.into()], deadline)?;
        Self::wait_for(into, deadline)?;
        // SAFETY: the target is borrowed for writing.
        unsafe { self.run_within(into, &[&plan.into()], deadline) }
    }

    /// Waits for the GPU work that memory must follow. Copies of the result wait for nothing.
    pub fn settle<'a, A>(
        mut memory: Memory<'a, A>,
        deadline: Instant,
    ) -> Result<Memory<'a, A>, TransferError> {
        Self::wait_for(&memory, deadline)?;
        if let Place::Cuda { after, .. } = &mut memory.place {
            *after = After::NOTHING;
        }
        Ok(memory)
    }

    /// Runs tasks whose outputs share no memory with any other operand. Each result is a digest, or else 0.
    pub fn compute(&self, tasks: &[Task<'_>], deadline: Instant) -> Result<Vec<u64>, TransferError> {
        let inputs = Vec::from_iter(tasks.iter().flat_map(|task| &task.inputs).map(|(plan, _)| plan.into()));
        let outputs =
            Vec::from_iter(tasks.iter().flat_map(|task| &task.outputs).map(|(plan, _)| plan.into()));
        Self::wait_for_gpus(&inputs, deadline)?;
        Self::wait_for_gpus(&outputs, deadline)?;
        let (mut results, mut rest) = (Vec::with_capacity(tasks.len()), tasks.iter().peekable());
        while let Some(first) = rest.next() {
            let (gpu, mut group, mut bytes) = (gpu_of(first), vec![first], first.bytes());
            while let Some(task) = rest.next_if(|task| bytes < GROUP_BYTES && gpu_of(task) == gpu) {
                group.push(task);
                bytes += task.bytes();
            }
            results.extend(self.compute_group(gpu, &group, bytes, deadline)?);
        }
        Ok(results)
    }

    /// Overwrites single elements, each of them once.
    pub fn scatter(
        &self,
        batches: &[(&Target<'_>, Updates)],
        deadline: Instant,
    ) -> Result<(), TransferError> {
        let size_of = |Updates { offsets, values }: &Updates| (values.len() / offsets.len().max(1)) as u64;
        let bytes = batches.iter().map(|(_, updates)| 64 * updates.offsets.len() as u64).sum();
        let is_inside = |(target, updates): &(&Target<'_>, Updates)| {
            let (size, last) = (size_of(updates), updates.offsets.iter().max());
            last.is_none_or(|last| (1..=16).contains(&size) && last.saturating_add(size) <= target.len())
        };
        if self.map(batches, bytes, is_inside).contains(&false) {
            return Err(TransferError::OutOfBounds);
        }
        let mut by_place = BTreeMap::<_, Vec<_>>::new();
        for batch in batches.iter().filter(|(_, updates)| !updates.offsets.is_empty()) {
            by_place.entry(batch.0.place).or_default().push(batch);
        }
        for (place, batches) in by_place {
            Self::wait_for(batches[0].0, deadline)?;
            let (mut lists, mut end, mut steps) = (Plan::default(), 0u64, Vec::new());
            let mut list = |bytes| {
                let (list, start) = (Source::from(bytes), end);
                end += list.len().next_multiple_of(8);
                let address = if place == Place::Host { list.address() } else { start };
                lists.push_pieces(&[list], start..u64::MAX).map(|()| address)
            };
            for (target, updates) in batches {
                let (extra, from) = (list(bytemuck::cast_slice(&updates.offsets))?, list(&updates.values)?);
                let (count, size) = (updates.offsets.len() as u32, size_of(updates) as u8);
                let (operation, to) = (Operation::Scatter, target.address());
                steps.push(Step { operation, from, to, extra, count, size, ..Step::default() });
            }
            match place.gpu() {
                // SAFETY: the offsets were checked against the borrowed targets, and the lists are borrowed too.
                None => drop(self.map(&steps, bytes, |step| unsafe { step.run_on_host() })),
                // SAFETY: as above.
                Some(ordinal) => unsafe { self.scatter_on_gpu(ordinal, &lists, end, steps, deadline) }?,
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The steps' targets must be borrowed memory of this GPU, and their lists are at offsets in `lists`.
    unsafe fn scatter_on_gpu(
        &self,
        ordinal: u32,
        lists: &Plan<'_, ReadOnly>,
        len: u64,
        mut steps: Vec<Step>,
        deadline: Instant,
    ) -> Result<(), TransferError> {
        let (mut on_host, mut upload) = (self.scratch(None, len)?, Plan::default());
        let mut on_gpu = Scratch { storage: Storage::Gpu(self.gpu_buffers.take(ordinal, len)?), len };
        let base = on_gpu.source().address();
        upload.push_pieces(&[on_gpu.target()], 0..len)?;
        self.fill(&mut on_host, lists, deadline)?;
        self.drain(&on_host, &upload, deadline)?;
        steps.iter_mut().for_each(|step| (step.from, step.extra) = (base + step.from, base + step.extra));
        // SAFETY: the caller's promise, and the lists are now where the steps say.
        unsafe { cuda::run_steps(ordinal, &steps, in_real_time(deadline)) }.map(drop)
    }

    fn compute_group(
        &self,
        gpu: Option<u32>,
        tasks: &[&Task<'_>],
        bytes: u64,
        deadline: Instant,
    ) -> Result<Vec<u64>, TransferError> {
        let site = Site::new(gpu, tasks);
        let copies = self.scratch(gpu.filter(|_| site.copied_bytes > 0), site.copied_bytes)?;
        if site.copied_bytes > 0 && copies.source().gpu() != gpu {
            return self.compute_group(None, tasks, bytes, deadline);
        }
        let base = copies.source().address();
        let addresses =
            Vec::from_iter(site.operands.iter().map(|at| at.unwrap_or_else(|offset| base + offset)));
        let (mut steps, mut ends, mut addresses) = (Vec::new(), Vec::new(), &addresses[..]);
        for task in tasks {
            task.cut(
                addresses.split_off(..task.inputs.len() + task.outputs.len()).unwrap_or_default(),
                &mut steps,
            )?;
            ends.push(steps.len());
        }
        self.run_on_scratch(&copies, &site.copied_in, deadline)?;
        let results = match gpu {
            // SAFETY: the steps stay within the operands, which are borrowed, aligned and on this GPU, or within the copies.
            Some(ordinal) => unsafe { cuda::run_steps(ordinal, &steps, in_real_time(deadline)) }?,
            // SAFETY: as above, on the host.
            None => self.map(&steps, bytes, |step| unsafe { step.run_on_host() }),
        };
        self.run_on_scratch(&copies, &site.copied_out, deadline)?;
        let sum = |start: &mut usize, end: usize| {
            Some(results[std::mem::replace(start, end)..end].iter().copied().fold(0, u64::wrapping_add))
        };
        Ok(ends.into_iter().scan(0, sum).collect())
    }

    /// If the plans' memory is read, nothing else may use the scratch.
    fn run_on_scratch<A: Access>(
        &self,
        scratch: &Scratch,
        plans: &[Placed<'_, '_, A>],
        deadline: Instant,
    ) -> Result<(), TransferError> {
        match &scratch.storage {
            Storage::Host(mapping) => self.run_placed(mapping, &Vec::from_iter(plans), deadline),
            // SAFETY: the scratch is borrowed, and exclusively if it is written to.
            Storage::Gpu(_) => unsafe {
                self.run_within(&scratch.source(), &Vec::from_iter(plans), deadline)
            },
        }
    }

    fn wait_for<A>(memory: &Memory<'_, A>, deadline: Instant) -> Result<(), TransferError> {
        let Place::Cuda { ordinal, after } = memory.place else { return Ok(()) };
        // SAFETY: a stream stays valid for as long as the memory that names it is borrowed.
        unsafe { cuda::wait(ordinal, after, in_real_time(deadline)) }
    }
}
