//! Memory that NICs may be given. Only a range whose owner says when it ends is ever registered, so a cached
//! registration never outlives its pages. Everything else is staged.

use std::{
    collections::BTreeMap,
    io,
    ops::Range,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, OnceLock, Weak},
    time::{Duration, Instant},
};

use parking_lot::{Mutex, RwLock};
use rustix::process::{Resource, getrlimit};
use shardwell_store::size::format_size;

use super::{Nic, Run, topology::Location, verbs::Region};
use crate::{Place, cuda};

/// How long a refusal stands, since asking may take a long time.
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// Overlapping ranges that a search looks through. Missing one only costs a copy.
const MAX_OVERLAPS: usize = 8;

/// A range that is registered with each device as it is needed, until the last reference goes.
#[derive(Debug)]
pub struct Pinned {
    range: Range<u64>,
    gpu: Option<u32>,
    /// Engines that sleep map new GPU memory at the old addresses, without telling anybody.
    allocation: Option<u64>,
    /// Whether a fork leaves its pages alone on any kernel.
    fork_safe: bool,
    /// Limits a region's size further.
    piece_bytes: u64,
    /// By device and start.
    regions: Mutex<BTreeMap<(usize, u64), Attempt>>,
    location: OnceLock<Location>,
}

/// A region, or when and why it was refused.
type Attempt = Result<Region, (Instant, String)>;

/// Which of a region's keys is wanted.
#[derive(Debug, Clone, Copy)]
pub(super) enum Side {
    Local,
    Remote,
}

impl Pinned {
    /// # Safety
    ///
    /// The range must stay mapped to the same pages while its owner holds the result, and must be part of no plan
    /// or queue pair's work once it has let go.
    pub(crate) unsafe fn new(
        range: Range<u64>,
        place: Place,
        fork_safe: bool,
        piece_bytes: u64,
    ) -> Arc<Self> {
        let gpu = if let Place::Cuda { ordinal, .. } = place { Some(ordinal) } else { None };
        let allocation = gpu.and_then(|_| cuda::allocation_id(range.start));
        Arc::new(Self {
            range,
            gpu,
            allocation,
            fork_safe,
            piece_bytes,
            regions: Mutex::default(),
            location: OnceLock::new(),
        })
    }

    pub(super) fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    /// The region that has `address`.
    pub(super) fn region(&self, nic: &Nic, address: u64, side: Side) -> Result<Run, String> {
        let piece = nic.region_bytes.min(self.piece_bytes);
        let start = address - (address - self.range.start) % piece;
        let (range, name) =
            (start..self.range.end.min(start + piece), (Arc::as_ptr(&nic.device) as usize, start));
        let mut regions = self.regions.lock();
        if regions
            .get(&name)
            .is_some_and(|region| region.as_ref().is_err_and(|(when, _)| when.elapsed() > RETRY_AFTER))
        {
            regions.remove(&name);
        }
        let register = || {
            self.register(nic, range.clone()).map_err(|error| (Instant::now(), explain(nic, &range, &error)))
        };
        let (local, remote) =
            regions.entry(name).or_insert_with(register).as_ref().map_err(|(_, cause)| cause)?.keys();
        let key = match side {
            Side::Local => local,
            Side::Remote => remote,
        };
        Ok(Run { address: start, len: range.end - start, key })
    }

    /// Registers all of it now, and not piece by piece in its first transfers. What is refused will be staged.
    pub(crate) fn register_with(&self, nic: &Nic) {
        let mut next = self.range.start;
        while next < self.range.end
            && let Ok(region) = self.region(nic, next, Side::Local)
        {
            next = region.address + region.len;
        }
    }

    /// Only for regions whose keys nobody was given.
    pub(super) fn forget(&self, nic: &Nic) {
        self.regions.lock().retain(|(device, _), _| *device != Arc::as_ptr(&nic.device) as usize);
    }

    pub(super) fn is_on_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    pub(super) fn location(&self) -> &Location {
        self.location.get_or_init(|| match self.gpu {
            Some(ordinal) => {
                cuda::pci_address(ordinal).map(|address| Location::of_pci(&address)).unwrap_or_default()
            }
            None => Location::of_memory(self.range.start),
        })
    }

    fn is_current(&self) -> bool {
        self.gpu.is_none()
            || self.allocation.is_some_and(|id| cuda::allocation_id(self.range.start) == Some(id))
    }

    fn register(&self, nic: &Nic, range: Range<u64>) -> io::Result<Region> {
        let register = |range, dma_buf: Option<OwnedFd>| {
            // SAFETY: the promise made to `new`. The driver only exports pages that belong to the allocation.
            unsafe {
                nic.device.register(range, dma_buf.as_ref().map(AsFd::as_fd), nic.settings.relaxed_ordering)
            }
        };
        match self.gpu {
            None if self.fork_safe || nic.device.copies_on_fork() => register(range, None),
            None => Err(io::Error::other(
                "a fork could take its pages away; that needs Linux 5.13 and rdma-core 35",
            )),
            Some(_) if !nic.settings.gpu_direct => Err(io::Error::other("SHARDWELL_GPUDIRECT is off")),
            Some(ordinal) => {
                let page = host_page();
                let pages = range.start / page * page..range.end.next_multiple_of(page);
                let exported = cuda::dma_buf(ordinal, &pages).map_err(io::Error::other);
                // With nvidia-peermem the kernel takes a GPU's address like any other. Without it, the call fails.
                exported.and_then(|file| register(pages, Some(file))).or_else(|first| {
                    register(range, None).map_err(|second| {
                        io::Error::new(
                            second.kind(),
                            format!("by dma-buf: {first}; by nvidia-peermem: {second}"),
                        )
                    })
                })
            }
        }
    }
}

/// The driver exports GPU memory in the host's pages, which have 64 KiB on many ARM hosts.
fn host_page() -> u64 {
    // SAFETY: the call has no conditions, and cannot fail for this name.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

fn explain(nic: &Nic, range: &Range<u64>, error: &io::Error) -> String {
    let refused = matches!(error.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied);
    let remedy = match getrlimit(Resource::Memlock).current.filter(|_| refused) {
        Some(limit) => format!(
            "; the memlock limit is {}. Raise it with `ulimit -l unlimited`, LimitMEMLOCK=infinity or CAP_IPC_LOCK",
            format_size(limit)
        ),
        None if refused => {
            "; the device may be out of regions, or need smaller ones by SHARDWELL_RDMA_REGION".into()
        }
        None => String::new(),
    };
    format!("cannot register {} with {nic}: {error}{remedy}", format_size(range.end - range.start))
}

/// Finds the [`Pinned`] range that an address lies in.
#[derive(Debug, Default)]
pub(crate) struct Pins(RwLock<Table>);

#[derive(Debug, Default)]
struct Table {
    /// By start and end.
    ranges: BTreeMap<(u64, u64), Weak<Pinned>>,
    /// The number of entries at which the dead ones are next cleared out.
    tidy_at: usize,
}

impl Pins {
    /// Returns the one to keep, which is an earlier one if that has the same range.
    pub fn add(&self, pinned: Arc<Pinned>) -> Arc<Pinned> {
        let table = &mut *self.0.write();
        if table.ranges.len() >= table.tidy_at {
            table.ranges.retain(|_, pinned| pinned.strong_count() > 0);
            table.tidy_at = 2 * table.ranges.len();
        }
        let entry = table.ranges.entry((pinned.range.start, pinned.range.end)).or_default();
        let kept = entry.upgrade().filter(|earlier| earlier.is_current()).unwrap_or(pinned);
        *entry = Arc::downgrade(&kept);
        kept
    }

    pub(super) fn covering(&self, range: &Range<u64>) -> Option<Arc<Pinned>> {
        let table = self.0.read();
        let before = table.ranges.range(..=(range.start, u64::MAX)).rev();
        let live = before.filter(|(_, pinned)| pinned.strong_count() > 0).take(MAX_OVERLAPS);
        live.filter(|((_, end), _)| range.end <= *end)
            .find_map(|(_, pinned)| pinned.upgrade().filter(|pinned| pinned.is_current()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_found_while_any_owner_holds_it_and_leaves_nothing_behind() {
        let pins = Pins::default();
        // SAFETY: nothing is registered or copied.
        let add = |range| pins.add(unsafe { Pinned::new(range, Place::Host, false, u64::MAX) });
        let found = |range| pins.covering(&range).map(|pinned| pinned.range());
        let (first, second, inner) = (add(100..200), add(100..200), add(120..130));
        assert!(Arc::ptr_eq(&first, &second));
        assert_eq!(
            [found(120..130), found(125..200), found(150..201)],
            [Some(120..130), Some(100..200), None]
        );
        drop((first, inner));
        assert_eq!(found(120..130), Some(100..200));
        drop(second);
        (0..100_000).for_each(|start| drop(add(start..start + 200)));
        assert!(found(120..130).is_none() && pins.0.read().ranges.len() < 10);
    }
}
