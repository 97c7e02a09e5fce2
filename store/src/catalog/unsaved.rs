//! What would be lost if a node stopped now.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Catalog, NodeState};
use crate::{Entry, Key, NodeId, Object, limits::REQUEST_BYTES_TARGET, models, repair::Worth};

/// Slots that one page covers.
const PAGE_SLOTS: usize = 16_384;

/// The objects in some of a node's slots that have no replica on a node that stays, or on a disk.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Unsaved {
    /// How many there are, and their bytes.
    pub totals: BTreeMap<Worth, (u64, u64)>,
    /// The models and steps that they are shards of.
    pub versions: BTreeSet<(String, u64)>,
    /// Those of the worth that was asked for.
    pub objects: Vec<(Key, Vec<Object>)>,
    /// The slot to go on from, if any.
    pub next: Option<u32>,
}

impl Catalog {
    /// With `is_cache` false, every object is vital.
    pub fn unsaved(&self, node: NodeId, from: u32, wanted: Option<Worth>, is_cache: bool) -> Unsaved {
        let stays = |other| {
            let state = self.nodes.get(&other).map(|other| other.state);
            other != node
                && matches!(state, Some(NodeState::Serving | NodeState::Away))
                && !self.is_absent_memory(other)
        };
        let is_unsaved = |part: &&Object| {
            part.extents.iter().any(|extent| extent.node == node) && part.surviving(stays).is_none()
        };
        let (mut page, mut first_slots, mut bytes) = (Unsaved::default(), BTreeMap::new(), 0);
        let needed = self.models.needed();
        let slots = self.entries_on(node, from).take(self.slot_count(node).saturating_sub(from as usize));
        for (visited, (slot, entry)) in slots.enumerate() {
            if visited == PAGE_SLOTS || bytes >= REQUEST_BYTES_TARGET {
                return Unsaved { next: Some(slot), ..page };
            }
            // A key counts at the slot of its first extent on the node.
            let mut is_first = |entry: &&Entry| {
                let first =
                    || entry.extents().find(|extent| extent.node == node).map(|extent| extent.id.slot());
                *first_slots.entry(entry.version()).or_insert_with(first) == Some(slot)
            };
            let Some(entry) = entry.filter(&mut is_first) else { continue };
            let version = models::parse_key(entry.key()).map(|(id, _)| self.models.terms(*needed.get(&id)?));
            if version == Some(None) {
                continue;
            }
            let mut listed = Vec::new();
            for part in entry.found().parts.iter().filter(is_unsaved) {
                let worth = if is_cache { Worth::of(part) } else { Worth::Vital };
                let (count, size) = page.totals.entry(worth).or_default();
                (*count, *size) = (*count + 1, *size + part.size);
                page.versions.extend(version.flatten().map(|terms| (terms.name().into(), terms.step)));
                listed.extend((Some(worth) == wanted).then(|| part.clone()));
            }
            if !listed.is_empty() {
                bytes += entry.key().len() + listed.iter().map(Object::encoded_len).sum::<usize>();
                page.objects.push((entry.to_key(), listed));
            }
        }
        page
    }
}
