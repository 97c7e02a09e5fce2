//! Answers the connections that a node accepts.

use std::{io, sync::Arc};

use shardwell_store::v1::Convert;
use shardwell_transport::{
    net::{Agreement, BoxStream, Service, rpc},
    rdma, tcp,
};
use tarpc::context::Context;

use super::{disk::report_damage, state::NodeState};
use crate::{
    batch::Batch,
    cluster::LocalNode,
    protocol::{
        Allocate, Allocated, CopyError, NodeRpc,
        v1::types::{Job, Outcome},
    },
};

pub(super) async fn serve(state: Arc<NodeState>, agreed: Agreement, stream: BoxStream) -> io::Result<()> {
    match agreed.service {
        Service::Data => tcp::serve(stream, &*state.storage).await,
        Service::Rdma => rdma::serve(stream, agreed.version, &*state.storage, &state.exposed).await,
        _ => rpc::serve(stream, move |request| request.execute(Server(state.clone()).serve())).await,
    }
}

#[derive(Clone)]
struct Server(Arc<NodeState>);

impl NodeRpc for Server {
    async fn allocate(self, _: Context, request: Allocate) -> Option<Allocated> {
        self.0.storage.allocate(request).await
    }

    /// The client waits, so this copy is not held to the repair rate.
    async fn copy(self, _: Context, job: Job) -> Result<Outcome, CopyError> {
        let ends = self.0.replicator.replicate(&[job.convert()]).await;
        ends.map_err(|_| CopyError::Unreachable)?[0].map(Convert::convert)
    }

    async fn masters(self, _: Context) -> Vec<String> {
        self.0.leader.addresses()
    }

    async fn promote(self, _: Context, jobs: Batch<Job>) {
        let Some(disk) = &self.0.disk else { return };
        self.0.promotions.promote(&self.0.replicator, self.0.info.capacity, jobs.into_vec().convert()).await;
        report_damage(disk).await;
    }
}
