//! The copies of one batch, sorted by node, and what became of each replica.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use shardwell_store::{AllocationId, Extent};
use shardwell_transport::{Placed, Plan};

use crate::{
    Error,
    cluster::{Patience, Peer, Peers},
};

/// Why one replica's bytes were not moved. Later variants take precedence.
#[derive(Debug, Clone)]
pub(crate) enum Fault {
    /// An extent was no longer what the catalog or the allocation said.
    Stale,
    /// The node failed; another may do.
    Node(String),
    /// No other node would do better.
    Fatal(Error),
}

pub(super) struct Transfers<'p, 'a, A> {
    /// By the peer's serial.
    pub by_peer: BTreeMap<u64, (&'p Peer, Vec<Transfer<'p, 'a, A>>)>,
    pub faults: Faults,
}

pub(super) struct Transfer<'p, 'a, A> {
    pub replica: usize,
    pub patience: Patience,
    pub id: AllocationId,
    /// Its object offsets are offsets in the node's segment.
    pub plan: Placed<'p, 'a, A>,
}

impl<'p, 'a, A> Transfers<'p, 'a, A> {
    pub fn new() -> Self {
        Self { by_peer: BTreeMap::new(), faults: Faults(Mutex::default()) }
    }

    /// Adds the copies between a plan's memory and one replica, over the routes of `peers`. Results come back in the order
    /// of adding.
    pub fn add(&mut self, plan: &'p Plan<'a, A>, replica: &[Extent], peers: &'p Peers, patience: Patience) {
        let (faults, mut fault, mut start) = (self.faults.0.get_mut(), None, 0);
        for extent in replica {
            let plan = plan.placed(start..start + extent.len, extent.offset);
            start += extent.len;
            match peers.get(&extent.node) {
                _ if plan.is_empty() => {}
                Some(peer) => {
                    let (_, transfers) =
                        self.by_peer.entry(peer.serial).or_insert_with(|| (peer, Vec::new()));
                    transfers.push(Transfer { replica: faults.len(), patience, id: extent.id, plan });
                }
                None => fault = Some(Fault::Stale),
            }
        }
        faults.push(fault);
    }
}

/// A node's transfers wait together, for as long as the one that has another node to go to.
pub(super) fn patience_of<A>(transfers: &[Transfer<'_, '_, A>]) -> Patience {
    transfers.iter().map(|transfer| transfer.patience).min().unwrap_or(Patience::Full)
}

/// Each replica's worst fault so far.
pub(super) struct Faults(Mutex<Vec<Option<Fault>>>);

impl Faults {
    pub fn record(&self, replica: usize, fault: &Fault) {
        let rank = |fault: &Fault| match fault {
            Fault::Stale => 0,
            Fault::Node(_) => 1,
            Fault::Fatal(_) => 2,
        };
        let known = &mut self.0.lock()[replica];
        if known.as_ref().is_none_or(|known| rank(known) < rank(fault)) {
            *known = Some(fault.clone());
        }
    }

    pub fn into_vec(self) -> Vec<Option<Fault>> {
        self.0.into_inner()
    }
}
