#[path = "../../golden/check.rs"]
mod golden;

use std::convert::identity;

use shardwell_store::catalog::{Command, Record};
use shardwell_transport::codec;

use crate::network::{PeersRequest, PeersResponse};

#[test]
fn commands_and_records_of_version_1_keep_their_bytes() {
    golden::check("v1/commands", |command: Command| {
        assert_eq!(command.first_version(), 1);
        command
    });
    golden::check::<Record<'_>>("v1/records", identity);
}

/// These have openraft's own types in them, which another version of it may change.
#[test]
fn messages_between_masters_keep_their_bytes() {
    golden::check::<PeersRequest>("v1/peer-requests", identity);
    golden::check::<PeersResponse>("v1/peer-responses", identity);
}
