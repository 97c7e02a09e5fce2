//! The caller's memory, and plans whose every copy is known to lie inside it.

use std::{marker::PhantomData, ops::Range};

use shardwell_tensor::{Dim, StridedCopy};

use crate::TransferError;

/// Where memory lives.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Place {
    /// Memory that the CPU can address.
    Host,
    /// Memory of a CUDA device's primary context.
    Cuda {
        /// The device's number.
        ordinal: u32,
        /// The work that must finish before the memory is touched.
        after: After,
    },
}

/// Earlier GPU work that a copy waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum After {
    /// Everything submitted to the device.
    Device,
    /// Everything submitted to the stream with this `CUstream` handle.
    Stream(u64),
}

/// Marks memory that copies read from.
#[derive(Debug, Clone, Copy)]
pub enum ReadOnly {}

/// Marks memory that copies write to.
#[derive(Debug, Clone, Copy)]
pub enum Writable {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::ReadOnly {}
    impl Sealed for super::Writable {}
}

/// The direction of a copy, as a type.
pub trait Access: sealed::Sealed + Sized + Send + Sync + 'static {
    const FILLS_MEMORY: bool;

    /// The plan in the position for its direction, and an empty one in the other.
    fn by_direction<'p, 'a>(plan: &'p Plan<'a, Self>) -> (&'p Plan<'a, ReadOnly>, &'p Plan<'a, Writable>);
}

impl Access for ReadOnly {
    const FILLS_MEMORY: bool = false;

    fn by_direction<'p, 'a>(plan: &'p Plan<'a, Self>) -> (&'p Plan<'a, ReadOnly>, &'p Plan<'a, Writable>) {
        (plan, const { &Plan::EMPTY })
    }
}

impl Access for Writable {
    const FILLS_MEMORY: bool = true;

    fn by_direction<'p, 'a>(plan: &'p Plan<'a, Self>) -> (&'p Plan<'a, ReadOnly>, &'p Plan<'a, Writable>) {
        (const { &Plan::EMPTY }, plan)
    }
}

/// A borrowed range of host or GPU memory.
#[derive(Debug)]
pub struct Memory<'a, A> {
    start: u64,
    len: u64,
    place: Place,
    borrow: PhantomData<(&'a [u8], A)>,
}

/// Memory that a write takes its bytes from.
pub type Source<'a> = Memory<'a, ReadOnly>;
/// Memory that a read fills.
pub type Target<'a> = Memory<'a, Writable>;

impl<A> Memory<'_, A> {
    /// Borrows `len` bytes at `start`.
    ///
    /// # Safety
    ///
    /// For the borrow's lifetime the range must stay allocated in `place`, and for a [`Target`] be writable
    /// and not accessed through any Rust reference. A stream in `place` must stay valid as long.
    pub unsafe fn from_raw(start: u64, len: u64, place: Place) -> Self {
        Self { start, len, place, borrow: PhantomData }
    }

    /// The same memory, for another copy. Copies that run at once must keep to different bytes of a [`Target`].
    #[doc(hidden)]
    pub fn reborrow(&self) -> Memory<'_, A> {
        Memory { start: self.start, len: self.len, place: self.place, borrow: PhantomData }
    }

    /// Like `reborrow`, for `len` bytes from `start`.
    #[doc(hidden)]
    pub fn part(&self, start: u64, len: u64) -> Result<Memory<'_, A>, TransferError> {
        let end = start.checked_add(len).filter(|end| *end <= self.len);
        end.and_then(|end| self.start.checked_add(end)).ok_or(TransferError::OutOfBounds)?;
        Ok(Memory { start: self.start + start, len, ..self.reborrow() })
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.start..self.start.saturating_add(self.len)
    }

    pub(crate) fn place(&self) -> Place {
        self.place
    }

    /// The number of bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl<'a> From<&'a [u8]> for Source<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the borrow keeps the bytes alive, and a `Source` is only read.
        unsafe { Self::from_raw(bytes.as_ptr() as u64, bytes.len() as u64, Place::Host) }
    }
}

impl<'a> From<&'a mut [u8]> for Target<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the exclusive borrow keeps the bytes alive and every other reference away.
        unsafe { Self::from_raw(bytes.as_mut_ptr() as u64, bytes.len() as u64, Place::Host) }
    }
}

/// Borrowed ranges of one length that are evenly spaced. What lies between them is not borrowed.
#[derive(Debug)]
pub struct Comb<'a, A> {
    first: Memory<'a, A>,
    count: u64,
    stride: i64,
}

impl<'a, A> From<Memory<'a, A>> for Comb<'a, A> {
    fn from(first: Memory<'a, A>) -> Self {
        Self { first, count: 1, stride: 0 }
    }
}

impl<'a, A> Comb<'a, A> {
    /// Adds a range if it continues the pattern.
    pub fn extend(&mut self, next: &Memory<'a, A>) -> bool {
        let distance = i128::from(next.start) - i128::from(self.first.start);
        let stride = if self.count == 1 { distance as i64 } else { self.stride };
        let fits = (next.len, next.place) == (self.first.len, self.first.place)
            && distance == i128::from(stride) * i128::from(self.count);
        if fits {
            (self.count, self.stride) = (self.count + 1, stride);
        }
        fits
    }
}

/// A copy whose memory side holds absolute addresses.
#[derive(Debug, Clone)]
pub(crate) struct Step {
    pub copy: StridedCopy,
    pub place: Place,
}

/// Strided copies between object offsets and borrowed memory. Every data call becomes one.
#[derive(Debug)]
pub struct Plan<'a, A> {
    /// None is empty, and each lies inside memory borrowed for `'a`.
    pub(crate) steps: Vec<Step>,
    borrow: PhantomData<(&'a [u8], A)>,
}

impl<A> Default for Plan<'_, A> {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl<'a, A> Plan<'a, A> {
    const EMPTY: Self = Self { steps: Vec::new(), borrow: PhantomData };

    /// Adds a copy whose memory side counts from the start of `memory`.
    pub fn push(&mut self, memory: &Memory<'a, A>, mut copy: StridedCopy) -> Result<(), TransferError> {
        if copy.is_empty() {
            return Ok(());
        }
        let inside =
            |bounds: Range<u64>| bounds.end <= memory.len && memory.start.checked_add(bounds.end).is_some();
        if !copy.memory_bounds().is_some_and(inside) {
            return Err(TransferError::OutOfBounds);
        }
        copy.memory += memory.start;
        self.steps.push(Step { copy, place: memory.place });
        Ok(())
    }

    /// Adds a copy for each of a comb's ranges. In the object the first is moved by `shift`, and each further one
    /// by another `stride`.
    pub fn push_comb(
        &mut self,
        comb: &Comb<'a, A>,
        shift: u64,
        stride: u64,
        copy: &StridedCopy,
    ) -> Result<(), TransferError> {
        let outer = (comb.count > 1).then_some(Dim {
            count: comb.count,
            object_stride: stride,
            memory_stride: comb.stride,
        });
        let before = self.steps.len();
        self.push(&comb.first, StridedCopy { object: copy.object + shift, ..copy.clone() })?;
        if let (Some(step), Some(outer)) = (self.steps.get_mut(before), outer) {
            step.copy.dims.insert(0, outer);
        }
        Ok(())
    }

    /// Pairs the object's bytes in `range` with `pieces`, in order, until either runs out.
    pub fn push_pieces(
        &mut self,
        pieces: &[Memory<'a, A>],
        mut range: Range<u64>,
    ) -> Result<(), TransferError> {
        self.steps.reserve(pieces.len());
        for piece in pieces {
            let len = piece.len.min(range.end.saturating_sub(range.start));
            piece.start.checked_add(len).ok_or(TransferError::OutOfBounds)?;
            if len > 0 {
                self.steps.push(Step {
                    copy: StridedCopy::contiguous(range.start, piece.start, len),
                    place: piece.place,
                });
            }
            range.start += len;
        }
        Ok(())
    }

    /// Adds the part of `other` that touches the object's bytes in `range`, moved to start at offset `to`.
    pub fn push_clipped(&mut self, other: &Plan<'a, A>, range: Range<u64>, to: u64) {
        // Most objects are one extent, which starts at 0 and takes every step.
        self.steps.reserve(if range.start == 0 { other.steps.len() } else { 0 });
        for Step { copy, place } in &other.steps {
            let mut add = |mut copy: StridedCopy| {
                copy.object = copy.object - range.start + to;
                self.steps.push(Step { copy, place: *place });
            };
            if range.start <= copy.object && copy.object_end() <= range.end {
                add(copy.clone());
            } else if copy.object < range.end && range.start < copy.object_end() {
                copy.clip(range.clone(), &mut add);
            }
        }
    }

    /// The plan between the same memory and a buffer that holds its payload without gaps.
    pub(crate) fn packed(&self) -> Self {
        let mut position = 0;
        let pack = |Step { copy, place }: &Step| {
            position += copy.len();
            Step { copy: copy.packed(position - copy.len()), place: *place }
        };
        Self { steps: self.steps.iter().map(pack).collect(), borrow: PhantomData }
    }

    /// Bytes that the plan moves.
    pub fn len(&self) -> u64 {
        self.steps.iter().map(|step| step.copy.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }
}

/// Cuts steps into consecutive groups of at most `bytes` of payload.
pub(crate) fn windows(steps: impl IntoIterator<Item = Step>, bytes: u64) -> Vec<Vec<Step>> {
    let (mut windows, mut room) = (Vec::<Vec<Step>>::new(), 0);
    for Step { copy, place } in steps {
        let mut done = 0;
        while done < copy.len() {
            if room == 0 {
                windows.push(Vec::new());
                room = bytes;
            }
            let (last, len) = (windows.len() - 1, room.min(copy.len() - done));
            copy.slice(done..done + len, &mut |copy| windows[last].push(Step { copy, place }));
            (done, room) = (done + len, room - len);
        }
    }
    windows
}
