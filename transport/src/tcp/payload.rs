//! Moves a plan's payload through a stream. Long host runs go directly; short runs and GPU memory pass
//! through a staging buffer. Clients, nodes and direct endpoints use the same code.

use std::{
    future::poll_fn,
    io::{self, IoSlice, IoSliceMut},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::{io::AsyncWriteExt, time::Instant};

use super::STALL_TIMEOUT;
use crate::{
    Access, Engine, Place, Plan, ReadOnly, TransferError, Writable,
    engine::GPU_STAGING_BYTES,
    mapping::Mapping,
    net::{Stream, within},
    plan::Step,
    pool::Pooled,
};

const SHORTEST_DIRECT_RUN: u64 = 2048;
/// Below this a second system call costs more than an extra copy.
pub(crate) const SMALL_PAYLOAD: u64 = 16 << 10;
/// Small enough to stay in the cache between the two copies.
const HOST_STAGING_BYTES: u64 = 256 << 10;
/// Buffers in one system call. Their descriptors are rebuilt for each call, and few are filled by one.
const SLICES_PER_CALL: usize = 128;

/// Addresses and lengths in host memory.
type Slices = Vec<(u64, usize)>;

/// How long a payload may take.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Limit {
    deadline: Instant,
    /// For each byte.
    stall: Duration,
    is_strict: bool,
}

impl Limit {
    /// Gives up on a silent peer early, since another may do.
    pub fn unless_stalled(deadline: Instant) -> Self {
        Self { deadline, stall: STALL_TIMEOUT, is_strict: false }
    }

    /// Moves no byte after the deadline. The caller ends the wait.
    pub fn strict(deadline: Instant) -> Self {
        Self { deadline, stall: Duration::MAX, is_strict: true }
    }
}

/// Whether [`send`] hands the stream only the plan's own memory, and no buffer that it reuses.
pub(crate) fn is_unstaged(plan: &Plan<'_, ReadOnly>) -> bool {
    let cutter = Cutter { plan, stage_all: plan.len() <= SMALL_PAYLOAD, staging: None, step: 0, taken: 0 };
    plan.steps().iter().all(|step| cutter.is_direct(step))
}

/// Sends `prefix`, the payload, and what `suffix` returns. `suffix` runs after the memory has been read.
pub(crate) async fn send(
    stream: &mut dyn Stream,
    engine: &Engine,
    prefix: &[u8],
    plan: &Plan<'_, ReadOnly>,
    suffix: impl FnOnce() -> Vec<u8>,
    limit: Limit,
) -> Result<(), TransferError> {
    let mut cutter = Cutter::new(engine, plan, plan.len() <= SMALL_PAYLOAD)?;
    let mut slices = vec![(prefix.as_ptr() as u64, prefix.len())];
    loop {
        let (staged, any_direct) = cutter.next(&mut slices);
        if let Some(staging) = &cutter.staging {
            engine.run_on(staging, &staged, limit.deadline)?;
        }
        if cutter.is_done() && !any_direct {
            break;
        }
        // SAFETY: the slices lie in `prefix`, the staging buffer and the plan's borrowed memory.
        unsafe { write_all(stream, &mut slices, limit) }.await?;
    }
    let suffix = suffix();
    slices.push((suffix.as_ptr() as u64, suffix.len()));
    // SAFETY: as above, and `suffix` outlives the call.
    unsafe { write_all(stream, &mut slices, limit) }.await?;
    Ok(within(limit.stall, stream.flush()).await?)
}

/// Receives the payload, and then fills `suffix`.
pub(crate) async fn receive(
    stream: &mut dyn Stream,
    engine: &Engine,
    plan: &Plan<'_, Writable>,
    suffix: &mut [u8],
    limit: Limit,
) -> Result<(), TransferError> {
    let mut cutter = Cutter::new(engine, plan, false)?;
    let mut slices = Slices::new();
    loop {
        let (staged, _) = cutter.next(&mut slices);
        if cutter.is_done() {
            slices.push((suffix.as_mut_ptr() as u64, suffix.len()));
        }
        // SAFETY: the slices lie in `suffix`, the staging buffer and the plan's writable borrowed memory.
        unsafe { read_exact(stream, &mut slices, limit) }.await?;
        if let Some(staging) = &cutter.staging {
            engine.run_on(staging, &staged, limit.deadline)?;
        }
        if cutter.is_done() {
            return Ok(());
        }
    }
}

/// Cuts a plan into rounds that each need the staging buffer at most once.
struct Cutter<'p, 'a, A> {
    plan: &'p Plan<'a, A>,
    stage_all: bool,
    staging: Option<Pooled<Mapping>>,
    step: usize,
    /// Payload of the current step that earlier rounds took.
    taken: u64,
}

impl<'p, 'a, A: Access> Cutter<'p, 'a, A> {
    fn new(engine: &Engine, plan: &'p Plan<'a, A>, stage_all: bool) -> io::Result<Self> {
        let mut cutter = Self { plan, stage_all, staging: None, step: 0, taken: 0 };
        let staged = plan.steps().iter().filter(|step| !cutter.is_direct(step));
        let size = staged
            .map(|step| if step.place == Place::Host { HOST_STAGING_BYTES } else { GPU_STAGING_BYTES })
            .max();
        cutter.staging = size.map(|size| engine.pool.mapping(size)).transpose()?;
        Ok(cutter)
    }

    fn is_direct(&self, step: &Step) -> bool {
        let long = step.copy.run >= SHORTEST_DIRECT_RUN
            || (step.copy.dims.is_empty() && self.plan.steps().len() < 16);
        step.place == Place::Host && long && !self.stage_all
    }

    fn is_done(&self) -> bool {
        self.step == self.plan.steps().len()
    }

    /// Appends the next round's slices. Returns its copies to or from the staging buffer, and whether any
    /// slice points into the plan's own memory.
    fn next(&mut self, slices: &mut Slices) -> (Plan<'a, A>, bool) {
        let (mut staged, mut filled, mut any_direct) = (Plan::default(), 0, false);
        let mut append = |address: u64, len: u64| match slices.last_mut() {
            Some((last, last_len)) if *last + *last_len as u64 == address => *last_len += len as usize,
            _ => slices.push((address, len as usize)),
        };
        while let Some(step @ Step { copy, place }) = self.plan.steps().get(self.step) {
            match self.staging.as_ref().filter(|_| !self.is_direct(step)) {
                None => {
                    copy.for_each_run(&mut |_, memory| append(memory, copy.run));
                    any_direct = true;
                }
                Some(staging) => {
                    let len = (copy.len() - self.taken).min(staging.len() - filled);
                    append(staging.start() + filled, len);
                    copy.slice(self.taken..self.taken + len, &mut |part| {
                        staged.push_step(Step { copy: part.packed(filled), place: *place });
                        filled += part.len();
                    });
                    self.taken += len;
                    if self.taken < copy.len() {
                        break;
                    }
                }
            }
            (self.step, self.taken) = (self.step + 1, 0);
        }
        (staged, any_direct)
    }
}

/// # Safety
///
/// The slices must be readable until the future ends.
async unsafe fn write_all(stream: &mut dyn Stream, slices: &mut Slices, limit: Limit) -> io::Result<()> {
    drain(slices, limit, |cx, slices| {
        let view = |&(address, len): &(u64, usize)| {
            // SAFETY: the caller's promise. The references last for one call that only hands them to the kernel
            // or copies them, and a segment's bytes that change meanwhile are discarded by validation.
            IoSlice::new(unsafe { std::slice::from_raw_parts(address as _, len) })
        };
        Pin::new(&mut *stream).poll_write_vectored(cx, &slices.iter().map(view).collect::<Vec<_>>())
    })
    .await
}

/// # Safety
///
/// The slices must be writable, and not otherwise referenced, until the future ends.
async unsafe fn read_exact(stream: &mut dyn Stream, slices: &mut Slices, limit: Limit) -> io::Result<()> {
    drain(slices, limit, |cx, slices| {
        let view = |&(address, len): &(u64, usize)| {
            // SAFETY: the caller's promise. The references last for one call.
            IoSliceMut::new(unsafe { std::slice::from_raw_parts_mut(address as _, len) })
        };
        stream.poll_read_vectored(cx, &mut slices.iter().map(view).collect::<Vec<_>>())
    })
    .await
}

/// Calls `transfer` until all of the slices are used up, and leaves the list empty.
async fn drain(
    slices: &mut Slices,
    limit: Limit,
    mut transfer: impl FnMut(&mut Context<'_>, &[(u64, usize)]) -> Poll<io::Result<usize>>,
) -> io::Result<()> {
    slices.retain(|(_, len)| *len > 0);
    let mut first = 0;
    while first < slices.len() {
        let window = &slices[first..slices.len().min(first + SLICES_PER_CALL)];
        // A task that was held up wakes with its bytes ready, which a timeout around it would let through.
        let in_time = |cx: &mut Context<'_>| match limit.is_strict && Instant::now() >= limit.deadline {
            true => Poll::Ready(Err(io::ErrorKind::TimedOut.into())),
            false => transfer(cx, window),
        };
        let mut moved = within(limit.stall, poll_fn(in_time)).await?;
        if moved == 0 {
            return Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the connection closed during a transfer",
            ));
        }
        while moved > 0 {
            let (address, len) = &mut slices[first];
            let used = moved.min(*len);
            (*address, *len, moved) = (*address + used as u64, *len - used, moved - used);
            first += usize::from(*len == 0);
        }
    }
    slices.clear();
    Ok(())
}
