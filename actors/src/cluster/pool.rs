//! Connections by their peer. They belong to the runtime that first uses them, and are closed when idle.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use shardwell_store::NodeId;

use super::Peer;
use crate::idle::Sweep;

/// Each has a mark that every use sets, and every sweep clears.
pub(crate) struct Pool<K, T>(Mutex<BTreeMap<K, (Arc<T>, bool)>>);

/// By node and process, since a disk moves from one process to the next.
pub(crate) type PerNode<T> = Pool<(NodeId, u64), T>;

impl Peer {
    pub fn pool_key(&self) -> (NodeId, u64) {
        (self.id, self.info.process)
    }
}

impl<K, T> Default for Pool<K, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Ord, T> Pool<K, T> {
    pub fn find<Q: Ord + ?Sized>(&self, key: &Q) -> Option<Arc<T>>
    where
        K: std::borrow::Borrow<Q>,
    {
        let mut entries = self.0.lock();
        let (connections, is_used) = entries.get_mut(key)?;
        *is_used = true;
        Some(connections.clone())
    }

    pub fn get_or_insert(&self, key: K, connect: impl FnOnce() -> T) -> Arc<T> {
        let mut entries = self.0.lock();
        let (connections, is_used) = entries.entry(key).or_insert_with(|| (Arc::new(connect()), true));
        *is_used = true;
        connections.clone()
    }
}

impl<K: Ord + Send, T: Sweep> Sweep for Pool<K, T> {
    fn sweep(&self) {
        let mut entries = self.0.lock();
        entries.retain(|_, (connections, is_used)| {
            std::mem::take(is_used) || Arc::strong_count(connections) > 1
        });
        entries.values().for_each(|(connections, _)| connections.sweep());
    }
}
