//! The entries of the replicated log, and their results. Commands and outcomes are stored: only append variants.
//!
//! A master stops at an entry that it cannot decode. So a new variant names the next cluster version in
//! [`Command::first_version`], and the leader proposes it only once every master can apply it.

use serde::{Deserialize, Serialize};

use crate::{
    AllocationId, Extent, Extents, GroupId, Key, Namespace, NodeId, NodeInfo, Object, SessionId, Ticket,
    models, v1,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// `nonce` goes into the id, so that ids from a cluster that was wiped never match those of its successor.
    OpenSession {
        nonce: u32,
    },
    CloseSessions(Vec<SessionId>),
    /// Repeating it gives the same id.
    Join {
        nonce: u32,
        #[serde(with = "v1")]
        info: NodeInfo,
    },
    /// Ends an incarnation. Its replicas vanish at once; `Sweep` then clears them out.
    Expire(NodeId),
    /// Clears a bounded number of an expired node's replicas.
    Sweep(NodeId),
    Put {
        request: RequestId,
        puts: Vec<Put>,
        /// The leader's setting. It is logged so that every master gives the same answer.
        max_keys: u64,
    },
    Remove {
        request: RequestId,
        removals: Vec<Removal>,
    },
    Evict(Vec<Victim>),
    /// Makes sure that those of the extents that no object refers to can never be committed.
    Abandon {
        node: NodeId,
        ids: Vec<AllocationId>,
    },
    /// Stops new writes to a node. With `cache`, even what may be evicted is moved off it.
    Drain {
        node: NodeId,
        cache: bool,
    },
    /// Adds each copy to the object that it was made from, if that is still there and still needs it.
    AddReplicas(Vec<Copied>),
    /// Announces staged writes of these keys and sizes. Repeating it gives the same answer.
    Reserve {
        holder: Ticket,
        keys: Vec<(Key, u64)>,
        mode: Mode,
    },
    /// Ends each ticket's reservation of one key, or else everything that it holds.
    Release(Vec<(Ticket, Option<Key>)>),
    Model(models::Change),
    SetQuota(Namespace, Option<u64>),
    /// Puts a node's replicas out of reach, until it comes back or expires. Before cluster version 2, only a disk's.
    Park(NodeId),
    /// Gives a disk to a process, if its floor is still this one. That fences the last process's writes.
    Resume {
        disk: NodeId,
        floor: u32,
        #[serde(with = "v1")]
        info: NodeInfo,
    },
    /// Drops the replicas that have these extents.
    Lose {
        node: NodeId,
        ids: Vec<AllocationId>,
    },
    /// Records that every master can apply the commands of this version.
    RaiseVersion(u16),
    /// Evicts a group whose keys are too long to list, up to a version. Since cluster version 2.
    EvictGroup {
        group: GroupId,
        newest: u64,
        only_on: Option<NodeId>,
    },
    /// Starts the feed of events, or changes the length of its history. Since cluster version 2.
    KeepEvents {
        nonce: u32,
        limit: u32,
    },
    /// Takes memory back into use, and gives it to a process. Since cluster version 2.
    Rejoin {
        node: NodeId,
        /// For memory in a file, how many processes have had it. Otherwise 0.
        epoch: u64,
        #[serde(with = "v1")]
        info: NodeInfo,
    },
}

/// The newest cluster version whose commands this release can apply. It is also the newest protocol version that this
/// release speaks, so the leader learns what each master can apply from the handshake.
pub const NEWEST_VERSION: u16 = 2;

/// Refuses a cluster version that only a later release can apply.
pub fn check_version(version: u16) -> Result<u16, String> {
    match version {
        ..=NEWEST_VERSION => Ok(version),
        _ => Err(format!(
            "the cluster is at version {version}, and the newest of this release is {NEWEST_VERSION}"
        )),
    }
}

impl Command {
    /// The cluster version that introduced it.
    pub fn first_version(&self) -> u16 {
        match self {
            Self::RaiseVersion(version) => *version,
            Self::EvictGroup { .. } | Self::KeepEvents { .. } | Self::Rejoin { .. } => 2,
            Self::Model(
                models::Change::Report { .. }
                | models::Change::Enter { .. }
                | models::Change::Lose(_)
                | models::Change::Rely { .. },
            ) => 2,
            Self::AddReplicas(copies) if copies.iter().any(|copy| copy.purpose == Purpose::Cache) => 2,
            Self::Put { puts, .. } => puts.iter().map(|put| put.object.first_version()).max().unwrap_or(1),
            _ => 1,
        }
    }
}

/// A key to evict, if it still has this version.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Victim {
    pub key: Key,
    pub version: u64,
    /// Only its copies on this node go, and only if it lives on in another tier.
    pub only_on: Option<NodeId>,
}

/// Makes a retry harmless. A session's slot carries one request at a time, so the catalog remembers one answer for each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestId {
    pub session: SessionId,
    pub slot: u8,
    pub sequence: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Put {
    pub key: Key,
    #[serde(with = "v1")]
    pub object: Object,
    pub mode: Mode,
}

/// What a write does about what is in its way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// Gives way to a stored value.
    Create,
    /// Gives way to a staged write too.
    Defer,
    Replace,
    /// Replaces, but keeps a firmer pin.
    Update,
}

impl Mode {
    pub fn replaces(self) -> bool {
        matches!(self, Self::Replace | Self::Update)
    }
}

/// The answer to one key of a `Reserve`, with the version and size of what the key holds or will hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reserved {
    pub outcome: Outcome,
    pub version: u64,
    pub size: u64,
}

impl Put {
    /// An upper estimate of its encoded size.
    pub fn encoded_len(&self) -> usize {
        self.key.as_bytes().len() + self.object.encoded_len()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Removal {
    pub key: Key,
    /// The leader's finding that the key is leased. It is logged so that a retry gets the same answer.
    pub spare: bool,
    /// Removes only the replicas that lie there.
    pub only_on: Option<NodeId>,
}

/// What happened to one key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Exists,
    Missing,
    Leased,
    /// The key holds something that the shard cannot join, or is reserved for another size.
    Conflict,
    /// An extent was abandoned or its node has left, so the bytes must be written again.
    StaleExtent,
    Malformed,
    /// The key, its group or the reservations would exceed a limit.
    TooManyParts,
    OverQuota,
    TooManyKeys,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Session(SessionId),
    Node(NodeId),
    Outcomes(Vec<Outcome>),
    /// The session has ended. This attempt changed nothing.
    UnknownSession,
    /// The slot has a later request, so nobody waits for this answer.
    Superseded,
    Reserved(Vec<Reserved>),
    Model(models::Answer),
    Outcome(Outcome),
}

/// Why a replica is made. It is a stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// It counts only while the object has fewer than its writer asked for.
    Restore,
    /// From now on the object is to have that many.
    Add,
    /// It takes the place of the source's first replica. Without new extents, that one only goes.
    Move,
    /// It is on the disk of the process that has the source in memory, or the other way round. The two count as one.
    ChangeTier,
    /// It is near readers, and its node may evict it. Without new extents, the source goes if it is such a one. Since
    /// cluster version 2.
    Cache,
}

/// A finished job. It is a stored format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Copied {
    pub key: Key,
    /// An extent of the object that was copied. Its id is never reused, so no later value has it.
    pub source: Extent,
    pub extents: Extents,
    pub purpose: Purpose,
}

impl Copied {
    /// For a `Move` or a `Cache` that only drops the replica with this extent.
    pub fn dropping(key: Key, source: Extent, purpose: Purpose) -> Self {
        Self { key, source, extents: Extents::new(), purpose }
    }
}
