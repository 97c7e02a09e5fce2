use std::convert::identity;

use crate::{direct, golden, rdma, tcp};

#[test]
fn data_requests_of_version_1_keep_their_bytes() {
    golden::check::<tcp::Header<'_>>("v1/tcp-requests", identity);
    golden::check::<rdma::Hello>("v1/rdma-hellos", identity);
    golden::check::<rdma::Ask<'_>>("v1/rdma-requests", identity);
    golden::check::<rdma::Answer>("v1/rdma-responses", identity);
}

#[test]
fn data_requests_of_version_2_keep_their_bytes() {
    golden::check::<rdma::Opening>("v2/rdma-openings", identity);
    golden::check::<rdma::Ask<'_>>("v2/rdma-requests", identity);
    golden::check::<rdma::Answer>("v2/rdma-responses", identity);
    golden::check::<direct::Descriptor>("v2/direct-descriptors", identity);
}
