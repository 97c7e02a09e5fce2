//! What a reader needs if a region may change under it: memory in which bytes wait, and digests that vouch for them.

use std::{io, sync::Arc};

use shardwell_tensor::StridedCopy;
use tokio::time::Instant;

use super::{Exposure, Reach, State, messages::Answer};
use crate::{Plan, Scratch, Task, TransferError, Writable, tcp::REQUEST_TIMEOUT};

/// What one request may have digested. It holds a thread of the endpoint meanwhile.
pub const MAX_DIGESTED_BYTES: u64 = 256 << 20;
pub const MAX_DIGESTS: usize = 4096;

/// Private memory that transfers fill, and from which bytes are copied on.
#[derive(Debug)]
pub struct Landing {
    pub region: Arc<Exposure>,
    scratch: Arc<Scratch>,
}

impl State {
    /// On the GPU if one is named and has room, and else on the host.
    pub fn landing(&self, gpu: Option<u32>, len: u64) -> io::Result<Landing> {
        let scratch = Arc::new(self.engine.scratch(gpu, len)?);
        // SAFETY: the region owns the scratch, which is never lent as a slice.
        let memory = unsafe { scratch.memory::<Writable>() };
        let region =
            self.expose(memory, Reach::Private, Box::new(scratch.clone())).map_err(io::Error::other)?;
        Ok(Landing { region, scratch })
    }

    /// Fills a plan's memory from its offsets in a landing.
    pub fn unload(
        &self,
        landing: &Landing,
        plan: &Plan<'_, Writable>,
        deadline: Instant,
    ) -> Result<(), TransferError> {
        self.engine.drain(&landing.scratch, plan, deadline)
    }

    /// Frees the memory of past landings.
    pub fn trim(&self) {
        self.engine.trim();
    }

    pub(super) fn digest_for_peer(&self, ranges: &[[u64; 3]]) -> Result<Answer, TransferError> {
        let bytes = ranges.iter().map(|[.., len]| *len).fold(0, u64::saturating_add);
        if ranges.len() > MAX_DIGESTS || bytes > MAX_DIGESTED_BYTES {
            return Err(TransferError::OutOfBounds);
        }
        let Some(uses) = self.regions.admit(ranges.iter().map(|[region, ..]| *region), false) else {
            return Ok(Answer::Stale);
        };
        let task = |&[region, start, len]: &[u64; 3]| {
            let mut plan = Plan::default();
            plan.push(&uses.get(region)?.memory(), StridedCopy::contiguous(0, start, len))?;
            Ok(Task::digest(plan))
        };
        let tasks = ranges.iter().map(task).collect::<Result<Vec<_>, TransferError>>()?;
        self.engine.compute(&tasks, Instant::now() + REQUEST_TIMEOUT).map(Answer::Digests)
    }
}
