//! The methods of a master of version 1, each beside the method that answers it now.

use serde::{Deserialize, Serialize};
use shardwell_store::{AllocationId, Extent, Key, Namespace, NodeId, SessionId, Ticket, v1::Convert};

use super::{dtypes, types::*};
use crate::{
    batch::Batch,
    protocol::{MasterRequest, MasterResponse, requests, responses},
};

macro_rules! methods {
    ($($old:ident { $($argument:ident: $type:ty),* } -> $answer:ty = $service:ident::$new:ident;)*) => {
        #[derive(Debug, Serialize, Deserialize)]
        pub(crate) enum Request { $($old { $($argument: $type),* }),* }

        #[derive(Debug, Serialize, Deserialize)]
        pub(crate) enum Response { $($old($answer)),* }

        impl Request {
            /// `None` if version 1 lacks the method, or a dtype in it.
            pub fn freeze(request: MasterRequest) -> Option<Self> {
                match request {
                    _ if dtypes::has_newer(&request) => None,
                    $(MasterRequest::$service(requests::$service::$new { $($argument),* }) => {
                        Some(Self::$old { $($argument: $argument.convert()),* })
                    })*
                    _ => None,
                }
            }

            pub fn thaw(self) -> MasterRequest {
                match self {
                    $(Self::$old { $($argument),* } => {
                        MasterRequest::$service(requests::$service::$new { $($argument: $argument.convert()),* })
                    })*
                }
            }
        }

        impl Response {
            /// `None` if version 1 lacks the method.
            pub fn freeze(response: MasterResponse) -> Option<Self> {
                match dtypes::refuse_newer(response) {
                    $(MasterResponse::$service(responses::$service::$new(answer)) => Some(Self::$old(answer.convert())),)*
                    _ => None,
                }
            }

            pub fn thaw(self) -> MasterResponse {
                match self {
                    $(Self::$old(answer) => MasterResponse::$service(responses::$service::$new(answer.convert())),)*
                }
            }
        }

        impl tarpc::RequestName for Request {
            fn name(&self) -> &str {
                match self {
                    $(Self::$old { .. } => stringify!($old),)*
                }
            }
        }
    };
}

// A method's position in this list is its number on the wire.
methods! {
    Locate {} -> Whereabouts = Client::Locate;
    ClusterMap {} -> Answer<ClusterMap> = Client::ClusterMap;
    OpenSession { nonce: u32 } -> Answer<SessionId> = Client::OpenSession;
    ClientBeat { beat: ClientBeat, wants_map: bool } -> Answer<Option<ClusterMap>> = Client::Heartbeat;
    CloseSession { beat: ClientBeat } -> Answer<()> = Client::CloseSession;
    Lookup { keys: Batch<Key>, options: Touch } -> Answer<Vec<Option<Found>>> = Client::Lookup;
    Exists { keys: Batch<Key>, touch: Touch } -> Answer<Vec<bool>> = Client::Exists;
    List { prefix: Key, after: Option<Key> } -> Answer<Page> = Client::List;
    Put { request: RequestId, puts: Batch<Put> } -> Answer<Reply> = Client::Put;
    Remove { request: RequestId, keys: Batch<Key>, spared: Spared } -> Answer<Reply> = Client::Remove;
    Reserve { holder: Ticket, keys: Batch<(Key, u64)>, mode: Mode } -> Answer<Vec<Reserved>> = Client::Reserve;
    Unreserve { keys: Batch<(Ticket, Option<Key>)> } -> Answer<()> = Client::Unreserve;
    Release { leases: Batch<(Ticket, u64)> } -> Answer<()> = Client::Release;
    ChangeModel { change: Change } -> Answer<Result<Option<Summary>, String>> = Client::ChangeModel;
    Versions { model: Option<String>, seen: Option<u64> } -> Answer<(u64, Vec<Summary>)> = Client::Versions;
    Shards { version: u64, after: Option<Key> } -> Answer<ShardPage> = Client::Shards;
    Join { nonce: u32, info: NodeInfo } -> Answer<NodeId> = Node::Join;
    NodeBeat { beat: NodeBeat } -> Answer<Option<Orders>> = Node::Heartbeat;
    Judge { node: NodeId, claims: Batch<Claim> } -> Answer<Vec<Verdict>> = Node::AuditExtents;
    MakeRoom { beat: NodeBeat, need: Need } -> Answer<(Room, Vec<Job>)> = Node::MakeRoom;
    TakeRepairs { node: NodeId } -> Answer<Vec<Job>> = Node::TakeRepairs;
    AddReplicas { copies: Batch<Copied> } -> Answer<Vec<Outcome>> = Client::AddReplicas;
    Drain { node: NodeId, cache: bool } -> Answer<()> = Node::Drain;
    Leave { node: NodeId } -> Answer<()> = Node::Leave;
    RemoveMaster { address: String } -> Answer<()> = Admin::RemoveMaster;
    Floor { disk: NodeId } -> Answer<Option<u32>> = Node::Floor;
    Resume { disk: NodeId, floor: u32, info: NodeInfo } -> Answer<Outcome> = Node::Resume;
    Extents { disk: NodeId, from: u32 } -> Answer<(Vec<Extent>, Option<u32>)> = Node::Extents;
    Lose { disk: NodeId, ids: Batch<AllocationId> } -> Answer<()> = Node::ReportDamage;
    Park { disk: NodeId } -> Answer<()> = Node::MarkDiskOffline;
    Namespaces {} -> Answer<Vec<(Namespace, Account, Option<u64>)>> = Admin::Namespaces;
    SetQuota { namespace: Namespace, quota: Option<u64> } -> Answer<()> = Admin::SetQuota;
    History {} -> Answer<Vec<Sample>> = Admin::History;
    Applied {} -> Answer<u64> = Admin::Applied;
}
