//! The adaptive policy against LRU, and against LRU with a bonus for reuse, through the catalog.

mod bonus;
mod cache;
mod sizing;
mod workloads;

use fastrand::Rng;
use shardwell_store::eviction::Eviction;

use self::{
    bonus::Bonus,
    cache::hit_ratio,
    workloads::{Requests, WORKLOADS, generate, zipf},
};

const CAPACITY: u64 = 500;
const ACCESSES: u64 = 60_000;

/// The adaptive policy's lead over LRU, in points.
fn lead(name: &str, requests: &Requests) -> f64 {
    let [adaptive, lru] =
        [Eviction::Adaptive, Eviction::Lru].map(|policy| hit_ratio(policy, requests, CAPACITY));
    println!("{name}: {adaptive:.3} against {lru:.3}");
    100.0 * (adaptive - lru)
}

fn singly(key: impl FnMut(u64) -> u64) -> Requests {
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

/// For each workload, the policy's lead in points over the bonus that is best for that workload, and its least lead at any
/// capacity over the bonus that is best at that capacity. Hit ratios are means over the seeds.
fn leads_over_bonus(
    scale: f64,
    capacities: &[u64],
    seeds: std::ops::Range<u64>,
) -> Vec<(&'static str, f64, f64)> {
    let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
    let leads = WORKLOADS.map(|(name, workload)| {
        let traces = Vec::from_iter(seeds.clone().map(|seed| generate(workload, scale, seed)));
        let curve = |replay: &dyn Fn(&Requests, u64) -> f64| {
            let at =
                |capacity| mean(&Vec::from_iter(traces.iter().map(|trace| 100.0 * replay(trace, capacity))));
            Vec::from_iter(capacities.iter().copied().map(at))
        };
        let ours = curve(&|trace, capacity| hit_ratio(Eviction::Adaptive, trace, capacity));
        let rules = Vec::from_iter(
            Bonus::all().map(|bonus| curve(&|trace, capacity| bonus.hit_ratio(trace, capacity))),
        );
        let best = rules.iter().max_by(|a, b| mean(a).total_cmp(&mean(b))).unwrap();
        let gaps = rules.iter().flat_map(|rule| ours.iter().zip(rule).map(|(ours, rule)| ours - rule));
        let (lead, least) = (mean(&ours) - mean(best), gaps.fold(f64::MAX, f64::min));
        let (ours, lru, best) = (mean(&ours), mean(&rules[0]), mean(best));
        println!(
            "{name}: {ours:.1}, LRU {lru:.1}, best bonus {best:.1}, lead {lead:+.2}, least lead {least:+.2}"
        );
        (name, lead, least)
    });
    leads.into()
}

#[test]
fn it_keeps_up_with_the_best_bonus_for_reuse() {
    for (name, lead, least) in leads_over_bonus(0.5, &[750, 2000, 5000], 20..22) {
        // On these, recency and reuse are nearly all that there is to know, and learning that has a price.
        let is_tie = ["passing-documents", "dwindling-sessions", "changing-topics"].contains(&name);
        assert!(lead > if is_tie { -0.3 } else { 0.25 } && least > -1.25, "{name}");
    }
}
