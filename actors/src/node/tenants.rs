//! What a node does differently for a caller that is not [trusted](Grant::is_trusted). It keeps nothing for a committed
//! extent: the leader knows whose that is.

use std::{ops::Range, sync::Arc};

use futures::future::{BoxFuture, OptionFuture};
use shardwell_store::{AllocationId, Extent, NodeId, Touch, limits::MAX_REQUEST_KEYS, repair::Job};
use shardwell_transport::{
    Engine, Owner, Segment,
    net::Grant,
    tcp::{Allotment, Screen},
};
use tokio::time::Instant;

use super::{REQUEST_TIMEOUT, state::NodeState, storage::NodeStorage};
use crate::{
    Result,
    deadline::deadline_after,
    protocol::{LookupOptions, request},
};

/// A caller that is limited to namespaces.
pub(super) struct Tenant<'a> {
    pub state: &'a NodeState,
    pub grant: &'a Grant,
}

impl Screen for Tenant<'_> {
    fn may_read(&self, ranges: Vec<Extent>, deadline: Instant) -> BoxFuture<'_, Vec<bool>> {
        Box::pin(async move {
            let mut allowed = Vec::with_capacity(ranges.len());
            for ranges in ranges.chunks(MAX_REQUEST_KEYS) {
                let namespaces = self.grant.namespaces.iter().flatten().cloned().collect();
                let question = request!(Node::Readable { namespaces, ranges: ranges.to_vec().into() });
                let mut answer = self.state.leader.call(question, deadline).await.unwrap_or_default();
                answer.resize(ranges.len(), false);
                allowed.extend(answer);
            }
            allowed
        })
    }

    fn allotment(&self, id: AllocationId) -> Option<Arc<Allotment>> {
        self.state.allotments.get(&self.grant.name, id)
    }
}

/// Keeps the jobs whose source is what their key holds. A forged one would copy others' bytes under that key.
pub(super) async fn genuine(state: &NodeState, jobs: Vec<Job>) -> Result<Vec<Job>> {
    let keys = jobs.iter().map(|job| job.key.clone()).collect();
    let lookup =
        request!(Client::Lookup { keys, options: LookupOptions { touch: Touch::Peek, may_be_early: false } });
    let found = state.leader.call(lookup, deadline_after(REQUEST_TIMEOUT)).await?;
    let checked = jobs.into_iter().zip(found.found).filter_map(|(job, found)| {
        let (source, parts) = (Some(&job.source).filter(|source| source.is_well_formed())?, found?.parts);
        let mut alike = parts.iter().filter(|part| part.size == source.size);
        let is_stored =
            alike.any(|part| source.replicas().all(|given| part.replicas().any(|own| own == given)));
        is_stored.then_some(job)
    });
    Ok(checked.collect())
}

/// A node as the role `read` reaches it: no extent takes its bytes.
pub(super) struct Unwritable<'a>(pub &'a NodeStorage);

impl Owner for Unwritable<'_> {
    fn segment(&self) -> &Segment {
        self.0.segment()
    }

    fn engine(&self) -> &Engine {
        self.0.engine()
    }

    fn is_incarnation(&self, node: NodeId) -> bool {
        self.0.is_incarnation(node)
    }

    fn await_join(&self) -> OptionFuture<BoxFuture<'_, ()>> {
        self.0.await_join()
    }

    fn begin_writes(&self, _: &[AllocationId]) -> Option<Vec<Range<u64>>> {
        None
    }

    fn end_writes(&self, _: &[AllocationId]) {}

    fn extent(&self, id: AllocationId) -> Option<Range<u64>> {
        self.0.extent(id)
    }

    fn damaged(&self, id: AllocationId) {
        self.0.damaged(id);
    }
}
