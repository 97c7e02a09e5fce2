use std::time::Duration;

/// How one rank publishes. All ranks must give the same `ranks`, `keep` and `run`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct PublishOptions {
    /// This rank, from 0.
    pub rank: u32,
    /// How many ranks publish.
    pub ranks: u32,
    /// How many of the model's versions stay, the new one included.
    pub keep: u32,
    /// Copies of each shard, each on a node of its own.
    pub replicas: u8,
    /// Names of nodes to try first. Without any, shards are spread over all nodes, so that readers are too.
    pub preferred_nodes: Vec<String>,
    /// How long to wait for the other ranks: to begin, and again to finish.
    pub wait: Duration,
    /// A name that is new each time the trainer starts. Ranks with different names never share a version.
    pub run: Option<String>,
    /// Whether to store only what has changed since this client's last step. It keeps a copy of that in host memory.
    pub delta: bool,
}

impl Default for PublishOptions {
    fn default() -> Self {
        Self {
            rank: 0,
            ranks: 1,
            keep: 2,
            replicas: 1,
            preferred_nodes: Vec::new(),
            wait: Duration::from_secs(600),
            run: None,
            delta: false,
        }
    }
}
