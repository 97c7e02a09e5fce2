use std::convert::identity;

use shardwell_store::catalog::{Command, Record};

use crate::{
    golden,
    network::{PeersRequest, PeersResponse},
};

#[test]
fn commands_and_records_of_version_1_keep_their_bytes() {
    golden::check("v1/commands", |command: Command| {
        assert_eq!(command.first_version(), 1);
        command
    });
    golden::check::<Record<'_>>("v1/records", identity);
}

#[test]
fn commands_and_records_of_version_2_keep_their_bytes() {
    golden::check("v2/commands", |command: Command| {
        assert!(command.first_version() <= 2);
        command
    });
    golden::check::<Record<'_>>("v2/records", identity);
}

/// These have openraft's own types in them, which another version of it may change.
#[test]
fn messages_between_masters_keep_their_bytes() {
    golden::check::<PeersRequest>("v1/peer-requests", identity);
    golden::check::<PeersResponse>("v1/peer-responses", identity);
    golden::check::<PeersRequest>("v2/peer-requests", identity);
    golden::check::<PeersResponse>("v2/peer-responses", identity);
}
