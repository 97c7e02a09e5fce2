//! A catalog with one node, used as a cache.

use shardwell_store::{
    AllocationId, Key, Medium, Millis, Namespace, NodeInfo, Pin, Touch,
    catalog::{Command, Mode, NEWEST_VERSION, Outcome, Reply},
    eviction::{Choice, Eviction, Scope},
    placement::headroom,
};

use super::workloads::Requests;
use crate::{ALICE, Fixture, SIZE, node_info};

/// Longer than any lease that a read leaves behind.
const BETWEEN_REQUESTS: Millis = 200;

pub struct Cache {
    pub fixture: Fixture,
    pub now: Millis,
    /// In bytes.
    pub capacity: u64,
    pub size_of: fn(&Key) -> u64,
}

pub fn keys_in(namespace: &str, request: &[u64]) -> Vec<Key> {
    let namespace: Namespace = namespace.parse().unwrap();
    request.iter().map(|block| namespace.add_namespace(block.to_string().into())).collect()
}

/// Each request is a chain, of which only the cached prefix counts.
pub fn hit_ratio(policy: Eviction, requests: &Requests, blocks: u64) -> f64 {
    let mut cache = Cache::new(policy, blocks);
    let hits: usize = requests.iter().map(|request| cache.serve(&keys_in("default", request))).sum();
    hits as f64 / requests.iter().map(Vec::len).sum::<usize>() as f64
}

impl Cache {
    pub fn new(policy: Eviction, blocks: u64) -> Self {
        let (mut fixture, capacity) = (Fixture::new(0), blocks * SIZE);
        fixture.join_as(NodeInfo { capacity, ..node_info(Medium::Dram, 0) });
        fixture.policy = policy;
        Self { fixture, now: 0, capacity, size_of: |_| SIZE }
    }

    /// Asks which keys exist, reads the cached prefix and writes the rest. Returns the length of that prefix.
    pub fn serve(&mut self, keys: &[Key]) -> usize {
        self.now += BETWEEN_REQUESTS;
        let cached = self.prefix(keys, Touch::Lease(ALICE));
        self.prefix(&keys[..cached], Touch::Read(ALICE));
        self.write(&keys[cached..], Pin::None);
        cached
    }

    pub fn prefix(&self, keys: &[Key], touch: Touch) -> usize {
        let found = self.fixture.catalog.exists(keys, touch, self.now, 1).unwrap();
        found.iter().take_while(|found| **found).count()
    }

    pub fn write(&mut self, keys: &[Key], pin: Pin) {
        let mut puts = Vec::with_capacity(keys.len());
        let mut growth = 0;
        for (key, exists) in keys.iter().zip(self.fixture.catalog.exists(keys, Touch::Peek, 0, 0).unwrap()) {
            let (mut put, size) = (self.fixture.new_put(key.as_bytes(), &[0], pin), (self.size_of)(key));
            let extent = &mut put.object.extents[0];
            // A node uses its slots again, which keeps the search for victims short.
            if let Some((_, id)) = self.fixture.freed.pop() {
                extent.id = AllocationId::new(id.slot(), id.generation() + 1);
            }
            (extent.len, put.object.size, put.mode) = (size, size, Mode::Create);
            growth += if exists { 0 } else { size };
            puts.push(put);
        }
        for demand in self.fixture.catalog.demands(&puts, u64::MAX) {
            self.make_room(demand.scope, demand.used + demand.total, demand.limit);
        }
        let used: u64 = self.fixture.catalog.namespaces().iter().map(|(_, account, _)| account.bytes).sum();
        self.make_room(Scope::Node(self.fixture.nodes[0]), used + growth, self.capacity);
        let request = self.fixture.request();
        let Reply::Outcomes(outcomes) = self.apply(Command::Put { request, puts, max_keys: u64::MAX }) else {
            panic!("the session is open")
        };
        assert!(outcomes.iter().all(|outcome| matches!(outcome, Outcome::Done | Outcome::Exists)));
    }

    /// Unlike the fixture, it does not validate the whole catalog each time.
    pub fn apply(&mut self, command: Command) -> Reply {
        self.fixture.catalog.apply(command, &mut self.fixture.freed)
    }

    fn make_room(&mut self, scope: Scope, needed: u64, limit: u64) {
        if needed > limit - headroom(limit) / 2 {
            let lack = needed - (limit - headroom(limit));
            let (Choice::Evict(victims), _) = self.fixture.choose_in(scope, lack, None, self.now) else {
                panic!("a request fits")
            };
            self.apply(victims.command(NEWEST_VERSION));
        }
    }
}
