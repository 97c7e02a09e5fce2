//! GPU memory of this process's own.

use super::{device::Device, driver};
use crate::TransferError;

#[derive(Debug)]
pub(crate) struct DeviceMemory {
    pub ordinal: u32,
    pub start: u64,
    process: u32,
}

impl DeviceMemory {
    pub fn new(ordinal: u32, len: u64) -> Result<Self, TransferError> {
        let (_current, mut start) = (Device::get(ordinal)?.enter()?, 0);
        // SAFETY: the context is current, and the out-pointer is a local.
        unsafe { driver!(cuMemAlloc_v2(&mut start, len as usize)) }?;
        Ok(Self { ordinal, start, process: std::process::id() })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // A forked child cannot use CUDA.
        if self.process == std::process::id()
            && let Ok(_current) = Device::get(self.ordinal).and_then(Device::enter)
        {
            // SAFETY: the context is current, and whoever used the memory has borrowed `self`.
            unsafe { driver!(cuMemFree_v2(self.start)) }.ok();
        }
    }
}
