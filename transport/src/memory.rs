//! The caller's memory.

use std::{marker::PhantomData, ops::Range};

use crate::{Plan, TransferError};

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
    pub(crate) start: u64,
    pub(crate) len: u64,
    pub(crate) place: Place,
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
