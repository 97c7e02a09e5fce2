//! An NCCL communicator, and the GPU memory that can be registered with it as windows.

use std::{ffi::c_void, ptr::null_mut, sync::OnceLock};

use cudarc::nccl::sys::{self, ncclResult_t};

use super::{device::Device, driver};
use crate::TransferError;

/// 2.27.0, the first with windows.
const OLDEST_VERSION: i32 = 22700;
/// `NCCL_WIN_COLL_SYMMETRIC`
const SYMMETRIC: i32 = 1;

pub const UNIQUE_ID_BYTES: usize = 128;

macro_rules! nccl {
    ($function:ident($($argument:expr),* $(,)?)) => {
        match sys::$function($($argument),*) {
            ncclResult_t::ncclSuccess => Ok(()),
            error => Err(TransferError::Device(format!("{} failed with {error:?}", stringify!($function)))),
        }
    };
}

/// Its version code, like 22803, if it is recent enough. cudarc panics if the library or a function is missing.
pub fn version() -> Result<i32, TransferError> {
    static VERSION: OnceLock<Option<i32>> = OnceLock::new();
    let find = || {
        let mut version = 0;
        // SAFETY: loading NCCL has no effect until it is called, and every release has this function.
        unsafe { (sys::is_culib_present() && nccl!(ncclGetVersion(&mut version)).is_ok()).then_some(version) }
    };
    Err(TransferError::Device(match VERSION.get_or_init(find) {
        Some(version @ OLDEST_VERSION..) => return Ok(*version),
        Some(version) => {
            format!("windows need NCCL 2.27 or later, and libnccl.so has version code {version}")
        }
        None => {
            "libnccl.so cannot be loaded; put a link of that name to libnccl.so.2 on LD_LIBRARY_PATH".into()
        }
    }))
}

/// What one rank makes, and gives to all ranks of a new communicator.
pub fn unique_id() -> Result<[u8; UNIQUE_ID_BYTES], TransferError> {
    version()?;
    let mut id = sys::ncclUniqueId { internal: [0; UNIQUE_ID_BYTES] };
    // SAFETY: the out-pointer is a local.
    unsafe { nccl!(ncclGetUniqueId(&mut id)) }.map(|()| id.internal.map(|byte| byte as u8))
}

#[derive(Debug)]
pub(crate) struct Communicator {
    device: &'static Device,
    handle: usize,
}

#[derive(Debug)]
pub(crate) struct Allocation {
    device: &'static Device,
    pub address: u64,
    len: usize,
}

impl Communicator {
    pub fn join(
        ordinal: u32,
        rank: i32,
        ranks: i32,
        id: [u8; UNIQUE_ID_BYTES],
    ) -> Result<Self, TransferError> {
        version()?;
        let (device, id) = (Device::get(ordinal)?, sys::ncclUniqueId { internal: id.map(|byte| byte as _) });
        let (_current, mut handle) = (device.enter()?, null_mut());
        // SAFETY: the out-pointer is a local, and NCCL checks the rest.
        unsafe { nccl!(ncclCommInitRank(&mut handle, ranks, id, rank)) }?;
        Ok(Self { device, handle: handle as usize })
    }

    pub fn handle(&self) -> sys::ncclComm_t {
        self.handle as _
    }

    /// `colour` must not be negative.
    pub fn split(&self, colour: i32, key: i32) -> Result<Self, TransferError> {
        let (_current, mut handle) = (self.device.enter()?, null_mut());
        // SAFETY: the communicator lives, and a null configuration means the parent's.
        unsafe { nccl!(ncclCommSplit(self.handle(), colour, key, &mut handle, null_mut())) }?;
        Ok(Self { device: self.device, handle: handle as usize })
    }

    /// Returns new memory and its window.
    pub fn allocate(&self, len: u64) -> Result<(Allocation, u64), TransferError> {
        let (_current, mut address, mut window) = (self.device.enter()?, null_mut(), null_mut());
        // SAFETY: the out-pointers are locals, and what is registered was just allocated with that length.
        unsafe {
            nccl!(ncclMemAlloc(&mut address, len as usize))?;
            let memory = Allocation { device: self.device, address: address as u64, len: len as usize };
            nccl!(ncclCommWindowRegister(self.handle(), address, memory.len, &mut window, SYMMETRIC))?;
            if window.is_null() {
                return Err(TransferError::Device("NCCL gives no windows on this communicator".into()));
            }
            Ok((memory, window as u64))
        }
    }

    /// Waits for the GPU first.
    ///
    /// # Safety
    ///
    /// The window must be from this communicator's `allocate`, and still registered.
    pub unsafe fn deregister(&self, window: u64) -> Result<(), TransferError> {
        let _current = self.device.enter()?;
        // SAFETY: the caller's promise.
        unsafe {
            driver!(cuCtxSynchronize()).and(nccl!(ncclCommWindowDeregister(self.handle(), window as _)))
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if let Ok(_current) = self.device.enter() {
            // SAFETY: the communicator is ours, and is not used again.
            unsafe { nccl!(ncclCommDestroy(self.handle())) }.ok();
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Ok(_current) = self.device.enter() {
            // SAFETY: the memory is ours, and the wait ends the work that its last user queued.
            unsafe { driver!(cuCtxSynchronize()).and(nccl!(ncclMemFree(self.address as *mut c_void))) }.ok();
        }
    }
}
