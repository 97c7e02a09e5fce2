//! The adaptive policy against LRU, through the catalog.

use fastrand::Rng;
use shardwell_store::{
    Key, Pin, Touch,
    catalog::{Command, Freed, NEWEST_VERSION},
    eviction::{Choice, Eviction, Scope},
};

use crate::{ALICE, Fixture};

const CAPACITY: u64 = 500;
const ACCESSES: u64 = 60_000;

/// Each request is a chain, of which only the cached prefix counts.
fn hit_ratio(policy: Eviction, requests: &[Vec<u64>]) -> f64 {
    let (mut fixture, mut hits) = (Fixture::new(1), 0);
    fixture.policy = policy;
    for request in requests {
        let keys: Vec<Key> = request.iter().map(|block| block.to_le_bytes().into()).collect();
        let found = fixture.catalog.exists(&keys, Touch::Read(ALICE), 0, 0).unwrap();
        let cached = found.iter().take_while(|found| **found).count();
        hits += cached;
        let lack = (fixture.catalog.key_count() + (keys.len() - cached) as u64).saturating_sub(CAPACITY);
        if lack > 0 {
            let (Choice::Evict(victims), _) = fixture.choose_in(Scope::Keys, lack + CAPACITY / 50, None, 0)
            else {
                panic!("nothing is pinned")
            };
            fixture.catalog.apply(victims.command(NEWEST_VERSION), &mut Freed::new());
        }
        let puts =
            keys[cached..].iter().map(|key| fixture.new_put(key.as_bytes(), &[0], Pin::None)).collect();
        let request = fixture.request();
        fixture.catalog.apply(Command::Put { request, puts, max_keys: CAPACITY }, &mut Freed::new());
    }
    hits as f64 / requests.iter().map(Vec::len).sum::<usize>() as f64
}

fn zipf(exponent: f64, keys: u64, seed: u64) -> impl FnMut() -> u64 {
    let (mut rng, mut total) = (Rng::with_seed(seed), 0.0);
    let mut add = |rank: u64| {
        total += (rank as f64).powf(-exponent);
        total
    };
    let sums: Vec<f64> = (1..=keys).map(&mut add).collect();
    move || {
        let point = rng.f64() * total;
        sums.partition_point(|sum| *sum < point) as u64
    }
}

/// The adaptive policy's lead over LRU, in points.
fn lead(name: &str, requests: &[Vec<u64>]) -> f64 {
    let [adaptive, lru] = [Eviction::Adaptive, Eviction::Lru].map(|policy| hit_ratio(policy, requests));
    println!("{name}: {adaptive:.3} against {lru:.3}");
    100.0 * (adaptive - lru)
}

fn singly(key: impl FnMut(u64) -> u64) -> Vec<Vec<u64>> {
    (0..ACCESSES).map(key).map(|key| vec![key]).collect()
}

#[test]
fn it_beats_lru_on_zipf_scans_and_loops() {
    const FRESH: u64 = 1 << 32;
    let [mut mild, mut steep, mut scanned] = [0.8, 1.2, 1.0].map(|exponent| zipf(exponent, 20 * CAPACITY, 1));
    for (name, requests) in [
        ("zipf 0.8", singly(|_| mild())),
        ("zipf 1.2", singly(|_| steep())),
        ("scans", singly(|at| if at / (2 * CAPACITY) % 3 == 2 { FRESH + at } else { scanned() })),
        ("long loop", singly(|at| at % (CAPACITY * 13 / 10))),
    ] {
        assert!(lead(name, &requests) > 1.0, "{name}");
    }
}

#[test]
fn it_keeps_up_where_lru_is_best() {
    let (mut rng, mut stack) = (Rng::with_seed(2), Vec::from_iter(0..20 * CAPACITY));
    let [mut shifting, mut depth] = [1.1, 0.9].map(|exponent| zipf(exponent, 20 * CAPACITY, 3));
    let recent = |_| {
        stack[..=depth() as usize].rotate_right(1);
        stack[0]
    };
    let (era, fits) = (|at: u64| (at / (10 * CAPACITY)) << 32, CAPACITY * 9 / 10);
    let phases = |at: u64| {
        if (at / (20 * CAPACITY)).is_multiple_of(2) { at % (2 * CAPACITY) } else { era(at) + rng.u64(..fits) }
    };
    for (name, requests) in [
        ("loops and working sets in turn", singly(phases)),
        ("recency", singly(recent)),
        ("shifting zipf", singly(|at| era(at) + shifting())),
        ("shifting working set", singly(|at| era(at) + rng.u64(..fits))),
        ("short loop", singly(|at| at % fits)),
        ("shifting loop", singly(|at| era(at) + at % fits)),
        ("one scan, read again soon", singly(|at| (at / 2).saturating_sub(at % 2 * CAPACITY / 3))),
    ] {
        assert!(lead(name, &requests) > -1.0, "{name}");
    }
}

#[test]
fn it_keeps_conversations_that_go_on() {
    // Most conversations have one turn. The others tend to come back, each time with a longer prefix.
    let (mut rng, mut due, mut requests) = (Rng::with_seed(4), std::collections::BTreeMap::new(), Vec::new());
    for now in 0..8000u64 {
        let (conversation, blocks, turns) = due.remove(&now).unwrap_or((now, rng.u64(2..12), 0));
        requests.push((0..blocks).map(|block| conversation << 16 | block).collect());
        if rng.f32() < if turns == 0 { 0.15 } else { 0.8 } {
            due.insert(now + rng.u64(20..200), (conversation, blocks + 1, turns + 1));
        }
    }
    assert!(lead("conversations", &requests) > 3.0);
}
