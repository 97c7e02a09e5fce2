//! Calls into NVIDIA's driver.

use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};

use crate::TransferError;

/// cudarc panics on any call if the driver's library is missing.
pub(super) fn driver_present() -> bool {
    static PRESENT: OnceLock<bool> = OnceLock::new();
    // SAFETY: it only tries to load NVIDIA's driver library, whose initialisers are harmless.
    *PRESENT.get_or_init(|| unsafe { sys::is_culib_present() })
}

pub(super) fn check(call: &str, result: CUresult) -> Result<(), TransferError> {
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
pub(super) use driver;
