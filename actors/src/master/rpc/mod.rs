//! Answers clients, nodes and operators. Lookups and commits run on the request's own task, without a mailbox.

mod admin;
mod backend;
mod client;
mod limits;
mod node;

use std::{io, sync::Arc};

pub(super) use backend::Backend;
use shardwell_transport::net::{BoxStream, rpc};
use tarpc::{
    ServerError,
    context::Context,
    server::{self, Serve},
};

use self::{admin::AdminService, client::ClientService, node::NodeService};
use crate::protocol::{AdminRpc, ClientRpc, MasterRequest, MasterResponse, NodeControlRpc, v1};

/// Answers one connection, whose handshake agreed on the protocol `version`.
pub(super) async fn serve(backend: Arc<Backend>, stream: BoxStream, version: u16) -> io::Result<()> {
    if version == 1 {
        let answer = |backend| server::serve(move |context, request| answer_v1(backend, context, request));
        return rpc::serve(stream, move |request| request.execute(answer(backend.clone()))).await;
    }
    let answer = |backend| server::serve(move |context, request| answer(backend, context, request));
    rpc::serve(stream, move |request| request.execute(answer(backend.clone()))).await
}

async fn answer(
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
    backend: Arc<Backend>,
    context: Context,
    request: v1::Request,
) -> Result<v1::Response, ServerError> {
    let response = v1::Response::freeze(answer(backend, context, request.thaw()).await?);
    response.ok_or_else(|| {
        ServerError::new(io::ErrorKind::Other, "the answer has no form in protocol version 1".into())
    })
}
