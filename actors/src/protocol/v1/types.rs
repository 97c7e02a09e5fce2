//! The types in the messages of version 1, each beside the type that it is in memory.

use serde::{Deserialize, Serialize};
pub use shardwell_store::v1::{Found, NodeInfo, Object};
use shardwell_store::{
    AllocationId, Extent, Extents, Key, NodeId, SessionId, Ticket, WriterId, catalog, eviction, frees,
    frozen, ledger, liveness,
    models::{self, Failure, Which},
    repair,
    v1::Convert,
};

use crate::{
    batch::Batch,
    monitor,
    protocol::{self, Applied, MasterError},
};

frozen! {
    struct Whereabouts = protocol::Whereabouts { term: u64, leader: Option<String>, here: bool, masters: Vec<String> }
    struct MasterInfo = shardwell_raft::MasterInfo { id: u64, address: String, voter: bool }
    struct ClusterMap = protocol::ClusterMap {
        leader: String, masters: Vec<MasterInfo>, nodes: Vec<NodeReport>, away: Vec<(NodeId, NodeInfo)>, keys: u64,
        lease_ttl: u64,
    }
    struct NodeReport = protocol::NodeReport {
        id: NodeId, info: NodeInfo, used: u64, suspect: bool, drain: Option<Drain>; without { keeps_own_writes: false, is_busy: false }
    }
    struct ClientBeat = protocol::ClientBeat {
        session: SessionId, writer: WriterId, progress: Progress, report: Report;
        without { map: None, traffic: Vec::new().into() }
    }
    struct Progress = liveness::Progress { next: u64, open: Vec<u64> }
    struct Report = protocol::Report { round: u64, growth: Batch<(u8, u64)> }
}

impl Convert<Option<ClusterMap>> for protocol::Pulse {
    fn convert(self) -> Option<ClusterMap> {
        self.map.convert()
    }
}

impl Convert<protocol::Pulse> for Option<ClusterMap> {
    fn convert(self) -> protocol::Pulse {
        protocol::Pulse { map: self.convert(), ..Default::default() }
    }
}

impl Convert<Touch> for protocol::LookupOptions {
    fn convert(self) -> Touch {
        self.touch.convert()
    }
}

impl Convert<protocol::LookupOptions> for Touch {
    fn convert(self) -> protocol::LookupOptions {
        protocol::LookupOptions { touch: self.convert(), may_be_early: false }
    }
}

impl Convert<Vec<Option<Found>>> for protocol::Located {
    fn convert(self) -> Vec<Option<Found>> {
        self.found.convert()
    }
}

impl Convert<protocol::Located> for Vec<Option<Found>> {
    fn convert(self) -> protocol::Located {
        protocol::Located { found: self.convert(), receipt: None }
    }
}

frozen! {
    enum Touch = shardwell_store::Touch {
        Peek, Read(by: WriterId), Lease(by: WriterId), Hold(by: Ticket, ttl: u64);
        freezing { Self::Ask(by) | Self::Renew(by) => Touch::Read(by), }
        thawing {}
    }
    struct Page = protocol::Page { keys: Vec<Key>, after: Option<Key> }
    struct RequestId = catalog::RequestId { session: SessionId, slot: u8, sequence: u64 }
    struct Put = catalog::Put { key: Key, object: Object, mode: Mode }
    enum Mode = catalog::Mode { Create, Defer, Replace, Update }
    struct Spared = protocol::Spared { leased: bool, foreign: bool, outside: Option<NodeId> }
    struct Reserved = catalog::Reserved { outcome: Outcome, version: u64, size: u64 }
    enum Outcome = catalog::Outcome {
        Done, Exists, Missing, Leased, Conflict, StaleExtent, Malformed, TooManyParts, OverQuota, TooManyKeys,
    }
}

frozen! {
    struct Terms = models::Terms { model: String, step: u64, ranks: u32, keep: u32 }
    enum State = models::State {
        Draft, Published { order: u64, tensors: u64, bytes: u64 }, Retired, Superseded, Failed(cause: String);
        freezing {
            Self::Reported(failure) => State::Failed(failure.to_string()),
            Self::Lost { .. } => State::Retired,
        }
        thawing { Self::Failed(cause) if let Some(failure) = parse_failure(&cause) => Current::Reported(failure), }
    }
    enum Change = models::Change {
        Enlist { terms: Terms, rank: u32, holder: Ticket },
        Finish { id: u64, rank: u32, shards: u64 },
        Publish { id: u64, tensors: u64, bytes: u64 },
        Fail { id: u64, cause: String },
        Open { model: String, which: Which, holder: Ticket },
        Retire(ids: Vec<u64>),
        Tidy;
        freezing {
            newer @ (Self::Report { .. } | Self::Enter { .. } | Self::Lose(_) | Self::Rely { .. }) => {
                newer.for_version_1().convert()
            }
        }
        thawing {
            Self::Fail { id, cause } if let Some(failure) = parse_failure(&cause) => Current::Report { id, failure },
        }
    }
    struct Summary = models::Summary {
        id: u64, terms: Terms, state: State, enlisted: u32, finished: u32, shards: u64; without { peak: 0, changed: 0 }
    }
    struct ShardPage = protocol::ShardPage { shards: Vec<(Key, Object)>, after: Option<Key> }
}

/// Version 1 has only text for a failure, and a rank's own report begins with `rank N: `.
fn parse_failure(text: &str) -> Option<Failure> {
    let (rank, cause) = text.strip_prefix("rank ")?.split_once(": ")?;
    Some(Failure { rank: rank.parse().ok()?, cause: cause.into() })
}

/// Recognises a rank's report that was logged as text, because the cluster was at version 1.
pub fn recognise_report(summary: models::Summary) -> models::Summary {
    let is_text = matches!(summary.state, models::State::Failed(_));
    if is_text { Convert::<Summary>::convert(summary).convert() } else { summary }
}

frozen! {
    struct NodeBeat = protocol::NodeBeat {
        node: NodeId, used: u64, freed: Cursor; without { allocated: 0, is_stopping: false, slowdown: 1 }
    }
    struct Cursor = frees::Cursor { list: u64, position: u64 }
    struct Frees = frees::Frees { ids: Vec<AllocationId>, cursor: Cursor }
    struct Orders = protocol::Orders {
        frees: Frees, repairs: bool, drain: Option<Drain>, masters: Vec<String>;
        without { is_urgent: false, slowdown: 1 }
    }
    enum Drain = repair::Drain { Done, Blocked, Running }
    struct Claim = ledger::Claim { id: AllocationId, owner: Option<Ticket> }
    enum Verdict = ledger::Verdict { Committed, Pending, Garbage, Abandoned }
    struct Need = eviction::Need { required: u64, wanted: u64, disk: Option<NodeId> }
    enum Room = protocol::Room<frees::Frees> { Made(frees: Frees), Later, Impossible { evictable: u64 } }
    struct Job = repair::Job { key: Key, source: Object, evict: bool, purpose: Purpose }
    enum Purpose = catalog::Purpose {
        Restore, Add, Move, ChangeTier; freezing { Self::Cache => Purpose::Restore, } thawing {}
    }
    struct Copied = catalog::Copied { key: Key, source: Extent, extents: Extents, purpose: Purpose }
}

frozen! {
    struct Account = catalog::Account { keys: u64, bytes: u64 }
    struct Sample = monitor::Sample {
        millis: u64, hits: u64, misses: u64, found: u64, absent: u64, bytes_read: u64, bytes_written: u64,
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Refusal {
    /// The sender asks again. A change may have been proposed.
    NotLeader,
    Invalid(String),
}

pub type Answer<T> = Result<T, Refusal>;

impl Convert<Refusal> for MasterError {
    fn convert(self) -> Refusal {
        match self {
            Self::NotLeader | Self::OutcomeUnknown | Self::Internal(_) => Refusal::NotLeader,
            Self::Invalid(cause) | Self::LimitReached(cause) => Refusal::Invalid(cause),
        }
    }
}

impl Convert<MasterError> for Refusal {
    fn convert(self) -> MasterError {
        match self {
            Self::NotLeader => MasterError::OutcomeUnknown,
            Self::Invalid(cause) => MasterError::Invalid(cause),
        }
    }
}

/// The answer to a put or a removal. No master sends the first three variants, which only keep the others' numbers.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Session(SessionId),
    Node(NodeId),
    Outcomes(Vec<Outcome>),
    UnknownSession,
    Superseded,
}

impl Convert<Reply> for Applied {
    fn convert(self) -> Reply {
        match self {
            Self::Outcomes(outcomes) => Reply::Outcomes(outcomes.convert()),
            Self::UnknownSession => Reply::UnknownSession,
            Self::Superseded => Reply::Superseded,
        }
    }
}

impl Convert<Applied> for Reply {
    fn convert(self) -> Applied {
        match self {
            Self::Outcomes(outcomes) => Applied::Outcomes(outcomes.convert()),
            Self::UnknownSession => Applied::UnknownSession,
            Self::Superseded | Self::Done | Self::Session(_) | Self::Node(_) => Applied::Superseded,
        }
    }
}
