//! Answers other masters.

use std::{io, sync::Arc};

use bytes::Bytes;
use futures::future::BoxFuture;
use openraft::{
    raft::{AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse},
    type_config::alias::VoteOf,
};
use shardwell_transport::net::{BoxStream, rpc};
use tarpc::context::Context;

use crate::{
    Replica, Types,
    machine::SnapshotData,
    network::{Answer, Introduction, Peers},
    snapshot,
};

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
        self.raft(to)?.append_entries(request).await.map_err(words)
    }

    async fn vote(
        self,
        _: Context,
        to: u64,
        request: VoteRequest<Types>,
        trial: bool,
    ) -> Answer<VoteResponse<Types>> {
        let raft = self.raft(to)?;
        if trial { raft.pre_vote(request).await } else { raft.vote(request).await }.map_err(words)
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
}
