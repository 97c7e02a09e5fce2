//! Devices, and the memory that is registered with them.

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_int, c_uint, c_void},
    io::{self, ErrorKind},
    mem::zeroed,
    ops::Range,
    os::fd::{AsRawFd, BorrowedFd},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use rdma_sys::*;

use super::library::{Handle, check, verbs};

const MAX_SCATTER: c_int = 16;
/// `IBV_ACCESS_RELAXED_ORDERING`, which older headers lack.
const RELAXED_ORDERING: c_uint = 1 << 20;

/// An open device with the one protection domain that this process uses on it. Fields end in order.
#[derive(Debug)]
pub(in crate::rdma) struct Device {
    pub(super) domain: Handle<ibv_pd>,
    pub(super) context: Handle<ibv_context>,
    max_region: u64,
    vendor: u32,
    pub(super) max_scatter: c_int,
    pub(super) max_reads: u8,
    copies_on_fork: bool,
}

impl Device {
    /// All users in a process share one, and so share registrations.
    pub fn open(name: &str) -> io::Result<Arc<Self>> {
        static OPEN: Mutex<BTreeMap<(u32, String), Weak<Device>>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        let known = open.entry((std::process::id(), name.into())).or_default();
        let device = known.upgrade().map_or_else(|| Self::open_anew(name).map(Arc::new), Ok)?;
        *known = Arc::downgrade(&device);
        Ok(device)
    }

    fn open_anew(name: &str) -> io::Result<Self> {
        const FORK_UNNEEDED: c_uint = 2;
        let (verbs, mut count) = (verbs()?, 0);
        // SAFETY: the list has `count` devices with names, and is freed after its last use. Each handle is made from
        // one that the result ends later. The attributes are plain numbers.
        unsafe {
            let list = (verbs.ibv_get_device_list)(&mut count);
            let mut devices =
                (0..if list.is_null() { 0 } else { count }).map(|number| *list.add(number as usize));
            let named = |device: &_| {
                CStr::from_ptr((verbs.ibv_get_device_name)(*device)).to_bytes() == name.as_bytes()
            };
            let open = |device| {
                Handle::new("ibv_open_device", (verbs.ibv_open_device)(device), verbs.ibv_close_device)
            };
            let context = devices.find(named).map(open);
            if !list.is_null() {
                (verbs.ibv_free_device_list)(list);
            }
            let hint =
                "libibverbs does not list it; install ibverbs-providers, and give access to /dev/infiniband";
            let context = context.ok_or_else(|| io::Error::other(hint))??;
            let mut limits: ibv_device_attr = zeroed();
            check("ibv_query_device", (verbs.ibv_query_device)(context.get(), &mut limits))?;
            Ok(Self {
                domain: Handle::new(
                    "ibv_alloc_pd",
                    (verbs.ibv_alloc_pd)(context.get()),
                    verbs.ibv_dealloc_pd,
                )?,
                context,
                max_region: limits.max_mr_size,
                vendor: limits.vendor_id,
                max_scatter: limits.max_sge.min(limits.max_sge_rd).clamp(1, MAX_SCATTER),
                max_reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(1, 16) as u8,
                copies_on_fork: verbs.is_fork_initialized.is_some_and(|status| status() == FORK_UNNEEDED),
            })
        }
    }

    pub fn max_region(&self) -> u64 {
        self.max_region
    }

    pub fn vendor(&self) -> u32 {
        self.vendor
    }

    /// Whether private pages that are registered stay this process's when it forks.
    pub fn copies_on_fork(&self) -> bool {
        self.copies_on_fork
    }

    /// Lets peers read a range and this process read into it. With `dma_buf`, the range is the start of that.
    ///
    /// Relaxed ordering is safe here, since no byte is looked at before the completion of its read.
    ///
    /// # Safety
    ///
    /// The range must stay mapped while the region is used.
    pub unsafe fn register(
        self: &Arc<Self>,
        range: Range<u64>,
        dma_buf: Option<BorrowedFd<'_>>,
        relaxed_ordering: bool,
    ) -> io::Result<Region> {
        use ibv_access_flags as Access;
        let (verbs, domain) = (verbs()?, self.domain.get());
        let (start, len) = (range.start as *mut c_void, (range.end - range.start) as usize);
        let strict = (Access::IBV_ACCESS_REMOTE_READ | Access::IBV_ACCESS_LOCAL_WRITE).0;
        // SAFETY: the caller's promise, and the region keeps its device.
        let register = |access: c_uint| unsafe {
            let (call, region) = match (dma_buf, verbs.reg_dmabuf_mr, verbs.reg_mr_iova2) {
                (Some(file), Some(register), _) => (
                    "ibv_reg_dmabuf_mr",
                    register(domain, 0, len, range.start, file.as_raw_fd(), access as c_int),
                ),
                (Some(_), None, _) => return Err(io::Error::other("this libibverbs has no dma-buf support")),
                // Only this form takes optional flags.
                (None, _, Some(register)) if access != strict => {
                    ("ibv_reg_mr", register(domain, start, len, range.start, access))
                }
                (None, ..) => ("ibv_reg_mr", (verbs.ibv_reg_mr)(domain, start, len, strict as c_int)),
            };
            Handle::new(call, region, verbs.ibv_dereg_mr)
        };
        let handle = match relaxed_ordering.then(|| register(strict | RELAXED_ORDERING)) {
            // A driver should ignore an optional flag that it lacks, but some refuse it.
            Some(Err(error)) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
                register(strict)
            }
            Some(registered) => registered,
            None => register(strict),
        };
        Ok(Region { handle: handle?, _device: self.clone() })
    }
}

#[derive(Debug)]
pub(in crate::rdma) struct Region {
    handle: Handle<ibv_mr>,
    _device: Arc<Device>,
}

impl Region {
    /// The local key and the remote one.
    pub fn keys(&self) -> (u32, u32) {
        // SAFETY: the region is alive, and its keys never change.
        unsafe { ((*self.handle.get()).lkey, (*self.handle.get()).rkey) }
    }
}
