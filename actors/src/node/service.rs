//! Answers the connections that a node accepts.

use std::{io, sync::Arc};

use shardwell_store::{Extent, Medium, catalog::Purpose, namespace::split, repair, v1::Convert};
use shardwell_transport::{
    Owner,
    net::{Agreement, BoxStream, Grant, Role, Service, rpc},
    rdma, tcp,
};
use tarpc::{
    context::Context,
    server::{self, Serve},
};

use super::{
    disk::report_damage,
    state::NodeState,
    tenants::{Tenant, Unwritable, genuine},
};
use crate::{
    batch::Batch,
    cluster::LocalNode,
    protocol::{
        Allocate, Allocated, CopyError, NodeRpc, NodeRpcRequest,
        v1::types::{Job, Outcome},
    },
};

pub(super) async fn serve(state: Arc<NodeState>, agreed: Agreement, stream: BoxStream) -> io::Result<()> {
    match (agreed.service, agreed.caller.grant.role) {
        (Service::Data | Service::Rdma, Role::Read) => {
            Box::pin(serve_bytes(&state, &Unwritable(&state.storage), &agreed, stream)).await
        }
        (Service::Data | Service::Rdma, _) => serve_bytes(&state, &*state.storage, &agreed, stream).await,
        _ => {
            let server = Server { state, grant: agreed.caller.grant };
            let answer = |server: Server| {
                server::serve(move |context, request| async move {
                    authorise(&server.grant, &request).map_err(rpc::refusal)?;
                    server.serve().serve(context, request).await
                })
            };
            rpc::serve(stream, move |request| request.execute(answer(server.clone()))).await
        }
    }
}

async fn serve_bytes(
    state: &NodeState,
    owner: &impl Owner,
    agreed: &Agreement,
    stream: BoxStream,
) -> io::Result<()> {
    let grant = &*agreed.caller.grant;
    match agreed.service {
        Service::Rdma => rdma::serve(stream, agreed.version, owner, &state.exposed).await,
        _ if grant.is_limited() => {
            Box::pin(tcp::serve_screened(stream, owner, &Tenant { state, grant })).await
        }
        _ => tcp::serve(stream, owner).await,
    }
}

/// Who may call each method. A new one does not compile until it is named here.
fn authorise(grant: &Grant, request: &NodeRpcRequest) -> io::Result<()> {
    let on_key = |job: &Job| match grant.is_limited() {
        true => grant.require_namespace(split(Convert::<repair::Job>::convert(job.clone()).key.as_bytes()).0),
        false => Ok(()),
    };
    match request {
        NodeRpcRequest::Masters {} => Ok(()),
        NodeRpcRequest::Promote { jobs } | NodeRpcRequest::Cache { jobs } => jobs.iter().try_for_each(on_key),
        NodeRpcRequest::Allocate { .. } => grant.require(Role::Write),
        NodeRpcRequest::Copy { job } => grant.require(Role::Write).and_then(|()| on_key(job)),
        NodeRpcRequest::Vouch { .. } => grant.require(Role::Node),
    }
}

#[derive(Clone)]
struct Server {
    state: Arc<NodeState>,
    grant: Arc<Grant>,
}

impl NodeRpc for Server {
    async fn allocate(self, _: Context, mut request: Allocate) -> Option<Allocated> {
        let NodeState { storage, allotments, .. } = &*self.state;
        if self.grant.is_trusted() {
            return storage.allocate(request).await;
        }
        request.ticket = self.grant.own_ticket(request.ticket);
        let allocated = storage.allocate(request).await?;
        allotments.add(storage, &self.grant, allocated.extents.iter().flatten().flatten().copied());
        Some(allocated)
    }

    /// The client waits, so this copy is not held to the repair rate.
    async fn copy(self, _: Context, job: Job) -> Result<Outcome, CopyError> {
        let mut jobs: Vec<repair::Job> = vec![job.convert()];
        if !self.grant.is_trusted() {
            // Any other copy would not count against a quota.
            jobs.retain(|job| matches!(job.purpose, Purpose::Add | Purpose::Move));
            jobs = genuine(&self.state, jobs).await.map_err(|_| CopyError::Unreachable)?;
            if jobs.is_empty() {
                return Ok(Outcome::Missing);
            }
        }
        let ends = self.state.replicator.replicate(&jobs).await;
        ends.map_err(|_| CopyError::Unreachable)?[0].map(Convert::convert)
    }

    async fn masters(self, _: Context) -> Vec<String> {
        self.state.leader.addresses()
    }

    async fn promote(self, _: Context, jobs: Batch<Job>) {
        let NodeState { disk: Some(disk), promotions, replicator, info, .. } = &*self.state else { return };
        let mut jobs: Vec<repair::Job> = jobs.into_vec().convert();
        if !self.grant.is_trusted() {
            let own_disk = disk.storage.incarnation();
            let is_on_disk =
                |job: &repair::Job| job.source.extents.iter().all(|extent| Some(extent.node) == own_disk);
            jobs.retain(|job| job.purpose == Purpose::ChangeTier && is_on_disk(job));
            jobs = genuine(&self.state, jobs).await.unwrap_or_default();
        }
        promotions.promote(replicator, info.capacity, jobs).await;
        report_damage(disk).await;
    }

    /// A tenant gets none, since they count against no quota.
    async fn cache(self, _: Context, jobs: Batch<Job>) {
        let NodeState { promotions, replicator, info, .. } = &*self.state;
        let mut jobs: Vec<repair::Job> = jobs.into_vec().convert();
        jobs.retain(|_| self.grant.is_trusted() && info.medium == Medium::Dram);
        jobs.iter_mut().for_each(|job| job.purpose = Purpose::Cache);
        promotions.promote(replicator, info.capacity, jobs).await;
    }

    async fn vouch(self, _: Context, tenant: String, extents: Batch<Extent>) -> Vec<bool> {
        let is_theirs = |extent: &Extent| {
            self.state
                .allotments
                .get(&tenant, extent.id)
                .is_some_and(|allotment| allotment.is_ready_as(extent))
        };
        extents.iter().map(is_theirs).collect()
    }
}
