use shardwell_store::{
    Medium, Millis, NodeId, NodeInfo,
    catalog::{Catalog, Command},
    census::Census,
    frees::FreeQueues,
    liveness::{Liveness, Patience},
    load::Load,
    models::Summary,
    repair::{Drain, Repairs},
    turnover::Turnover,
};

use super::roster::Roster;
use crate::protocol::{BEAT_HOLD, ClientBeat, NodeBeat, NodeHealth, NodeReport, Orders, Pulse};

/// Nodes that the maps in the heartbeats of one tick describe together. Otherwise the leader's load would grow with clients
/// times nodes.
const MAPPED_PER_TICK: usize = 4096;
/// Any map costs as much as this many nodes.
const SMALLEST_MAP: usize = 64;
/// The roster may be a millisecond old for each so many nodes, since refreshing it visits them all.
const NODES_PER_STALE_MILLI: usize = 16;
/// With more nodes they beat less often.
const NODES_AT_FULL_PACE: usize = 256;
const MAX_SLOWDOWN: u8 = 3;

/// What lasts for one term as leader. Each part can be reset without the others.
pub(super) struct LeaderState {
    pub liveness: Liveness,
    pub frees: FreeQueues,
    pub repairs: Repairs,
    census: Census,
    turnover: Turnover,
    load: Load,
    roster: Roster,
    roster_is_due: Millis,
    /// As of the last tick.
    silent: Vec<NodeId>,
    node_count: usize,
    mapped: usize,
}

impl LeaderState {
    pub fn new(patience: Patience, now: Millis, seed: u64) -> Self {
        Self {
            liveness: Liveness::new(patience, now),
            frees: FreeQueues::new(seed),
            repairs: Repairs::default(),
            census: Census::default(),
            turnover: Turnover::default(),
            load: Load::default(),
            roster: Roster::new(seed),
            roster_is_due: now,
            silent: Vec::new(),
            node_count: 0,
            mapped: 0,
        }
    }

    /// Returns until when the answer may be held.
    pub fn hear_node(&mut self, beat: NodeBeat, now: Millis) -> Millis {
        let hold = BEAT_HOLD.as_millis() as Millis;
        // A node cannot beat while it waits for its answer, so a longer hold is no silence.
        let heard = now + hold * Millis::from(beat.slowdown.clamp(1, MAX_SLOWDOWN) - 1);
        self.liveness.heard_node(beat.node, beat.used, heard);
        self.turnover.hear(beat.node, beat.allocated);
        self.frees.acknowledge(beat.node, beat.freed);
        if beat.is_stopping {
            self.repairs.hurry(beat.node);
        }
        heard + hold
    }

    /// With whether the client may have the whole map.
    pub fn hear_client(
        &mut self,
        catalog: &Catalog,
        beat: ClientBeat,
        wants_map: bool,
        now: Millis,
    ) -> (Pulse, bool) {
        self.liveness.heard_client(beat.session, beat.writer, beat.progress, now);
        beat.traffic.iter().for_each(|(node, bytes)| self.load.hear(*node, *bytes));
        let gets_map = wants_map && self.mapped < MAPPED_PER_TICK;
        let changes = beat.map.filter(|_| gets_map).map(|known| {
            if now >= self.roster_is_due {
                let members: Vec<_> = self.members(catalog, now).collect();
                self.roster_is_due = now + (members.len() / NODES_PER_STALE_MILLI) as Millis;
                self.roster.refresh(members.into_iter());
            }
            self.roster.changes_since(known)
        });
        let described = changes.as_ref().map_or(self.node_count, |changes| changes.joined.len());
        self.mapped += if gets_map { described.max(SMALLEST_MAP) } else { 0 };
        let clients = self.liveness.session_count() as u64;
        (
            Pulse { map: None, changes, silent: Some(self.silent.clone()), clients },
            gets_map && beat.map.is_none(),
        )
    }

    pub fn orders(&mut self, catalog: &Catalog, node: NodeId, masters: Vec<String>) -> Orders {
        let (repairs, drain) = (self.repairs.has_work(node), self.drain(catalog, node));
        Orders {
            frees: self.frees.pending(node),
            repairs,
            is_urgent: self.repairs.is_urgent(),
            drain,
            masters,
            slowdown: self.node_count.div_ceil(NODES_AT_FULL_PACE).clamp(1, MAX_SLOWDOWN.into()) as u8,
        }
    }

    /// Whether a node should hear at once of its repairs, or of the end of its drain.
    pub fn has_news(&self, node: NodeId) -> bool {
        self.repairs.has_work(node) || self.repairs.drain(node) == Drain::Done
    }

    pub fn nodes(&self, catalog: &Catalog, now: Millis) -> Vec<NodeReport> {
        self.members(catalog, now)
            .map(|(id, info, health)| NodeReport::new(id, info.clone(), health))
            .collect()
    }

    /// Plans repairs, and returns the commands that end whoever has been silent for too long.
    pub fn tick(&mut self, catalog: &Catalog, now: Millis, seed: u64) -> Vec<Command> {
        self.repairs.plan(catalog, |node| self.liveness.node_health(node, now), seed);
        self.frees.retain(|node| catalog.is_kept(node));
        self.turnover.tick(catalog);
        let memory =
            catalog.nodes().filter(|(id, info, _)| catalog.is_serving(*id) && info.medium != Medium::Disk);
        self.load.tick(memory.map(|(id, ..)| id), now);
        let commands = self.liveness.tick(catalog, now);
        let members: Vec<_> =
            catalog.nodes().map(|(id, ..)| id).filter(|id| catalog.is_member(*id)).collect();
        (self.node_count, self.mapped) = (members.len(), 0);
        self.silent = members.into_iter().filter(|id| self.liveness.node_health(*id, now).1).collect();
        commands
    }

    /// Goes on looking for a published version that has lost a shard.
    pub fn find_lost_version(&mut self, catalog: &Catalog) -> Option<Summary> {
        self.census.step(catalog)
    }

    fn members<'a>(
        &self,
        catalog: &'a Catalog,
        now: Millis,
    ) -> impl Iterator<Item = (NodeId, &'a NodeInfo, NodeHealth)> {
        catalog.nodes().filter(|(id, ..)| catalog.is_member(*id)).map(move |(id, info, _)| {
            let (used, suspect) = self.liveness.node_health(id, now);
            let (keeps_own_writes, is_busy) = (self.turnover.keeps_own_writes(id), self.load.is_busy(id));
            (
                id,
                info,
                NodeHealth { used, suspect, drain: self.drain(catalog, id), keeps_own_writes, is_busy },
            )
        })
    }

    fn drain(&self, catalog: &Catalog, node: NodeId) -> Option<Drain> {
        (catalog.is_member(node) && !catalog.is_serving(node)).then(|| self.repairs.drain(node))
    }
}
