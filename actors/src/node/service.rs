//! Answers the connections that a node accepts.

use std::{io, sync::Arc};

use shardwell_store::{catalog::Outcome, repair::Job};
use shardwell_transport::{
    net::{BoxStream, Service, rpc},
    rdma, tcp,
};
use tarpc::context::Context;

use super::Core;
use crate::{
    batch::Batch,
    protocol::{Allocate, Allocated, NodeRpc, Setback},
};

pub(super) async fn serve(core: Arc<Core>, kind: Service, stream: BoxStream) -> io::Result<()> {
    match kind {
        Service::Data => tcp::serve(stream, &*core.memory).await,
        Service::Rdma => rdma::serve(stream, &*core.memory, &core.exposed).await,
        _ => rpc::serve(stream, move |request| request.execute(Server(core.clone()).serve())).await,
    }
}

#[derive(Clone)]
struct Server(Arc<Core>);

impl NodeRpc for Server {
    async fn allocate(self, _: Context, request: Allocate) -> Option<Allocated> {
        self.0.memory.allocate(request).await
    }

    async fn copy(self, _: Context, job: Job) -> Result<Outcome, Setback> {
        self.0.copy(job).await
    }

    async fn masters(self, _: Context) -> Vec<String> {
        self.0.masters.addresses()
    }

    async fn promote(self, _: Context, jobs: Batch<Job>) {
        self.0.promote(jobs.into_vec()).await;
    }
}
