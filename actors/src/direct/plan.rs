use std::{collections::BTreeMap, sync::Arc};

use shardwell_tensor::{Dim, StridedCopy};
use shardwell_transport::direct::Leg;

use super::{Descriptor, Region};
use crate::{Error, Result, error::invalid};

/// Copies in one plan. A strided one counts once.
pub(super) const MAX_COPIES: usize = 1 << 24;

/// Equal runs of bytes, each paired between a local region and a peer's.
#[derive(Debug, Clone)]
pub struct Span(pub(super) StridedCopy);

impl Span {
    /// The copy's object is the peer's region.
    pub(crate) fn of(copy: StridedCopy) -> Self {
        Self(copy)
    }

    /// One run.
    pub fn new(local_offset: u64, remote_offset: u64, size: u64) -> Self {
        Self(StridedCopy::contiguous(remote_offset, local_offset, size))
    }

    /// All of it `count` times, each further on by these bytes. The runs may not overlap in the peer's region.
    #[must_use]
    pub fn repeat(mut self, count: u64, local_stride: i64, remote_stride: u64) -> Self {
        self.0.dims.insert(0, Dim { count, object_stride: remote_stride, memory_stride: local_stride });
        self
    }
}

/// Copies between regions of one endpoint and those of any peers. It has no direction, and may be run any number of times.
/// The copies run in no order.
#[derive(Debug, Clone, Default)]
pub struct Plan {
    pub(super) legs: Arc<Vec<Leg>>,
    /// By the endpoint and the generation of both regions.
    positions: BTreeMap<[u64; 4], usize>,
    copies: usize,
}

impl Plan {
    /// Adds a span. After an error the plan is as it was.
    pub fn add(&mut self, local: &Region, remote: &Descriptor, span: Span) -> Result<&mut Self> {
        self.add_all(local, remote, [span])
    }

    /// Adds whole pages, each as its number in the local region and in the peer's.
    pub fn add_pages(
        &mut self,
        local: &Region,
        remote: &Descriptor,
        page_size: u64,
        pages: impl IntoIterator<Item = (u64, u64)>,
    ) -> Result<&mut Self> {
        let (pages, offset) = (pages.into_iter(), |page: u64| page.saturating_mul(page_size));
        self.add_leg(local, remote, |leg| {
            leg.reserve(pages.size_hint().0.min(MAX_COPIES));
            for (ours, theirs) in pages {
                leg.push_run(offset(ours), offset(theirs), page_size)?;
                if leg.copies() > MAX_COPIES {
                    break;
                }
            }
            Ok(())
        })
    }

    /// The bytes that it moves.
    pub fn size(&self) -> u64 {
        self.legs.iter().map(Leg::bytes).fold(0, u64::saturating_add)
    }

    pub(super) fn add_all(
        &mut self,
        local: &Region,
        remote: &Descriptor,
        spans: impl IntoIterator<Item = Span>,
    ) -> Result<&mut Self> {
        self.add_leg(local, remote, |leg| spans.into_iter().try_for_each(|Span(copy)| leg.push(copy)))
    }

    fn add_leg(
        &mut self,
        local: &Region,
        remote: &Descriptor,
        fill: impl FnOnce(&mut Leg) -> Result<(), String>,
    ) -> Result<&mut Self> {
        let mut leg = Leg::new(local.exposure()?.clone(), remote.0.clone());
        fill(&mut leg).map_err(Error::InvalidArgument)?;
        if self.copies + leg.copies() > MAX_COPIES {
            return Err(invalid!("a plan has at most {MAX_COPIES} copies"));
        }
        self.copies += leg.copies();
        let (ours, legs) = (&local.descriptor().0, Arc::make_mut(&mut self.legs));
        let pair = [ours.endpoint, ours.generation, remote.0.endpoint, remote.0.generation];
        match self
            .positions
            .get(&pair)
            .map(|position| &mut legs[*position])
            .filter(|known| known.remote == remote.0)
        {
            Some(known) => known.append(leg),
            None => {
                self.positions.insert(pair, legs.len());
                legs.push(leg);
            }
        }
        Ok(self)
    }
}
