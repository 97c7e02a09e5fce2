//! Waits for the GPU work that a copy must follow.
//!
//! The waits poll on the CPU. A stream of ours that waited instead could not be called back at the deadline.

use std::{
    ptr::null_mut,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use cudarc::driver::sys::{self, CUevent, CUresult, CUstream, CUstreamCaptureStatus};

use super::{check, device::Device, driver};
use crate::{After, TransferError};

const SPIN: Duration = Duration::from_micros(200);
/// Polls slow down as a wait goes on, since each takes a lock that the engine needs too.
const POLL_INTERVALS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(1)];
/// A wait for the whole device that is longer than this was a wait for somebody's work.
const SLOW_DEVICE_WAIT: Duration = Duration::from_millis(1);
/// When slow waits add up to this, one warning names the alternative.
const COSTLY_DEVICE_WAITS: Duration = Duration::from_millis(500);

/// The work that a stream had been given at one moment.
#[derive(Debug)]
pub struct Fence {
    device: &'static Device,
    event: CUevent,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Fence {}
// SAFETY: as above, and a shared fence is only queried.
unsafe impl Sync for Fence {}

impl Fence {
    /// # Safety
    ///
    /// `stream` must be a `CUstream` of that GPU's primary context.
    pub unsafe fn record(ordinal: u32, stream: u64, deadline: Instant) -> Result<Self, TransferError> {
        let device = Device::get(ordinal)?;
        let _current = device.enter()?;
        let mut event = device.events.lock().pop().unwrap_or(null_mut());
        // SAFETY: the context is current, the event is ours, and the caller vouches for the stream.
        unsafe {
            if event.is_null() {
                driver!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            }
            let fence = Self { device, event };
            check_capture(stream as CUstream, deadline)?;
            driver!(cuEventRecord(event, stream as CUstream)).map(|()| fence)
        }
    }

    /// Returns when that work is done.
    pub fn wait(&self, deadline: Instant) -> Result<(), TransferError> {
        let _current = self.device.enter()?;
        // SAFETY: the event is ours.
        let query = || unsafe { sys::cuEventQuery(self.event) };
        check("cuEventQuery", poll(query, CUresult::CUDA_ERROR_NOT_READY, deadline)?)
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.device.events.lock().push(self.event);
    }
}

/// # Safety
///
/// A stream in `after` must be one of that GPU's primary context.
pub(crate) unsafe fn wait(ordinal: u32, after: After, deadline: Instant) -> Result<(), TransferError> {
    match after {
        After::NOTHING => Ok(()),
        After::Device => wait_for_device(Device::get(ordinal)?),
        // SAFETY: the caller's promise.
        After::Stream(stream) => unsafe { Fence::record(ordinal, stream, deadline) }?.wait(deadline),
    }
}

fn wait_for_device(device: &Device) -> Result<(), TransferError> {
    static WAITED_MICROS: AtomicU64 = AtomicU64::new(0);
    const ADVICE: &str = "set SHARDWELL_GPU_WAIT=stream if the program orders its own copies, as vLLM, SGLang and \
                          LMCache do";
    let (_current, began) = (device.enter()?, Instant::now());
    // SAFETY: the context is current.
    let result = unsafe { sys::cuCtxSynchronize() };
    if result == CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED {
        return Err(TransferError::Device(format!(
            "CUDA forbids waiting for the whole GPU while a graph is captured; {ADVICE}"
        )));
    }
    if let waited = began.elapsed()
        && waited > SLOW_DEVICE_WAIT
    {
        let before = Duration::from_micros(WAITED_MICROS.fetch_add(waited.as_micros() as u64, Relaxed));
        if before < COSTLY_DEVICE_WAITS && before + waited >= COSTLY_DEVICE_WAITS {
            let total = before + waited;
            tracing::warn!("copies at bare addresses have waited {total:.1?} for the whole GPU; {ADVICE}");
        }
    }
    check("cuCtxSynchronize", result)
}

/// An event recorded during a capture would become part of the graph, or spoil it.
///
/// # Safety
///
/// The stream must be valid, and its context current.
unsafe fn check_capture(stream: CUstream, deadline: Instant) -> Result<(), TransferError> {
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller's promise, and the out-pointer is a local.
    let query = || unsafe { sys::cuStreamIsCapturing(stream, &mut status) };
    // The default stream cannot be used while a blocking stream is captured, so that capture is waited out.
    check("cuStreamIsCapturing", poll(query, CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, deadline)?)?;
    match status {
        CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => Ok(()),
        _ => Err(TransferError::Device(
            "the caller's stream is capturing a CUDA graph, which a copy cannot be part of".into(),
        )),
    }
}

/// Returns the first result that is not `pending`.
fn poll(
    mut query: impl FnMut() -> CUresult,
    pending: CUresult,
    deadline: Instant,
) -> Result<CUresult, TransferError> {
    let began = Instant::now();
    loop {
        match (query(), Instant::now()) {
            (result, _) if result != pending => return Ok(result),
            (_, now) if now >= deadline => return Err(TransferError::Deadline),
            (_, now) if now < began + SPIN => std::hint::spin_loop(),
            (_, now) => std::thread::sleep(((now - began) / 64).clamp(POLL_INTERVALS[0], POLL_INTERVALS[1])),
        }
    }
}
