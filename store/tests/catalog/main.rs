//! The catalog against a map, and the protocols that rest on it.

mod cached;
mod events;
mod hit_ratio;
mod large;
mod quotas;
mod rejoin;
mod tiers;

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use shardwell_store::{
    AllocationId, Extent, Found, GroupId, Key, Medium, NodeId, NodeInfo, Object, Pin, Policy, SessionId,
    Ticket, Touch, WriterId,
    catalog::{
        Catalog, Command, EvictionInFlight, Freed, Mode, NEWEST_VERSION, Outcome, Put, Removal, Reply,
        RequestId, Standing, Victim,
    },
    eviction::{Choice, Chooser, Eviction, Hand, Need, Protection, Scope, Victims},
    leases::LeaseTable,
    liveness::{Liveness, Patience},
    repair::{Copied, Drain, Job, Purpose, Repairs},
};

const SIZE: u64 = 64;
const ALICE: WriterId = WriterId(1);
const BOB: WriterId = WriterId(2);

struct Fixture {
    catalog: Catalog,
    session: SessionId,
    nodes: Vec<NodeId>,
    freed: Freed,
    leases: LeaseTable,
    counter: u32,
    policy: Eviction,
    max_keys: u64,
}

fn keys_of(victims: &Victims) -> Vec<Key> {
    let Command::Evict(victims) = victims.command(NEWEST_VERSION) else { panic!() };
    victims.into_iter().map(|victim| victim.key).collect()
}

fn node_info(medium: Medium, process: u64) -> NodeInfo {
    let (name, address, host, domain) = Default::default();
    NodeInfo { name, address, host, domain, socket: None, nics: 0, capacity: 1 << 20, medium, process }
}

impl Fixture {
    fn new(nodes: u32) -> Self {
        let mut catalog = Catalog::new(0);
        let Reply::Session(session) = catalog.apply(Command::OpenSession { nonce: 0 }, &mut Freed::new())
        else {
            panic!()
        };
        let mut fixture = Self {
            catalog,
            session,
            nodes: Vec::new(),
            freed: Freed::new(),
            leases: LeaseTable::default(),
            counter: 0,
            policy: Eviction::Lru,
            max_keys: u64::MAX,
        };
        (0..nodes).for_each(|_| fixture.join());
        fixture
    }

    fn apply(&mut self, command: Command) -> Reply {
        let reply = self.catalog.apply(command, &mut self.freed);
        self.catalog.validate().unwrap();
        reply
    }

    fn join(&mut self) {
        self.join_as(node_info(Medium::Dram, self.nodes.len() as u64));
    }

    fn join_as(&mut self, info: NodeInfo) {
        self.counter += 1;
        let Reply::Node(node) = self.apply(Command::Join { nonce: self.counter, info }) else { panic!() };
        self.nodes.push(node);
    }

    fn request(&mut self) -> RequestId {
        self.counter += 1;
        RequestId { session: self.session, slot: 0, sequence: self.counter.into() }
    }

    fn extent(&mut self, node: usize) -> Extent {
        self.counter += 1;
        Extent { node: self.nodes[node], id: AllocationId::new(self.counter * 3, 1), offset: 0, len: SIZE }
    }

    fn new_put(&mut self, key: impl Into<Key>, nodes: &[usize], pin: Pin) -> Put {
        let extents = nodes.iter().map(|node| self.extent(*node)).collect();
        let object = Object {
            size: SIZE,
            policy: Policy { replicas: nodes.len() as u8, pin, ..Policy::default() },
            tensor: None,
            extents,
        };
        Put { key: key.into(), object, mode: Mode::Create }
    }

    fn commit(&mut self, puts: Vec<Put>) -> Vec<Outcome> {
        let request = self.request();
        let Reply::Outcomes(outcomes) = self.apply(Command::Put { request, puts, max_keys: self.max_keys })
        else {
            panic!()
        };
        outcomes
    }

    fn store(&mut self, keys: &[&str], nodes: &[usize], pin: Pin) {
        let puts = keys.iter().map(|key| self.new_put(key, nodes, pin)).collect();
        assert!(self.commit(puts).iter().all(|outcome| *outcome == Outcome::Done));
    }

    fn touch(&self, key: &str, touch: Touch, now: u64) -> Result<Vec<bool>, EvictionInFlight> {
        self.catalog.exists(&[key.into()], touch, now, 10_000)
    }

    fn found(&self, key: &str) -> Option<Found> {
        self.catalog.lookup(&[key.into()], Touch::Peek, 0, 0).next().unwrap().unwrap()
    }

    fn extents(&self, key: &str) -> Option<Vec<Extent>> {
        self.found(key).map(|found| found.extents().copied().collect())
    }

    fn choose(&self, objects: u64, now: u64) -> Choice {
        self.choose_in(Scope::Node(self.nodes[0]), objects * SIZE, None, now).0
    }

    fn choose_in(&self, scope: Scope, amount: u64, disk: Option<NodeId>, now: u64) -> (Choice, Vec<Job>) {
        let need = Need { required: amount, wanted: amount, disk };
        let protection =
            Protection { now, since: 0, soft_pin_ttl: 60_000, soft_pins_yield: true, leases: &self.leases };
        Chooser { catalog: &self.catalog, policy: self.policy, protection, scope: &scope, need }
            .choose(&mut Hand::default())
    }

    fn victims(&self, objects: u64, now: u64) -> Vec<Key> {
        let Choice::Evict(victims) = self.choose(objects, now) else { return Vec::new() };
        keys_of(&victims)
    }

    fn expire(&mut self, node: usize) {
        self.apply(Command::Expire(self.nodes[node]));
        while self.catalog.nodes().any(|(id, ..)| id == self.nodes[node]) {
            self.apply(Command::Sweep(self.nodes[node]));
        }
    }
}

#[test]
fn random_commands_agree_with_a_map_and_free_each_extent_once() {
    for seed in 0..30 {
        let (rng, mut fixture) = (&mut Rng::with_seed(seed), Fixture::new(3));
        let mut model: BTreeMap<String, Vec<Extent>> = BTreeMap::new();
        let (mut members, mut allocated) = (vec![0, 1, 2], BTreeSet::new());
        for _ in 0..200 {
            let key = rng.u8(..12).to_string();
            match rng.u8(..20) {
                0 => {
                    let node = fixture.nodes[members.swap_remove(rng.usize(..3))];
                    fixture.apply(Command::Expire(node));
                    model.values_mut().for_each(|extents| extents.retain(|extent| extent.node != node));
                    model.retain(|_, extents| !extents.is_empty());
                    members.push(fixture.nodes.len());
                    fixture.join();
                }
                1..4 => drop(fixture.apply(Command::Sweep(*rng.choice(&fixture.nodes).unwrap()))),
                4 => fixture.catalog = restore(&fixture.catalog, rng.u64(..)),
                5..9 => {
                    let (request, removals) = (
                        fixture.request(),
                        vec![Removal { key: (&key).into(), spare: false, only_on: None }],
                    );
                    let expected =
                        if model.remove(&key).is_some() { Outcome::Done } else { Outcome::Missing };
                    assert_eq!(
                        fixture.apply(Command::Remove { request, removals }),
                        Reply::Outcomes(vec![expected])
                    );
                }
                _ => {
                    rng.shuffle(&mut members);
                    let put = Put {
                        mode: if rng.bool() { Mode::Replace } else { Mode::Create },
                        ..fixture.new_put(&key, &members[..rng.usize(1..3)], Pin::None)
                    };
                    allocated.extend(put.object.extents.iter().map(|extent| (extent.node, extent.id)));
                    let stores = put.mode.replaces() || !model.contains_key(&key);
                    if stores {
                        model.insert(key.clone(), put.object.extents.to_vec());
                    }
                    assert_eq!(
                        fixture.commit(vec![put]),
                        [if stores { Outcome::Done } else { Outcome::Exists }]
                    );
                }
            }
            assert_eq!(fixture.extents(&key).as_ref(), model.get(&key), "seed {seed}");
        }
        let listed: Vec<_> = fixture
            .catalog
            .list(b"1", None)
            .filter(|(_, survives)| *survives)
            .map(|(key, _)| Key::from(key))
            .collect();
        assert_eq!(
            listed,
            model.keys().filter(|key| key.starts_with('1')).map(Key::from).collect::<Vec<_>>()
        );
        let held = model.values().flatten().map(|extent| (extent.node, extent.id));
        assert!(
            fixture.freed.iter().copied().chain(held).all(|extent| allocated.remove(&extent)),
            "seed {seed}"
        );
        assert!(allocated.iter().all(|(node, _)| !fixture.catalog.is_member(*node)), "seed {seed}");
    }
}

#[test]
fn a_retry_gets_the_first_answer_and_changes_nothing() {
    let mut fixture = Fixture::new(1);
    let (request, puts) = (fixture.request(), vec![fixture.new_put("key", &[0], Pin::None)]);
    let command = Command::Put { request, puts, max_keys: 9 };
    assert_eq!(
        [(); 2].map(|()| fixture.apply(command.clone())),
        [(); 2].map(|()| Reply::Outcomes(vec![Outcome::Done]))
    );
    fixture.store(&["other"], &[0], Pin::None);
    assert_eq!(fixture.apply(command.clone()), Reply::Superseded);
    fixture.apply(Command::CloseSessions(vec![fixture.session]));
    assert_eq!((fixture.apply(command), fixture.freed.len()), (Reply::UnknownSession, 0));
}

#[test]
fn of_a_commit_and_an_abandonment_only_the_first_counts() {
    let mut fixture = Fixture::new(1);
    let (early, late) = (fixture.new_put("early", &[0], Pin::None), fixture.new_put("late", &[0], Pin::None));
    let (node, ids) = (fixture.nodes[0], [&early, &late].map(|put| put.object.extents[0].id));
    fixture.commit(vec![early.clone()]);
    fixture.apply(Command::Abandon { node, ids: ids.to_vec() });
    assert_eq!(fixture.commit(vec![late, Put { key: "thief".into(), ..early }]), [Outcome::StaleExtent; 2]);
    assert_eq!(
        ids.map(|id| fixture.catalog.standing(node, id).unwrap()),
        [Standing::Referenced, Standing::Retired]
    );
    // The writer of an abandoned extent may still be copying, so only its node's audit may free it.
    assert_eq!(fixture.freed, []);
}

#[test]
fn eviction_takes_the_tail_of_the_oldest_batch_and_soft_pins_last() {
    let mut fixture = Fixture::new(1);
    fixture.store(&["hard"], &[0], Pin::Hard);
    fixture.store(&["soft"], &[0], Pin::Soft);
    fixture.store(&["read", "head", "tail"], &[0], Pin::None);
    fixture.store(&["new"], &[0], Pin::None);
    fixture.touch("read", Touch::Read(ALICE), 0).unwrap();
    assert_eq!(fixture.victims(5, 0), ["tail", "head", "new", "read", "soft"].map(Key::from));
    assert!(matches!(fixture.choose(6, 0), Choice::Impossible { evictable: 320 }));
}

#[test]
fn a_lease_lasts_until_its_only_holder_reads_and_cannot_cross_an_eviction() {
    let mut fixture = Fixture::new(1);
    fixture.store(&["key"], &[0], Pin::None);
    fixture.touch("key", Touch::Lease(ALICE), 0).unwrap();
    fixture.touch("key", Touch::Read(BOB), 0).unwrap();
    assert_eq!((fixture.victims(1, 500).len(), fixture.victims(1, 10_000).len()), (0, 1));
    fixture.touch("key", Touch::Read(ALICE), 0).unwrap();
    assert_eq!(fixture.victims(1, 500).len(), 1);

    let eviction = fixture.choose(1, 500);
    assert_eq!(fixture.touch("key", Touch::Lease(BOB), 500), Err(EvictionInFlight));
    drop(eviction);
    for touch in [Touch::Lease(BOB), Touch::Lease(ALICE), Touch::Read(ALICE)] {
        fixture.touch("key", touch, 500).unwrap();
    }
    assert_eq!(fixture.victims(1, 1000), []);
}

#[test]
fn a_key_that_gains_a_replica_during_its_eviction_still_cannot_be_leased() {
    let mut fixture = Fixture::new(2);
    fixture.store(&["key"], &[0], Pin::None);
    let Choice::Evict(mut victims) = fixture.choose(1, 0) else { panic!() };
    let source = fixture.extents("key").unwrap()[0];
    let copy =
        Copied { key: "key".into(), source, extents: [fixture.extent(1)].into(), purpose: Purpose::Add };
    assert_eq!(fixture.apply(Command::AddReplicas(vec![copy])), Reply::Outcomes(vec![Outcome::Done]));
    assert_eq!(fixture.touch("key", Touch::Lease(BOB), 0), Err(EvictionInFlight));
    victims.release(&fixture.catalog);
    assert_eq!(fixture.touch("key", Touch::Lease(BOB), 0), Ok(vec![true]));
}

#[test]
fn a_stalled_leader_does_not_blame_its_nodes() {
    let fixture = Fixture::new(1);
    let mut liveness =
        Liveness::new(Patience { suspect: 1500, node: 8000, rejoin: 0, disk: 0, client: 60_000 }, 0);
    let mut expiry = (0..1000).chain(30_000..60_000).step_by(100);
    assert_eq!(expiry.find(|now| !liveness.tick(&fixture.catalog, *now).is_empty()), Some(38_100));
}

#[test]
fn a_repair_counts_only_for_the_object_that_it_copied() {
    let (mut fixture, mut repairs) = (Fixture::new(3), Repairs::default());
    fixture.store(&["kept", "replaced"], &[0, 1], Pin::None);
    fixture.expire(0);
    repairs.plan(&fixture.catalog, |_| (0, false), 0);
    let jobs = repairs.take(fixture.nodes[2]);
    assert_eq!((jobs.len(), repairs.take(fixture.nodes[1]).len()), (2, 0));

    let upsert = Put { mode: Mode::Replace, ..fixture.new_put("replaced", &[1], Pin::None) };
    fixture.commit(vec![upsert]);
    let copy = |job: Job| Copied {
        source: job.source.extents[0],
        key: job.key,
        extents: [fixture.extent(2)].into(),
        purpose: job.purpose,
    };
    let copies: Vec<_> = jobs.into_iter().map(copy).collect();
    let wasted = copies[1].extents[0];
    assert_eq!(
        fixture.apply(Command::AddReplicas(copies)),
        Reply::Outcomes(vec![Outcome::Done, Outcome::Missing])
    );
    assert_eq!(["kept", "replaced"].map(|key| fixture.extents(key).unwrap().len()), [2, 1]);
    assert!(fixture.freed.contains(&(wasted.node, wasted.id)));
}

#[test]
fn a_drain_is_blocked_only_by_what_would_be_lost() {
    let (mut fixture, mut repairs) = (Fixture::new(1), Repairs::default());
    let mut drain = |fixture: &Fixture| {
        (0..3).for_each(|_| repairs.plan(&fixture.catalog, |_| (0, false), 0));
        repairs.drain(fixture.nodes[0])
    };
    fixture.store(&["pinned"], &[0], Pin::Hard);
    fixture.apply(Command::Drain { node: fixture.nodes[0], cache: true });
    assert_eq!(drain(&fixture), Drain::Blocked);
    let late = fixture.new_put("late", &[0], Pin::None);
    assert_eq!(fixture.commit(vec![late]), [Outcome::StaleExtent]);
    fixture.join();
    assert_eq!(drain(&fixture), Drain::Running);
    let copy = Copied {
        key: "pinned".into(),
        source: fixture.extents("pinned").unwrap()[0],
        extents: [fixture.extent(1)].into(),
        purpose: Purpose::Restore,
    };
    fixture.apply(Command::AddReplicas(vec![copy]));
    assert_eq!(drain(&fixture), Drain::Done);
}

#[test]
fn a_soft_pin_lapses_when_its_key_goes_unused_and_an_update_keeps_it() {
    let mut fixture = Fixture::new(1);
    let mut brief = fixture.new_put("brief", &[0], Pin::Soft);
    brief.object.policy.soft_pin_ttl = 100.try_into().ok();
    fixture.commit(vec![brief]);
    fixture.store(&["soft", "updated", "replaced"], &[0], Pin::Soft);
    for (key, mode) in [("updated", Mode::Update), ("replaced", Mode::Replace)] {
        let put = Put { mode, ..fixture.new_put(key, &[0], Pin::None) };
        fixture.commit(vec![put]);
    }
    assert_eq!(fixture.victims(4, 99), ["replaced", "brief", "soft", "updated"].map(Key::from));
    assert_eq!(fixture.victims(2, 100), ["brief", "replaced"].map(Key::from));
    assert_eq!(fixture.victims(4, 60_000), ["brief", "soft", "updated", "replaced"].map(Key::from));
}

#[test]
fn a_group_shares_its_leases_and_goes_whole() {
    let mut fixture = Fixture::new(2);
    for (key, node, group) in [("a", 0, "g"), ("alone", 0, ""), ("b", 1, "g")] {
        let mut put = fixture.new_put(key, &[node], Pin::None);
        put.object.policy.group = GroupId::named(group.as_bytes());
        fixture.commit(vec![put]);
    }
    assert_eq!(fixture.victims(2, 0), ["alone", "a", "b"].map(Key::from));
    fixture.touch("b", Touch::Lease(ALICE), 0).unwrap();
    assert!(matches!(fixture.choose(2, 0), Choice::Impossible { evictable: SIZE }));
    assert_eq!(fixture.catalog.watched(&["a", "alone", "b"].map(Key::from), 0), [true, false, true]);

    let leaver = Put { mode: Mode::Replace, ..fixture.new_put("a", &[0], Pin::None) };
    fixture.commit(vec![leaver]);
    assert_eq!(fixture.victims(2, 0), ["alone", "a"].map(Key::from));
}

#[test]
fn held_extents_are_not_evicted_and_are_freed_by_their_last_lease() {
    let mut fixture = Fixture::new(1);
    fixture.store(&["key"], &[0], Pin::None);
    let (found, [first, second]) =
        (fixture.found("key").unwrap(), [ALICE, BOB].map(|writer| Ticket { writer, number: 0 }));
    [first, first, second].into_iter().for_each(|ticket| fixture.leases.hold(ticket, &found, 1000));
    assert_eq!(fixture.victims(1, 0), []);

    fixture.apply(Command::Evict(vec![Victim { key: "key".into(), version: found.version, only_on: None }]));
    let orphans = fixture.freed.clone();
    fixture.leases.defer(&mut fixture.freed);
    assert_eq!((orphans.len(), fixture.freed.len()), (1, 0));
    assert_eq!(fixture.leases.release(&[(first, found.version); 2]), []);
    assert_eq!([999, 1000].map(|now| fixture.leases.expire(now, |_| false)), [vec![], orphans]);
}

#[test]
fn a_reservation_fixes_the_version_and_lasts_while_any_holder_does() {
    let mut fixture = Fixture::new(1);
    let [alice, bob] = [ALICE, BOB].map(|writer| Ticket { writer, number: 0 });
    let reserve = |fixture: &mut Fixture, holder, size, mode| {
        let command = Command::Reserve { holder, keys: vec![("key".into(), size)], mode };
        let Reply::Reserved(answers) = fixture.apply(command) else { panic!() };
        (answers[0].outcome, answers[0].version)
    };
    let (_, version) = reserve(&mut fixture, alice, SIZE, Mode::Defer);
    assert_eq!(reserve(&mut fixture, alice, SIZE, Mode::Defer), (Outcome::Done, version));
    assert_eq!(reserve(&mut fixture, bob, SIZE, Mode::Defer), (Outcome::Exists, version));
    assert_eq!(reserve(&mut fixture, bob, 1, Mode::Create).0, Outcome::Conflict);
    assert_eq!(reserve(&mut fixture, bob, SIZE, Mode::Create), (Outcome::Done, version));
    fixture.apply(Command::Release(vec![(alice, None)]));
    assert!(
        fixture.found("key").unwrap().is_staged() && fixture.touch("key", Touch::Peek, 0) == Ok(vec![false])
    );

    let puts =
        [Mode::Defer, Mode::Create].map(|mode| Put { mode, ..fixture.new_put("key", &[0], Pin::None) });
    assert_eq!(fixture.commit(puts.to_vec()), [Outcome::Exists, Outcome::Done]);
    assert_eq!((fixture.found("key").unwrap().version, fixture.catalog.holders().count()), (version, 0));
    assert_eq!(reserve(&mut fixture, alice, 1, Mode::Create), (Outcome::Exists, version));
}

#[test]
fn a_copy_raises_the_replica_count_and_a_move_never_drops_the_last_replica() {
    let mut fixture = Fixture::new(3);
    fixture.store(&["key"], &[0], Pin::None);
    let mut step = |purpose, to: Option<usize>| {
        let (source, extents) =
            (fixture.extents("key").unwrap()[0], to.iter().map(|node| fixture.extent(*node)).collect());
        fixture.apply(Command::AddReplicas(vec![Copied { key: "key".into(), source, extents, purpose }]));
        let found = fixture.found("key").unwrap();
        let nodes = found.extents().map(|extent| fixture.nodes.binary_search(&extent.node).unwrap());
        (nodes.collect::<Vec<_>>(), found.parts[0].policy.replicas)
    };
    assert_eq!(step(Purpose::Add, Some(1)), (vec![0, 1], 2));
    assert_eq!(step(Purpose::Move, Some(2)), (vec![1, 2], 2));
    assert_eq!([None; 2].map(|to| step(Purpose::Move, to)), [(vec![2], 1), (vec![2], 1)]);
}

/// A copy that has come through the bytes of a snapshot.
fn restore(catalog: &Catalog, seed: u64) -> Catalog {
    let (image, mut restorer) = (catalog.image(), shardwell_store::catalog::Restorer::new(seed));
    for record in image.records() {
        restorer.add(bincode::deserialize(&bincode::serialize(&record).unwrap()).unwrap()).unwrap();
    }
    let restored = restorer.finish().unwrap();
    assert!(restored.image().records().eq(image.records()));
    restored
}
