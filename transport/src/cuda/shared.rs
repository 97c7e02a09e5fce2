//! GPU memory that processes share through a file descriptor. It lasts until the last of them lets go, so a reader
//! is safe when its owner dies.

use std::{
    collections::BTreeMap,
    ffi::c_void,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use cudarc::driver::sys::{self, CUmemAllocationHandleType as HandleType};
use parking_lot::Mutex;

use super::{device::Device, driver};
use crate::TransferError;

/// What the driver allocates and maps in.
const GRANULE: u64 = 2 << 20;
pub(super) const FD: HandleType = HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

#[derive(Debug)]
pub(crate) struct SharedMemory {
    file: OwnedFd,
    len: u64,
    /// By GPU. `None` where it could not be mapped.
    views: Mutex<BTreeMap<u32, Option<View>>>,
}

#[derive(Debug)]
struct View {
    device: &'static Device,
    address: u64,
    len: usize,
    process: u32,
}

pub(super) fn location(ordinal: u32) -> sys::CUmemLocation {
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: ordinal as i32 }
}

/// Whether NICs can reach what `cuMemCreate` allocates on this GPU.
fn has_gpu_direct(ordinal: u32) -> bool {
    let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
    let (mut handle, mut supported) = (0, 0);
    // SAFETY: the out-pointers are locals, and the driver checks the rest.
    let asked = unsafe {
        driver!(cuDeviceGet(&mut handle, ordinal as i32))
            .and_then(|()| driver!(cuDeviceGetAttribute(&mut supported, attribute, handle)))
    };
    asked.is_ok() && supported != 0
}

impl SharedMemory {
    /// Returns it with its address on that GPU.
    pub fn create(ordinal: u32, len: u64) -> Result<(Self, u64), TransferError> {
        let _current = Device::get(ordinal)?.enter()?;
        let mut properties = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: FD,
            location: location(ordinal),
            win32HandleMetaData: std::ptr::null_mut(),
            // SAFETY: the flags are plain numbers, of which zero is the default.
            allocFlags: unsafe { std::mem::zeroed() },
        };
        let (mut handle, mut file, size) = (0, -1, len.next_multiple_of(GRANULE) as usize);
        let mut allocate = |for_nics: bool| {
            properties.allocFlags.gpuDirectRDMACapable = for_nics.into();
            // SAFETY: the context is current, and both pointers are to locals.
            unsafe { driver!(cuMemCreate(&mut handle, size, &properties, 0)) }
        };
        // A NIC cannot register the memory without that flag. The memory is still of use if the driver refuses it.
        if !(has_gpu_direct(ordinal) && allocate(true).is_ok()) {
            allocate(false)?;
        }
        // SAFETY: the out-pointers are locals of the right types, and an exported descriptor is ours to close. It
        // keeps the memory alive without the handle.
        let file = unsafe {
            let exported = driver!(cuMemExportToShareableHandle((&raw mut file).cast(), handle, FD, 0));
            driver!(cuMemRelease(handle)).ok();
            exported.map(|()| OwnedFd::from_raw_fd(file))?
        };
        let memory = Self::open(file, len);
        let view = memory.map(ordinal)?;
        let address = view.address;
        memory.views.lock().insert(ordinal, Some(view));
        Ok((memory, address))
    }

    /// CUDA is not touched before the first call of [`address`](Self::address).
    pub fn open(file: OwnedFd, len: u64) -> Self {
        Self { file, len, views: Mutex::default() }
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Where one of this process's GPUs sees it, if that can.
    pub fn address(&self, ordinal: u32) -> Option<u64> {
        let warn = |error: &_| tracing::warn!("using TCP for a node's GPU memory on this host: {error}");
        let mut views = self.views.lock();
        let view = views.entry(ordinal).or_insert_with(|| self.map(ordinal).inspect_err(warn).ok());
        view.as_ref().map(|view| view.address)
    }

    fn map(&self, ordinal: u32) -> Result<View, TransferError> {
        let (device, len) = (Device::get(ordinal)?, self.len.next_multiple_of(GRANULE) as usize);
        let (_current, mut address, mut handle) = (device.enter()?, 0, 0);
        let access = sys::CUmemAccessDesc {
            location: location(ordinal),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: the out-pointers are locals, the descriptor is open, and the driver refuses to map more than the
        // allocation has. The mapping keeps it alive without the handle.
        unsafe {
            driver!(cuMemAddressReserve(&mut address, len, 0, 0, 0))?;
            let view = View { device, address, len, process: std::process::id() };
            driver!(cuMemImportFromShareableHandle(
                &mut handle,
                self.file.as_raw_fd() as usize as *mut c_void,
                FD
            ))?;
            let mapped = driver!(cuMemMap(address, len, 0, handle, 0));
            driver!(cuMemRelease(handle)).ok();
            mapped.and_then(|()| driver!(cuMemSetAccess(address, len, &access, 1))).map(|()| view)
        }
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // CUDA does not survive a fork.
        if self.process == std::process::id()
            && let Ok(_current) = self.device.enter()
        {
            // SAFETY: the range is ours, and no copy outlives its borrow of the memory.
            unsafe {
                driver!(cuMemUnmap(self.address, self.len)).ok();
                driver!(cuMemAddressFree(self.address, self.len)).ok();
            }
        }
    }
}
