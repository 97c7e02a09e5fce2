//! What goes into the log and the head of a snapshot. These are our own types, so that the format does not
//! move with openraft's.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use openraft::{
    BasicNode, EntryPayload,
    impls::leader_id_adv::LeaderId,
    type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, StoredMembershipOf, VoteOf},
};
use serde::{Deserialize, Serialize};
use shardwell_transport::codec::malformed;

use crate::Types;
pub use crate::types::Proposal;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogId {
    pub term: u64,
    pub leader: u64,
    pub index: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Vote {
    pub term: u64,
    pub candidate: u64,
    pub committed: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    /// One set of voters, or two during a change.
    voters: Vec<BTreeSet<u64>>,
    addresses: BTreeMap<u64, String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Payload {
    Blank,
    Proposal(Proposal),
    Members(Members),
}

impl Payload {
    /// Roughly what an entry costs in memory and in a replay.
    pub fn weight(&self) -> u64 {
        256 + if let Payload::Proposal(proposal) = self { proposal.0.len() as u64 } else { 0 }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SnapshotHead {
    last: Option<LogId>,
    members_since: Option<LogId>,
    members: Members,
}

impl LogId {
    pub(crate) fn of(id: &LogIdOf<Types>) -> Self {
        Self { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
    }

    pub(crate) fn to_raft(self) -> LogIdOf<Types> {
        openraft::LogId::new(LeaderId { term: self.term, node_id: self.leader }, self.index)
    }
}

impl Vote {
    pub(crate) fn of(vote: &VoteOf<Types>) -> Self {
        Self { term: vote.leader_id.term, candidate: vote.leader_id.node_id, committed: vote.committed }
    }

    pub(crate) fn to_raft(self) -> VoteOf<Types> {
        openraft::Vote {
            leader_id: LeaderId { term: self.term, node_id: self.candidate },
            committed: self.committed,
        }
    }
}

impl Members {
    fn of(membership: &openraft::Membership<u64, BasicNode>) -> Self {
        let addresses = membership.nodes().map(|(id, node)| (*id, node.addr.clone())).collect();
        Self { voters: membership.get_joint_config().clone(), addresses }
    }

    fn into_raft(self) -> io::Result<openraft::Membership<u64, BasicNode>> {
        if self.voters.is_empty() {
            return Ok(openraft::Membership::default());
        }
        let nodes: BTreeMap<_, _> =
            self.addresses.into_iter().map(|(id, addr)| (id, BasicNode { addr })).collect();
        openraft::Membership::new(self.voters, nodes).map_err(malformed)
    }

    pub(crate) fn is_only(&self, id: u64) -> bool {
        self.addresses.keys().eq([&id])
    }
}

pub(crate) fn from_entry(entry: EntryOf<Types>) -> (LogId, Payload) {
    let payload = match entry.payload {
        EntryPayload::Blank => Payload::Blank,
        EntryPayload::Normal(proposal) => Payload::Proposal(proposal),
        EntryPayload::Membership(membership) => Payload::Members(Members::of(&membership)),
    };
    (LogId::of(&entry.log_id), payload)
}

pub(crate) fn to_entry((id, payload): (LogId, Payload)) -> io::Result<EntryOf<Types>> {
    let payload = match payload {
        Payload::Blank => EntryPayload::Blank,
        Payload::Proposal(proposal) => EntryPayload::Normal(proposal),
        Payload::Members(members) => EntryPayload::Membership(members.into_raft()?),
    };
    Ok(openraft::Entry { log_id: id.to_raft(), payload })
}

impl SnapshotHead {
    pub fn of(meta: &SnapshotMetaOf<Types>) -> Self {
        Self {
            last: meta.last_log_id.as_ref().map(LogId::of),
            members_since: meta.last_membership.log_id().as_ref().map(LogId::of),
            members: Members::of(meta.last_membership.membership()),
        }
    }

    pub fn into_raft(self) -> io::Result<SnapshotMetaOf<Types>> {
        let last_membership = StoredMembershipOf::<Types>::new(
            self.members_since.map(LogId::to_raft),
            self.members.into_raft()?,
        );
        Ok(openraft::SnapshotMeta { last_log_id: self.last.map(LogId::to_raft), last_membership })
    }
}
