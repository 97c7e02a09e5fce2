//! What masters say to each other. The messages of version 1 are the same in every later one.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use openraft::{
    BasicNode, OptionalSend, RaftNetworkFactory, RaftNetworkV2,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::RPCOption,
    raft::{AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse},
    type_config::alias::{SnapshotOf, VoteOf},
};
use serde::{Deserialize, Serialize};
use shardwell_transport::net::{Network, Service, rpc};
use tarpc::{
    client::{Channel, RpcError},
    context::Context,
};
use tokio::time::Instant;

use crate::{
    Types,
    log_store::LogStore,
    machine::SnapshotData,
    snapshot,
    timing::{CALL_TIMEOUT, SYNC_TIMEOUT},
};

/// The receiver loads the whole catalog before it answers.
const INSTALL_TIMEOUT: Duration = Duration::from_secs(300);

/// A refusal, in words.
pub(crate) type Answer<T> = Result<T, String>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Introduction {
    pub id: u64,
    /// Whether it has ever been part of a cluster.
    pub initialized: bool,
    /// The term and address of the leader that it knows.
    pub leader: Option<(u64, String)>,
}

/// `to` is the id that the sender means. A master that lost its disk has another, and must not answer.
#[tarpc::service]
pub(crate) trait Peers {
    async fn append(to: u64, request: AppendEntriesRequest<Types>) -> Answer<AppendEntriesResponse<Types>>;
    async fn vote(to: u64, request: VoteRequest<Types>, trial: bool) -> Answer<VoteResponse<Types>>;
    async fn snapshot_chunk(to: u64, offset: u64, bytes: Bytes) -> Answer<()>;
    async fn snapshot_end(to: u64, vote: VoteOf<Types>) -> Answer<SnapshotResponse<Types>>;
    async fn introduce() -> Introduction;
    async fn admit(id: u64, address: String) -> Answer<()>;
    /// Whether its stored vote is for this leader and term. Since version 2.
    async fn follows(to: u64, leader: u64, term: u64) -> bool;
}

pub(crate) type PeerLink = rpc::Link<Channel<PeersRequest, PeersResponse>>;

pub(crate) struct Dialer {
    pub network: Arc<dyn Network>,
    pub log: LogStore,
}

impl RaftNetworkFactory<Types> for Dialer {
    type Network = Peer;

    async fn new_client(&mut self, id: u64, node: &BasicNode) -> Peer {
        let link = PeerLink::new(self.network.clone(), &node.addr, Service::Raft);
        Peer { id, link, log: self.log.clone(), append_timeout: CALL_TIMEOUT }
    }
}

pub(crate) struct Peer {
    id: u64,
    link: PeerLink,
    /// This master's own.
    log: LogStore,
    /// It follows the peer's disk. A fixed long one would be slow to notice a dead connection.
    append_timeout: Duration,
}

impl Peer {
    async fn call<T, F>(
        &self,
        limit: Duration,
        request: impl FnOnce(PeersClient, Context) -> F,
    ) -> Result<T, Unreachable<Types>>
    where
        F: Future<Output = Result<Answer<T>, RpcError>>,
    {
        let answer = self.link.call(limit, request).await.and_then(|answer| answer.map_err(io::Error::other));
        answer.map_err(|error| Unreachable::new(&error))
    }

    async fn ask_vote(
        &self,
        request: VoteRequest<Types>,
        trial: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let limit = if trial { CALL_TIMEOUT } else { SYNC_TIMEOUT };
        Ok(self.call(limit, async |peer, context| peer.vote(context, self.id, request, trial).await).await?)
    }

    async fn send_snapshot(
        &self,
        vote: VoteOf<Types>,
        blob: SnapshotData,
    ) -> Result<SnapshotResponse<Types>, Unreachable<Types>> {
        for chunk in snapshot::chunks(&*blob) {
            let (offset, bytes) = chunk.map_err(|error| Unreachable::new(&error))?;
            self.call(SYNC_TIMEOUT, async |peer, context| {
                peer.snapshot_chunk(context, self.id, offset, bytes.into()).await
            })
            .await?;
        }
        // Small snapshots load quickly, and a lost answer should not hold up a small cluster for minutes.
        let limit = (SYNC_TIMEOUT + Duration::from_secs(blob.size() >> 22)).min(INSTALL_TIMEOUT);
        self.call(limit, async |peer, context| peer.snapshot_end(context, self.id, vote).await).await
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = SnapshotData;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let (began, needs_sync) = (Instant::now(), !request.entries.is_empty());
        let answer = self
            .call(self.append_timeout, async |peer, context| peer.append(context, self.id, request).await)
            .await;
        if needs_sync {
            self.append_timeout = (3 * began.elapsed()).clamp(CALL_TIMEOUT, SYNC_TIMEOUT);
        }
        Ok(answer?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_vote(request, false).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.log.check_not_voting().map_err(|cause| Unreachable::new(&io::Error::other(cause)))?;
        self.ask_vote(request, true).await
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, SnapshotData>,
        cancel: impl Future<Output = ReplicationClosed> + OptionalSend + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            biased;
            closed = cancel => Err(closed.into()),
            sent = self.send_snapshot(vote, snapshot.snapshot) => Ok(sent?),
        }
    }
}
