//! Answers other masters.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::future::BoxFuture;
use openraft::{
    raft::{AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse},
    type_config::alias::{LogIdOf, VoteOf},
};
use shardwell_transport::net::{BoxStream, rpc};
use tarpc::context::Context;

use crate::{
    Replica, Types,
    machine::SnapshotData,
    network::{Answer, Introduction, Peers},
    snapshot,
};

/// A heartbeat that takes longer than this is probably waiting for a sync.
const HEARTBEAT_PATIENCE: Duration = Duration::from_millis(5);

/// The serving end of one connection.
#[derive(Clone)]
struct Server {
    replica: Replica,
    /// The protocol version that the two masters agreed on.
    version: u16,
    /// The snapshot that this connection is bringing. It is discarded with the connection.
    incoming: Arc<parking_lot::Mutex<Option<SnapshotData>>>,
}

/// Serves another master's connection. Boxed, so that openraft is compiled in this crate alone.
#[inline(never)]
pub fn serve_peer(replica: Replica, stream: BoxStream, version: u16) -> BoxFuture<'static, io::Result<()>> {
    let server = Server { replica, version, incoming: Arc::default() };
    Box::pin(rpc::serve(stream, move |request| request.execute(server.clone().serve())))
}

impl Server {
    fn raft(&self, to: u64) -> Answer<&crate::Raft> {
        if to == self.replica.id() {
            Ok(self.replica.raft())
        } else {
            Err(format!("master {to:x} is no longer here"))
        }
    }
}

/// Returns if this master still follows `leader`, and has synced its log up to `last`. That is all that the answer to a
/// request without entries says, but openraft holds it back until later entries are synced too. Behind a slow disk the
/// leader would lose its lease.
async fn confirm_heartbeat(
    raft: &crate::Raft,
    leader: VoteOf<Types>,
    last: Option<LogIdOf<Types>>,
) -> Option<()> {
    tokio::time::sleep(HEARTBEAT_PATIENCE).await;
    // This queues behind the heartbeat itself, which has therefore renewed the lease.
    let vote = raft.with_raft_state(|state| *state.vote_ref()).await.ok()?;
    let synced = raft.watch_log_progress().get()?;
    (vote == leader && synced.vote == leader && synced.last_log_id >= last).then_some(())
}

fn words(error: impl ToString) -> String {
    error.to_string()
}

impl Peers for Server {
    async fn append(
        self,
        _: Context,
        to: u64,
        request: AppendEntriesRequest<Types>,
    ) -> Answer<AppendEntriesResponse<Types>> {
        let (raft, leader, last) = (self.raft(to)?, request.vote, request.prev_log_id);
        let is_heartbeat = request.entries.is_empty();
        tokio::select! {
            biased;
            answer = raft.append_entries(request) => answer.map_err(words),
            Some(()) = confirm_heartbeat(raft, leader, last), if is_heartbeat => Ok(AppendEntriesResponse::Success),
        }
    }

    async fn vote(
        self,
        _: Context,
        to: u64,
        request: VoteRequest<Types>,
        trial: bool,
    ) -> Answer<VoteResponse<Types>> {
        let raft = self.raft(to)?;
        if !trial {
            return raft.vote(request).await.map_err(words);
        }
        self.replica.log().check_not_voting()?;
        let answer = raft.pre_vote(request).await.map_err(words)?;
        // A vote may have been ahead of it in Raft's queue.
        self.replica.log().check_not_voting()?;
        Ok(answer)
    }

    async fn snapshot_chunk(self, _: Context, to: u64, offset: u64, bytes: Bytes) -> Answer<()> {
        self.raft(to)?;
        let (shared, begun) = (self.replica.shared(), self.incoming.lock().take());
        let blob = if offset == 0 { Some(shared.disk.new_snapshot().map_err(words)?) } else { begun };
        let mut blob =
            blob.filter(|blob| blob.size() == offset).ok_or("a snapshot's chunks came out of order")?;
        let blob = shared.offload(move || blob.append(&bytes).map(|()| blob)).await.map_err(words)?;
        *self.incoming.lock() = Some(blob);
        Ok(())
    }

    async fn snapshot_end(self, _: Context, to: u64, vote: VoteOf<Types>) -> Answer<SnapshotResponse<Types>> {
        let blob = self.incoming.lock().take().ok_or("no snapshot has arrived")?;
        // Damage found later, while loading, would stop this master.
        let verify = move || snapshot::verify(&*blob).map(|meta| openraft::Snapshot { meta, snapshot: blob });
        let snapshot = self.replica.shared().offload(verify).await.map_err(words)?;
        self.raft(to)?.install_full_snapshot(vote, snapshot).await.map_err(words)
    }

    async fn introduce(self, _: Context) -> Introduction {
        // A replica that has failed cannot say, and must not be taken for a blank one.
        Introduction {
            id: self.replica.id(),
            leader: self.replica.leader(),
            initialized: self.replica.raft().is_initialized().await.unwrap_or(true),
        }
    }

    async fn admit(self, _: Context, id: u64, address: String) -> Answer<()> {
        self.replica.admit(id, address, self.version).await
    }

    async fn follows(self, _: Context, to: u64, leader: u64, term: u64) -> bool {
        to == self.replica.id() && self.replica.log().has_voted_for(leader, term)
    }
}
