use shardwell_store::{
    AllocationId, Extent, Key, Medium, NodeInfo, Pin, Touch,
    catalog::{Command, NEWEST_VERSION, Outcome, Removal, Reply},
    eviction::{Choice, Scope},
    repair::{Copied, Job, Purpose, Repairs},
};

use crate::{Fixture, SIZE, node_info};

/// Nodes 0 to 2 have memory, and node 3 is the disk behind node 0.
fn with_disk() -> Fixture {
    let mut fixture = Fixture::new(3);
    fixture.join_as(NodeInfo {
        medium: Medium::Disk,
        ..fixture.catalog.info(fixture.nodes[0]).unwrap().clone()
    });
    fixture
}

impl Fixture {
    fn copy_to_disk(&mut self, job: Job, id: Option<AllocationId>) -> Reply {
        let fresh = self.extent(3);
        let extents = [Extent { id: id.unwrap_or(fresh.id), ..fresh }].into();
        let copy = Copied { key: job.key, source: job.source.extents[0], extents, purpose: job.purpose };
        self.apply(Command::AddReplicas(vec![copy]))
    }

    fn job(&self, key: &str) -> Job {
        let object = &self.found(key).unwrap().parts[0];
        Job::change_tier(key.into(), object, &object.extents[..1])
    }

    fn demote(&mut self, objects: u64) {
        let choose =
            |this: &Self| this.choose_in(Scope::Node(this.nodes[0]), objects * SIZE, Some(this.nodes[3]), 0);
        let (Choice::Later, jobs) = choose(self) else { panic!("a victim was dropped without a copy") };
        jobs.into_iter().for_each(|job| drop(self.copy_to_disk(job, None)));
        let (Choice::Evict(mut victims), _) = choose(self) else { panic!() };
        self.apply(victims.command(NEWEST_VERSION));
        victims.release(&self.catalog);
    }

    pub fn holders(&self, key: &str) -> Vec<usize> {
        let extents = self.extents(key).unwrap_or_default();
        extents.iter().map(|extent| self.nodes.binary_search(&extent.node).unwrap()).collect()
    }

    fn resume(&mut self, floor: u32) -> Reply {
        let info = node_info(Medium::Disk, 99);
        self.apply(Command::Resume { disk: self.nodes[3], floor, info })
    }
}

#[test]
fn a_victim_leaves_memory_only_once_it_is_on_the_disk() {
    let mut fixture = with_disk();
    fixture.store(&["old"], &[0, 1], Pin::None);
    fixture.store(&["new"], &[0], Pin::None);
    fixture.store(&["pinned"], &[0], Pin::Hard);
    fixture.demote(1);
    assert_eq!(["old", "new", "pinned"].map(|key| fixture.holders(key)), [vec![1, 3], vec![0, 3], vec![0]]);
    assert_eq!(fixture.catalog.lacking_replicas(None).count(), 0);

    // A full disk gives up its own copies, and leaves those in memory alone.
    let (Choice::Evict(victims), _) = fixture.choose_in(Scope::Node(fixture.nodes[3]), 8192, None, 0) else {
        panic!()
    };
    fixture.apply(victims.command(NEWEST_VERSION));
    assert_eq!(["old", "new"].map(|key| fixture.holders(key)), [[1], [0]]);
    assert_eq!(fixture.catalog.lacking_replicas(None).count(), 0);
}

#[test]
fn copies_in_one_process_count_as_one_replica() {
    let (mut fixture, mut repairs) = (with_disk(), Repairs::default());
    fixture.store(&["key"], &[0, 1], Pin::None);
    fixture.copy_to_disk(fixture.job("key"), None);
    fixture.expire(1);
    repairs.plan(&fixture.catalog, |_| (0, false), 0);
    assert_eq!(repairs.take(fixture.nodes[2])[0].purpose, Purpose::Restore);
}

#[test]
fn a_disk_brings_back_what_was_neither_removed_nor_written_again() {
    let (mut fixture, mut repairs) = (with_disk(), Repairs::default());
    let keys = ["kept", "removed", "rewritten", "replicated"];
    fixture.store(&keys[..3], &[0], Pin::None);
    fixture.store(&keys[3..], &[0, 1], Pin::None);
    fixture.demote(4);
    fixture.apply(Command::Park(fixture.nodes[3]));
    fixture.expire(0);
    assert!(
        fixture.found("kept").unwrap().is_away() && fixture.touch("kept", Touch::Peek, 0) == Ok(vec![false])
    );
    repairs.plan(&fixture.catalog, |_| (0, false), 0);
    assert_eq!(repairs.take(fixture.nodes[2])[0].key, Key::from("replicated"));

    let (request, removals) =
        (fixture.request(), vec![Removal { key: "removed".into(), spare: false, only_on: None }]);
    fixture.apply(Command::Remove { request, removals });
    fixture.store(&["rewritten"], &[1], Pin::None);
    fixture.resume(0);
    assert_eq!(keys.map(|key| fixture.holders(key)), [vec![3], vec![], vec![1], vec![1, 3]]);
    assert_eq!(fixture.catalog.extents_on(fixture.nodes[3], 0, 4096).0.len(), 2);

    let ids = vec![fixture.extents("kept").unwrap()[0].id];
    fixture.apply(Command::Lose { node: fixture.nodes[3], ids });
    assert_eq!(fixture.found("kept"), None);
}

#[test]
fn resuming_fences_the_last_process() {
    let mut fixture = with_disk();
    fixture.store(&["key"], &[1], Pin::None);
    let [first, late] = [0, 0].map(|floor| fixture.resume(floor));
    assert_eq!([first, late], [Outcome::Done, Outcome::Conflict].map(Reply::Outcome));
    assert!(!fixture.catalog.is_member(fixture.nodes[0]));
    let commits = [1, 2]
        .map(|generation| fixture.copy_to_disk(fixture.job("key"), Some(AllocationId::new(0, generation))));
    assert_eq!(commits, [Outcome::StaleExtent, Outcome::Done].map(|outcome| Reply::Outcomes(vec![outcome])));
}
