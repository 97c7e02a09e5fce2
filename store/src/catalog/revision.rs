//! Changes many parts of one key in one command. Storing the key anew for each would take quadratic time.

use std::collections::BTreeSet;

use super::{Catalog, Freed, Outcome};
use crate::{Entry, Extent, Found, Object, usage::Usage};

/// A key's parts while a command works on them. The key's account and its slots follow every change at once, and the index
/// gets the result at the end.
pub(super) struct Revision {
    base: Entry,
    pub version: u64,
    /// In their order. One that was removed leaves a gap.
    parts: Vec<Option<Object>>,
    pub part_count: usize,
    pub extent_count: usize,
    charge: u64,
    /// What the account has for the key.
    charged: u64,
    is_changed: bool,
}

impl Revision {
    /// `found` is what is left of the entry.
    pub fn of(base: &Entry, found: Found) -> Self {
        Self {
            base: base.clone(),
            version: found.version,
            part_count: found.parts.len(),
            extent_count: found.extents().count(),
            charge: found.charge(),
            charged: base.charge(),
            parts: found.parts.into_iter().map(Some).collect(),
            is_changed: false,
        }
    }

    pub fn part(&self, position: usize) -> Option<&Object> {
        self.parts.get(position)?.as_ref()
    }

    /// The position that a new part would get.
    pub fn end(&self) -> usize {
        self.parts.len()
    }

    pub fn usage(&self) -> Usage {
        self.base.usage.inherited()
    }
}

impl Catalog {
    /// Whether the key's quota lets a part that weighs `added` take the place of those that weigh `removed`.
    pub(super) fn check_revised(&self, revision: &Revision, removed: u64, added: u64) -> Result<(), Outcome> {
        self.check_quota(
            revision.base.key(),
            (revision.charge - removed + added).saturating_sub(revision.charged),
        )
    }

    /// Replaces, removes or at the end adds a part.
    pub(super) fn revise(
        &mut self,
        revision: &mut Revision,
        position: usize,
        new: Option<Object>,
        freed: &mut Freed,
    ) {
        revision.parts.resize(revision.parts.len().max(position + 1), None);
        let mut kept = BTreeSet::new();
        if let Some(new) = &new {
            for &Extent { node, id, .. } in &new.extents {
                self.nodes.entry(node).and_modify(|node| node.slots.set(id, Some(revision.base.clone())));
                kept.insert((node, id));
            }
            revision.part_count += 1;
            revision.extent_count += new.extents.len();
            revision.charge += new.charge();
        }
        if let Some(old) = std::mem::replace(&mut revision.parts[position], new) {
            let dropped = old.extents.iter().filter(|extent| !kept.contains(&(extent.node, extent.id)));
            self.unlink(&revision.base, dropped, freed);
            revision.part_count -= 1;
            revision.extent_count -= old.extents.len();
            revision.charge -= old.charge();
        }
        self.index.recharge(revision.base.key(), revision.charged, revision.charge);
        (revision.charged, revision.is_changed) = (revision.charge, true);
    }

    pub(super) fn finish(&mut self, revision: Revision, usage: Usage, freed: &mut Freed) {
        let Revision { base, version, parts, charged, is_changed, .. } = revision;
        if is_changed {
            self.index.recharge(base.key(), charged, base.charge());
            let found = Found { version, parts: parts.into_iter().flatten().collect() };
            self.install(Entry::new(base.key(), found, usage), freed);
        }
    }
}
