use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::Mutex;
use shardwell_store::{AllocationId, Extent};
use shardwell_transport::{net::Grant, tcp::Allotment};

use super::storage::NodeStorage;

const FEWEST_SWEPT: usize = 1024;

/// The uncommitted extents of callers that are limited to namespaces.
#[derive(Default)]
pub(super) struct Allotments(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_id: BTreeMap<AllocationId, (Arc<Grant>, Arc<Allotment>)>,
    /// How many the last sweep left.
    kept: usize,
}

impl Allotments {
    pub fn add(&self, storage: &NodeStorage, grant: &Arc<Grant>, extents: impl Iterator<Item = Extent>) {
        let Table { by_id, kept } = &mut *self.0.lock();
        if by_id.len() >= FEWEST_SWEPT.max(2 * *kept) {
            let claims = storage.ledger().unsettled_claims(0, usize::MAX);
            let unsettled = BTreeSet::from_iter(claims.iter().map(|claim| claim.id));
            by_id.retain(|id, _| unsettled.contains(id));
            *kept = by_id.len();
        }
        by_id.extend(extents.map(|extent| (extent.id, (grant.clone(), Arc::new(Allotment::new(extent))))));
    }

    pub fn get(&self, tenant: &str, id: AllocationId) -> Option<Arc<Allotment>> {
        let table = self.0.lock();
        table.by_id.get(&id).filter(|(owner, _)| owner.name == tenant).map(|(_, allotment)| allotment.clone())
    }
}
