use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering, fence},
    },
    thread,
};

use rustix::{
    fs::{self, FallocateFlags, MemfdFlags, SealFlags},
    mm::{Advice, ProtFlags},
};
use shardwell_store::{AllocationId, Extent, ledger::Ledger, limits::MAX_OBJECT_BYTES, size::format_size};
use shardwell_tensor::StridedCopy;

use crate::{
    After, Journal, Memory, MemoryFile, Place, Placed, Plan, TransferError,
    codec::malformed,
    cuda::SharedMemory,
    disk::DiskStore,
    fork::Uninherited,
    journal::Header,
    mapping::Mapping,
    pages::{HUGE_PAGE, PAGE},
    rdma::Pinned,
};

/// The unit in which threads share the work of faulting pages in.
const PREFAULT_CHUNK: u64 = 32 * HUGE_PAGE;
/// The unit in which NICs register the id table.
const TABLE_PART: u64 = 256 << 10;

/// A node's memory. One memfd or memory file holds the payload, unless that is on a GPU or a disk, and after it the allocation id in each slot.
///
/// Readers take no lock. They copy, and then check that the extent's id is still in its slot; the node
/// clears the slot before it reuses the bytes.
#[derive(Debug)]
pub struct Segment {
    /// A forked child would keep all of the memory in use.
    file: Uninherited<OwnedFd>,
    capacity: u64,
    /// Present in its owner's process, and dropped before the mappings.
    exposure: Option<Exposure>,
    table: Mapping,
    pub(crate) payload: Payload,
    /// In its owner's process, if it outlasts that.
    persistence: Option<(Journal, MemoryFile)>,
}

/// What NICs may register of a segment.
#[derive(Debug)]
struct Exposure {
    payload: Option<Arc<Pinned>>,
    table: Arc<Pinned>,
}

#[derive(Debug)]
pub(crate) enum Payload {
    Host(Mapping),
    Gpu {
        memory: SharedMemory,
        /// In its owner's process: the GPU, and the address there.
        home: Option<(u32, u64)>,
    },
    Disk(DiskStore),
}

impl Segment {
    /// Creates a segment and backs all of it with memory, so that no later write faults or fails. That is DRAM, or
    /// the memory of a GPU.
    pub fn create(capacity: u64, gpu: Option<u32>) -> io::Result<Self> {
        let payload = |file: &OwnedFd| match gpu {
            Some(ordinal) => match SharedMemory::create(ordinal, capacity) {
                Ok((memory, address)) => Ok(Payload::Gpu { memory, home: Some((ordinal, address)) }),
                Err(error) => Err(io::Error::other(format!("on GPU {ordinal}: {error}"))),
            },
            None => {
                check_available(capacity)?;
                let mapping = map(file, 0, capacity, true)?;
                populate(file, &mapping).map(|()| Payload::Host(mapping))
            }
        };
        Self::own(capacity, |file| payload(file).map_err(|error| no_memory(capacity, &error)))
    }

    /// The segment that an earlier process left in the file, or else a new one there.
    pub fn in_file(memory: &MemoryFile, capacity: u64) -> io::Result<Self> {
        let (file, (table_offset, table_len)) = (memory.file(), table_place(capacity)?);
        let (table, is_new) = (table_offset..table_offset + table_len, Header::read(file)?.is_none());
        let len = Journal::file_len(capacity, &table);
        let set_up = || {
            if is_new {
                fs::ftruncate(file, len)?;
            } else if fs::fstat(file)?.st_size as u64 != len {
                return Err(malformed("its file has the wrong length"));
            }
            let payload = map(file, 0, capacity, true)?;
            if is_new {
                if !memory.has_huge_pages() {
                    check_available(capacity)?;
                }
                populate(file, &payload)?;
            }
            let journal = Journal::open(file.try_clone()?, capacity, &table)?;
            let segment = Self::over(file.try_clone()?, capacity, Payload::Host(payload))?;
            Ok(Self { persistence: Some((journal, memory.clone())), ..segment })
        };
        set_up().map_err(|error| {
            if is_new {
                memory.remove();
            }
            no_memory(capacity, &error)
        })
    }

    /// A segment that no plan [reaches](Self::reaches). Its bytes move by the functions of [`crate::disk`].
    pub fn on_disk(disk_store: DiskStore) -> io::Result<Self> {
        Self::own(disk_store.capacity(), |_| Ok(Payload::Disk(disk_store)))
    }

    fn own(capacity: u64, payload: impl FnOnce(&OwnedFd) -> io::Result<Payload>) -> io::Result<Self> {
        let file = fs::memfd_create("shardwell", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        let (table_offset, table_len) = table_place(capacity)?;
        fs::ftruncate(&file, table_offset + table_len)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let payload = payload(&file)?;
        Self::over(file, capacity, payload)
    }

    fn over(file: OwnedFd, capacity: u64, payload: Payload) -> io::Result<Self> {
        let (table_offset, table_len) = table_place(capacity)?;
        let table = map(&file, table_offset, table_len, true)?;
        // SAFETY: both are mapped as long as the segment, which every plan in them borrows, and which outlives the
        // queue pairs that serve it. The table is sparse, so only small parts of it are pinned.
        let exposure = unsafe {
            Exposure {
                table: Pinned::new(table.start()..table.start() + table_len, Place::Host, true, TABLE_PART),
                payload: match payload {
                    Payload::Host(ref mapping) => Some(mapping.pinned.clone()),
                    Payload::Gpu { home: Some((ordinal, start)), .. } => {
                        let place = Place::Cuda { ordinal, after: After::Device };
                        Some(Pinned::new(start..start + capacity, place, true, u64::MAX))
                    }
                    _ => None,
                },
            }
        };
        Ok(Self {
            file: Uninherited::new(file),
            capacity,
            payload,
            table,
            exposure: Some(exposure),
            persistence: None,
        })
    }

    /// Maps another process's segment. Its page tables are filled in the background.
    pub(crate) fn open(file: OwnedFd, gpu: Option<OwnedFd>, capacity: u64) -> io::Result<Arc<Self>> {
        let (table_offset, table_len) = table_place(capacity)?;
        // Only files in memory have seals. Those with a name cannot take any, and their nodes never shrink them.
        let is_in_memory = fs::fcntl_get_seals(&file).is_ok();
        if !is_in_memory || (fs::fstat(&file)?.st_size as u64) < table_offset + table_len {
            return Err(malformed("the node sent something that is not its segment"));
        }
        let payload = match gpu {
            Some(gpu) => Payload::Gpu { memory: SharedMemory::open(gpu, capacity), home: None },
            None => Payload::Host(map(&file, 0, capacity, true)?),
        };
        let table = map(&file, table_offset, table_len, false)?;
        let segment = Arc::new(Self {
            file: Uninherited::new(file),
            capacity,
            payload,
            table,
            exposure: None,
            persistence: None,
        });
        segment.prefault();
        Ok(segment)
    }

    /// Fills this process's page tables in the background.
    pub fn prefault(self: &Arc<Self>) {
        let (weak, capacity) = (Arc::downgrade(self), self.capacity);
        let prefault = move || {
            (0..capacity).step_by(PREFAULT_CHUNK as usize).try_for_each(|start| {
                let range = start..capacity.min(start + PREFAULT_CHUNK);
                let Payload::Host(mapping) = &weak.upgrade()?.payload else { return None };
                mapping.advise(range, Advice::LinuxPopulateRead).ok()
            })
        };
        // Without the thread the pages are simply faulted in on first use.
        thread::Builder::new().name("shardwell-prefault".into()).spawn(prefault).ok();
    }

    /// In its owner's process, if it outlasts that.
    pub fn journal(&self) -> Option<&Journal> {
        self.persistence.as_ref().map(|(journal, _)| journal)
    }

    /// Lets the memory end with the processes that have it mapped.
    pub fn give_up_file(&self) {
        if let Some((journal, memory)) = &self.persistence {
            journal.set_node(None);
            memory.remove();
        }
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// Makes it ready for copies to and from a GPU, without waiting for the pinning of host memory.
    pub fn prepare_for_gpu(&self, ordinal: u32) {
        if let Payload::Host(mapping) = &self.payload {
            mapping.pinning().start(ordinal);
        }
    }

    pub fn disk_store(&self) -> Option<&DiskStore> {
        if let Payload::Disk(disk_store) = &self.payload { Some(disk_store) } else { None }
    }

    /// The payload, if it is this process's own and in memory.
    pub(crate) fn pinned(&self) -> Option<&Arc<Pinned>> {
        self.exposure.as_ref()?.payload.as_ref()
    }

    /// The id table and an extent's offset in it, while the extent is allocated.
    pub(crate) fn slot_in_table(&self, id: AllocationId) -> Option<(&Pinned, u64)> {
        let exposure = self.exposure.as_ref().filter(|_| id.generation() > 0 && self.holds(id))?;
        Some((&exposure.table, u64::from(id.slot()) * 8))
    }

    /// What [`open`](Self::open) takes.
    pub(crate) fn files(&self) -> Vec<BorrowedFd<'_>> {
        match &self.payload {
            Payload::Host(_) | Payload::Disk(_) => vec![self.file.as_fd()],
            Payload::Gpu { memory, .. } => vec![self.file.as_fd(), memory.file()],
        }
    }

    /// Whether this process can run a plan against it. GPU memory is only copied device to device, which spares
    /// other processes a CUDA context.
    pub fn reaches<A>(&self, plan: &Placed<'_, '_, A>) -> bool {
        let Payload::Gpu { memory, .. } = &self.payload else { return self.disk_store().is_none() };
        let mapped =
            |place| matches!(place, Place::Cuda { ordinal, .. } if memory.address(ordinal).is_some());
        plan.unshifted().0.by_place().all(|steps| mapped(steps[0].place))
    }

    /// The payload, as one side of a copy. Of GPU memory, others than its owner get none.
    pub fn memory<A>(&self) -> Memory<'_, A> {
        let (start, len, place) = match self.payload {
            Payload::Host(ref mapping) => (mapping.start(), self.capacity, Place::Host),
            Payload::Gpu { home: Some((ordinal, address)), .. } => {
                (address, self.capacity, Place::Cuda { ordinal, after: After::NOTHING })
            }
            Payload::Gpu { home: None, .. } | Payload::Disk(_) => (0, 0, Place::Host),
        };
        // SAFETY: the mapping is writable and lives as long as `self`. Rust code holds no lasting reference
        // into it, since other processes change it at any time.
        unsafe { Memory::from_raw(start, len, place) }
    }

    /// The copies between an object and its replica in this segment.
    pub fn plan<A>(&self, replica: &[Extent]) -> Result<Plan<'_, A>, TransferError> {
        let (mut plan, mut start) = (Plan::default(), 0);
        for extent in replica {
            plan.push(&self.memory(), StridedCopy::contiguous(start, extent.offset, extent.len))?;
            start += extent.len;
        }
        Ok(plan)
    }

    /// Whether the extent is still allocated. Called after a copy, it proves that the bytes were its own.
    pub fn holds(&self, id: AllocationId) -> bool {
        fence(Ordering::Acquire);
        self.slot(id).is_some_and(|slot| slot.load(Ordering::Relaxed) == id.0)
    }

    /// Records a new extent. Only the segment's owner may call it.
    pub fn publish(&self, id: AllocationId) {
        self.store(id, id.0);
    }

    /// Fails every later `holds` of the extent. Only the segment's owner may call it.
    pub fn invalidate(&self, id: AllocationId) {
        self.store(id, 0);
    }

    fn store(&self, id: AllocationId, value: u64) {
        assert!(self.exposure.is_some(), "only a segment's owner changes its table");
        if let Some(slot) = self.slot(id) {
            slot.store(value, Ordering::SeqCst);
        }
    }

    fn slot(&self, id: AllocationId) -> Option<&AtomicU64> {
        let offset = u64::from(id.slot()) * 8;
        // SAFETY: the word is aligned, inside the table and only ever accessed atomically. A relaxed load of
        // a word is allowed on read-only memory, and `store` checks that the table is writable.
        (offset < self.table.len())
            .then(|| unsafe { AtomicU64::from_ptr((self.table.start() + offset) as *mut u64) })
    }
}

fn no_memory(capacity: u64, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot set aside {} of memory: {error}", format_size(capacity)))
}

fn map(file: &OwnedFd, offset: u64, len: u64, writable: bool) -> io::Result<Mapping> {
    let protection = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
    let mapping = Mapping::shared(file.as_fd(), offset, len, protection)?;
    mapping.advise(0..len, Advice::LinuxDontDump).ok();
    Ok(mapping)
}

fn populate(file: &OwnedFd, payload: &Mapping) -> io::Result<()> {
    let (capacity, next) = (payload.len(), AtomicU64::new(0));
    let work = || loop {
        let start = next.fetch_add(PREFAULT_CHUNK, Ordering::Relaxed);
        if start >= capacity {
            return io::Result::Ok(());
        }
        let end = capacity.min(start + PREFAULT_CHUNK);
        let mut huge_pages = (start..end).step_by(HUGE_PAGE as usize);
        // Kernels before 5.14 lack the advice; there the file's pages are reserved without being mapped.
        if !huge_pages.all(|offset| payload.collapse(offset))
            && payload.advise(start..end, Advice::LinuxPopulateWrite).is_err()
        {
            fs::fallocate(file, FallocateFlags::empty(), start, end - start)?;
        }
    };
    let helpers = (crate::threads::copy_threads() - 1).min((capacity / PREFAULT_CHUNK) as usize);
    thread::scope(|scope| {
        let spawned: Vec<_> =
            (0..helpers).filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok()).collect();
        work()?;
        spawned
            .into_iter()
            .try_for_each(|helper| helper.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into())))
    })
}

/// The id table's offset and length. It is sparse: only slots that were used take memory.
fn table_place(capacity: u64) -> io::Result<(u64, u64)> {
    if !(1..=MAX_OBJECT_BYTES).contains(&capacity) {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            format!("a segment cannot have {capacity} bytes"),
        ));
    }
    Ok((
        capacity.next_multiple_of(HUGE_PAGE),
        (u64::from(Ledger::slot_count(capacity)) * 8).next_multiple_of(PAGE),
    ))
}

/// Shared memory is not refused when the host runs out; the kernel kills some process instead.
fn check_available(capacity: u64) -> io::Result<()> {
    match crate::host::available_memory() {
        Some(available) if available < capacity => Err(io::Error::new(
            io::ErrorKind::OutOfMemory,
            format!("this host or container has {} available", format_size(available)),
        )),
        _ => Ok(()),
    }
}
