//! Asks nodes to bring what a read needs from their disks into memory, where every path can reach it.

use std::{collections::BTreeMap, time::Duration};

use futures::future::join_all;
use shardwell_store::{Key, Medium, NodeId, Object, repair::Job};
use tokio::time::Instant;

use crate::{
    batch::requests,
    client::Call,
    cluster::{Peer, Peers},
    data::{SLOWEST_COPY, rank_replicas},
};

/// Longer than a node waits for room.
const PATIENCE: Duration = Duration::from_secs(3);

/// A job, and the node whose memory it fills.
pub(super) type Promotion = (NodeId, Job);

/// Whether no replica lies in memory.
pub(super) fn is_on_disk(object: &Object, peers: &Peers) -> bool {
    let on_disk = |node| peers.get(&node).is_some_and(|peer| peer.info.medium == Medium::Disk);
    object.size > 0 && object.extents.iter().all(|extent| on_disk(extent.node))
}

/// `None` unless the object needs one and can have one.
pub(super) fn plan_promotion(call: Call<'_>, key: &Key, object: &Object, peers: &Peers) -> Option<Promotion> {
    let replica = is_on_disk(object, peers).then(|| rank_replicas(object, peers, &call.env))?.pop()?;
    let process = peers.get(&replica[0].node)?.info.process;
    let backed = |peer: &Peer| (peer.info.process, peer.info.medium) == (process, Medium::Dram);
    let memory = peers.values().find(|peer| backed(peer) && peer.takes_writes() && !peer.is_suspect())?;
    Some((memory.id, Job::change_tier(call.catalog.namespace().add_namespace(key.clone()), object, replica)))
}

/// Whatever stays on a disk is read from there.
pub(super) async fn promote(call: Call<'_>, promotions: Vec<Promotion>) {
    let (peers, mut by_node) = (call.view.peers(), BTreeMap::<_, Vec<_>>::new());
    promotions.into_iter().for_each(|(node, job)| by_node.entry(node).or_default().push(job));
    let ask = async |(node, jobs): (NodeId, Vec<Job>)| {
        let jobs =
            requests(jobs, |job| job.key.as_bytes().len() + job.source.encoded_len()).into_iter().next()?;
        let bytes: u64 = jobs.iter().map(|job| job.source.size).sum();
        let limit = (PATIENCE + Duration::from_secs(bytes / SLOWEST_COPY))
            .min(call.deadline.saturating_duration_since(Instant::now()) / 2);
        call.nodes.promote(peers.get(&node)?, jobs, limit).await.ok()
    };
    join_all(by_node.into_iter().map(ask)).await;
}
