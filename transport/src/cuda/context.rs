use std::{marker::PhantomData, ptr::null_mut};

use cudarc::driver::sys::{CUcontext, CUstreamCaptureMode};

use super::driver;
use crate::TransferError;

/// Proof that a device's context is current on this thread. Dropping it restores the caller's.
///
/// The thread's capture mode is relaxed meanwhile. In the default mode, waiting for our own stream would fail and
/// spoil the CUDA graph that any other thread is capturing.
#[derive(Debug)]
pub(super) struct Current {
    callers_mode: CUstreamCaptureMode,
    thread_bound: PhantomData<*const ()>,
}

impl Current {
    /// # Safety
    ///
    /// The context must be alive.
    pub unsafe fn enter(context: CUcontext) -> Result<Self, TransferError> {
        // SAFETY: the caller's promise.
        unsafe { driver!(cuCtxPushCurrent_v2(context)) }?;
        let relaxed = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let mut current = Self { callers_mode: relaxed, thread_bound: PhantomData };
        // SAFETY: the pointer is to a valid mode.
        unsafe { driver!(cuThreadExchangeStreamCaptureMode(&mut current.callers_mode)) }.map(|()| current)
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this undoes `enter`, and the guard cannot leave its thread.
        unsafe {
            driver!(cuThreadExchangeStreamCaptureMode(&mut self.callers_mode)).ok();
            driver!(cuCtxPopCurrent_v2(&mut null_mut())).ok();
        }
    }
}
