//! What is set up once for each GPU, and kept until the process ends.

use std::{collections::BTreeMap, ffi::CStr, marker::PhantomData, ptr::null_mut};

use cudarc::driver::sys::{self, CUcontext, CUevent, CUfunction, CUstream};
use parking_lot::Mutex;

use super::{driver, driver_present, tile::Tile};
use crate::TransferError;

/// Tiles that a stream may have submitted and not yet waited for.
pub(super) const TILE_CAPACITY: usize = 16_384;

const PTX: &CStr = match CStr::from_bytes_with_nul(concat!(include_str!("copy.ptx"), "\0").as_bytes()) {
    Ok(text) => text,
    Err(_) => panic!("copy.ptx contains a NUL"),
};

#[derive(Debug)]
pub(super) struct Device {
    context: CUcontext,
    pub kernel: CUfunction,
    idle: Mutex<Vec<Lane>>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Device {}
// SAFETY: as above, and the handles never change.
unsafe impl Sync for Device {}

/// A stream with what one copy at a time needs.
#[derive(Debug, Clone, Copy)]
pub(super) struct Lane {
    pub stream: CUstream,
    pub event: CUevent,
    /// Pinned memory for [`TILE_CAPACITY`] tiles, at the same address for the CPU and the GPU.
    pub tiles: *mut Tile,
}

impl Device {
    pub fn get(ordinal: u32) -> Result<&'static Device, TransferError> {
        static DEVICES: Mutex<BTreeMap<u32, &'static Device>> = Mutex::new(BTreeMap::new());
        let mut devices = DEVICES.lock();
        if let Some(device) = devices.get(&ordinal) {
            return Ok(device);
        }
        let device = Box::leak(Box::new(Self::open(ordinal)?));
        devices.insert(ordinal, device);
        Ok(device)
    }

    fn open(ordinal: u32) -> Result<Self, TransferError> {
        if !driver_present() {
            return Err(TransferError::Device(
                "GPU memory needs libcuda.so.1, which cannot be loaded".into(),
            ));
        }
        let mut device = Self { context: null_mut(), kernel: null_mut(), idle: Mutex::default() };
        let (mut handle, mut module) = (0, null_mut());
        // SAFETY: the driver is present, each out-pointer is a local, and each handle comes from the call before.
        unsafe {
            driver!(cuInit(0))?;
            driver!(cuDeviceGet(&mut handle, ordinal as i32))?;
            driver!(cuDevicePrimaryCtxRetain(&mut device.context, handle))?;
            let _current = device.enter()?;
            driver!(cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
            driver!(cuModuleGetFunction(&mut device.kernel, module, c"copy_tiles".as_ptr()))?;
        }
        Ok(device)
    }

    /// Makes the device current on this thread until the guard is dropped, which restores the caller's.
    pub fn enter(&self) -> Result<Current, TransferError> {
        // SAFETY: the context is retained and never released.
        unsafe { driver!(cuCtxPushCurrent_v2(self.context)) }.map(|()| Current(PhantomData))
    }

    pub fn take_lane(&self, _current: &Current) -> Result<Lane, TransferError> {
        if let Some(lane) = self.idle.lock().pop() {
            return Ok(lane);
        }
        let (mut stream, mut event, mut tiles) = (null_mut(), null_mut(), null_mut());
        // SAFETY: the context is current, and each out-pointer is a local.
        unsafe {
            driver!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
            driver!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            driver!(cuMemHostAlloc(
                &mut tiles,
                TILE_CAPACITY * size_of::<Tile>(),
                sys::CU_MEMHOSTALLOC_DEVICEMAP
            ))?;
        }
        Ok(Lane { stream, event, tiles: tiles.cast() })
    }

    /// The lane's stream must be idle.
    pub fn return_lane(&self, lane: Lane) {
        self.idle.lock().push(lane);
    }
}

/// Proof that a device's context is current on this thread.
#[derive(Debug)]
pub(super) struct Current(PhantomData<*const ()>);

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: it pops what `enter` pushed; the guard cannot leave its thread.
        unsafe { driver!(cuCtxPopCurrent_v2(&mut null_mut())) }.ok();
    }
}
