use std::convert::identity;

use shardwell_store::{
    models::{Change, Failure},
    v1::Convert,
};

use super::{MasterRequest, MasterResponse, NodeRpcRequest, NodeRpcResponse, v1};
use crate::golden;

#[test]
fn version_1_keeps_its_bytes_through_the_newest_types() {
    golden::check("v1/master-requests", |request: v1::Request| v1::Request::freeze(request.thaw()).unwrap());
    golden::check("v1/master-responses", |response: v1::Response| {
        v1::Response::freeze(response.thaw()).unwrap()
    });
    golden::check::<NodeRpcRequest>("v1/node-requests", identity);
    golden::check::<NodeRpcResponse>("v1/node-responses", identity);
}

#[test]
fn version_2_keeps_its_bytes() {
    golden::check::<MasterRequest>("v2/master-requests", identity);
    golden::check::<MasterResponse>("v2/master-responses", identity);
    golden::check::<NodeRpcRequest>("v2/node-requests", identity);
    golden::check::<NodeRpcResponse>("v2/node-responses", identity);
}

#[test]
fn only_a_ranks_own_report_is_recognised_in_the_text_of_version_1() {
    let report = Change::Report { id: 1, failure: Failure { rank: 3, cause: "no room: full".into() } };
    let death = Change::Fail { id: 1, cause: "rank 3 died or gave up".into() };
    for change in [report, death] {
        let frozen: v1::types::Change = change.clone().convert();
        assert!(matches!(&frozen, v1::types::Change::Fail { cause, .. } if cause.starts_with("rank 3")));
        assert_eq!(Convert::<Change>::convert(frozen), change);
    }
}
