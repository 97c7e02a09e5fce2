use super::*;
use crate::rdma::{NicInfo, pairing::candidates};

const SECOND: Duration = Duration::from_secs(1);

fn nic(name: usize, subnet: usize) -> NicInfo {
    let gid = std::net::Ipv4Addr::new(10, 0, subnet as u8, 1).to_ipv6_mapped().octets();
    NicInfo {
        device: format!("mlx5_{name}"),
        port: 1,
        gid,
        is_ethernet: true,
        needs_grh: true,
        is_far: false,
    }
}

/// The rails to a node that does not describe its NICs.
fn unknown(ours: usize, theirs: usize, is_bound: bool) -> Health {
    Health::new(candidates(&Vec::from_iter((0..ours).map(|n| nic(n, n))), &vec![None; theirs]), is_bound)
}

/// Probes all that is due, and returns how many that were.
fn probe(health: &mut Health, now: Instant, works: impl Fn(usize, usize) -> bool) -> usize {
    let mut count = 0;
    while let Some(rail) = health.due(now, now) {
        health.begin_probe(rail, now);
        health.end_probe(rail, works(rail.ours, rail.theirs.into()), now);
        count += 1;
    }
    count
}

fn used(health: &mut Health) -> Vec<(usize, u8)> {
    let chosen = (0..64).filter_map(|_| health.choose(|_| Distance::default()));
    Vec::from_iter(std::collections::BTreeSet::from_iter(chosen.map(|rail| (rail.ours, rail.theirs))))
}

#[test]
fn every_wiring_is_found_and_only_working_rails_are_used() {
    for seed in 0..500 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let [ours, theirs] = [(); 2].map(|()| Vec::from_iter((0..rng.usize(1..=8)).map(|_| rng.u8(..6))));
        let mut health = unknown(ours.len(), theirs.len(), false);
        assert!(used(&mut health).is_empty() && !health.is_settled());
        probe(&mut health, Instant::now(), |our, their| ours[our] == theirs[their]);
        let rails = used(&mut health);
        assert!(
            health.is_settled() && rails.iter().all(|(our, their)| ours[*our] == theirs[usize::from(*their)])
        );
        for (our, network) in ours.iter().enumerate() {
            assert_eq!(rails.iter().any(|rail| rail.0 == our), theirs.contains(network), "seed {seed}");
        }
        for (their, network) in theirs.iter().enumerate() {
            assert_eq!(
                rails.iter().any(|rail| usize::from(rail.1) == their),
                ours.contains(network),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn a_network_that_joins_all_takes_one_probe_for_each_nic() {
    let mut health = unknown(2, 4, false);
    assert_eq!(probe(&mut health, Instant::now(), |_, _| true), 4);
    assert_eq!(used(&mut health), [(0, 0), (0, 2), (1, 1), (1, 3)]);
}

#[test]
fn subnets_and_then_names_decide_what_is_probed_first() {
    let ours = Vec::from_iter((0..4).map(|n| nic(n, n)));
    let first = |theirs: [NicInfo; 2]| {
        Vec::from_iter(candidates(&ours, &theirs.map(Some))[..2].iter().map(|rail| (rail.ours, rail.theirs)))
    };
    assert_eq!(first([nic(0, 2), nic(1, 3)]), [(2, 0), (3, 1)]);
    assert_eq!(first([nic(1, 9), nic(2, 9)]), [(1, 0), (2, 1)]);
    assert!(candidates(&ours, &[Some(NicInfo { is_ethernet: false, ..nic(0, 0) })]).is_empty());
}

#[test]
fn a_silent_probe_does_not_hold_up_the_others() {
    let (mut health, now) = (unknown(2, 2, false), Instant::now());
    for _ in 0..2 {
        health.begin_probe(health.due(now, now).unwrap(), now);
    }
    assert_eq!(health.due(now, now), None);
    assert!(health.due(now, now + HEDGE_AFTER).is_some_and(|rail| rail.ours != usize::from(rail.theirs)));
}

#[test]
fn the_pause_between_probes_doubles_up_to_a_limit() {
    let probed_at = |is_bound, seconds: u32| {
        let (mut health, start) = (unknown(1, 1, is_bound), Instant::now());
        Vec::from_iter(
            (0..seconds).filter(|second| probe(&mut health, start + SECOND * *second, |_, _| false) > 0),
        )
    };
    assert_eq!(probed_at(false, 1200), [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 811, 1111]);
    assert_eq!(probed_at(true, 8), [0, 1, 3, 5, 7]);
}

#[test]
fn rails_that_pass_probes_and_fail_under_load_stall_ever_more_rarely() {
    for nics in [1, 8] {
        let (mut health, start, mut stalls) = (unknown(nics, nics, false), Instant::now(), 0);
        for now in (0..600).map(|second| start + SECOND * second) {
            probe(&mut health, now, |_, _| true);
            if let Some(rail) = health.choose(|_| Distance::default()) {
                stalls += u32::from(health.fail(rail, true, now));
                health.doubt();
            }
        }
        assert!((4..=6).contains(&stalls), "{stalls} stalls with {nics} NICs");
    }
}

#[test]
fn a_rail_that_failed_in_use_is_only_retried_at_once_if_there_is_no_other_way() {
    for (nics, is_bound, is_retried) in [(1, true, true), (1, false, false), (2, true, false)] {
        let (mut health, now) = (unknown(nics, nics, is_bound), Instant::now());
        probe(&mut health, now, |our, their| our == their);
        let rail = health.in_use()[0];
        assert_eq!([health.fail(rail, true, now), health.fail(rail, true, now)], [true, false]);
        health.doubt();
        probe(&mut health, now, |our, their| our == their);
        assert_eq!(
            (health.in_use().contains(&rail), health.in_use().len()),
            (is_retried, usize::from(is_bound))
        );
    }
}
