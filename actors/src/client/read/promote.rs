//! Asks nodes to bring what a read needs from their disks into memory, where every path can reach it.

use std::{collections::BTreeMap, time::Duration};

use futures::future::join_all;
use shardwell_store::{
    DISK_PAGE, Key, Medium, NodeId, Object,
    repair::{Job, Purpose},
};
use tokio::time::Instant;

use crate::{
    batch::requests,
    cluster::{Peer, Peers},
    data::{Connection, SLOWEST_COPY, rank_replicas},
};

/// Longer than a node waits for room.
const PATIENCE: Duration = Duration::from_secs(3);
/// Promotions are asked for in groups of about this size.
pub(super) const WAVE_BYTES: u64 = 8 << 20;
pub(super) const WAVES_AT_ONCE: usize = 8;

/// A job, and the node whose memory it fills.
pub(super) type Promotion = (NodeId, Job);

/// What a promotion reads from the disk.
pub(super) fn disk_bytes((_, job): &Promotion) -> u64 {
    job.source.size.max(DISK_PAGE)
}

/// Whether no replica lies in memory.
pub(super) fn is_on_disk(object: &Object, peers: &Peers) -> bool {
    let on_disk = |node| peers.get(&node).is_some_and(|peer| peer.info.medium == Medium::Disk);
    object.size > 0 && object.extents.iter().all(|extent| on_disk(extent.node))
}

/// `None` unless the object needs one and can have one.
pub(super) fn plan_promotion(
    connection: &Connection,
    key: &Key,
    object: &Object,
    peers: &Peers,
) -> Option<Promotion> {
    let replica = is_on_disk(object, peers).then(|| rank_replicas(object, peers, &connection.env))?.pop()?;
    let process = peers.get(&replica[0].node)?.info.process;
    let backed = |peer: &Peer| (peer.info.process, peer.info.medium) == (process, Medium::Dram);
    let memory = peers.values().find(|peer| backed(peer) && peer.takes_writes() && !peer.is_suspect())?;
    Some((
        memory.id,
        Job::change_tier(connection.catalog.namespace().add_namespace(key.clone()), object, replica),
    ))
}

/// The jobs are all of one purpose. Whatever is not brought is read from where it is.
pub(super) async fn promote(connection: &Connection, promotions: Vec<Promotion>, deadline: Instant) {
    let (peers, mut by_node) = (connection.view.peers(), BTreeMap::<_, Vec<_>>::new());
    promotions.into_iter().for_each(|(node, job)| by_node.entry(node).or_default().push(job));
    let ask = async |(node, jobs): (NodeId, Vec<Job>)| {
        let jobs =
            requests(jobs, |job| job.key.as_bytes().len() + job.source.encoded_len()).into_iter().next()?;
        let bytes: u64 = jobs.iter().map(|job| job.source.size).sum();
        let limit = (PATIENCE + Duration::from_secs(bytes / SLOWEST_COPY))
            .min(deadline.saturating_duration_since(Instant::now()) / 2);
        match jobs[0].purpose {
            Purpose::Cache => connection.nodes.cache(peers.get(&node)?, jobs, limit).await.ok(),
            _ => connection.nodes.promote(peers.get(&node)?, jobs, limit).await.ok(),
        }
    };
    join_all(by_node.into_iter().map(ask)).await;
}
