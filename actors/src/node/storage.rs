//! A node's segment and ledger, kept in step. Allocation runs on its caller's thread.

use std::{
    collections::BTreeSet,
    ops::Range,
    sync::{
        Arc, Once,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use parking_lot::{Mutex, MutexGuard};
use shardwell_store::{
    AllocationId, Extent, Extents, Medium, NodeId, Ticket, WriterId,
    frees::{Cursor, Frees},
    ledger::Ledger,
    limits::{MAX_KEY_EXTENTS, MAX_REQUEST_KEYS},
    placement::headroom,
};
use shardwell_transport::{Engine, Owner, Segment, SlotRecord, shm::Visitors};
use tokio::{
    sync::RwLock,
    time::{Instant, timeout, timeout_at},
};

use super::messages::{AuditNow, Reclaim};
use crate::{
    cluster::LocalNode,
    protocol::{Allocate, Allocated, NodeBeat, Room, Shortage, Urgency},
    supervise::Mailbox,
};

/// How long one request waits for room. The client then asks again, up to its own deadline.
const ROOM_PATIENCE: Duration = Duration::from_secs(1);
/// How long one request waits for a join. A read leaves a frozen node for another replica as soon.
const JOIN_PATIENCE: Duration = Duration::from_millis(500);

pub(super) struct NodeStorage {
    pub segment: Arc<Segment>,
    grain: u64,
    /// Bytes that requests are waiting for, so that one eviction can serve them all.
    pub awaited: AtomicU64,
    engine: Engine,
    /// Extents that did not read back, until the leader has heard of them.
    pub damage: Mutex<BTreeSet<AllocationId>>,
    state: Mutex<State>,
    /// Locked while the node asks the masters for an incarnation.
    pub joining: RwLock<()>,
    pub auditor: Mailbox<AuditNow>,
    pub reclaimer: Mailbox<Reclaim>,
}

struct State {
    ledger: Ledger,
    incarnation: Option<NodeId>,
    /// The incarnation that the extents belong to, even while it is not in force.
    latest: Option<NodeId>,
    /// Until its first incarnation.
    is_blank: bool,
    freed: Cursor,
    /// Whether a request to restore the headroom is already with the reclaimer.
    restoring: bool,
}

/// One request's part of a sum, until it is dropped.
struct Awaited<'a>(&'a AtomicU64, u64);

impl<'a> Awaited<'a> {
    fn new(sum: &'a AtomicU64, bytes: u64) -> Self {
        sum.fetch_add(bytes, Relaxed);
        Self(sum, bytes)
    }
}

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl NodeStorage {
    pub fn new(segment: Segment, medium: Medium) -> Self {
        let state = State {
            ledger: Ledger::new(segment.capacity(), medium),
            incarnation: None,
            latest: segment.journal().and_then(|journal| journal.node()),
            is_blank: true,
            freed: Cursor::default(),
            restoring: false,
        };
        let (auditor, reclaimer) = (Mailbox::new(1), Mailbox::new(1024));
        let engine = Engine::default();
        engine.adopt(&segment);
        Self {
            segment: Arc::new(segment),
            grain: medium.grain(),
            awaited: AtomicU64::new(0),
            engine,
            damage: Mutex::default(),
            state: Mutex::new(state),
            joining: RwLock::default(),
            auditor,
            reclaimer,
        }
    }

    /// For reading. Changes go through [`change`](Self::change).
    pub fn ledger(&self) -> impl std::ops::Deref<Target = Ledger> {
        MutexGuard::map(self.state.lock(), |state| &mut state.ledger)
    }

    /// Changes the ledger, and invalidates what it freed before anything can be allocated there.
    pub fn change<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let ledger = &mut self.state.lock().ledger;
        let result = change(ledger);
        ledger.drain_freed().for_each(|id| self.segment.invalidate(id));
        result
    }

    pub fn begin_incarnation(&self, node: NodeId) {
        let mut state = self.state.lock();
        self.segment.journal().inspect(|journal| journal.set_node(Some(node)));
        (state.incarnation, state.latest, state.is_blank) = (Some(node), Some(node), false);
    }

    pub fn latest_incarnation(&self) -> Option<NodeId> {
        self.state.lock().latest
    }

    /// Takes back the extents that earlier processes left in the memory file. The audit then frees what no key refers to.
    pub fn recall_extents(&self) {
        let ledger = &mut self.state.lock().ledger;
        for SlotRecord { id, range, ticket } in
            self.segment.journal().into_iter().flat_map(|journal| journal.records())
        {
            let range = self.segment.holds(id).then_some(range);
            if !ledger.recall(id, range.clone(), Some(ticket)) && range.is_some() {
                self.segment.invalidate(id);
                self.damage.lock().insert(id);
            }
        }
    }

    pub fn end_incarnation(&self) {
        self.state.lock().incarnation = None;
    }

    pub fn is_blank(&self) -> bool {
        self.state.lock().is_blank
    }

    /// Takes back a disk's extents. Those that it no longer has room for count as damaged.
    pub fn restore(&self, floor: u32, extents: &[Extent]) {
        let ledger = &mut self.state.lock().ledger;
        ledger.set_floor(floor);
        self.damage
            .lock()
            .extend(extents.iter().filter(|extent| !ledger.restore(extent)).map(|extent| extent.id));
    }

    /// Drops the committed data. Unfinished writes stay, since their writers may not have stopped.
    pub fn drop_data(&self) {
        // A successor must not offer the cluster an incarnation whose extents are gone.
        self.segment.journal().inspect(|journal| journal.set_node(None));
        self.state.lock().latest = None;
        self.damage.lock().clear();
        self.change(|ledger| {
            let (claims, _) = ledger.inventory(0, u32::MAX);
            claims.iter().filter(|claim| claim.owner.is_none()).for_each(|claim| ledger.free(claim.id));
        });
    }

    pub fn beat(&self) -> Option<NodeBeat> {
        let state = self.state.lock();
        Some(NodeBeat {
            node: state.incarnation?,
            used: state.ledger.used_bytes(),
            allocated: state.ledger.allocated_bytes(),
            freed: state.freed,
            is_stopping: false,
            slowdown: 1,
        })
    }

    /// Which of the leader's lists of frees this node follows. A new one means that some may have been lost.
    pub fn free_list(&self) -> u64 {
        self.state.lock().freed.list
    }

    pub fn apply_frees(&self, frees: &Frees) {
        self.change(|ledger| frees.ids.iter().for_each(|id| ledger.free(*id)));
        let freed = &mut self.state.lock().freed;
        if frees.cursor.list != freed.list || frees.cursor.position > freed.position {
            *freed = frees.cursor;
        }
    }

    pub fn headroom_handled(&self) {
        self.state.lock().restoring = false;
    }

    async fn allocate_or_evict(&self, request: Allocate) -> Option<Allocated> {
        if request.sizes.len() > MAX_REQUEST_KEYS {
            return None;
        }
        let (capacity, deadline) = (self.segment.capacity(), Instant::now() + ROOM_PATIENCE);
        self.await_join().await;
        let mut granted = vec![None; request.sizes.len()];
        let mut room = Room::Made(());
        loop {
            let free = self.allocate_missing(&request, &mut granted)?;
            let missing = || {
                let sizes = request
                    .sizes
                    .iter()
                    .zip(&granted)
                    .filter(|(size, got)| got.is_none() && **size <= capacity);
                sizes.map(|(size, _)| size.next_multiple_of(self.grain))
            };
            let Some(smallest) = missing()
                .min()
                .filter(|_| request.urgency != Urgency::FreeRoomOnly && room == Room::Made(()))
            else {
                break;
            };
            let _awaited = Awaited::new(&self.awaited, missing().sum());
            let hurry = request.urgency == Urgency::EvictAtOnce;
            let ask = |reply| Reclaim::MakeRoom { smallest, free, hurry, reply };
            room = match timeout_at(deadline, self.reclaimer.ask(ask)).await {
                Ok(Some(room)) if Instant::now() < deadline => room,
                _ => Room::Later,
            };
        }

        let mut state = self.state.lock();
        let (free, unsettled) = (state.ledger.free_bytes(), state.ledger.unsettled_bytes());
        if free < headroom(capacity) / 2 && !state.restoring {
            state.restoring = self.reclaimer.offer(Reclaim::RestoreHeadroom);
        }
        let refuse = |size: u64| {
            // What is unsettled may turn out to be garbage, or become evictable.
            self.auditor.offer(AuditNow);
            let hopeful = match room {
                Room::Impossible { evictable } => unsettled > 0 && free + unsettled + evictable >= size,
                Room::Later | Room::Made(()) => true,
            };
            if hopeful && size <= capacity { Shortage::Busy } else { Shortage::Full }
        };
        let extents =
            granted.into_iter().zip(&request.sizes).map(|(got, size)| got.ok_or_else(|| refuse(*size)));
        Some(Allocated { extents: extents.collect(), free })
    }

    /// Returns the bytes left free, or `None` if the request is for another incarnation.
    fn allocate_missing(&self, request: &Allocate, granted: &mut [Option<Extents>]) -> Option<u64> {
        let state = &mut *self.state.lock();
        state.incarnation.filter(|node| *node == request.node)?;
        let mut extent_count: usize = granted.iter().flatten().map(Extents::len).sum();
        for (got, size) in granted.iter_mut().zip(&request.sizes).filter(|(got, _)| got.is_none()) {
            // Keeps the answer inside a frame.
            if extent_count < MAX_KEY_EXTENTS && self.has_slots(&state.ledger) {
                *got = state.ledger.allocate(request.node, request.ticket, *size);
                got.iter().flatten().for_each(|extent| self.publish(extent, request.ticket));
                extent_count += got.as_ref().map_or(0, Extents::len);
            }
        }
        Some(state.ledger.free_bytes())
    }

    /// A memory file's table grows with the extents, if its file system has room.
    fn has_slots(&self, ledger: &Ledger) -> bool {
        static WARNED: Once = Once::new();
        let backed =
            self.segment.journal().map_or(Ok(()), |journal| journal.back_slots(ledger.slots_in_reach()));
        let warn = |error: &_| {
            WARNED.call_once(|| tracing::warn!(%error, "the memory's directory has no room for more extents"))
        };
        backed.inspect_err(warn).is_ok()
    }

    fn publish(&self, &Extent { id, offset, len, .. }: &Extent, ticket: Ticket) {
        if let Some(journal) = self.segment.journal() {
            journal.write(&SlotRecord {
                id,
                range: offset..offset + len.next_multiple_of(self.grain),
                ticket,
            });
        }
        self.segment.publish(id);
    }
}

impl LocalNode for NodeStorage {
    fn incarnation(&self) -> Option<NodeId> {
        self.state.lock().incarnation
    }

    fn free_bytes(&self) -> u64 {
        self.ledger().free_bytes()
    }

    fn allocate(&self, request: Allocate) -> BoxFuture<'_, Option<Allocated>> {
        Box::pin(self.allocate_or_evict(request))
    }
}

impl Owner for NodeStorage {
    fn segment(&self) -> &Segment {
        &self.segment
    }

    fn engine(&self) -> &Engine {
        &self.engine
    }

    fn is_incarnation(&self, node: NodeId) -> bool {
        self.incarnation() == Some(node)
    }

    fn await_join(&self) -> OptionFuture<BoxFuture<'_, ()>> {
        self.incarnation()
            .is_none()
            .then(|| timeout(JOIN_PATIENCE, self.joining.read()).map(drop).boxed())
            .into()
    }

    fn begin_writes(&self, ids: &[AllocationId]) -> Option<Vec<Range<u64>>> {
        self.change(|ledger| {
            let ranges: Vec<_> = ids.iter().map_while(|id| ledger.begin_transfer(*id)).collect();
            if ranges.len() == ids.len() {
                return Some(ranges);
            }
            ids[..ranges.len()].iter().for_each(|id| ledger.end_transfer(*id));
            None
        })
    }

    fn end_writes(&self, ids: &[AllocationId]) {
        self.change(|ledger| ids.iter().for_each(|id| ledger.end_transfer(*id)));
    }

    fn extent(&self, id: AllocationId) -> Option<Range<u64>> {
        self.ledger().range(id)
    }

    fn damaged(&self, id: AllocationId) {
        if self.extent(id).is_some() {
            self.damage.lock().insert(id);
            self.auditor.offer(AuditNow);
        }
    }
}

impl Visitors for NodeStorage {
    fn mapped(&self, writer: WriterId) {
        self.change(|ledger| ledger.writer_mapped(writer));
    }

    fn unmapped(&self, writer: WriterId, exited: bool) {
        self.change(|ledger| ledger.writer_unmapped(writer, exited));
        self.auditor.offer(AuditNow);
    }
}
