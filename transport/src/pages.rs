//! The sizes of pages, and the ownership of an address range.

use std::{ffi::c_void, ops::Range};

use rustix::mm;

pub(crate) const HUGE_PAGE: u64 = 2 << 20;
pub(crate) const PAGE: u64 = 4096;

/// The whole address range to unmap, with the slack that aligning left.
#[derive(Debug)]
pub(crate) struct Reserved(Range<u64>);

impl Reserved {
    /// # Safety
    ///
    /// The range must come from `mmap`, and all access to it must end before the result is dropped.
    pub unsafe fn new(range: Range<u64>) -> Self {
        Self(range)
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        // SAFETY: the promise of `new`'s caller.
        unsafe { mm::munmap(self.0.start as *mut c_void, (self.0.end - self.0.start) as usize) }.ok();
    }
}
