//! An endpoint's table of regions, and the uses that one request makes of them.

use std::{collections::BTreeMap, sync::Arc};

use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::RwLock;
use tokio::time::{Instant, sleep_until};

use super::{Exposure, Reach, exposure::Use};
use crate::{Plan, TransferError, tcp::Piece};

pub(super) const MAX_REGIONS: usize = 1 << 17;

#[derive(Debug, Default)]
pub(crate) struct Regions(pub(super) RwLock<Table>);

#[derive(Debug, Default)]
pub(super) struct Table {
    pub by_generation: BTreeMap<u64, Arc<Exposure>>,
    pub is_closed: bool,
}

impl Regions {
    /// For a peer's request. `None` unless every region is exposed for it.
    pub fn admit(&self, generations: impl Iterator<Item = u64>, is_write: bool) -> Option<Uses> {
        let (table, needed) = (self.0.read(), if is_write { Reach::Write } else { Reach::Read });
        let open = |generation| {
            table.by_generation.get(&generation).filter(|region| region.descriptor.reach >= needed)
        };
        Uses::of(generations.map(open).collect::<Option<Vec<_>>>()?).ok()
    }
}

/// By generation.
pub(crate) struct Uses(BTreeMap<u64, Use>);

impl Uses {
    pub(super) fn of<'r>(
        regions: impl IntoIterator<Item = &'r Arc<Exposure>>,
    ) -> Result<Self, TransferError> {
        let mut uses = BTreeMap::new();
        for region in regions {
            if let std::collections::btree_map::Entry::Vacant(entry) =
                uses.entry(region.descriptor.generation)
            {
                entry.insert(region.begin_use()?);
            }
        }
        Ok(Self(uses))
    }

    pub(super) fn get(&self, generation: u64) -> Result<&Use, TransferError> {
        self.0.get(&generation).ok_or(TransferError::OutOfBounds)
    }

    /// The copies between a request's payload and the regions.
    pub fn plan<A>(&self, pieces: &[Piece]) -> Result<Plan<'_, A>, TransferError> {
        let mut plan = Plan::default();
        for piece in pieces {
            let memory = self.get(piece.id.0)?.memory();
            piece.spans.iter().try_for_each(|span| plan.push(&memory, span.packed(0)))?;
        }
        Ok(plan)
    }

    /// Runs `work`, and drops it when a region is released or the deadline passes.
    pub async fn guard<T>(
        &self,
        deadline: Instant,
        work: impl Future<Output = Result<T, TransferError>>,
    ) -> Result<T, TransferError> {
        if Instant::now() >= deadline {
            return Err(TransferError::Deadline);
        }
        let release = async |region: &Exposure| {
            region.released.cancelled().await;
            region.stale()
        };
        let mut releases = FuturesUnordered::new();
        for used in self.0.values() {
            releases.push(release(&used.region));
        }
        tokio::select! {
            biased;
            Some(stale) = releases.next() => Err(stale),
            () = sleep_until(deadline) => Err(TransferError::Deadline),
            outcome = work => outcome,
        }
    }
}
