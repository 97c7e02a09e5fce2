//! Reliable connections between two ports.

use std::{
    ffi::{CStr, c_int},
    hash::{BuildHasher, RandomState},
    io,
    mem::zeroed,
    os::fd::{BorrowedFd, OwnedFd},
    ptr::null_mut,
    sync::Arc,
    time::{Duration, Instant},
};

use rdma_sys::{ibv_qp_attr_mask as Mask, *};
use tokio::io::{Interest, unix::AsyncFd};

use super::{
    device::Device,
    library::{Handle, check, verbs},
};
use crate::rdma::{BATCH_READS, BATCHES_IN_FLIGHT, Endpoint, Read, port::Port, settings::PathSettings};

/// A lost packet is sent again after 4.096 µs times 2 to this power, which is 268 ms.
const RETRY_EXPONENT: u8 = 16;
/// With 7, some providers retry for ever.
const RETRIES: u8 = 6;
/// A real card answers a small read sooner than an interrupt could say so.
const SPIN: Duration = Duration::from_micros(30);
/// `IBV_QPF_GRH_REQUIRED`, which rdma-sys lacks.
const GRH_REQUIRED: u8 = 1;

/// The library's objects behind a [`QueuePair`]. Fields end in order.
#[derive(Debug)]
struct Queues {
    pair: Option<Handle<ibv_qp>>,
    completions: Handle<ibv_cq>,
    channel: Handle<ibv_comp_channel>,
    device: Arc<Device>,
}

impl Queues {
    /// The queue pair is bound to its port and partition, and has no peer yet.
    fn new(device: Arc<Device>, port: &Port, path: &PathSettings) -> io::Result<Self> {
        let (verbs, context) = (verbs()?, device.context.get());
        let depth = (BATCH_READS * BATCHES_IN_FLIGHT) as u32;
        // SAFETY: each handle is made from ones that the result ends later, and all attributes may be zero.
        let (queues, mut wish): (_, ibv_qp_attr) = unsafe {
            let channel = (verbs.ibv_create_comp_channel)(context);
            let channel = Handle::new("ibv_create_comp_channel", channel, verbs.ibv_destroy_comp_channel)?;
            let completions = (verbs.ibv_create_cq)(context, depth as c_int, null_mut(), channel.get(), 0);
            let completions = Handle::new("ibv_create_cq", completions, verbs.ibv_destroy_cq)?;

            let mut wish: ibv_qp_init_attr = zeroed();
            (wish.send_cq, wish.recv_cq, wish.qp_type) =
                (completions.get(), completions.get(), ibv_qp_type::IBV_QPT_RC);
            (wish.cap.max_send_wr, wish.cap.max_send_sge) = (depth, device.max_scatter as u32);
            (wish.cap.max_recv_wr, wish.cap.max_recv_sge) = (1, 1);
            let pair = (verbs.ibv_create_qp)(device.domain.get(), &mut wish);
            let pair = Handle::new("ibv_create_qp", pair, verbs.ibv_destroy_qp)?;
            (Self { pair: Some(pair), completions, channel, device }, zeroed())
        };
        (wish.port_num, wish.pkey_index) = (port.port, path.pkey_index.value);
        wish.qp_access_flags = ibv_access_flags::IBV_ACCESS_REMOTE_READ.0;
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        queues.advance(ibv_qp_state::IBV_QPS_INIT, &mut wish, mask).map(|()| queues)
    }

    fn advance(&self, state: ibv_qp_state::Type, wish: &mut ibv_qp_attr, mask: Mask) -> io::Result<()> {
        wish.qp_state = state;
        let mask = (mask | Mask::IBV_QP_STATE).0 as c_int;
        // SAFETY: the queue pair is alive, and the attributes hold no pointers.
        check("ibv_modify_qp", unsafe { (verbs()?.ibv_modify_qp)(self.pair()?, wish, mask) })
    }

    fn pair(&self) -> io::Result<*mut ibv_qp> {
        self.pair.as_ref().map(Handle::get).ok_or_else(|| io::Error::other("the queue pair was destroyed"))
    }
}

fn query(device: &Device, port: &Port) -> io::Result<ibv_port_attr> {
    // SAFETY: the context is open, and all attributes may be zero. The old form of the attributes is the start of the
    // new, and includes the flags.
    unsafe {
        let mut state: ibv_port_attr = zeroed();
        let code = (verbs()?.ibv_query_port)(device.context.get(), port.port, (&raw mut state).cast());
        check("ibv_query_port", code).map(|()| state)
    }
}

/// A reliable queue pair with its own completion queue. Fields end in order.
#[derive(Debug)]
pub(in crate::rdma) struct QueuePair {
    events: AsyncFd<OwnedFd>,
    queues: Queues,
    endpoint: Endpoint,
}

impl QueuePair {
    /// Makes one on the port and ends it, since some devices have none.
    pub fn check_support(device: Arc<Device>, port: &Port, path: &PathSettings) -> io::Result<()> {
        Queues::new(device, port, path).map(drop)
    }

    /// Whether the port's packets must have a global routing header, as those of RoCE and of some virtual ports do.
    pub fn needs_grh(device: &Device, port: &Port) -> io::Result<bool> {
        Ok(port.is_ethernet || query(device, port)?.flags & GRH_REQUIRED != 0)
    }

    pub fn new(device: Arc<Device>, port: &Port, path: &PathSettings) -> io::Result<Self> {
        let state = query(&device, port)?;
        if state.state < ibv_port_state::IBV_PORT_ACTIVE {
            return Err(io::Error::other(format!("the link of {port} is down")));
        }
        let queues = Queues::new(device, port, path)?;
        // SAFETY: the queue pair is alive, and the channel's descriptor is open while it is copied.
        let (queue_pair, events) = unsafe {
            (
                (*queues.pair()?).qp_num,
                BorrowedFd::borrow_raw((*queues.channel.get()).fd).try_clone_to_owned()?,
            )
        };
        rustix::io::ioctl_fionbio(&events, true)?;
        let endpoint = Endpoint {
            gid: port.gid,
            lid: state.lid,
            queue_pair,
            first_packet: RandomState::new().hash_one(Instant::now()) as u32 & 0xff_ffff,
            // The verbs count an MTU in doublings of 128 bytes.
            mtu: state.active_mtu.min((path.max_mtu / 128).ilog2()),
            reads: queues.device.max_reads,
        };
        // SAFETY: the descriptor is owned, so it stays open for as long as it is registered.
        let events = unsafe { AsyncFd::register_with_interest(events, Interest::READABLE) }?;
        Ok(Self { events, queues, endpoint })
    }

    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// Local runs in one read, at most.
    pub fn max_scatter(&self) -> usize {
        self.queues.device.max_scatter as usize
    }

    /// On Ethernet it blocks while the kernel looks for the peer's MAC address, for a second if nobody answers.
    pub fn connect(
        &mut self,
        port: &Port,
        path: &PathSettings,
        theirs: &Endpoint,
        with_grh: bool,
    ) -> io::Result<()> {
        // SAFETY: all attributes may be zero.
        let (mut wish, ours): (ibv_qp_attr, _) = (unsafe { zeroed() }, self.endpoint);
        (wish.path_mtu, wish.dest_qp_num) = (ours.mtu.min(theirs.mtu), theirs.queue_pair);
        (wish.rq_psn, wish.sq_psn) = (theirs.first_packet, ours.first_packet);
        (wish.max_dest_rd_atomic, wish.max_rd_atomic) = (ours.reads, ours.reads.min(theirs.reads));
        (wish.timeout, wish.retry_cnt) = (RETRY_EXPONENT, RETRIES);
        let address = &mut wish.ah_attr;
        (address.port_num, address.dlid) = (port.port, theirs.lid);
        (address.sl, address.is_global) = (path.service_level, u8::from(with_grh));
        (address.grh.dgid, address.grh.sgid_index) = (ibv_gid { raw: theirs.gid }, port.gid_index);
        (address.grh.hop_limit, address.grh.traffic_class) = (u8::MAX, path.traffic_class);

        let to_receive = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        let to_send = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.queues.advance(ibv_qp_state::IBV_QPS_RTR, &mut wish, to_receive)?;
        self.queues.advance(ibv_qp_state::IBV_QPS_RTS, &mut wish, to_send)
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
            check("ibv_post_send", ibv_post_send(self.queues.pair()?, first, &mut null_mut()))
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
            check("ibv_req_notify_cq", unsafe { ibv_req_notify_cq(self.queues.completions.get(), 0) })?;
            // A completion from before the request causes no event.
            if self.poll()? {
                return Ok(());
            }
            self.events.readable().await?.clear_ready();
            // SAFETY: the channel has this one queue and does not block. Each event is acknowledged at once, or
            // destroying the queue would wait for ever.
            unsafe {
                while (verbs.ibv_get_cq_event)(self.queues.channel.get(), &mut null_mut(), &mut null_mut())
                    == 0
                {
                    (verbs.ibv_ack_cq_events)(self.queues.completions.get(), 1);
                }
            }
        }
    }

    /// From here on it moves no byte, in either direction.
    pub fn destroy(&mut self) {
        self.queues.pair = None;
    }

    fn poll(&self) -> io::Result<bool> {
        // SAFETY: the queue is alive and fills at most the one completion. The library's words for a status are static.
        unsafe {
            let mut completion: ibv_wc = zeroed();
            match (ibv_poll_cq(self.queues.completions.get(), 1, &mut completion), completion.status) {
                (0, _) => Ok(false),
                (1, ibv_wc_status::IBV_WC_SUCCESS) => Ok(true),
                (1, status) => Err(io::Error::other(
                    CStr::from_ptr((verbs()?.ibv_wc_status_str)(status)).to_string_lossy(),
                )),
                _ => Err(io::Error::other("ibv_poll_cq failed")),
            }
        }
    }
}
