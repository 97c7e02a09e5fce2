use std::{sync::Arc, time::Duration};

use shardwell_raft::disk::MemoryDisk;
use shardwell_store::{
    AllocationId, Extent, Found, NodeId, Object, Policy, Ticket, WriterId, limits::MAX_HELD_EXTENTS,
};
use shardwell_transport::net::InProcess;
use tokio::time::{Instant, sleep};

use super::{Master, MasterConfig};
use crate::{
    Client, Config, Env, Error, Removal,
    protocol::{BEAT_HOLD, NodeBeat},
    server::{Node, NodeConfig},
};

const ADDRESS: &str = "master:1";

async fn start() -> (Master, Env) {
    start_on(Arc::default()).await
}

async fn start_on(disk: Arc<MemoryDisk>) -> (Master, Env) {
    let env = Env::new(Arc::new(InProcess::default()), None, 0);
    let config = MasterConfig { env: env.clone(), ..MasterConfig::new(ADDRESS) };
    (Master::start_on(config, disk).await.unwrap(), env)
}

#[tokio::test(start_paused = true)]
async fn a_dead_node_expires_on_time_while_frees_are_being_lost() {
    let (master, env) = start().await;
    let node = Node::start(NodeConfig { env, ..NodeConfig::new(ADDRESS, 1 << 16) })
        .await
        .unwrap()
        .incarnation()
        .unwrap();
    for _ in 0..MasterConfig::new(ADDRESS).node_ttl.as_secs() + 1 {
        // More than the actor's mailbox holds.
        (0..5000).for_each(|_| master.backend.leader.free(Vec::new()));
        sleep(Duration::from_secs(1)).await;
    }
    assert!(!master.replica().catalog().is_member(node));
}

#[tokio::test(start_paused = true)]
async fn a_full_lease_table_is_a_lack_of_room_and_not_a_wrong_argument() {
    let (master, env) = start().await;
    let client = Client::start(Config { env, ..Config::cluster(ADDRESS) }).await.unwrap();
    let extent = |id| Extent { node: NodeId(1), id: AllocationId(id), offset: 0, len: 1 };
    let extents = (0..MAX_HELD_EXTENTS as u64).map(extent).collect();
    let found = Found {
        version: 1,
        parts: [Object { size: 1, policy: Policy::default(), tensor: None, extents }].into(),
    };
    master.backend.leases.lock().hold(Ticket { writer: WriterId(1), number: 0 }, &found, u64::MAX);
    assert!(matches!(client.lease(["key"], None).await, Err(Error::NoSpace(_))));
}

#[tokio::test(start_paused = true)]
async fn many_nodes_beat_less_often_and_only_the_dead_one_is_suspect() {
    let ((master, env), mut nodes) = (start().await, Vec::new());
    for _ in 0..300 {
        nodes.push(
            Node::start(NodeConfig { env: env.clone(), ..NodeConfig::new(ADDRESS, 1 << 12) }).await.unwrap(),
        );
    }
    sleep(Duration::from_secs(1)).await;
    let (leader, dead) = (&master.backend.leader, nodes.pop().unwrap().incarnation().unwrap());
    let mut beat = NodeBeat {
        node: dead,
        used: 0,
        allocated: 0,
        freed: Default::default(),
        is_stopping: false,
        slowdown: 1,
    };
    let orders = leader.hear_node(beat, false).await.unwrap();
    (beat.freed, beat.slowdown) = (orders.frees.cursor, orders.slowdown);
    let began = Instant::now();
    leader.hear_node(beat, true).await.unwrap();
    assert!(began.elapsed() > BEAT_HOLD * 3 / 2);

    let suspects = async || {
        Vec::from_iter(leader.nodes().await.unwrap().iter().filter(|node| node.suspect).map(|node| node.id))
    };
    while suspects().await.is_empty() {
        sleep(Duration::from_millis(50)).await;
    }
    assert_eq!(suspects().await, [dead]);
    assert!((1750..1900).contains(&began.elapsed().as_millis()));
}

#[tokio::test(start_paused = true)]
async fn a_node_is_not_suspect_while_its_answer_waits_for_the_masters_disk() {
    let disk = Arc::new(MemoryDisk::default());
    let (master, env) = start_on(disk.clone()).await;
    let _node = Node::start(NodeConfig { env: env.clone(), ..NodeConfig::new(ADDRESS, 1 << 16) }).await;
    let client = Client::start(Config { env, ..Config::cluster(ADDRESS) }).await.unwrap();
    client.put("key", b"value").await.unwrap();
    disk.set_sync_time(Duration::from_secs(3));
    // The node is told to free the value only once its removal is synced.
    client.remove(["key"], Removal::UnlessLeased).await.unwrap();
    for _ in 0..100 {
        sleep(Duration::from_millis(50)).await;
        assert!(!master.backend.leader.nodes().await.unwrap()[0].suspect);
    }
}
