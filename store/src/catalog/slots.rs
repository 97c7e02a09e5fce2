use std::sync::Arc;

use crate::{AllocationId, Entry};

pub(super) const PAGE: usize = 1024;

/// What the catalog knows of an allocation id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// It may still be committed.
    Fresh,
    Referenced,
    /// It was abandoned or its object is gone, and it can never be committed.
    Retired,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Slot {
    /// The latest generation that was committed or abandoned.
    pub generation: u32,
    pub entry: Option<Entry>,
}

/// The catalog's mirror of one node's slots, in copy-on-write pages. It fences late commits, and leads from
/// a node to its keys.
#[derive(Debug, Clone, Default)]
pub(super) struct Slots {
    pub pages: Vec<Option<Arc<[Slot; PAGE]>>>,
    /// Allocations of this generation or older can no longer be committed.
    pub floor: u32,
    /// The highest generation of any slot.
    highest: u32,
}

impl Slots {
    pub fn len(&self) -> u32 {
        (self.pages.len() * PAGE) as u32
    }

    pub fn get(&self, slot: u32) -> Option<&Slot> {
        Some(&self.pages.get(slot as usize / PAGE)?.as_ref()?[slot as usize % PAGE])
    }

    pub fn get_mut(&mut self, slot: u32) -> &mut Slot {
        let page = slot as usize / PAGE;
        if page >= self.pages.len() {
            self.pages.resize(page + 1, None);
        }
        let page = self.pages[page].get_or_insert_with(|| Arc::new(std::array::from_fn(|_| Slot::default())));
        &mut Arc::make_mut(page)[slot as usize % PAGE]
    }

    pub fn standing(&self, id: AllocationId) -> Standing {
        match self.get(id.slot()).map_or((0, false), |slot| (slot.generation, slot.entry.is_some())) {
            (generation, true) if generation == id.generation() => Standing::Referenced,
            (generation, _) if generation.max(self.floor) < id.generation() => Standing::Fresh,
            _ => Standing::Retired,
        }
    }

    /// Whether `id` may be committed or abandoned. An occupied slot cannot have been reused by its node.
    pub fn is_open(&self, id: AllocationId) -> bool {
        self.standing(id) == Standing::Fresh && self.get(id.slot()).is_none_or(|slot| slot.entry.is_none())
    }

    pub fn set(&mut self, id: AllocationId, entry: Option<Entry>) {
        *self.get_mut(id.slot()) = Slot { generation: id.generation(), entry };
        self.highest = self.highest.max(id.generation());
    }

    /// Retires every id that the node may have handed out. It frees a slot only once the catalog has retired
    /// its id, and so is at most one generation ahead.
    pub fn raise_floor(&mut self) {
        self.floor = self.floor.max(self.highest).saturating_add(1);
    }
}
