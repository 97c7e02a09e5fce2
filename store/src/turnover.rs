//! How fast each node's memory is being rewritten. It is the leader's, and is not replicated.
//!
//! In a full cluster every write evicts. Writers keep to their own host, so that a prompt's KV lies where a router will send
//! its next turn, unless that host would then hold its objects for much less time than the others do.

use std::collections::BTreeMap;

use crate::{Medium, NodeId, catalog::Catalog};

/// How many times its share of the recent writes a node may take.
const SLACK: f64 = 1.25;
/// And this much of its capacity on top, so that a few writes decide nothing.
const MARGIN: f64 = 0.125;

#[derive(Debug, Default)]
struct Intake {
    /// What the node last said that it had allocated in all.
    total: u64,
    /// What it has allocated since the last tick.
    new: u64,
    /// Bytes count half once the cluster has taken its capacity in new ones.
    recent: f64,
    is_overused: bool,
}

#[derive(Debug, Default)]
pub struct Turnover(BTreeMap<NodeId, Intake>);

impl Turnover {
    pub fn hear(&mut self, node: NodeId, allocated: u64) {
        let intake = self.0.entry(node).or_insert(Intake { total: allocated, ..Intake::default() });
        intake.new = intake.new.saturating_add(allocated.saturating_sub(intake.total));
        intake.total = allocated;
    }

    pub fn tick(&mut self, catalog: &Catalog) {
        let capacity_of = |node| {
            catalog.info(node).filter(|info| info.medium == Medium::Dram).map(|info| info.capacity as f64)
        };
        self.0.retain(|node, _| capacity_of(*node).is_some());
        let capacity: f64 = self.0.keys().filter_map(|node| capacity_of(*node)).sum();
        let kept =
            0.5f64.powf(self.0.values().map(|intake| intake.new as f64).sum::<f64>() / capacity.max(1.0));
        for intake in self.0.values_mut() {
            intake.recent = intake.recent * kept + std::mem::take(&mut intake.new) as f64;
        }
        let mean = self.0.values().map(|intake| intake.recent).sum::<f64>() / capacity.max(1.0);
        for (node, intake) in &mut self.0 {
            intake.is_overused =
                capacity_of(*node).is_some_and(|own| intake.recent / own > SLACK * mean + MARGIN);
        }
    }

    /// Whether the node, though full, should take the writes of its own host.
    pub fn keeps_own_writes(&self, node: NodeId) -> bool {
        self.0.get(&node).is_some_and(|intake| !intake.is_overused)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        NodeInfo,
        catalog::{Command, Reply},
        placement::{Candidate, PlacementRequest, choose},
    };

    /// For four full hosts whose writers are this busy: the share of all writes that each takes, and that stay on their host.
    fn shares(busy: [u32; 4]) -> ([f64; 4], f64) {
        let (name, address, host, domain) = Default::default();
        let info = NodeInfo {
            name,
            address,
            host,
            domain,
            socket: None,
            nics: 0,
            capacity: 1000,
            medium: Medium::Dram,
            process: 0,
        };
        let (mut catalog, mut turnover, mut rng) =
            (Catalog::new(0), Turnover::default(), fastrand::Rng::with_seed(0));
        let nodes = [0, 1, 2, 3].map(|nonce| {
            match catalog.apply(Command::Join { nonce, info: info.clone() }, &mut Vec::new()) {
                Reply::Node(node) => node,
                _ => panic!(),
            }
        });
        let (request, mut taken, mut local) =
            (PlacementRequest { size: 1, preferred: &[], holders: &[], refused: &[], gpu: false }, [0; 4], 0);
        for _ in 0..2000 {
            nodes.iter().zip(taken).for_each(|(node, taken)| turnover.hear(*node, taken));
            turnover.tick(&catalog);
            for writer in (0..4).flat_map(|writer| std::iter::repeat_n(writer, busy[writer] as usize)) {
                let candidates = [0, 1, 2, 3].map(|number| Candidate {
                    near: number == writer,
                    keeps_own_writes: turnover.keeps_own_writes(nodes[number]),
                    ..Candidate::new(&info, 10, false)
                });
                let chosen = choose(&candidates, &request, rng.u64(..)).unwrap();
                taken[chosen] += 1;
                local += u32::from(chosen == writer);
            }
        }
        let all = taken.iter().sum::<u64>() as f64;
        (taken.map(|taken| taken as f64 / all), f64::from(local) / all)
    }

    #[test]
    fn writes_stay_on_their_host_unless_it_takes_far_more_than_the_others() {
        assert_eq!(shares([11, 10, 10, 9]).1, 1.0);
        let ([lone, others @ ..], _) = shares([40, 0, 0, 0]);
        assert!(
            (0.3..0.36).contains(&lone) && others.iter().all(|share| *share > 0.2),
            "{lone} and {others:?}"
        );
    }
}
