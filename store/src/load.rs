//! Which nodes carry far more than their share of the network's traffic. It is the leader's, and is not replicated.
//!
//! Clients report what they move, since a node does not see the reads that RDMA makes of its memory.

use std::collections::BTreeMap;

use crate::{Millis, NodeId};

const HALF_LIFE: f64 = 5000.0;
/// Less than this much recent traffic burdens no link. A steady 37 MB/s comes to it.
const NEGLIGIBLE: f64 = (256 << 20) as f64;
/// How many times the others' mean makes a node busy.
const EXCESS: f64 = 2.0;

#[derive(Debug, Default)]
pub struct Load {
    /// Each node's bytes, which count less as they age.
    recent: BTreeMap<NodeId, f64>,
    /// Their sum, at the last tick.
    total: f64,
    ticked: Millis,
}

impl Load {
    pub fn hear(&mut self, node: NodeId, bytes: u64) {
        self.recent.entry(node).and_modify(|recent| *recent += bytes as f64);
    }

    /// `nodes` are those that could take traffic.
    pub fn tick(&mut self, nodes: impl Iterator<Item = NodeId>, now: Millis) {
        let kept =
            0.5f64.powf(now.saturating_sub(std::mem::replace(&mut self.ticked, now)) as f64 / HALF_LIFE);
        self.recent =
            nodes.map(|node| (node, self.recent.get(&node).map_or(0.0, |bytes| bytes * kept))).collect();
        self.total = self.recent.values().sum();
    }

    pub fn is_busy(&self, node: NodeId) -> bool {
        let others = self.recent.len().saturating_sub(1) as f64;
        self.recent
            .get(&node)
            .is_some_and(|&own| own > NEGLIGIBLE && own * others > EXCESS * (self.total - own).max(1.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_large_and_recent_excess_is_busy() {
        let busy = |mebibytes: &[u64], later: Millis| {
            let (mut load, nodes) = (Load::default(), (0..mebibytes.len() as u64).map(NodeId));
            load.tick(nodes.clone(), 0);
            nodes.clone().zip(mebibytes).for_each(|(node, mebibytes)| load.hear(node, mebibytes << 20));
            load.tick(nodes.clone(), later);
            nodes.filter(|node| load.is_busy(*node)).count()
        };
        assert_eq!([busy(&[900, 100, 100], 0), busy(&[900, 900, 0, 0], 0)], [1, 2]);
        assert_eq!(
            [busy(&[900, 800, 700], 0), busy(&[200, 0], 0), busy(&[900], 0), busy(&[900, 0], 15_000)],
            [0; 4]
        );
    }
}
