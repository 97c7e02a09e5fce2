use shardwell_store::{
    Medium, NodeInfo, Pin,
    catalog::{CACHING_STOPS_AT, Command, NEWEST_VERSION, Outcome, Removal, Reply},
    eviction::{Choice, Scope},
    repair::{Copied, Purpose},
};

use crate::{Fixture, SIZE};

/// A hard-pinned key with replicas on nodes 0 and 1, and cached ones on 2 and 3.
fn with_cached() -> Fixture {
    let mut fixture = Fixture::new(16);
    fixture.apply(Command::RaiseVersion(NEWEST_VERSION));
    fixture.store(&["key"], &[0, 1], Pin::Hard);
    assert_eq!([2, 3].map(|node| fixture.cache(node)), [Outcome::Done; 2]);
    fixture
}

impl Fixture {
    fn add_replica(&mut self, copy: Copied) -> Outcome {
        let Reply::Outcomes(outcomes) = self.apply(Command::AddReplicas(vec![copy])) else { panic!() };
        outcomes[0]
    }

    fn cache(&mut self, node: usize) -> Outcome {
        let (source, extents) = (self.extents("key").unwrap()[0], [self.extent(node)].into());
        self.add_replica(Copied { key: "key".into(), source, extents, purpose: Purpose::Cache })
    }

    fn eviction_from(&self, node: usize) -> Option<Command> {
        let (Choice::Evict(victims), _) = self.choose_in(Scope::Node(self.nodes[node]), SIZE, None, 0) else {
            return None;
        };
        Some(victims.command(NEWEST_VERSION))
    }
}

#[test]
fn a_cached_replica_costs_no_quota_and_is_evicted_alone_whatever_its_pin() {
    let mut fixture = with_cached();
    assert_eq!(fixture.catalog.account(&Default::default()).bytes, 2 * SIZE);
    assert_eq!([0, 1].map(|node| fixture.eviction_from(node)), [None, None]);
    fixture.apply(fixture.eviction_from(2).unwrap());
    assert_eq!(fixture.holders("key"), [0, 1, 3]);
    assert_eq!(fixture.found("key").unwrap().parts[0].policy.replicas, 2);
}

#[test]
fn a_cached_replica_that_has_come_to_be_needed_stays() {
    for drains in [false, true] {
        let mut fixture = with_cached();
        let (eviction, source) = (fixture.eviction_from(2).unwrap(), fixture.extents("key").unwrap()[2]);
        let node = fixture.nodes[0];
        fixture.apply(if drains { Command::Drain { node, cache: false } } else { Command::Expire(node) });
        assert_eq!(fixture.apply(eviction), Reply::Outcomes(vec![Outcome::Missing]));
        assert_eq!(
            fixture.add_replica(Copied::dropping("key".into(), source, Purpose::Cache)),
            Outcome::Missing
        );
        assert!(fixture.eviction_from(2).is_none() && fixture.eviction_from(3).is_some());
        assert_eq!(fixture.catalog.lacking_replicas(None).count(), 0);
    }
}

#[test]
fn a_cached_replica_is_not_saved_to_a_disk() {
    let mut fixture = with_cached();
    fixture.join_as(NodeInfo {
        medium: Medium::Disk,
        ..fixture.catalog.info(fixture.nodes[2]).unwrap().clone()
    });
    let (choice, saves) = fixture.choose_in(Scope::Node(fixture.nodes[2]), SIZE, Some(fixture.nodes[16]), 0);
    assert!(matches!(choice, Choice::Evict(_)) && saves.is_empty());
}

#[test]
fn caching_leaves_room_for_repairs_and_does_not_stand_in_for_one() {
    let mut fixture = with_cached();
    (4..16).for_each(|node| _ = fixture.cache(node));
    assert_eq!(fixture.holders("key").len(), CACHING_STOPS_AT);
    (1..CACHING_STOPS_AT).for_each(|node| fixture.expire(node));
    assert_eq!(fixture.cache(15), Outcome::Exists);
}

#[test]
fn a_key_goes_with_the_last_replica_that_its_writer_asked_for() {
    let mut fixture = with_cached();
    for (node, left) in [(3, &[0, 1][..]), (0, &[1]), (1, &[])] {
        let (request, only_on) = (fixture.request(), Some(fixture.nodes[node]));
        fixture.apply(Command::Remove {
            request,
            removals: vec![Removal { key: "key".into(), spare: false, only_on }],
        });
        assert_eq!(fixture.holders("key"), left);
    }
}
