use shardwell_store::{
    Medium, NodeId, NodeInfo, Pin, Touch,
    catalog::{Command, Mode, Outcome, Put, Removal, Reply, Standing},
    liveness::{Liveness, Patience},
    repair::{Copied, Repairs},
};

use crate::{Fixture, node_info, restore};

const PATIENCE: Patience =
    Patience { suspect: 1500, node: 8000, rejoin: 60_000, disk: 600_000, client: u64::MAX / 2 };

fn info(number: u64) -> NodeInfo {
    NodeInfo { address: format!("host{number}:1"), ..node_info(Medium::Dram, number) }
}

fn cluster(nodes: u64) -> Fixture {
    let mut fixture = Fixture::new(0);
    fixture.apply(Command::RaiseVersion(2));
    (0..nodes).for_each(|number| fixture.join_as(info(number)));
    fixture
}

impl Fixture {
    fn rejoin(&mut self, node: usize, epoch: u64, process: u64) -> Outcome {
        let (node, info) = (self.nodes[node], NodeInfo { process, ..info(node as u64) });
        let Reply::Outcome(outcome) = self.apply(Command::Rejoin { node, epoch, info }) else { panic!() };
        outcome
    }

    /// What a leader does in 200 s, in which only some nodes speak and some ports are closed. Each is `second verb node`.
    fn verdicts(
        &mut self,
        patience: Patience,
        speaks: impl Fn(usize, u64) -> bool,
        closed: &[usize],
    ) -> Vec<String> {
        let (mut liveness, mut verdicts, nodes) =
            (Liveness::new(patience, 0), Vec::new(), self.nodes.clone());
        let number = |node: NodeId| nodes.binary_search(&node).unwrap();
        for now in (0..200_000).step_by(100) {
            nodes
                .iter()
                .filter(|node| speaks(number(**node), now))
                .for_each(|node| liveness.heard_node(*node, 0, now));
            for (node, _) in liveness.due_probes(&self.catalog, now) {
                liveness.probed(node, closed.contains(&number(node)));
            }
            for command in liveness.tick(&self.catalog, now) {
                verdicts.push(match command {
                    Command::Park(node) => format!("{} park {}", now / 1000, number(node)),
                    Command::Expire(node) => format!("{} expire {}", now / 1000, number(node)),
                    _ => panic!(),
                });
                self.apply(command);
            }
        }
        verdicts
    }
}

#[test]
fn a_silent_node_is_waited_for_unless_it_is_known_to_be_dead() {
    let all_but_first = |node, _| node > 0;
    assert_eq!(cluster(3).verdicts(PATIENCE, all_but_first, &[]), ["8 park 0", "68 expire 0"]);
    assert_eq!(cluster(3).verdicts(PATIENCE, all_but_first, &[0]), ["8 expire 0"]);
    assert_eq!(cluster(3).verdicts(Patience { rejoin: 0, ..PATIENCE }, all_but_first, &[]), ["8 expire 0"]);

    let mut persistent = cluster(3);
    persistent.rejoin(0, 1, 0);
    assert_eq!(persistent.verdicts(PATIENCE, all_but_first, &[0]), ["8 park 0", "68 expire 0"]);

    let mut replaced = cluster(3);
    replaced.join_as(NodeInfo { process: 9, ..info(0) });
    assert_eq!(replaced.verdicts(PATIENCE, all_but_first, &[]), ["8 expire 0"]);

    let mut at_version_1 = Fixture::new(0);
    (0..3).for_each(|number| at_version_1.join_as(info(number)));
    assert_eq!(at_version_1.verdicts(PATIENCE, all_but_first, &[]), ["8 expire 0"]);
}

#[test]
fn no_time_runs_while_most_nodes_are_silent() {
    let blip = |node, now| node == 0 || now > 50_000 + node as u64 * 500;
    assert_eq!(cluster(5).verdicts(PATIENCE, blip, &[]), [""; 0]);
    // With the third node, at 51 s, most are heard again.
    assert_eq!(
        cluster(5).verdicts(PATIENCE, |node, now| node < 4 && blip(node, now), &[]),
        ["59 park 4", "68 expire 4"]
    );
    assert_eq!(cluster(5).verdicts(PATIENCE, |node, now| node < 4 && blip(node, now), &[4]), ["8 expire 4"]);
    // In the end it is believed.
    assert_eq!(cluster(3).verdicts(PATIENCE, |node, _| node == 0, &[])[..2], ["69 park 1", "69 park 2"]);
}

#[test]
fn a_node_brings_back_only_what_is_still_current() {
    let mut fixture = cluster(3);
    fixture.store(&["kept", "removed", "replaced"], &[0], Pin::None);
    fixture.store(&["repaired"], &[0, 1], Pin::None);
    let old = ["kept", "removed", "replaced", "repaired"].map(|key| fixture.extents(key).unwrap()[0]);
    fixture.apply(Command::Park(fixture.nodes[0]));
    assert!(
        fixture.found("kept").unwrap().is_away() && fixture.touch("kept", Touch::Peek, 0) == Ok(vec![false])
    );

    let (request, removals) =
        (fixture.request(), vec![Removal { key: "removed".into(), spare: false, only_on: None }]);
    assert_eq!(fixture.apply(Command::Remove { request, removals }), Reply::Outcomes(vec![Outcome::Done]));
    let put = Put { mode: Mode::Create, ..fixture.new_put("replaced", &[1], Pin::None) };
    assert_eq!(fixture.commit(vec![put]), [Outcome::Done]);
    let mut repairs = Repairs::default();
    repairs.plan(&fixture.catalog, |_| (0, false), 0);
    let [job] = &repairs.take(fixture.nodes[2])[..] else { panic!() };
    let extents = [fixture.extent(2)].into();
    let copy = Copied { key: job.key.clone(), source: job.source.extents[0], extents, purpose: job.purpose };
    fixture.apply(Command::AddReplicas(vec![copy]));

    assert_eq!(fixture.rejoin(0, 0, 0), Outcome::Done);
    let standings = old.map(|extent| fixture.catalog.standing(extent.node, extent.id).unwrap());
    assert_eq!(standings, [Standing::Referenced, Standing::Retired, Standing::Retired, Standing::Retired]);
    assert_eq!((fixture.extents("kept"), fixture.extents("removed")), (Some(vec![old[0]]), None));
}

#[test]
fn only_a_later_process_takes_over_the_memory() {
    let mut fixture = cluster(1);
    fixture.join_as(NodeInfo { medium: Medium::Gpu, ..info(0) });
    fixture.join_as(NodeInfo { medium: Medium::Disk, ..info(0) });
    assert_eq!(
        [(1, 0), (1, 7), (3, 8), (3, 8), (2, 7)].map(|(epoch, process)| fixture.rejoin(0, epoch, process)),
        {
            use Outcome::*;
            [Done, Conflict, Done, Done, Conflict]
        }
    );
    fixture.catalog = restore(&fixture.catalog, 1);
    assert_eq!(fixture.rejoin(0, 2, 7), Outcome::Conflict);

    let info = NodeInfo { medium: Medium::Disk, process: 8, ..info(0) };
    fixture.apply(Command::Resume { disk: fixture.nodes[2], floor: 0, info });
    assert_eq!(
        Vec::from_iter(fixture.nodes.iter().map(|node| fixture.catalog.is_member(*node))),
        [true, false, true]
    );
    fixture.expire(0);
    assert_eq!(fixture.rejoin(0, 9, 9), Outcome::Missing);
}
