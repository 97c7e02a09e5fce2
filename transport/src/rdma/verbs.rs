//! Owned handles for the classic verbs.
//!
//! Types and inline functions come from rdma-sys. Exported functions are looked up at run time, and one direct call
//! would make the library a condition for starting at all.

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_int, c_uint, c_void},
    hash::{BuildHasher, RandomState},
    io,
    mem::zeroed,
    ops::Range,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
    ptr::{NonNull, null_mut},
    sync::{Arc, OnceLock, Weak},
    time::{Duration, Instant},
};

use libloading::Library;
use parking_lot::Mutex;
use rdma_sys::*;
use tokio::io::{Interest, unix::AsyncFd};

use super::{BATCH_READS, BATCHES_IN_FLIGHT, Endpoint, Read, port::Port};

/// A lost packet is sent again after 4.096 µs times 2 to this power, which is 268 ms.
const RETRY_EXPONENT: u8 = 16;
/// With 7, some providers retry for ever.
const RETRIES: u8 = 6;
const MAX_SCATTER: c_int = 16;
/// A real card answers a small read sooner than an interrupt could say so.
const SPIN: Duration = Duration::from_micros(30);

macro_rules! library {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        struct Verbs {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// These two are in later releases only.
            reg_dmabuf_mr: Option<unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr>,
            is_fork_initialized: Option<unsafe extern "C" fn() -> c_uint>,
            _library: Library,
        }

        $(const _: unsafe extern "C" fn($($argument),*) $(-> $result)? = rdma_sys::$name;)*

        fn load() -> Result<Verbs, libloading::Error> {
            // SAFETY: the library's initialisers are harmless, and it is never unloaded. The signatures are checked
            // above, or are those of its manual.
            unsafe {
                let library = Library::new("libibverbs.so.1")?;
                Ok(Verbs {
                    $($name: *library.get(stringify!($name))?,)*
                    reg_dmabuf_mr: library.get("ibv_reg_dmabuf_mr").ok().map(|symbol| *symbol),
                    is_fork_initialized: library.get("ibv_is_fork_initialized").ok().map(|symbol| *symbol),
                    _library: library,
                })
            }
        }
    };
}

library! {
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_get_device_name(*mut ibv_device) -> *const std::ffi::c_char;
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, c_uint);
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_wc_status_str(ibv_wc_status::Type) -> *const std::ffi::c_char;
}

fn verbs() -> io::Result<&'static Verbs> {
    static VERBS: OnceLock<Result<Verbs, libloading::Error>> = OnceLock::new();
    let missing =
        |_| io::Error::other("libibverbs.so.1 cannot be loaded; install libibverbs1 and ibverbs-providers");
    VERBS.get_or_init(load).as_ref().map_err(missing)
}

fn check(call: &str, code: c_int) -> io::Result<()> {
    let error = match code {
        0 => return Ok(()),
        ..0 => io::Error::last_os_error(),
        code => io::Error::from_raw_os_error(code),
    };
    Err(io::Error::new(error.kind(), format!("{call}: {error}")))
}

/// An object of the library, and how to end it.
struct Handle<T> {
    pointer: NonNull<T>,
    end: unsafe extern "C" fn(*mut T) -> c_int,
    process: u32,
}

// SAFETY: the library's objects may be used from any thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above; it does its own locking.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// # Safety
    ///
    /// `pointer` must be null or a new object that `end` ends, and what it was made from must outlive the handle.
    unsafe fn new(
        call: &str,
        pointer: *mut T,
        end: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        match NonNull::new(pointer) {
            Some(pointer) => Ok(Self { pointer, end, process: std::process::id() }),
            None => Err(check(call, -1).expect_err("-1 is a failure")),
        }
    }

    fn get(&self) -> *mut T {
        self.pointer.as_ptr()
    }
}

impl<T> std::fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.pointer.fmt(f)
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // A forked child shares the descriptor, and would end its parent's object.
        if self.process == std::process::id() {
            // SAFETY: the promise made to `new`.
            unsafe { (self.end)(self.get()) };
        }
    }
}

/// An open device with the one protection domain that this process uses on it. Fields end in order.
#[derive(Debug)]
pub(super) struct Device {
    domain: Handle<ibv_pd>,
    context: Handle<ibv_context>,
    max_region: u64,
    max_scatter: c_int,
    max_reads: u8,
    copies_on_fork: bool,
}

impl Device {
    /// All users in a process share one, and so share registrations.
    pub fn open(name: &str) -> io::Result<Arc<Self>> {
        static OPEN: Mutex<BTreeMap<(u32, String), Weak<Device>>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        let known = open.entry((std::process::id(), name.into())).or_default();
        let device = known.upgrade().map_or_else(|| Self::open_anew(name).map(Arc::new), Ok)?;
        *known = Arc::downgrade(&device);
        Ok(device)
    }

    fn open_anew(name: &str) -> io::Result<Self> {
        const FORK_UNNEEDED: c_uint = 2;
        let (verbs, mut count) = (verbs()?, 0);
        // SAFETY: the list has `count` devices with names, and is freed after its last use. Each handle is made from
        // one that the result ends later. The attributes are plain numbers.
        unsafe {
            let list = (verbs.ibv_get_device_list)(&mut count);
            let mut devices =
                (0..if list.is_null() { 0 } else { count }).map(|number| *list.add(number as usize));
            let named = |device: &_| {
                CStr::from_ptr((verbs.ibv_get_device_name)(*device)).to_bytes() == name.as_bytes()
            };
            let open = |device| {
                Handle::new("ibv_open_device", (verbs.ibv_open_device)(device), verbs.ibv_close_device)
            };
            let context = devices.find(named).map(open);
            if !list.is_null() {
                (verbs.ibv_free_device_list)(list);
            }
            let hint =
                "libibverbs does not list it; install ibverbs-providers, and give access to /dev/infiniband";
            let context = context.ok_or_else(|| io::Error::other(hint))??;
            let mut limits: ibv_device_attr = zeroed();
            check("ibv_query_device", (verbs.ibv_query_device)(context.get(), &mut limits))?;
            Ok(Self {
                domain: Handle::new(
                    "ibv_alloc_pd",
                    (verbs.ibv_alloc_pd)(context.get()),
                    verbs.ibv_dealloc_pd,
                )?,
                context,
                max_region: limits.max_mr_size,
                max_scatter: limits.max_sge.min(limits.max_sge_rd).clamp(1, MAX_SCATTER),
                max_reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(1, 16) as u8,
                copies_on_fork: verbs.is_fork_initialized.is_some_and(|status| status() == FORK_UNNEEDED),
            })
        }
    }

    pub fn max_region(&self) -> u64 {
        self.max_region
    }

    /// Whether private pages that are registered stay this process's when it forks.
    pub fn copies_on_fork(&self) -> bool {
        self.copies_on_fork
    }

    /// Lets peers read a range and this process read into it. It is host memory or else the start of `dma_buf`.
    ///
    /// # Safety
    ///
    /// The range must stay mapped while the region is used.
    pub unsafe fn register(
        self: &Arc<Self>,
        range: Range<u64>,
        dma_buf: Option<BorrowedFd<'_>>,
    ) -> io::Result<Region> {
        let (verbs, domain, len) = (verbs()?, self.domain.get(), (range.end - range.start) as usize);
        let access =
            (ibv_access_flags::IBV_ACCESS_REMOTE_READ | ibv_access_flags::IBV_ACCESS_LOCAL_WRITE).0 as c_int;
        // SAFETY: the caller's promise, and the region keeps its device.
        let handle = unsafe {
            let region = match (dma_buf, verbs.reg_dmabuf_mr) {
                (None, _) => (verbs.ibv_reg_mr)(domain, range.start as *mut c_void, len, access),
                (Some(file), Some(register)) => {
                    register(domain, 0, len, range.start, file.as_raw_fd(), access)
                }
                (Some(_), None) => return Err(io::Error::other("this libibverbs has no dma-buf support")),
            };
            Handle::new("ibv_reg_mr", region, verbs.ibv_dereg_mr)
        };
        Ok(Region { handle: handle?, _device: self.clone() })
    }
}

#[derive(Debug)]
pub(super) struct Region {
    handle: Handle<ibv_mr>,
    _device: Arc<Device>,
}

impl Region {
    /// The local key and the remote one.
    pub fn keys(&self) -> (u32, u32) {
        // SAFETY: the region is alive, and its keys never change.
        unsafe { ((*self.handle.get()).lkey, (*self.handle.get()).rkey) }
    }
}

/// A reliable queue pair with its own completion queue. Fields end in order.
#[derive(Debug)]
pub(super) struct QueuePair {
    pair: Option<Handle<ibv_qp>>,
    events: AsyncFd<OwnedFd>,
    completions: Handle<ibv_cq>,
    channel: Handle<ibv_comp_channel>,
    device: Arc<Device>,
    endpoint: Endpoint,
}

impl QueuePair {
    pub fn new(device: Arc<Device>, nic: &Port) -> io::Result<Self> {
        let verbs = verbs()?;
        let depth = (BATCH_READS * BATCHES_IN_FLIGHT) as u32;
        let context = device.context.get();
        // SAFETY: each handle is made from ones that the result ends later, and all attributes may be zero. The old
        // form of the port's attributes is the start of the new. The channel's descriptor is open while it is copied.
        unsafe {
            let mut port: ibv_port_attr = zeroed();
            check("ibv_query_port", (verbs.ibv_query_port)(context, nic.port, (&raw mut port).cast()))?;
            if port.state < ibv_port_state::IBV_PORT_ACTIVE {
                return Err(io::Error::other(format!("the link of {nic} is down")));
            }
            let channel = (verbs.ibv_create_comp_channel)(context);
            let channel = Handle::new("ibv_create_comp_channel", channel, verbs.ibv_destroy_comp_channel)?;
            let events = BorrowedFd::borrow_raw((*channel.get()).fd).try_clone_to_owned()?;
            rustix::io::ioctl_fionbio(&events, true)?;
            let completions = (verbs.ibv_create_cq)(context, depth as c_int, null_mut(), channel.get(), 0);
            let completions = Handle::new("ibv_create_cq", completions, verbs.ibv_destroy_cq)?;

            let mut wish: ibv_qp_init_attr = zeroed();
            (wish.send_cq, wish.recv_cq, wish.qp_type) =
                (completions.get(), completions.get(), ibv_qp_type::IBV_QPT_RC);
            (wish.cap.max_send_wr, wish.cap.max_send_sge) = (depth, device.max_scatter as u32);
            (wish.cap.max_recv_wr, wish.cap.max_recv_sge) = (1, 1);
            let pair = (verbs.ibv_create_qp)(device.domain.get(), &mut wish);
            let pair = Handle::new("ibv_create_qp", pair, verbs.ibv_destroy_qp)?;
            let endpoint = Endpoint {
                gid: nic.gid,
                lid: port.lid,
                queue_pair: (*pair.get()).qp_num,
                first_packet: RandomState::new().hash_one(Instant::now()) as u32 & 0xff_ffff,
                mtu: port.active_mtu,
                reads: device.max_reads,
            };
            let events = AsyncFd::register_with_interest(events, Interest::READABLE)?;
            Ok(Self { pair: Some(pair), events, completions, channel, device, endpoint })
        }
    }

    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// Local runs in one read, at most.
    pub fn max_scatter(&self) -> usize {
        self.device.max_scatter as usize
    }

    pub fn connect(&mut self, nic: &Port, traffic_class: u8, theirs: &Endpoint) -> io::Result<()> {
        use ibv_qp_attr_mask as Mask;
        // SAFETY: all attributes may be zero.
        let (mut wish, ours): (ibv_qp_attr, _) = (unsafe { zeroed() }, self.endpoint);
        (wish.port_num, wish.qp_access_flags) = (nic.port, ibv_access_flags::IBV_ACCESS_REMOTE_READ.0);
        (wish.path_mtu, wish.dest_qp_num) = (ours.mtu.min(theirs.mtu), theirs.queue_pair);
        (wish.rq_psn, wish.sq_psn) = (theirs.first_packet, ours.first_packet);
        (wish.max_dest_rd_atomic, wish.max_rd_atomic) = (ours.reads, ours.reads.min(theirs.reads));
        (wish.timeout, wish.retry_cnt) = (RETRY_EXPONENT, RETRIES);
        let path = &mut wish.ah_attr;
        (path.port_num, path.dlid, path.is_global) = (nic.port, theirs.lid, u8::from(nic.is_ethernet));
        (path.grh.dgid, path.grh.sgid_index) = (ibv_gid { raw: theirs.gid }, nic.gid_index);
        (path.grh.hop_limit, path.grh.traffic_class) = (u8::MAX, traffic_class);

        let steps = [
            (
                ibv_qp_state::IBV_QPS_INIT,
                Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS,
            ),
            (
                ibv_qp_state::IBV_QPS_RTR,
                Mask::IBV_QP_AV
                    | Mask::IBV_QP_PATH_MTU
                    | Mask::IBV_QP_DEST_QPN
                    | Mask::IBV_QP_RQ_PSN
                    | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
                    | Mask::IBV_QP_MIN_RNR_TIMER,
            ),
            (
                ibv_qp_state::IBV_QPS_RTS,
                Mask::IBV_QP_SQ_PSN
                    | Mask::IBV_QP_TIMEOUT
                    | Mask::IBV_QP_RETRY_CNT
                    | Mask::IBV_QP_RNR_RETRY
                    | Mask::IBV_QP_MAX_QP_RD_ATOMIC,
            ),
        ];
        for (state, mask) in steps {
            wish.qp_state = state;
            let mask = (mask | Mask::IBV_QP_STATE).0 as c_int;
            // SAFETY: the queue pair is alive, and the attributes hold no pointers.
            check("ibv_modify_qp", unsafe { (verbs()?.ibv_modify_qp)(self.pair()?, &mut wish, mask) })?;
        }
        Ok(())
    }

    /// Posts reads in one call. They have one completion.
    ///
    /// # Safety
    ///
    /// The local runs must stay registered, and free to be written, until that completion or `destroy`.
    pub unsafe fn post(&mut self, reads: &[Read]) -> io::Result<()> {
        let runs = reads.iter().flat_map(|read| &read.into);
        let mut lists: Vec<_> =
            runs.map(|run| ibv_sge { addr: run.address, length: run.len as u32, lkey: run.key }).collect();
        // SAFETY: all fields may be zero.
        let mut requests: Vec<ibv_send_wr> = reads.iter().map(|_| unsafe { zeroed() }).collect();
        let (first, mut list) = (requests.as_mut_ptr(), lists.as_mut_ptr());
        // SAFETY: the pointers stay within the two vectors, which outlive the call; the rest is the caller's promise.
        unsafe {
            for (position, read) in reads.iter().enumerate() {
                let request = &mut *first.add(position);
                (request.opcode, request.sg_list) = (ibv_wr_opcode::IBV_WR_RDMA_READ, list);
                request.num_sge = read.into.len() as c_int;
                request.wr.rdma = rdma_t { remote_addr: read.from.address, rkey: read.from.key };
                list = list.add(read.into.len());
                match position + 1 < reads.len() {
                    true => request.next = first.add(position + 1),
                    false => request.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0,
                }
            }
            check("ibv_post_send", ibv_post_send(self.pair()?, first, &mut null_mut()))
        }
    }

    /// Waits for the oldest batch of reads.
    pub async fn completion(&mut self) -> io::Result<()> {
        let (verbs, spin_until) = (verbs()?, Instant::now() + SPIN);
        while Instant::now() < spin_until {
            if self.poll()? {
                return Ok(());
            }
        }
        loop {
            // SAFETY: the queue is alive.
            check("ibv_req_notify_cq", unsafe { ibv_req_notify_cq(self.completions.get(), 0) })?;
            // A completion from before the request causes no event.
            if self.poll()? {
                return Ok(());
            }
            self.events.readable().await?.clear_ready();
            // SAFETY: the channel has this one queue and does not block. Each event is acknowledged at once, or
            // destroying the queue would wait for ever.
            unsafe {
                while (verbs.ibv_get_cq_event)(self.channel.get(), &mut null_mut(), &mut null_mut()) == 0 {
                    (verbs.ibv_ack_cq_events)(self.completions.get(), 1);
                }
            }
        }
    }

    /// From here on it moves no byte, in either direction.
    pub fn destroy(&mut self) {
        self.pair = None;
    }

    fn poll(&self) -> io::Result<bool> {
        // SAFETY: the queue is alive and fills at most the one completion. The library's words for a status are static.
        unsafe {
            let mut completion: ibv_wc = zeroed();
            match (ibv_poll_cq(self.completions.get(), 1, &mut completion), completion.status) {
                (0, _) => Ok(false),
                (1, ibv_wc_status::IBV_WC_SUCCESS) => Ok(true),
                (1, status) => Err(io::Error::other(
                    CStr::from_ptr((verbs()?.ibv_wc_status_str)(status)).to_string_lossy(),
                )),
                _ => Err(io::Error::other("ibv_poll_cq failed")),
            }
        }
    }

    fn pair(&self) -> io::Result<*mut ibv_qp> {
        self.pair.as_ref().map(Handle::get).ok_or_else(|| io::Error::other("the queue pair was destroyed"))
    }
}
