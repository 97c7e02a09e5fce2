//! The path to callers' GPU buffers. The GPU belongs to an engine and is always busy, so only its copy engines
//! cross PCIe, and kernels are short and stay within GPU memory.
//!
//! The driver is loaded at run time and is never initialised for a process that has given no GPU buffer.

mod api;
mod context;
mod device;
mod dma;
mod fence;
pub(crate) mod ipc;
mod memory;
pub(crate) mod nccl;
mod pinning;
mod queue;
mod schedule;
mod shared;
mod slots;
mod tile;

use std::{
    ffi::{CStr, c_void},
    ops::Range,
    os::fd::{FromRawFd, OwnedFd},
};

use cudarc::driver::sys::{self, CUpointer_attribute as Attribute};
pub use fence::Fence;
pub(crate) use fence::wait;
pub(crate) use memory::DeviceMemory;
pub use pinning::wait_for_unpinning;
pub(crate) use pinning::{PART_BYTES, Pinning};
pub(crate) use queue::{LONGEST_PAGE, copy_pages, copy_with_host, copy_within_gpus, run_steps};
pub(crate) use shared::SharedMemory;

use self::api::{check, driver, driver_present};
use crate::TransferError;

/// The CUDA version that the driver supports, like 12080, and the name of each GPU. `None` without a driver.
pub fn gpus() -> Option<Result<(i32, Vec<String>), TransferError>> {
    let name = |ordinal: i32| {
        // It loads the copy kernel, which a driver may be too old for.
        device::Device::get(ordinal as u32)?;
        let (mut handle, mut name) = (0, [0u8; 256]);
        // SAFETY: the driver is initialised, and each out-pointer is a local of the stated size.
        unsafe {
            driver!(cuDeviceGet(&mut handle, ordinal))?;
            driver!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, handle))?;
        }
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    };
    driver_present().then(|| {
        let (mut version, mut count) = (0, 0);
        // SAFETY: the driver is present, and the out-pointers are locals.
        unsafe {
            driver!(cuInit(0))?;
            driver!(cuDriverGetVersion(&mut version))?;
            driver!(cuDeviceGetCount(&mut count))?;
        }
        Ok((version, (0..count).map(name).collect::<Result<_, TransferError>>()?))
    })
}

/// Sets up all that copies need on a GPU, its staging memory included. Otherwise the first copy does.
pub fn prepare_gpu(ordinal: u32) -> Result<(), TransferError> {
    let device = device::Device::get(ordinal)?;
    device.slots(&device.enter()?).map(drop)
}

/// Whether kernels can run on a GPU. They cannot if it had no room for their lists.
pub(crate) fn can_compute(ordinal: u32) -> bool {
    let has_staging = |device: &device::Device| Ok(device.slots(&device.enter()?)?.has_staging);
    device::Device::get(ordinal).and_then(has_staging).unwrap_or(false)
}

/// Exports whole pages of one GPU allocation, for a NIC to register.
pub(crate) fn dma_buf(ordinal: u32, range: &Range<u64>) -> Result<OwnedFd, TransferError> {
    let (_current, mut file) = (device::Device::get(ordinal)?.enter()?, -1i32);
    let (kind, len) =
        (sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, range.end - range.start);
    // SAFETY: the context is current, and the driver checks the range. On success `file` is a new descriptor.
    unsafe {
        driver!(cuMemGetHandleForAddressRange((&raw mut file).cast(), range.start, len as usize, kind, 0))?;
        Ok(OwnedFd::from_raw_fd(file))
    }
}

/// A number that no other allocation of this process has or will have.
pub(crate) fn allocation_id(address: u64) -> Option<u64> {
    let (mut id, mut attribute) = (0u64, Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID);
    let mut value: *mut c_void = (&raw mut id).cast();
    // SAFETY: the value has the type of its attribute, and any address may be asked about.
    let ask = || unsafe { driver!(cuPointerGetAttributes(1, &mut attribute, &mut value, address)) }.ok();
    driver_present().then(ask).flatten().map(|()| id).filter(|id| *id != 0)
}

/// A GPU's name in sysfs, like `0000:1b:00.0`.
pub(crate) fn pci_address(ordinal: u32) -> Option<String> {
    let (mut handle, mut name) = (0, [0u8; 32]);
    device::Device::get(ordinal).ok()?;
    // SAFETY: the driver is initialised, and each out-pointer is a local of the stated size.
    unsafe {
        driver!(cuDeviceGet(&mut handle, ordinal as i32)).ok()?;
        driver!(cuDeviceGetPCIBusId(name.as_mut_ptr().cast(), name.len() as i32, handle)).ok()?;
    }
    Some(CStr::from_bytes_until_nul(&name).ok()?.to_str().ok()?.to_ascii_lowercase())
}

/// The GPU allocation that contains `address`, if any, and its GPU.
pub(crate) fn device_range(address: u64) -> Option<(Range<u64>, u32)> {
    if !driver_present() {
        return None;
    }
    let (mut kind, mut ordinal, mut start, mut len) = (0u32, 0u32, 0u64, 0usize);
    let mut attributes = [
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ];
    let mut values: [*mut c_void; 4] =
        [(&raw mut kind).cast(), (&raw mut ordinal).cast(), (&raw mut start).cast(), (&raw mut len).cast()];
    // SAFETY: each value has the type of its attribute, and any address may be asked about. The call fails
    // if CUDA is not initialised, and then the process has no GPU memory.
    unsafe { driver!(cuPointerGetAttributes(4, attributes.as_mut_ptr(), values.as_mut_ptr(), address)) }
        .ok()?;
    (kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32).then(|| (start..start + len as u64, ordinal))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn an_allocation_is_told_from_its_successor_and_offered_as_a_dma_buf() {
        let allocate = || SharedMemory::create(0, 4 << 20).unwrap();
        let (memory, address) = allocate();
        let first = allocation_id(address).unwrap();
        assert_eq!(allocation_id(address + 4096), Some(first));
        // Both depend on the driver and the host, and callers do without either.
        println!("dma-buf: {:?}; PCI: {:?}", dma_buf(0, &(address..address + 65536)), pci_address(0));
        drop(memory);
        assert_eq!(allocation_id(address), None);
        let (_memory, address) = allocate();
        assert_ne!(allocation_id(address).unwrap(), first);
    }
}
