//! A node's account of its memory: which extents exist, who may still write to them, and when they may be
//! reused.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use serde::{Deserialize, Serialize};

use crate::{
    AllocationId, Extent, Extents, Medium, NodeId, Ticket, WriterId,
    allocator::{ALIGNMENT, Allocator},
    limits::{MAX_ALLOCATION_EXTENTS, MAX_SLOTS},
};

/// An extent that a node asks the master about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub id: AllocationId,
    /// The write that may still commit it.
    pub owner: Option<Ticket>,
}

/// The master's answer to a [`Claim`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    /// An object or a lease refers to it.
    Committed,
    /// Its write is still going on.
    Pending,
    /// No object will ever refer to it, and nobody will write to it.
    Garbage,
    /// No object will ever refer to it, but its writer has only gone silent and may wake.
    Abandoned,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Vacant,
    Pending(Ticket),
    /// Committed, or left by a writer that can no longer reach it.
    Unowned,
    /// To be freed when the last transfer into it ends.
    Doomed,
}

#[derive(Debug)]
struct Slot {
    generation: u32,
    transfers: u32,
    range: Range<u64>,
    state: State,
}

impl Slot {
    const UNUSED: Self = Self { generation: 0, transfers: 0, range: 0..0, state: State::Vacant };
}

#[derive(Debug)]
pub struct Ledger {
    capacity: u64,
    grain: u64,
    /// New ids have a higher generation than this.
    floor: u32,
    allocator: Allocator,
    slots: Vec<Slot>,
    vacant: Vec<u32>,
    /// Slots whose fate the master has not told yet.
    unsettled: BTreeSet<u32>,
    unsettled_bytes: u64,
    allocated_bytes: u64,
    /// How many mappings of the memory each writer holds.
    mapped: BTreeMap<WriterId, u32>,
    freed: Vec<AllocationId>,
}

impl Ledger {
    pub fn new(capacity: u64, medium: Medium) -> Self {
        let (grain, allocator) = (medium.grain(), Allocator::new(capacity - capacity % medium.grain()));
        Self {
            capacity: allocator.free_bytes(),
            grain,
            floor: 0,
            allocator,
            slots: Vec::new(),
            vacant: Vec::new(),
            unsettled: BTreeSet::new(),
            unsettled_bytes: 0,
            allocated_bytes: 0,
            mapped: BTreeMap::new(),
            freed: Vec::new(),
        }
    }

    /// The size of the id table that a node of this capacity needs.
    pub fn slot_count(capacity: u64) -> u32 {
        // The spare ones stand in for slots that have used up their generations.
        (capacity / ALIGNMENT + 4096).min(MAX_SLOTS.into()) as u32
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    pub fn free_bytes(&self) -> u64 {
        self.allocator.free_bytes()
    }

    pub fn used_bytes(&self) -> u64 {
        self.capacity - self.free_bytes()
    }

    /// Bytes in extents that are not yet known to be committed.
    pub fn unsettled_bytes(&self) -> u64 {
        self.unsettled_bytes
    }

    /// All that has been handed out so far.
    pub fn allocated_bytes(&self) -> u64 {
        self.allocated_bytes
    }

    /// Extents whose lengths add up to `size`.
    pub fn allocate(&mut self, node: NodeId, ticket: Ticket, size: u64) -> Option<Extents> {
        let ranges = self.allocator.allocate(size.checked_next_multiple_of(self.grain)?)?;
        if ranges.len() > self.vacant.len() + Self::slot_count(self.capacity) as usize - self.slots.len() {
            ranges.into_iter().for_each(|range| self.allocator.release(range));
            return None;
        }
        self.allocated_bytes += size;
        let mut missing = size;
        let record = |range: Range<u64>| {
            let index = self.vacant.pop().unwrap_or_else(|| {
                self.slots.push(Slot::UNUSED);
                self.slots.len() as u32 - 1
            });
            let (offset, len) = (range.start, missing.min(range.end - range.start));
            missing -= len;
            self.unsettled.insert(index);
            self.unsettled_bytes += range.end - range.start;
            let slot = &mut self.slots[index as usize];
            let generation = slot.generation.max(self.floor).saturating_add(1);
            *slot = Slot { generation, transfers: 0, range, state: State::Pending(ticket) };
            Extent { node, id: AllocationId::new(index, slot.generation), offset, len }
        };
        Some(ranges.into_iter().map(record).collect())
    }

    pub fn set_floor(&mut self, floor: u32) {
        self.floor = floor;
    }

    /// Takes back an extent that the catalog kept for this disk, and says whether it has room for it. They must
    /// come in the order of their slots, before anything is allocated.
    pub fn restore(&mut self, extent: &Extent) -> bool {
        let end = extent.offset.saturating_add(extent.len).checked_next_multiple_of(self.grain);
        self.recall(extent.id, Some(extent.offset..end.unwrap_or(u64::MAX)), None)
    }

    /// Takes back a slot's last id from an earlier process, with its range unless it was freed, and says whether there is
    /// room for that. Slots must come in order, before anything is allocated and after the writers that still have mappings.
    pub fn recall(&mut self, id: AllocationId, range: Option<Range<u64>>, ticket: Option<Ticket>) -> bool {
        let index = id.slot();
        if !(self.slots.len() as u32..Self::slot_count(self.capacity)).contains(&index) {
            return false;
        }
        self.vacant.extend(self.slots.len() as u32..index);
        self.slots.resize_with(index as usize, || Slot::UNUSED);
        let mut slot = Slot { generation: id.generation(), ..Slot::UNUSED };
        let is_aligned =
            |range: &Range<u64>| [range.start, range.end].iter().all(|at| at.is_multiple_of(self.grain));
        let taken =
            range.filter(|range| !range.is_empty() && is_aligned(range) && self.allocator.take(range));
        match (&taken, ticket.filter(|ticket| self.mapped.contains_key(&ticket.writer))) {
            (None, _) => self.vacant.extend((id.generation() < u32::MAX).then_some(index)),
            (Some(range), None) => (slot.range, slot.state) = (range.clone(), State::Unowned),
            // Nothing says whether it was committed, and its writer may still be copying.
            (Some(range), Some(ticket)) => {
                (slot.range, slot.state) = (range.clone(), State::Pending(ticket));
                self.unsettled.insert(index);
                self.unsettled_bytes += range.end - range.start;
            }
        }
        self.slots.push(slot);
        taken.is_some()
    }

    /// No allocation uses a slot beyond this many.
    pub fn slots_in_reach(&self) -> u64 {
        (self.slots.len() + MAX_ALLOCATION_EXTENTS.saturating_sub(self.vacant.len())) as u64
    }

    pub fn range(&self, id: AllocationId) -> Option<Range<u64>> {
        let slot = self.slots.get(id.slot() as usize)?;
        (slot.generation == id.generation() && slot.state != State::Vacant).then(|| slot.range.clone())
    }

    /// The ids whose memory went back to the allocator. Readers must see them invalid before the next
    /// `allocate`.
    pub fn drain_freed(&mut self) -> impl Iterator<Item = AllocationId> {
        self.freed.drain(..)
    }

    /// Keeps an uncommitted extent in place while the node receives bytes for it; returns its range.
    pub fn begin_transfer(&mut self, id: AllocationId) -> Option<Range<u64>> {
        let slot = self.slot(id).filter(|slot| matches!(slot.state, State::Pending(_)))?;
        slot.transfers += 1;
        Some(slot.range.clone())
    }

    pub fn end_transfer(&mut self, id: AllocationId) {
        let Some(slot) = self.slot(id) else { return };
        slot.transfers -= 1;
        if slot.state == State::Doomed {
            self.free(id);
        }
    }

    /// Frees an extent that no object refers to and that its writer is done with. A stale id is ignored.
    pub fn free(&mut self, id: AllocationId) {
        self.settle(id, State::Doomed);
        let Some(slot) = self.slot(id).filter(|slot| slot.transfers == 0) else { return };
        slot.state = State::Vacant;
        let range = slot.range.clone();
        self.allocator.release(range);
        self.freed.push(id);
        if id.generation() < u32::MAX {
            self.vacant.push(id.slot());
        }
    }

    pub fn apply_verdict(&mut self, id: AllocationId, verdict: Verdict) {
        let Some(state) = self.slot(id).map(|slot| slot.state) else { return };
        match (verdict, state) {
            (Verdict::Pending, _) | (_, State::Doomed) => {}
            (Verdict::Committed, _) => self.settle(id, State::Unowned),
            // A paused writer with a mapping would write into whatever came next: keep it in quarantine.
            (Verdict::Abandoned, State::Pending(ticket)) if self.mapped.contains_key(&ticket.writer) => {}
            (Verdict::Abandoned | Verdict::Garbage, _) => self.free(id),
        }
    }

    /// Notes that a writer can reach the memory without the node. It must come before the writer allocates.
    pub fn writer_mapped(&mut self, writer: WriterId) {
        *self.mapped.entry(writer).or_default() += 1;
    }

    /// Notes that a writer dropped a mapping. If it `exited`, its writes need not be waited for.
    pub fn writer_unmapped(&mut self, writer: WriterId, exited: bool) {
        let Some(count) = self.mapped.get_mut(&writer) else { return };
        *count -= 1;
        if *count == 0 {
            self.mapped.remove(&writer);
        }
        for index in self.unsettled.iter().filter(|_| exited) {
            let slot = &mut self.slots[*index as usize];
            if matches!(slot.state, State::Pending(ticket) if ticket.writer == writer) {
                slot.state = State::Unowned;
            }
        }
    }

    /// Up to `limit` extents, from slot `from` on, whose fate is still open.
    pub fn unsettled_claims(&self, from: u32, limit: usize) -> Vec<Claim> {
        self.unsettled.range(from..).filter_map(|index| self.claim(*index)).take(limit).collect()
    }

    /// Every extent in up to `limit` slots from slot `from` on, and the slot to go on from, if any.
    pub fn inventory(&self, from: u32, limit: u32) -> (Vec<Claim>, Option<u32>) {
        let end = from.saturating_add(limit).min(self.slots.len() as u32);
        (
            (from..end).filter_map(|index| self.claim(index)).collect(),
            (end < self.slots.len() as u32).then_some(end),
        )
    }

    fn claim(&self, index: u32) -> Option<Claim> {
        let slot = &self.slots[index as usize];
        let id = AllocationId::new(index, slot.generation);
        match slot.state {
            State::Vacant | State::Doomed => None,
            State::Pending(ticket) => Some(Claim { id, owner: Some(ticket) }),
            State::Unowned => Some(Claim { id, owner: None }),
        }
    }

    fn settle(&mut self, id: AllocationId, state: State) {
        let Some(slot) = self.slot(id) else { return };
        slot.state = state;
        let len = slot.range.end - slot.range.start;
        if self.unsettled.remove(&id.slot()) {
            self.unsettled_bytes -= len;
        }
    }

    fn slot(&mut self, id: AllocationId) -> Option<&mut Slot> {
        let slot = self.slots.get_mut(id.slot() as usize)?;
        (slot.generation == id.generation() && slot.state != State::Vacant).then_some(slot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICKET: Ticket = Ticket { writer: WriterId(7), number: 0 };

    fn ledger_with_extent() -> (Ledger, AllocationId) {
        let mut ledger = Ledger::new(1024, Medium::Dram);
        let id = ledger.allocate(NodeId(1), TICKET, 1000).unwrap()[0].id;
        (ledger, id)
    }

    #[test]
    fn a_reused_slot_has_a_new_id_and_ignores_the_old_one() {
        let (mut ledger, old) = ledger_with_extent();
        ledger.free(old);
        let new = ledger.allocate(NodeId(1), TICKET, 64).unwrap()[0].id;
        assert_eq!((new.slot(), new.generation()), (old.slot(), old.generation() + 1));
        ledger.free(old);
        assert_eq!((ledger.used_bytes(), ledger.begin_transfer(old)), (64, None));
        assert_eq!(ledger.drain_freed().collect::<Vec<_>>(), [old]);
    }

    #[test]
    fn a_silent_writer_with_a_mapping_keeps_its_extent_until_it_exits() {
        let (mut ledger, id) = ledger_with_extent();
        ledger.writer_mapped(TICKET.writer);
        ledger.apply_verdict(id, Verdict::Abandoned);
        assert_eq!(ledger.used_bytes(), 1024);
        ledger.writer_unmapped(TICKET.writer, true);
        assert_eq!(ledger.unsettled_claims(0, 9), [Claim { id, owner: None }]);
        ledger.apply_verdict(id, Verdict::Abandoned);
        assert_eq!((ledger.used_bytes(), ledger.unsettled_bytes()), (0, 0));
    }

    #[test]
    fn a_successor_issues_no_id_twice_and_spares_a_writer_that_still_has_a_mapping() {
        let (mut ledger, stranger) =
            (Ledger::new(1024, Medium::Dram), Ticket { writer: WriterId(8), number: 0 });
        let [freed, mapped, unmapped, overlapping] = [0, 1, 2, 3].map(|slot| AllocationId::new(slot, 9));
        ledger.writer_mapped(TICKET.writer);
        assert!(!ledger.recall(freed, None, Some(TICKET)));
        assert!(ledger.recall(mapped, Some(0..512), Some(TICKET)));
        assert!(ledger.recall(unmapped, Some(512..768), Some(stranger)));
        assert!(!ledger.recall(overlapping, Some(448..1024), Some(TICKET)));
        [mapped, unmapped].into_iter().for_each(|id| ledger.apply_verdict(id, Verdict::Abandoned));
        assert_eq!((ledger.range(mapped), ledger.used_bytes()), (Some(0..512), 512));
        let new = [(); 3].map(|()| ledger.allocate(NodeId(1), TICKET, 64).unwrap()[0].id);
        assert_eq!(new, [2, 3, 0].map(|slot| AllocationId::new(slot, 10)));
    }

    #[test]
    fn an_extent_outlives_a_transfer_into_it() {
        let (mut ledger, id) = ledger_with_extent();
        assert_eq!(ledger.begin_transfer(id), Some(0..1024));
        ledger.apply_verdict(id, Verdict::Garbage);
        assert_eq!((ledger.used_bytes(), ledger.begin_transfer(id)), (1024, None));
        ledger.end_transfer(id);
        assert_eq!(ledger.used_bytes(), 0);
    }

    #[test]
    fn a_committed_extent_takes_no_more_bytes() {
        let (mut ledger, id) = ledger_with_extent();
        ledger.apply_verdict(id, Verdict::Committed);
        assert_eq!((ledger.begin_transfer(id), ledger.unsettled_claims(0, 9)), (None, vec![]));
        assert_eq!(ledger.inventory(0, 9), (vec![Claim { id, owner: None }], None));
    }
}
