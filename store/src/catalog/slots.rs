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

/// Two arrays, since pairs would be padded. Each is an allocation of its own, which it then fills exactly.
#[derive(Debug, Clone)]
pub(super) struct Page {
    /// The latest generation that was committed or abandoned.
    pub generations: Box<[u32; PAGE]>,
    pub entries: Box<[Option<Entry>; PAGE]>,
}

/// The catalog's mirror of one node's slots, in copy-on-write pages. It fences late commits, and leads from
/// a node to its keys.
#[derive(Debug, Clone, Default)]
pub(super) struct Slots {
    pub pages: Vec<Option<Arc<Page>>>,
    /// Allocations of this generation or older can no longer be committed.
    pub floor: u32,
    /// The highest generation of any slot.
    highest: u32,
}

impl Slots {
    pub fn len(&self) -> u32 {
        (self.pages.len() * PAGE) as u32
    }

    /// A slot's generation and entry.
    pub fn get(&self, slot: u32) -> (u32, Option<&Entry>) {
        let (page, place) =
            (self.pages.get(slot as usize / PAGE).and_then(Option::as_ref), slot as usize % PAGE);
        page.map_or((0, None), |page| (page.generations[place], page.entries[place].as_ref()))
    }

    /// The entry that refers to an allocation.
    pub fn holder(&self, id: AllocationId) -> Option<&Entry> {
        let (generation, entry) = self.get(id.slot());
        entry.filter(|_| generation == id.generation())
    }

    /// The slots that have an entry.
    pub fn occupied(&self) -> impl Iterator<Item = (u32, &Entry)> {
        let pages =
            (0..).step_by(PAGE).zip(&self.pages).filter_map(|(first, page)| Some((first, page.as_ref()?)));
        pages.flat_map(|(first, page)| {
            page.entries.iter().flatten().for_each(Entry::prefetch);
            (first..).zip(&*page.entries).filter_map(|(slot, entry)| Some((slot, entry.as_ref()?)))
        })
    }

    pub fn standing(&self, id: AllocationId) -> Standing {
        match self.get(id.slot()) {
            (generation, Some(_)) if generation == id.generation() => Standing::Referenced,
            (generation, _) if generation.max(self.floor) < id.generation() => Standing::Fresh,
            _ => Standing::Retired,
        }
    }

    /// Whether `id` may be committed or abandoned. An occupied slot cannot have been reused by its node.
    pub fn is_open(&self, id: AllocationId) -> bool {
        matches!(self.get(id.slot()), (generation, None) if generation.max(self.floor) < id.generation())
    }

    pub fn set(&mut self, id: AllocationId, entry: Option<Entry>) {
        let (page, place) = self.page_mut(id.slot());
        (page.generations[place], page.entries[place]) = (id.generation(), entry);
        self.highest = self.highest.max(id.generation());
    }

    /// Empties a slot if it has this entry, and says whether it had.
    pub fn clear(&mut self, slot: u32, entry: &Entry) -> bool {
        let (page, place) = self.page_mut(slot);
        page.entries[place].take_if(|held| held.is(entry)).is_some()
    }

    fn page_mut(&mut self, slot: u32) -> (&mut Page, usize) {
        let page = slot as usize / PAGE;
        if page >= self.pages.len() {
            self.pages.resize(page + 1, None);
        }
        let blank = || Page { generations: Box::new([0; PAGE]), entries: Box::new([const { None }; PAGE]) };
        (Arc::make_mut(self.pages[page].get_or_insert_with(|| Arc::new(blank()))), slot as usize % PAGE)
    }

    /// Retires every id that the node may have handed out. It frees a slot only once the catalog has retired
    /// its id, and so is at most one generation ahead.
    pub fn raise_floor(&mut self) {
        self.floor = self.floor.max(self.highest).saturating_add(1);
    }
}
