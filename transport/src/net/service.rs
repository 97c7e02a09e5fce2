/// What a connection is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Service {
    Master = 1,
    Raft = 2,
    Node = 3,
    Data = 4,
    Rdma = 5,
    Segment = 6,
    Direct = 7,
}
