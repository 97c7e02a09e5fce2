use std::{sync::Arc, time::Duration};

use openraft::BasicNode;
use shardwell_store::{
    catalog::{Command, NEWEST_VERSION},
    models::{Change, Failure},
};
use shardwell_transport::net::{self, InProcess, Network, Service};
use tokio::task::JoinSet;

use crate::{ProposeError, Replica, ReplicaConfig, SyncMode, disk::MemoryDisk};

const FOUNDERS: [&str; 3] = ["a:1", "b:1", "c:1"];

async fn start(network: &Arc<InProcess>, address: &str, disk: &MemoryDisk) -> (Replica, JoinSet<()>) {
    let config = ReplicaConfig {
        address: address.into(),
        peers: FOUNDERS.map(String::from).into(),
        sync: SyncMode::Always,
        snapshot_after: u64::MAX,
        disk: Arc::new(disk.clone()),
        network: network.clone(),
        seed: address.as_bytes()[0].into(),
        on_freed: Box::new(drop),
    };
    let mut tasks = JoinSet::new();
    let replica = Replica::start(config, &mut tasks).await.unwrap();
    let (listener, served) = (network.listen(address).await.unwrap(), replica.clone());
    tasks.spawn(net::serve(listener, Default::default(), &[Service::Raft], move |agreement, stream| {
        crate::serve_peer(served.clone(), stream, agreement.version)
    }));
    (replica, tasks)
}

async fn until(what: &str, condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.expect(what);
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_joins_although_the_leader_that_added_it_fell_before_committing_that() {
    let (network, disks) = (Arc::new(InProcess::default()), [(); 4].map(|()| MemoryDisk::default()));
    let mut founders = Vec::new();
    for (address, disk) in FOUNDERS.iter().zip(&disks) {
        founders.push((start(&network, address, disk).await, address, disk));
    }
    let leads = |((replica, _), ..): &((Replica, _), _, _)| replica.leading_term().is_some();
    until("a leader", || founders.iter().any(leads)).await;
    let ((leader, leaders_tasks), ..) = founders.remove(founders.iter().position(leads).unwrap());
    leader.barrier().await.unwrap();
    for ((follower, _), ..) in &founders {
        follower.shut_down().await;
    }

    let (newcomer, _tasks) = start(&network, "d:1", &disks[3]).await;
    let seat = || newcomer.masters().into_iter().find(|master| master.id == newcomer.id());
    tokio::select! {
        added = leader.raft().add_learner(newcomer.id(), BasicNode::new("d:1"), false) => panic!("{added:?}"),
        () = until("the newcomer hears that it was added", || seat().is_some()) => {}
    }
    leader.shut_down().await;
    drop(leaders_tasks);
    for (running, address, disk) in &mut founders {
        running.1.shutdown().await;
        *running = start(&network, address, disk).await;
    }
    until("the newcomer votes", || seat().is_some_and(|seat| seat.voter)).await;
}

#[tokio::test(start_paused = true)]
async fn the_cluster_version_gates_new_commands_and_then_keeps_older_masters_out() {
    let (network, mut masters) = (Arc::new(InProcess::default()), Vec::new());
    let disks = FOUNDERS.map(|_| MemoryDisk::default());
    for (address, disk) in FOUNDERS.iter().zip(&disks) {
        masters.push(start(&network, address, disk).await);
    }
    let is_raised = |(replica, _): &(Replica, _)| replica.catalog().cluster_version() == NEWEST_VERSION;
    until("a leader", || masters.iter().any(|(replica, _)| replica.leading_term().is_some())).await;
    let leader = masters.iter().find(|(replica, _)| replica.leading_term().is_some()).unwrap().0.clone();
    let absent = masters.iter().position(|(replica, _)| replica.id() != leader.id()).unwrap();
    masters[absent].0.shut_down().await;
    masters[absent].1.shutdown().await;
    let report = Command::Model(Change::Report { id: 1, failure: Failure { rank: 0, cause: String::new() } });
    let refusal = leader.propose(&report).await;
    assert!(
        matches!(&refusal, Err(ProposeError::Refused(cause)) if cause.contains("version 2, and the cluster is at 1")),
        "{refusal:?}"
    );

    masters[absent] = start(&network, FOUNDERS[absent], &disks[absent]).await;
    leader.propose(&report).await.unwrap();
    until("the version rises", || masters.iter().all(is_raised)).await;
    let refusal = leader.admit(7, "old:1".into(), 1).await.unwrap_err();
    assert_eq!(refusal, "the cluster is at version 2, and the newest of the master at old:1 is 1");
}
