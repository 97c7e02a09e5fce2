//! What is set up once for each GPU, and kept until the process ends.

use std::{collections::BTreeMap, ffi::CStr, ptr::null_mut, sync::OnceLock};

use cudarc::driver::sys::{self, CUcontext, CUevent, CUfunction};
use parking_lot::Mutex;

use super::{context::Current, driver, driver_present, slots::Slots};
use crate::TransferError;

/// Each ends in a NUL.
const COPY_PTX: &str = concat!(include_str!("copy.ptx"), "\0");
const COMPUTE_PTX: &str = concat!(include_str!("compute.ptx"), "\0");
/// The first driver with `cuMemcpyBatchAsync`.
const BATCH_VERSION: i32 = 12_080;

#[derive(Debug)]
pub(super) struct Device {
    context: CUcontext,
    pub copy_kernel: CUfunction,
    pub compute_kernel: CUfunction,
    /// Whether one call can submit many DMA copies.
    pub has_batch: bool,
    /// The longest row-to-row distance of a two-dimensional DMA copy.
    pub max_pitch: u64,
    /// Idle events.
    pub events: Mutex<Vec<CUevent>>,
    slots: OnceLock<Result<Slots, String>>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Device {}
// SAFETY: as above, and the handles never change.
unsafe impl Sync for Device {}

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
        let (mut handle, mut context, mut version, mut max_pitch) = (0, null_mut(), 0, 0);
        let pitch = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_PITCH;
        // SAFETY: the driver is present, each out-pointer is a local, and each handle comes from the call before.
        unsafe {
            driver!(cuInit(0))?;
            driver!(cuDriverGetVersion(&mut version))?;
            driver!(cuDeviceGet(&mut handle, ordinal as i32))?;
            driver!(cuDeviceGetAttribute(&mut max_pitch, pitch, handle))?;
            driver!(cuDevicePrimaryCtxRetain(&mut context, handle))?;
        }
        // SAFETY: the context has just been retained.
        let _current = unsafe { Current::enter(context) }?;
        let load = |ptx: &str, name: &CStr| {
            let (mut module, mut kernel) = (null_mut(), null_mut());
            // SAFETY: the context is current, both texts end in a NUL, and each out-pointer is a local.
            unsafe {
                driver!(cuModuleLoadData(&mut module, ptx.as_ptr().cast()))?;
                driver!(cuModuleGetFunction(&mut kernel, module, name.as_ptr())).map(|()| kernel)
            }
        };
        Ok(Self {
            context,
            copy_kernel: load(COPY_PTX, c"copy_tiles")?,
            compute_kernel: load(COMPUTE_PTX, c"run_steps")?,
            has_batch: version >= BATCH_VERSION && std::env::var_os("SHARDWELL_TEST_OLD_DRIVER").is_none(),
            max_pitch: max_pitch as u64,
            events: Mutex::default(),
            slots: OnceLock::new(),
        })
    }

    pub fn enter(&self) -> Result<Current, TransferError> {
        // SAFETY: the context is retained and never released.
        unsafe { Current::enter(self.context) }
    }

    /// The first call creates them.
    pub fn slots(&self, current: &Current) -> Result<&Slots, TransferError> {
        let slots = self.slots.get_or_init(|| Slots::create(current).map_err(|error| error.to_string()));
        slots.as_ref().map_err(|cause| TransferError::Device(cause.clone()))
    }
}
