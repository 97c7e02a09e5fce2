//! The caller's memory.

use std::{marker::PhantomData, ops::Range};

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

impl Place {
    pub(crate) fn gpu(self) -> Option<u32> {
        if let Self::Cuda { ordinal, .. } = self { Some(ordinal) } else { None }
    }
}

/// Earlier GPU work that a copy waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum After {
    /// Everything submitted to the device.
    Device,
    /// Everything submitted to the stream with this `CUstream` handle.
    Stream(u64),
}

impl After {
    /// No work: the caller has waited already.
    #[doc(hidden)]
    pub const NOTHING: Self = Self::Stream(u64::MAX);
}

/// Marks memory that copies read from.
#[derive(Debug, Clone, Copy)]
pub enum ReadOnly {}

/// Marks memory that copies write to.
#[derive(Debug, Clone, Copy)]
pub enum Writable {}

/// A borrowed range of host or GPU memory.
#[derive(Debug)]
pub struct Memory<'a, A> {
    pub(crate) start: u64,
    pub(crate) len: u64,
    pub(crate) place: Place,
    /// Whether it came from a Rust slice, whose owner has promised nothing about copies that run at once.
    is_slice: bool,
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
    /// and not accessed through any Rust reference. Calls that share a `Target` and run at once must fill different
    /// bytes of it. A stream in `place` must stay valid as long.
    pub unsafe fn from_raw(start: u64, len: u64, place: Place) -> Self {
        Self { start, len, place, is_slice: false, borrow: PhantomData }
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

/// Second views of borrowed memory, for the client's planners. The public crate does not export this trait, because two
/// threads could fill one [`Target`] through such views. A public call that makes them first claims the target's
/// [`slice_start`](Self::slice_start).
pub trait Alias<A> {
    /// The same memory, for another copy.
    fn reborrow(&self) -> Memory<'_, A>;

    /// Like `reborrow`, for `len` bytes from `start`.
    fn part(&self, start: u64, len: u64) -> Result<Memory<'_, A>, TransferError>;

    /// Like `reborrow`, for reading.
    fn as_source(&self) -> Source<'_>;

    /// The address of the first byte. CUDA gives host memory and each GPU addresses of their own.
    fn address(&self) -> u64;

    /// The number of the GPU that it is on.
    fn gpu(&self) -> Option<u32>;

    /// The address of a mutable slice that has any bytes. No other such slice has the same.
    fn slice_start(&self) -> Option<u64>;
}

impl<A> Alias<A> for Memory<'_, A> {
    fn reborrow(&self) -> Memory<'_, A> {
        Memory { borrow: PhantomData, ..*self }
    }

    fn part(&self, start: u64, len: u64) -> Result<Memory<'_, A>, TransferError> {
        let end = start.checked_add(len).filter(|end| *end <= self.len);
        end.and_then(|end| self.start.checked_add(end)).ok_or(TransferError::OutOfBounds)?;
        Ok(Memory { start: self.start + start, len, ..self.reborrow() })
    }

    fn as_source(&self) -> Source<'_> {
        Memory { start: self.start, len: self.len, place: self.place, is_slice: false, borrow: PhantomData }
    }

    fn address(&self) -> u64 {
        self.start
    }

    fn gpu(&self) -> Option<u32> {
        self.place.gpu()
    }

    fn slice_start(&self) -> Option<u64> {
        (self.is_slice && self.len > 0).then_some(self.start)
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
        let memory = unsafe { Self::from_raw(bytes.as_mut_ptr() as u64, bytes.len() as u64, Place::Host) };
        Self { is_slice: true, ..memory }
    }
}
