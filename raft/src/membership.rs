//! How a master becomes a voter, and stops being one.
//!
//! A blank master asks its peers who they are. If all are blank, the first by address founds the cluster
//! with all of them. If any is not, it asks the leader to admit it, in place of whoever had its address.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use openraft::{BasicNode, ChangeMembers};
use shardwell_transport::net::{Network, Service};

use crate::{
    MasterInfo, NotLeader, ProposeError, Replica,
    network::{PeerLink, PeersClient},
    timing::CALL_TIMEOUT,
};

const RETRY: Duration = Duration::from_millis(50);
/// Rounds of asking between two log lines about an absent peer.
const ROUNDS_PER_NOTICE: u32 = 100;
/// How long one request to be admitted waits for the newcomer to catch up. It then asks again.
const CATCH_UP: Duration = Duration::from_secs(1);
const LOOK_UP_EVERY: Duration = Duration::from_secs(1);

impl Replica {
    /// Returns once this master is a voter.
    pub(crate) async fn take_seat(self, network: Arc<dyn Network>, address: String, peers: Vec<String>) {
        let link = |peer: &str| PeerLink::new(network.clone(), peer, Service::Raft);
        let others: Vec<_> = peers.iter().filter(|peer| **peer != address).map(|peer| link(peer)).collect();
        let mut newcomer = false;
        for round in 1.. {
            let seat = self.masters().into_iter().find(|master| master.id == self.id());
            let blank = !self.raft().is_initialized().await.unwrap_or(true);
            let notice = round % ROUNDS_PER_NOTICE == 0;
            newcomer |= blank || seat.is_some();
            let leader = match seat {
                Some(seat) if seat.voter => return,
                // The leader that it knows may have fallen before its admission was committed.
                _ if newcomer => {
                    self.found_or_find_leader(&others, &address, &peers, notice).await.max(self.leader())
                }
                // Still catching up after a restart, or removed. A removed master must not come back by itself.
                _ => None,
            };
            if let Some((_, leader)) = leader {
                let ask =
                    async |peer: PeersClient, context| peer.admit(context, self.id(), address.clone()).await;
                let answer =
                    link(&leader).call(CALL_TIMEOUT + CATCH_UP, ask).await.map_err(|error| error.to_string());
                if let (Err(cause), true) = (answer.flatten(), notice) {
                    tracing::warn!("waiting for master {leader} to admit this one: {cause}");
                }
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    /// Returns the term and address of the leader, if the cluster exists already and has one.
    async fn found_or_find_leader(
        &self,
        others: &[PeerLink],
        address: &str,
        peers: &[String],
        notice: bool,
    ) -> Option<(u64, String)> {
        let introduce = async |peer: PeersClient, context| peer.introduce(context).await;
        let answers = join_all(others.iter().map(|link| link.call(CALL_TIMEOUT, introduce))).await;
        if answers.iter().flatten().any(|peer| peer.initialized) {
            return answers.into_iter().flatten().filter_map(|peer| peer.leader).max();
        }
        let mut founders = BTreeMap::from([(self.id(), BasicNode::new(address))]);
        for (link, answer) in others.iter().zip(answers) {
            if let (Err(error), true) = (&answer, notice) {
                tracing::warn!("waiting for master {}: {error}", link.address());
            }
            founders.insert(answer.ok()?.id, BasicNode::new(link.address()));
        }
        if peers.iter().min().is_some_and(|first| first == address)
            && let Err(error) = self.raft().initialize(founders).await
        {
            tracing::debug!("did not found the cluster: {error}");
        }
        None
    }

    /// On the leader: adds a learner, waits until it has caught up, and gives it a vote. `version` is the
    /// protocol version of the newcomer's connection.
    pub(crate) async fn admit(&self, id: u64, address: String, version: u16) -> Result<(), String> {
        let _alone =
            self.changing_members().try_lock().map_err(|_| "another change of members is running")?;
        self.barrier().await.map_err(|_| "not the leader")?;
        if let needed = self.catalog().cluster_version()
            && version < needed
        {
            return Err(format!(
                "the cluster is at version {needed}, and the newest of the master at {address} is {version}"
            ));
        }
        let masters = self.masters();
        if masters.iter().any(|master| master.id == id && master.voter) {
            return Ok(());
        }
        if masters.iter().all(|master| master.id != id) {
            self.raft()
                .add_learner(id, BasicNode::new(&address), false)
                .await
                .map_err(|error| error.to_string())?;
        }
        let caught_up = |metrics: &openraft::RaftMetrics<crate::Types>| {
            let matched = metrics.replication.as_ref().and_then(|progress| *progress.get(&id)?);
            matched.is_some() && matched >= *metrics.membership_config.log_id()
        };
        self.raft()
            .wait(Some(CATCH_UP))
            .metrics(caught_up, "catch up")
            .await
            .map_err(|_| "still catching up")?;

        let (displaced, staying): (Vec<_>, Vec<_>) = masters
            .into_iter()
            .filter(|master| master.id != id)
            .partition(|master| master.address == address);
        let voters =
            staying.iter().filter(|master| master.voter).map(|master| master.id).chain([id]).collect();
        self.change_members(voters, &displaced).await?;
        tracing::info!(master = address, "a master has joined");
        Ok(())
    }

    /// On the leader: takes the master at `address` out of the group.
    pub async fn dismiss(&self, address: &str) -> Result<(), ProposeError> {
        let _alone = self.changing_members().try_lock().map_err(|_| NotLeader)?;
        self.barrier().await?;
        let (leaving, staying): (Vec<_>, Vec<_>) =
            self.masters().into_iter().partition(|master| master.address == address);
        let voters: BTreeSet<u64> =
            staying.iter().filter(|master| master.voter).map(|master| master.id).collect();
        if voters.is_empty() {
            return Err(ProposeError::Refused(format!("{address} is the only master")));
        }
        if !leaving.is_empty() {
            self.change_members(voters, &leaving).await.map_err(|_| ProposeError::OutcomeUnknown)?;
        }
        Ok(())
    }

    /// Followers have nothing to say to each other, and would first look up each other's names in an election.
    pub(crate) async fn look_up_members_forever(self) {
        loop {
            let others = Vec::from_iter(self.masters().into_iter().filter(|master| master.id != self.id()));
            join_all(others.iter().map(|master| self.network().look_up(&master.address))).await;
            tokio::time::sleep(LOOK_UP_EVERY).await;
        }
    }

    /// Completes a change whose leader fell between its two entries. Until then both sets of voters are needed.
    pub(crate) async fn finish_changes_forever(self) {
        loop {
            tokio::time::sleep(CATCH_UP).await;
            if let Ok(_alone) = self.changing_members().try_lock()
                && let Some(voters) = self.half_made_change()
            {
                self.change_members(voters, &[]).await.ok();
            }
        }
    }

    /// Runs in a task of its own: a change takes two entries, and must not stop between them if the asker does.
    async fn change_members(&self, voters: BTreeSet<u64>, leaving: &[MasterInfo]) -> Result<(), String> {
        let learners = leaving.iter().filter(|master| !master.voter).map(|master| master.id).collect();
        let change = ChangeMembers::Batch(vec![
            ChangeMembers::RemoveNodes(learners),
            ChangeMembers::ReplaceAllVoters(voters),
        ]);
        let raft = self.raft().clone();
        let changed = tokio::spawn(async move {
            raft.change_membership(change, false).await.map_err(|error| error.to_string())
        });
        changed.await.map_err(|error| error.to_string())?.map(drop)
    }
}
