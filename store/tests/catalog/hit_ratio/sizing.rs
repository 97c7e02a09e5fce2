//! The estimator's curves against replays at those capacities.

use shardwell_store::{
    Key, Medium, NodeInfo, Pin, Ticket, Touch,
    catalog::{Command, Removal},
    eviction::Eviction,
    sizing::{Curve, Estimator, FACTORS},
};

use super::{
    cache::{Cache, keys_in},
    workloads::{Requests, WORKLOADS, generate},
};
use crate::{ALICE, BOB, SIZE, node_info};

/// A cache with an estimator.
struct Watched {
    cache: Cache,
    estimator: Estimator,
}

impl Watched {
    fn new(cache: Cache) -> Self {
        let estimator = Estimator::start(&cache.fixture.catalog, cache.fixture.policy, u64::MAX, 0);
        Self { cache, estimator }
    }

    fn with_blocks(blocks: u64) -> Self {
        Self::new(Cache::new(Eviction::Adaptive, blocks))
    }

    /// A replay counts as seconds, so that nothing fades.
    fn catch_up(&mut self) {
        self.estimator.collect(&self.cache.fixture.catalog, self.cache.now / 100);
        while self.estimator.simulate() {}
    }

    fn serve(&mut self, keys: &[Key]) -> usize {
        let cached = self.cache.serve(keys);
        self.catch_up();
        cached
    }

    fn remove(&mut self, keys: &[Key]) {
        let removals =
            keys.iter().map(|key| Removal { key: key.clone(), spare: false, only_on: None }).collect();
        let request = self.cache.fixture.request();
        self.cache.apply(Command::Remove { request, removals });
    }

    /// Goes round `blocks` keys, ten at a time.
    fn circle(&mut self, blocks: u64, rounds: u64) {
        for first in (0..blocks * rounds).step_by(10) {
            self.serve(&keys_in("default", &Vec::from_iter((first..first + 10).map(|block| block % blocks))));
        }
    }

    fn curve(&mut self) -> Curve {
        self.catch_up();
        let [curve] = self.estimator.curves().try_into().unwrap();
        curve
    }
}

fn workload(name: &str, scale: f64, seed: u64) -> Requests {
    generate(WORKLOADS.iter().find(|(known, _)| *known == name).unwrap().1, scale, seed)
}

/// Interleaves the namespaces' requests, which are in order of name. `build` makes the cache for a factor.
/// Returns the largest error in points.
fn worst_error(name: &str, tenants: &[(&str, Requests)], build: impl Fn(f64) -> Cache) -> f64 {
    let mut requests = Vec::new();
    for (tenant, (namespace, own)) in tenants.iter().enumerate() {
        let timed =
            |(at, request): (usize, &Vec<u64>)| ((at << 20) / own.len(), tenant, keys_in(namespace, request));
        requests.extend(own.iter().enumerate().map(timed));
    }
    requests.sort_by_key(|(time, ..)| *time);
    let replay = |serve: &mut dyn FnMut(&[Key]) -> usize| {
        let mut counts = vec![(0, 0); tenants.len()];
        for (_, tenant, keys) in &requests {
            counts[*tenant] = (counts[*tenant].0 + serve(keys), counts[*tenant].1 + keys.len());
        }
        Vec::from_iter(counts.iter().map(|(hits, uses)| *hits as f64 / *uses as f64))
    };
    let mut watched = Watched::new(build(1.0));
    replay(&mut |keys| watched.serve(keys));
    let real = FACTORS.map(build).map(|mut cache| replay(&mut |keys| cache.serve(keys)));
    let curves = watched.estimator.curves();
    assert!(curves.iter().map(|curve| curve.namespace.to_string()).eq(tenants.iter().map(|(name, _)| *name)));
    let errors = curves.iter().enumerate().flat_map(|(tenant, curve)| {
        let errors: [f64; 4] = std::array::from_fn(|at| 100.0 * (curve.predicted[at] - real[at][tenant]));
        println!(
            "{name}, {}: {:.3}, then {:.3?}, off by {errors:+.1?}",
            curve.namespace, curve.today, curve.predicted
        );
        errors
    });
    errors.map(f64::abs).fold(0.0, f64::max)
}

fn of_blocks(blocks: u64, policy: Eviction) -> impl Fn(f64) -> Cache {
    move |factor| Cache::new(policy, (blocks as f64 * factor) as u64)
}

#[test]
fn predictions_hold_on_each_workload() {
    for (name, workload) in WORKLOADS {
        let tenants = [("default", generate(workload, 0.25, 30))];
        assert!(worst_error(name, &tenants, of_blocks(600, Eviction::Adaptive)) < 3.0, "{name}");
    }
}

#[test]
fn predictions_follow_the_policy_and_hold_for_a_sample() {
    let tenants = [("default", workload("popular-documents", 1.0, 32))];
    for policy in [Eviction::Adaptive, Eviction::Lru] {
        assert!(worst_error("sampled", &tenants, of_blocks(4000, policy)) < 3.0, "{policy:?}");
    }
}

#[test]
fn predictions_hold_for_namespaces_with_quotas_pins_and_many_sizes() {
    let tenants = [("default", "chat"), ("agents", "agents"), ("library", "popular-documents")];
    let tenants = tenants.map(|(namespace, name)| (namespace, workload(name, 0.3, 33)));
    let build = |factor: f64| {
        let mut cache = of_blocks(20_000, Eviction::Adaptive)(factor);
        cache.size_of = |_| 3000 * SIZE;
        cache.write(&keys_in("weights", &[0]), Pin::Hard);
        cache.size_of = |key| SIZE << (key.as_bytes().last().unwrap() % 5);
        cache.apply(Command::SetQuota("library".parse().unwrap(), Some(cache.capacity / 4)));
        cache
    };
    assert!(worst_error("shared", &tenants, build) < 3.0);
}

#[test]
fn an_engines_lookups_around_loads_and_saves_count_once() {
    let (requests, mut watched) = (workload("chat", 0.2, 34), Watched::with_blocks(100_000));
    let (mut hits, hold) = (0, Touch::Hold(Ticket { writer: BOB, number: 0 }, 1));
    // Many requests are under way together, and each has two ranks.
    for wave in requests.chunks(20) {
        let wave = Vec::from_iter(wave.iter().map(|request| keys_in("default", request)));
        let cached = Vec::from_iter(wave.iter().map(|keys| watched.cache.prefix(keys, Touch::Ask(ALICE))));
        for (keys, cached) in wave.iter().zip(cached) {
            hits += cached;
            for touch in [hold, hold, Touch::Read(BOB)] {
                watched.cache.prefix(&keys[..cached], touch);
            }
            watched.cache.prefix(keys, Touch::Renew(BOB));
            watched.cache.write(&keys[cached..], Pin::None);
            watched.cache.prefix(keys, Touch::Renew(BOB));
        }
        watched.catch_up();
    }
    let (curve, ratio) = (watched.curve(), hits as f64 / requests.concat().len() as f64);
    assert!([curve.today].iter().chain(&curve.predicted).all(|it| (it - ratio).abs() < 1e-9), "{curve:?}");
}

#[test]
fn gets_alone_are_uses() {
    let mut watched = Watched::with_blocks(1000);
    let keys = keys_in("default", &Vec::from_iter(0..100));
    for round in 0..4 {
        watched.cache.prefix(&keys, Touch::Peek);
        assert_eq!(watched.cache.prefix(&keys, Touch::Read(ALICE)), if round == 0 { 0 } else { 100 });
        watched.cache.write(&keys, Pin::None);
    }
    let curve = watched.curve();
    assert_eq!((curve.today, curve.predicted), (0.75, [0.75; 4]));
}

#[test]
fn a_removal_is_no_miss_and_no_capacity_brings_the_key_back() {
    let (mut watched, keys) = (Watched::with_blocks(5000), keys_in("default", &Vec::from_iter(0..1000)));
    watched.circle(1000, 2);
    watched.remove(&keys);
    assert!(watched.curve().predicted.iter().all(|ratio| (ratio - 0.5).abs() < 1e-3));

    // Larger caches hold the evicted keys, which go by their names, or when their namespace is emptied.
    for by_name in [true, false] {
        let mut watched = Watched::with_blocks(300);
        watched.cache.write(&keys_in("default", &Vec::from_iter(by_name.then_some(5000))), Pin::Hard);
        watched.circle(1000, 1);
        let stored = Vec::from_iter(watched.cache.fixture.catalog.list(&[], None).map(|(key, _)| key.into()));
        watched.remove(if by_name { &keys } else { &stored });
        watched.circle(1000, 1);
        assert_eq!(watched.curve().predicted, [0.0; 4]);
    }
}

#[test]
fn the_curve_follows_nodes_that_come_and_go() {
    let mut watched = Watched::new(Cache::new(Eviction::Lru, 400));
    watched.circle(1000, 10);
    let before = watched.curve().predicted;
    assert!(before[1] == 0.0 && (before[2] - 0.9).abs() < 0.01, "{before:?}");

    // The fixture writes only to its first node, so the real hits stay as they were.
    watched.cache.fixture.join_as(NodeInfo { capacity: 400 * SIZE, ..node_info(Medium::Dram, 1) });
    watched.circle(1000, 10);
    let after = watched.curve().predicted;
    assert!(after[1] > 0.8, "{after:?}");

    (0..2).for_each(|node| watched.cache.fixture.expire(node));
    watched.catch_up();
    assert!(watched.curve().predicted.iter().zip(after).all(|(now, after)| (now - after).abs() < 1e-9));
}

#[test]
fn a_new_leader_takes_old_keys_for_hits() {
    let mut watched = Watched::with_blocks(5000);
    watched.circle(1000, 1);
    watched.estimator = Estimator::start(&watched.cache.fixture.catalog, Eviction::Adaptive, u64::MAX, 0);
    assert_eq!(watched.estimator.curves(), []);
    watched.circle(1000, 1);
    assert_eq!(watched.curve().predicted, [1.0; 4]);
}

#[test]
fn memory_and_work_are_bounded() {
    let mut watched = Watched::with_blocks(1 << 20);
    for first in (0..100_000).step_by(1000) {
        watched.serve(&keys_in("default", &Vec::from_iter(first..first + 1000)));
        assert!(watched.estimator.sampled_keys() <= 1 << 14);
    }
    assert!(watched.estimator.sampled_keys() > 1 << 13);

    // Two million lookups in no time leave the simulation a small part of them.
    let keys = keys_in("default", &Vec::from_iter(0..4000));
    (0..500).for_each(|_| _ = watched.cache.prefix(&keys, Touch::Ask(ALICE)));
    watched.estimator.collect(&watched.cache.fixture.catalog, watched.cache.now / 100);
    assert!(std::iter::repeat_with(|| watched.estimator.simulate()).take_while(|more| *more).count() < 140);
}
