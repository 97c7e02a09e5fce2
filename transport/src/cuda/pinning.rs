//! Registers host memory with CUDA, so that the copy engines can reach it.
//!
//! While the driver pins or unpins, no thread of the process can launch a kernel: 2 GiB stop an engine for 240 ms. So
//! a node's memory is registered in parts, by a background thread that pauses after each. A copy that gets to a part
//! first registers just that one. No DMA copy may span two parts.

use std::{
    ffi::c_void,
    ops::Range,
    sync::{
        Arc, Once, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use cudarc::driver::sys;
use parking_lot::{Condvar, Mutex, RwLock};
use shardwell_store::size::format_size;

use super::{device::Device, driver};
use crate::{TransferError, pages::Reserved};

/// Pinning this much takes about 3 ms, which an engine's queued work covers.
pub(crate) const PART_BYTES: u64 = 32 << 20;
/// A step that took longer was waiting for the driver, not holding it.
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub(crate) struct Pinning {
    range: Range<u64>,
    part_bytes: u64,
    /// For each part, once it has been tried: the device through which it is registered for all GPUs.
    parts: Box<[OnceLock<Option<&'static Device>>]>,
    is_started: AtomicBool,
    has_warned: AtomicBool,
    process: u32,
    /// The memory stays mapped for as long as any of it is registered.
    reserved: Arc<Reserved>,
}

impl Pinning {
    pub fn new(range: Range<u64>, part_bytes: u64, reserved: Arc<Reserved>) -> Arc<Self> {
        Arc::new(Self {
            parts: range.clone().step_by(part_bytes as usize).map(|_| OnceLock::new()).collect(),
            range,
            part_bytes,
            is_started: AtomicBool::new(false),
            has_warned: AtomicBool::new(false),
            process: std::process::id(),
            reserved,
        })
    }

    /// Starts to register all parts, unless that has begun or there is only one.
    pub fn start(self: &Arc<Self>, ordinal: u32) {
        if self.parts.len() < 2 || self.is_started.swap(true, Relaxed) {
            return;
        }
        let pinning = Arc::downgrade(self);
        in_background(0..self.parts.len(), move |part| {
            pinning.upgrade()?.pin(part, Device::get(ordinal).ok()?)
        });
    }

    /// Registers the part that has this address, and returns where it ends.
    pub(super) fn reach(&self, address: u64, device: &'static Device) -> Result<u64, TransferError> {
        let part = ((address - self.range.start) / self.part_bytes) as usize;
        self.pin(part, device).map(|()| self.addresses(part).end).ok_or(TransferError::CannotPin)
    }

    fn addresses(&self, part: usize) -> Range<u64> {
        let start = self.range.start + part as u64 * self.part_bytes;
        start..self.range.end.min(start + self.part_bytes)
    }

    fn pin(&self, part: usize, device: &'static Device) -> Option<()> {
        let register = || {
            let (Range { start, end }, flags) = (self.addresses(part), sys::CU_MEMHOSTREGISTER_PORTABLE);
            // SAFETY: the range stays mapped until it has been unregistered.
            let registered = device.enter().and_then(|_current| unsafe {
                driver!(cuMemHostRegister_v2(start as *mut c_void, (end - start) as usize, flags))
            });
            if let Err(error) = &registered
                && !self.has_warned.swap(true, Relaxed)
            {
                let size = format_size(self.range.end - self.range.start);
                tracing::warn!(
                    "GPU copies will be staged, and slower: cannot pin {size} of host memory: {error}"
                );
            }
            registered.ok().map(|()| device)
        };
        self.parts[part].get_or_init(register).map(drop)
    }
}

impl Drop for Pinning {
    fn drop(&mut self) {
        // CUDA does not survive a fork.
        if self.process != std::process::id() {
            return;
        }
        let registered = |part: usize| Some((self.addresses(part).start, (*self.parts[part].get()?)?));
        let registered: Vec<_> = (0..self.parts.len()).filter_map(registered).collect();
        let reserved = self.reserved.clone();
        let unregister = move |(start, device): (u64, &Device)| {
            let (_mapped, _current) = (&reserved, device.enter().ok()?);
            // SAFETY: the part was registered, and no copy outlives its borrow of the mapping.
            unsafe { driver!(cuMemHostUnregister(start as *mut c_void)) }.ok()
        };
        match registered[..] {
            [] => {}
            [only] => drop(unregister(only)),
            _ => {
                let counted = Unpinning::begin();
                in_background(registered, move |part| {
                    let _until_the_last = &counted;
                    unregister(part)
                });
            }
        }
    }
}

/// The process that first started a background thread.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// A forked child lacks its parent's threads, so it must not wait for them or for their locks.
fn has_background_threads() -> bool {
    PROCESS.load(Relaxed) == std::process::id()
}

/// How many mappings are being unregistered in the background.
static UNPINNING: (Mutex<usize>, Condvar) = (Mutex::new(0), Condvar::new());

struct Unpinning;

impl Unpinning {
    fn begin() -> Self {
        *UNPINNING.0.lock() += 1;
        Self
    }
}

impl Drop for Unpinning {
    fn drop(&mut self) {
        *UNPINNING.0.lock() -= 1;
        UNPINNING.1.notify_all();
    }
}

/// Returns when the memory of dropped mappings is free, or after `limit`. Each part waits for the GPU's work first, and
/// keeps other threads from launching more meanwhile, so a store that closes must not leave that behind.
pub fn wait_for_unpinning(limit: Duration) {
    if has_background_threads() {
        UNPINNING.1.wait_while_for(&mut UNPINNING.0.lock(), |count| *count > 0, limit);
    }
}

/// Takes steps on a thread of its own until one fails, and leaves the driver to others for half of the time.
fn in_background<T>(
    items: impl IntoIterator<Item = T> + Send + 'static,
    step: impl Fn(T) -> Option<()> + Send + 'static,
) {
    /// The driver must not be called while the process's exit handlers tear it down.
    static IS_EXITING: RwLock<bool> = RwLock::new(false);
    static HANDLER: Once = Once::new();
    extern "C" fn at_exit() {
        if has_background_threads() {
            *IS_EXITING.write() = true;
        }
    }
    HANDLER.call_once(|| {
        PROCESS.store(std::process::id(), Relaxed);
        // SAFETY: the handler is a plain function that cannot unwind.
        unsafe { libc::atexit(at_exit) };
    });
    let work = move || {
        items.into_iter().try_for_each(|item| {
            let began = Instant::now();
            Some(IS_EXITING.read()).filter(|is_exiting| !**is_exiting).and_then(|_held| step(item))?;
            thread::sleep(began.elapsed().min(LONGEST_PAUSE));
            Some(())
        })
    };
    if let Err(error) = thread::Builder::new().name("shardwell-pin".into()).spawn(work) {
        tracing::warn!("cannot start a thread to pin or unpin host memory: {error}");
    }
}
