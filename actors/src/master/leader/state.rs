use shardwell_store::{
    Millis, NodeId,
    catalog::{Catalog, Command},
    census::Census,
    frees::FreeQueues,
    liveness::{Liveness, Patience},
    models::Summary,
    repair::{Drain, Repairs},
};

use crate::protocol::{NodeBeat, NodeReport, Orders};

/// What lasts for one term as leader. Each part can be reset without the others.
pub(super) struct LeaderState {
    pub liveness: Liveness,
    pub frees: FreeQueues,
    pub repairs: Repairs,
    census: Census,
}

impl LeaderState {
    pub fn new(patience: Patience, now: Millis, seed: u64) -> Self {
        Self {
            liveness: Liveness::new(patience, now),
            frees: FreeQueues::new(seed),
            repairs: Repairs::default(),
            census: Census::default(),
        }
    }

    pub fn hear_node(&mut self, beat: NodeBeat, now: Millis) {
        self.liveness.heard_node(beat.node, beat.used, now);
        self.frees.acknowledge(beat.node, beat.freed);
    }

    pub fn orders(&mut self, catalog: &Catalog, node: NodeId, masters: Vec<String>) -> Orders {
        let (repairs, drain) = (self.repairs.has_work(node), self.drain(catalog, node));
        Orders { frees: self.frees.pending(node), repairs, drain, masters }
    }

    /// Whether a node should hear at once of its repairs, or of the end of its drain.
    pub fn has_news(&self, node: NodeId) -> bool {
        self.repairs.has_work(node) || self.repairs.drain(node) == Drain::Done
    }

    pub fn nodes(&self, catalog: &Catalog, now: Millis) -> Vec<NodeReport> {
        let members = catalog.nodes().filter(|(id, ..)| catalog.is_member(*id)).map(|(id, info, _)| {
            let (used, suspect) = self.liveness.node_health(id, now);
            NodeReport { id, info: info.clone(), used, suspect, drain: self.drain(catalog, id) }
        });
        members.collect()
    }

    /// Plans repairs, and returns the commands that end whoever has been silent for too long.
    pub fn tick(&mut self, catalog: &Catalog, now: Millis, seed: u64) -> Vec<Command> {
        self.repairs.plan(catalog, |node| self.liveness.node_health(node, now), seed);
        self.frees.retain(|node| catalog.is_member(node) || catalog.floor(node).is_some());
        self.liveness.tick(catalog, now)
    }

    /// Goes on looking for a published version that has lost a shard.
    pub fn find_lost_version(&mut self, catalog: &Catalog) -> Option<Summary> {
        self.census.step(catalog)
    }

    fn drain(&self, catalog: &Catalog, node: NodeId) -> Option<Drain> {
        (catalog.is_member(node) && !catalog.is_serving(node)).then(|| self.repairs.drain(node))
    }
}
