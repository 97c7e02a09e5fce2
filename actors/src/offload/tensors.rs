use std::{
    any::Any,
    sync::{Arc, OnceLock},
};

use shardwell_transport::rdma::Pinned;

use crate::{Client, KvCache, TensorSource, TensorTarget, client::kv::KvNames};

/// An engine's KV tensors, which background jobs share. Their memory follows no stream: a job waits for its own fence.
pub struct KvTensors {
    pub(super) cache: KvCache,
    pub(super) targets: Vec<TensorTarget<'static>>,
    pins: OnceLock<Vec<Arc<Pinned>>>,
    _owner: Box<dyn Any + Send + Sync>,
}

impl KvTensors {
    /// `owner` is kept for as long as any job may touch the tensors.
    pub fn new(cache: KvCache, tensors: Vec<TensorTarget<'static>>, owner: impl Any + Send + Sync) -> Self {
        Self { cache, targets: tensors, pins: OnceLock::new(), _owner: Box::new(owner) }
    }

    /// Lets the client's RDMA transfers reach GPU tensors without a copy. Only the first call counts.
    pub fn register(&self, client: &Client) {
        let pin = |target: &TensorTarget<'_>| client.engine().pin_if_on_gpu(&target.memory);
        self.pins.get_or_init(|| self.targets.iter().filter_map(pin).collect());
    }

    pub fn cache(&self) -> &KvCache {
        &self.cache
    }

    /// What a process without the tensors needs to look their chunks up.
    pub fn names(&self) -> &KvNames {
        &self.cache.names
    }

    pub fn sources(&self) -> Vec<TensorSource<'_>> {
        self.targets.iter().map(TensorTarget::as_source).collect()
    }
}
