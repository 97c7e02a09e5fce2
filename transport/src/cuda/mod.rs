//! The path to callers' GPU buffers. Host memory is registered with CUDA once; long runs then go by DMA, and
//! everything else by a kernel that reads or writes that memory directly.
//!
//! The driver is loaded at run time and is never initialised for a process that has given no GPU buffer.

mod device;
pub(crate) mod nccl;
mod queue;
mod shared;
mod tile;

use std::{ffi::c_void, ops::Range, sync::OnceLock};

use cudarc::driver::sys::{self, CUpointer_attribute as Attribute, CUresult};
pub(crate) use queue::{Queue, Registration};
pub(crate) use shared::SharedMemory;

use crate::{After, Place, TransferError};

/// cudarc panics on any call if the driver's library is missing.
fn driver_present() -> bool {
    static PRESENT: OnceLock<bool> = OnceLock::new();
    // SAFETY: it only tries to load NVIDIA's driver library, whose initialisers are harmless.
    *PRESENT.get_or_init(|| unsafe { sys::is_culib_present() })
}

fn check(call: &str, result: CUresult) -> Result<(), TransferError> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        error => Err(TransferError::Device(format!("{call} failed with {error:?}"))),
    }
}

/// Calls a driver function, and names it if it fails.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
use driver;

/// The GPU allocation that contains `address`, if any.
pub(crate) fn device_range(address: u64) -> Option<(Range<u64>, Place)> {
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
    (kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32)
        .then(|| (start..start + len as u64, Place::Cuda { ordinal, after: After::Device }))
}
