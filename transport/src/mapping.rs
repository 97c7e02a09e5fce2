use std::{
    ffi::c_void,
    io,
    ops::Range,
    os::fd::BorrowedFd,
    ptr::null_mut,
    sync::{Arc, OnceLock},
};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{
    Place, cuda,
    pages::{HUGE_PAGE, PAGE, Reserved},
    rdma::Pinned,
};

/// Host memory from `mmap`, aligned for huge pages. GPUs and NICs can be given access to it.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: u64,
    len: u64,
    /// The unit in which CUDA registers it. A buffer is one part, since its user may give all of it to CUDA.
    part_bytes: u64,
    pinning: OnceLock<Arc<cuda::Pinning>>,
    pub pinned: Arc<Pinned>,
    /// Last, so that no registration is left for whatever is mapped here next.
    reserved: Arc<Reserved>,
}

impl Mapping {
    pub fn anonymous(len: u64) -> io::Result<Self> {
        let mapping = Self::reserve(len, ProtFlags::READ | ProtFlags::WRITE, false)?;
        mapping.advise(0..len, Advice::LinuxHugepage).ok();
        Ok(mapping)
    }

    /// Memory that a forked child does not get, so that the fork cannot move it away from a NIC.
    pub fn for_staging(len: u64) -> io::Result<Self> {
        let mapping = Self::reserve(len, ProtFlags::READ | ProtFlags::WRITE, true)?;
        mapping.advise(0..len, Advice::LinuxHugepage).ok();
        mapping.advise(0..len, Advice::LinuxDontFork).map(|()| mapping)
    }

    /// Maps `len` bytes of a file, which must never shrink. It sets no pages aside.
    pub fn shared(file: BorrowedFd<'_>, offset: u64, len: u64, protection: ProtFlags) -> io::Result<Self> {
        // On hugetlbfs the kernel maps whole huge pages.
        let room = len.checked_next_multiple_of(HUGE_PAGE).ok_or(io::ErrorKind::OutOfMemory)?;
        let mapping = Self {
            part_bytes: cuda::PART_BYTES,
            ..Self::reserve_within(len, room, ProtFlags::empty(), true)?
        };
        let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: this replaces only the reservation made above, which nothing refers to yet.
        unsafe { mm::mmap(mapping.start as *mut c_void, len as usize, protection, flags, file, offset) }?;
        Ok(mapping)
    }

    fn reserve(len: u64, protection: ProtFlags, fork_safe: bool) -> io::Result<Self> {
        Self::reserve_within(len, len, protection, fork_safe)
    }

    fn reserve_within(len: u64, room: u64, protection: ProtFlags, fork_safe: bool) -> io::Result<Self> {
        let alignment = if room >= HUGE_PAGE { HUGE_PAGE } else { PAGE };
        let padded = room.checked_add(alignment).ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: without a fixed address the kernel picks a range that is not in use.
        let base =
            unsafe { mm::mmap_anonymous(null_mut(), padded as usize, protection, MapFlags::PRIVATE) }? as u64;
        let start = base.next_multiple_of(alignment);
        // SAFETY: the range is mapped until this mapping is dropped, and every plan in it borrows that.
        let pinned = unsafe { Pinned::new(start..start + len, Place::Host, fork_safe, u64::MAX) };
        Ok(Self {
            start,
            len,
            // SAFETY: the range was mapped above, and all access to it goes through this mapping or its pinning.
            reserved: Arc::new(unsafe { Reserved::new(base..base + padded) }),
            part_bytes: len.max(1),
            pinning: OnceLock::new(),
            pinned,
        })
    }

    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn pinning(&self) -> &Arc<cuda::Pinning> {
        let range = self.start..self.start + self.len;
        self.pinning.get_or_init(|| cuda::Pinning::new(range, self.part_bytes, self.reserved.clone()))
    }

    /// `advice` must be of a kind that leaves the contents alone.
    pub fn advise(&self, range: Range<u64>, advice: Advice) -> io::Result<()> {
        assert!(range.end <= self.len);
        let len = (range.end - range.start) as usize;
        // SAFETY: the range is inside this mapping, and its contents do not change.
        Ok(unsafe { mm::madvise((self.start + range.start) as *mut c_void, len, advice) }?)
    }

    /// Asks for one huge page at `offset`. It works for shared memory even where huge pages are not the
    /// default for it, from Linux 6.1 on.
    pub fn collapse(&self, offset: u64) -> bool {
        const MADV_COLLAPSE: i32 = 25;
        // The kernel only collapses a range that already has a page.
        offset + HUGE_PAGE <= self.len
            && self.advise(offset..offset + PAGE, Advice::LinuxPopulateWrite).is_ok()
            // SAFETY: the range is inside this mapping, and collapsing keeps its contents.
            && unsafe { libc::madvise((self.start + offset) as *mut c_void, HUGE_PAGE as usize, MADV_COLLAPSE) } == 0
    }
}
