#[path = "../../golden/check.rs"]
mod golden;

use std::convert::identity;

use crate::{codec, rdma, tcp};

#[test]
fn data_requests_of_version_1_keep_their_bytes() {
    golden::check::<tcp::Header<'_>>("v1/tcp-requests", identity);
    golden::check::<rdma::Hello>("v1/rdma-hellos", identity);
    golden::check::<rdma::Ask<'_>>("v1/rdma-requests", identity);
    golden::check::<rdma::Answer>("v1/rdma-responses", identity);
}
