//! Answers clients, nodes and operators. Lookups and commits run on the request's own task, without a mailbox.

mod admin;
mod backend;
mod client;
mod events;
mod limits;
mod node;
mod seats;

use std::{io, sync::Arc};

pub(super) use backend::Backend;
pub(super) use seats::Seats;
use shardwell_transport::net::{BoxStream, rpc};
use tarpc::{
    ServerError,
    context::Context,
    server::{self, Serve},
};

use self::{admin::AdminService, client::ClientService, node::NodeService, seats::Seat};
use crate::protocol::{AdminRpc, ClientRpc, MasterRequest, MasterResponse, NodeControlRpc, v1};

/// Answers one connection, whose handshake agreed on the protocol `version`.
pub(super) async fn serve(backend: Arc<Backend>, stream: BoxStream, version: u16) -> io::Result<()> {
    let caller = Arc::new(Caller { backend, seat: Seat::new() });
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
}

async fn answer(
    caller: Arc<Caller>,
    context: Context,
    request: MasterRequest,
) -> Result<MasterResponse, ServerError> {
    caller.backend.seats.check(&caller.seat, &request)?;
    let backend = caller.backend.clone();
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
