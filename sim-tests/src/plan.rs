//! What a seed decides before the run begins.

use std::{fmt, time::Duration};

use fastrand::Rng;
use shardwell::server::{Eviction, SyncMode};

/// The first two clients share one of these, and a third may have the other, with keys of the same names.
pub const NAMESPACES: [&str; 2] = ["default", "team"];
const RARE_SNAPSHOTS: u64 = 32 << 20;
/// In milliseconds. No run lasts that long.
const LONG_REJOIN: u64 = 3_600_000;

/// Which faults a run has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Script {
    Random,
    Failover,
    PowerCut,
    Slow(Slow),
}

/// What is slow while leaders are killed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Slow {
    Nothing,
    /// Each name lookup takes 1 s.
    Lookups,
    /// Each name lookup takes 5 s, as when the first name server is silent.
    NameServer,
    /// Each sync takes 1 s.
    Syncs,
    /// Each master's syncs take a time of their own, of up to 1 s.
    SomeSyncs,
    /// Once the cluster runs, each sync takes 3 s.
    StalledSyncs,
    /// A round trip between masters takes 100 ms.
    Network,
}

#[derive(Debug, Clone, Copy)]
pub struct Plan {
    pub seed: u64,
    pub script: Script,
    pub masters: usize,
    pub nodes: usize,
    pub clients: usize,
    /// Faults overlap freely and may take any number of nodes, so even pinned keys may be lost. Otherwise each
    /// episode takes at most one node, repair finishes before the next, and pinned keys must survive.
    pub reckless: bool,
    /// Whether the clients also publish and pull a model.
    pub training: bool,
    pub publishing: Publishing,
    /// Whether the clients also save and restore KV.
    pub kv: bool,
    /// Whether some calls go through the blocking client, on threads of their own.
    pub blocking: bool,
    /// Whether some processes speak only protocol version 1. A master does so until it restarts.
    pub upgrading: bool,
    /// If the clients also follow the events: how many changes the masters keep.
    pub event_history: Option<u32>,
    pub episodes: usize,
    pub node_memory: u64,
    /// Of each node, or 0.
    pub disk_size: u64,
    pub namespaces: [&'static str; 3],
    /// Of the namespace `team`.
    pub quota: Option<u64>,
    pub max_keys: u64,
    pub eviction: Eviction,
    pub node_ttl: Duration,
    pub rejoin_ttl: Duration,
    /// Whether the nodes' memory outlasts their crashes.
    pub has_memory_files: bool,
    /// Whether a partition answers the masters' probes as a closed port does, so that they take a live node for dead.
    pub rejects_probes: bool,
    /// Whether the ranks write to two nodes that have a machine to themselves, so that the other machine's readers relay.
    publishes_apart: bool,
    pub lease_ttl: Duration,
    pub call_timeout: Duration,
    pub sync: SyncMode,
    pub sync_time: Duration,
    pub snapshot_after: u64,
    pub latency: Duration,
    pub lookup_time: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Publishing {
    Whole,
    Deltas,
    InPlace,
}

impl Plan {
    pub fn new(seed: u64, script: Script) -> Self {
        fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
            choices[random.usize(..choices.len())]
        }
        let (random, millis) = (&mut Rng::with_seed(seed), Duration::from_millis);
        let failover = script == Script::Failover;
        let mut plan = Self {
            seed,
            script,
            masters: if failover { 3 } else { pick(random, &[1, 3, 3, 3, 5]) },
            nodes: random.usize(2..=4),
            clients: random.usize(2..=3),
            reckless: !failover && random.u8(..3) == 0,
            episodes: random.usize(2..=4),
            // The small ones are under constant eviction pressure; the large one hands out spare extents.
            node_memory: pick(random, &[24 << 10, 48 << 10, 1 << 20]),
            node_ttl: millis(pick(random, &[4000, 8000])),
            lease_ttl: millis(pick(random, &[50, 500, 3000])),
            call_timeout: millis(pick(random, &[3000, 30_000, 30_000])),
            sync: pick(random, &[SyncMode::Auto, SyncMode::Always]),
            sync_time: millis(pick(random, &[1, 8])),
            snapshot_after: pick(random, &[8 << 10, RARE_SNAPSHOTS]),
            latency: millis(pick(random, &[1, 12])),
            training: random.bool(),
            // The small one evicts in its turn.
            disk_size: pick(random, &[0, 40 << 10, 1 << 20]),
            namespaces: pick(random, &[[0, 0, 0], [0, 0, 1], [1, 1, 0], [1, 1, 1]])
                .map(|space| NAMESPACES[space]),
            quota: pick(random, &[None, Some(48 << 10)]),
            max_keys: pick(random, &[20, 1000, 1000]),
            eviction: pick(random, &[Eviction::Adaptive, Eviction::Adaptive, Eviction::Lru]),
            kv: random.bool(),
            blocking: random.u8(..3) == 0,
            upgrading: random.u8(..3) == 0,
            lookup_time: Duration::ZERO,
            publishing: pick(random, &[Publishing::Whole, Publishing::Deltas, Publishing::InPlace]),
            event_history: pick(random, &[None, Some(40), Some(100_000)]),
            rejoin_ttl: millis(pick(random, &[0, 3000, LONG_REJOIN, LONG_REJOIN])),
            has_memory_files: random.bool(),
            rejects_probes: random.u8(..4) == 0,
            publishes_apart: random.bool(),
        };
        plan.publishes_apart &= plan.training && plan.nodes > 2;
        if plan.training && plan.publishing == Publishing::Deltas {
            // A version's bases are pinned keys too.
            plan.max_keys = 1000;
        }
        if let Script::Slow(slow) = script {
            // Not drawn, so that a test's seed keeps its masters when the plan gains a choice.
            plan.masters = if seed % 4 == 3 { 5 } else { 3 };
            (plan.reckless, plan.blocking) = (false, false);
            (plan.training, plan.kv) = (false, false);
            (plan.node_ttl, plan.call_timeout) = (millis(8000), millis(30_000));
            (plan.latency, plan.sync_time) = (millis(1), millis(1));
            match slow {
                Slow::Lookups => plan.lookup_time = millis(1000),
                Slow::NameServer => plan.lookup_time = millis(5000),
                Slow::Syncs => plan.sync_time = millis(1000),
                Slow::Nothing | Slow::SomeSyncs | Slow::StalledSyncs | Slow::Network => {}
            }
        }
        if script == Script::PowerCut {
            (plan.masters, plan.sync, plan.snapshot_after, plan.training) =
                (1, SyncMode::Auto, RARE_SNAPSHOTS, true);
            (plan.publishing, plan.event_history) = (Publishing::Whole, Some(100_000));
        }
        // Protocol version 1 has no events.
        plan.event_history.take_if(|_| plan.upgrading);
        plan
    }

    /// The nodes that the ranks prefer.
    pub fn version_nodes(&self) -> &'static [&'static str] {
        if self.publishes_apart { &["node0", "node1"] } else { &[] }
    }

    /// Whether the run begins with a power cut. A snapshot would keep some of the entries that it is to lose.
    pub fn has_power_cut(&self) -> bool {
        self.syncs_lazily() && self.snapshot_after == RARE_SNAPSHOTS
    }

    /// Whether a node that is not drained must come back from every restart as the same incarnation.
    pub fn restarts_are_warm(&self) -> bool {
        self.has_memory_files && !self.upgrading && self.rejoin_ttl == Duration::from_millis(LONG_REJOIN)
    }

    /// Whether the master answers before it syncs, so that a power cut can take answers back.
    pub fn syncs_lazily(&self) -> bool {
        self.masters == 1 && self.sync == SyncMode::Auto
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { masters, nodes, clients, reckless, .. } = self;
        write!(
            f,
            "{masters} masters, {nodes} nodes, {clients} clients{}",
            if *reckless { ", reckless" } else { "" }
        )
    }
}
