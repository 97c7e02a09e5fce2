//! Reads of regions that may change meanwhile: the bytes wait in a landing until digests vouch for them.

use std::ops::Range;

use shardwell_transport::{Plan, Writable, direct};
use tokio::time::Instant;

use super::{Descriptor, Endpoint, Region, errors::of_peer};
use crate::{Error, Result};

pub(crate) struct Landing {
    pub region: Region,
    memory: direct::Landing,
}

impl Endpoint {
    /// On the GPU if one is named and has room, and else on the host.
    pub(crate) fn landing(&self, gpu: Option<u32>, len: u64) -> Result<Landing> {
        let core = &self.open()?.core;
        let memory = core.landing(gpu, len)?;
        Ok(Landing { region: Region::new(core.clone(), memory.region.clone()), memory })
    }

    /// Fills a plan's memory from its offsets in a landing.
    pub(crate) fn unload(
        &self,
        landing: &Landing,
        plan: &Plan<'_, Writable>,
        deadline: Instant,
    ) -> Result<()> {
        Ok(self.open()?.core.unload(&landing.memory, plan, deadline)?)
    }

    /// What these ranges of one peer's regions hold now.
    pub(crate) async fn digests(&self, ranges: Vec<(Descriptor, Range<u64>)>) -> Result<Vec<u64>> {
        let (inner, deadline) = (self.open()?, self.deadline());
        let core = inner.core.clone();
        // The connections belong to the endpoint's own threads.
        let asked = inner.tasks.spawn(async move {
            let ranges =
                Vec::from_iter(ranges.iter().map(|(Descriptor(region), range)| (region, range.clone())));
            let address = ranges.first().map_or("", |(region, _)| &region.address);
            core.digests(&ranges, deadline).await.map_err(|error| of_peer(address, error))
        });
        asked.await.unwrap_or(Err(Error::Closed))
    }
}
