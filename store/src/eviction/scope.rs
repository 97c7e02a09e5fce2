use crate::{Namespace, NodeId};

/// What has run out of room.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// Counted in bytes there.
    Node(NodeId),
    /// Counted as its quota is.
    Namespace(Namespace),
    /// The catalog, counted in keys.
    Keys,
}
