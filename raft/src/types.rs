//! The types that openraft is instantiated with.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use shardwell_store::catalog::Reply;

use crate::timing::PatientRuntime;

openraft::declare_raft_types!(pub(crate) Types: D = Proposal, R = Reply, AsyncRuntime = PatientRuntime);

/// An encoded catalog command. It is encoded once and then only shared, until each master applies it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proposal(pub Bytes);

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a command of {} bytes", self.0.len())
    }
}

impl fmt::Debug for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
