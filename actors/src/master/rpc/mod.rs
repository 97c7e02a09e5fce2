//! Answers clients, nodes and operators. Lookups and commits run on the request's own task, without a mailbox.

mod admin;
mod authorise;
mod backend;
mod client;
mod events;
mod limits;
mod node;
mod seats;
mod sessions;
mod tenants;
mod vouching;

use std::{io, sync::Arc};

pub(super) use backend::Backend;
pub(super) use seats::Seats;
use shardwell_store::Touch;
use shardwell_transport::net::{BoxStream, Identity, rpc};
use tarpc::{
    ServerError,
    context::Context,
    server::{self, Serve},
};
pub(super) use vouching::Vouchers;

use self::{
    admin::AdminService, authorise::authorise, client::ClientService, node::NodeService, seats::Seat,
    sessions::session_nonce, tenants::Tenant,
};
use crate::protocol::{
    AdminRpc, ClientRpc, LookupOptions, MasterRequest, MasterResponse, NodeControlRpc, requests, v1,
};

/// Answers one connection, whose handshake agreed on the protocol `version`.
pub(super) async fn serve(
    backend: Arc<Backend>,
    stream: BoxStream,
    version: u16,
    identity: Identity,
) -> io::Result<()> {
    let caller = Arc::new(Caller { backend, seat: Seat::new(), identity });
    if version == 1 {
        let answer = |caller| server::serve(move |context, request| answer_v1(caller, context, request));
        return rpc::serve(stream, move |request| request.execute(answer(caller.clone()))).await;
    }
    let answer = |caller| server::serve(move |context, request| answer(caller, context, request));
    rpc::serve(stream, move |request| request.execute(answer(caller.clone()))).await
}

struct Caller {
    backend: Arc<Backend>,
    seat: Seat,
    identity: Identity,
}

async fn answer(
    caller: Arc<Caller>,
    context: Context,
    mut request: MasterRequest,
) -> Result<MasterResponse, ServerError> {
    let Caller { backend, seat, identity: Identity { token, grant } } = &*caller;
    authorise(grant, &request).map_err(rpc::refusal)?;
    backend.seats.check(seat, &request)?;
    match &mut request {
        MasterRequest::Client(requests::Client::OpenSession { nonce }) => {
            *nonce = session_nonce(grant, *nonce)
        }
        MasterRequest::Node(requests::Node::Heartbeat { beat }) => {
            backend.vouchers.hear_node(&backend.replica, beat.node, token.as_ref());
        }
        _ => {}
    }
    match grant.is_trusted() {
        true => dispatch(backend.clone(), context, request).await,
        false => Box::pin(answer_tenant(Tenant { backend, grant }, context, request)).await,
    }
}

async fn answer_tenant(
    tenant: Tenant<'_>,
    context: Context,
    mut request: MasterRequest,
) -> Result<MasterResponse, ServerError> {
    let mut leased = None;
    if let MasterRequest::Client(request) = &mut request {
        if let Err(failure) = tenant.confine(request).await {
            return Ok(MasterResponse::Client(failure));
        }
        if let requests::Client::Lookup { keys, options: LookupOptions { touch: Touch::Hold(..), .. } } =
            request
        {
            leased = Some(keys.clone());
        }
    }
    let mut response = dispatch(tenant.backend.clone(), context, request).await?;
    tenant.conclude(&mut response, leased);
    Ok(response)
}

async fn dispatch(
    backend: Arc<Backend>,
    context: Context,
    request: MasterRequest,
) -> Result<MasterResponse, ServerError> {
    Ok(match request {
        MasterRequest::Client(request) => {
            MasterResponse::Client(ClientService(backend).serve().serve(context, request).await?)
        }
        MasterRequest::Node(request) => {
            MasterResponse::Node(NodeService(backend).serve().serve(context, request).await?)
        }
        MasterRequest::Admin(request) => {
            MasterResponse::Admin(AdminService(backend).serve().serve(context, request).await?)
        }
    })
}

async fn answer_v1(
    caller: Arc<Caller>,
    context: Context,
    request: v1::Request,
) -> Result<v1::Response, ServerError> {
    let response = v1::Response::freeze(answer(caller, context, request.thaw()).await?);
    response.ok_or_else(|| {
        ServerError::new(io::ErrorKind::Other, "the answer has no form in protocol version 1".into())
    })
}
