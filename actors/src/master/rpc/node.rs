use std::{collections::BTreeSet, sync::Arc};

use shardwell_store::{
    AllocationId, Extent, Namespace, NodeId, NodeInfo,
    catalog::{Catalog, Command, Outcome, Standing, Unsaved},
    eviction::{Need, Scope},
    frees::Frees,
    ledger::{Claim, Verdict},
    limits::MAX_REQUEST_KEYS,
    liveness::WriteState,
    repair::{Job, Worth},
};
use tarpc::context::Context;

use super::Backend;
use crate::{
    batch::Batch,
    master::proposer::SyncReason,
    protocol::{Answer, MasterError, NodeBeat, NodeControlRpc, Orders, Room},
};

#[derive(Clone)]
pub(super) struct NodeService(pub Arc<Backend>);

impl NodeService {
    async fn orders(&self, beat: NodeBeat, hold: bool) -> Answer<Orders> {
        let orders = self.0.leader.hear_node(beat, hold).await?;
        if !orders.frees.ids.is_empty() {
            self.0.leader.keep_waiting(beat.node, self.0.proposer.wait_for_sync(SyncReason::Frees)).await?;
        }
        Ok(orders)
    }

    async fn take_back(&self, node: NodeId, command: Command) -> Answer<Outcome> {
        // The node's timer is reset first, so that it does not expire.
        self.0.leader.hear_return(node).await?;
        let outcome = self.0.proposer.take_back(command).await?;
        // An audit is forced afterwards, since frees were not queued meanwhile.
        self.0.leader.hear_return(node).await.map_err(|_| MasterError::OutcomeUnknown)?;
        Ok(outcome)
    }

    fn standings(&self, node: NodeId, claims: &[Claim]) -> Vec<Option<Standing>> {
        let catalog = self.0.replica.catalog();
        claims.iter().map(|claim| catalog.standing(node, claim.id)).collect()
    }
}

impl NodeControlRpc for NodeService {
    async fn join(self, _: Context, nonce: u32, info: NodeInfo) -> Answer<NodeId> {
        info.check().map_err(MasterError::Invalid)?;
        self.0.proposer.join(nonce, info).await
    }

    async fn heartbeat(self, _: Context, beat: NodeBeat) -> Answer<Option<Orders>> {
        // The node may discard its data on this answer, so it must not come from a stale catalog.
        if !self.0.replica.catalog().is_member(beat.node)
            && !self.0.read(|catalog| Ok(catalog.is_member(beat.node))).await?
        {
            self.0.proposer.wait_for_sync(SyncReason::Expiry).await?;
            return Ok(None);
        }
        let orders = self.orders(beat, true).await?;
        // A deposed leader that kept answering would keep the node from the real one, which would expire it.
        self.0.leader.keep_waiting(beat.node, self.0.replica.check_lease()).await?;
        Ok(Some(orders))
    }

    async fn audit_extents(self, _: Context, node: NodeId, claims: Batch<Claim>) -> Answer<Vec<Verdict>> {
        let owners = claims.iter().map(|claim| claim.owner).collect();
        let writes = self.0.leader.write_states(owners).await?;

        // Only the log can decide between a commit that is still on its way and giving the extent up.
        let mut standings = self.standings(node, &claims);
        let orphaned = |position: &usize| {
            standings[*position] == Some(Standing::Fresh) && writes[*position] != WriteState::Running
        };
        let ids: Vec<_> = (0..claims.len()).filter(orphaned).map(|position| claims[position].id).collect();
        if !ids.is_empty() {
            self.0.proposer.commit(Command::Abandon { node, ids }).await?;
            standings = self.standings(node, &claims);
        }
        if standings.contains(&Some(Standing::Retired)) {
            self.0.proposer.wait_for_sync(SyncReason::Verdicts).await?;
        }
        let leases = self.0.leases.lock();
        let verdict = |(pair, claim): (_, &Claim)| match pair {
            (Some(Standing::Referenced), _) => Verdict::Committed,
            _ if leases.covers(node, claim.id) => Verdict::Committed,
            (Some(Standing::Retired), WriteState::Finished) => Verdict::Garbage,
            (Some(Standing::Retired), WriteState::Silent) => Verdict::Abandoned,
            _ => Verdict::Pending,
        };
        Ok(standings.into_iter().zip(writes).zip(claims.iter()).map(verdict).collect())
    }

    async fn make_room(self, _: Context, beat: NodeBeat, need: Need) -> Answer<(Room<Frees>, Vec<Job>)> {
        self.0.replica.check_lease().await?;
        // Space that is already on its way back spares an eviction.
        let waiting = self.orders(beat, false).await?.frees;
        if waiting.cursor != beat.freed {
            return Ok((Room::Made(waiting), Vec::new()));
        }
        let (room, saves) = self.0.evictor.make_room(Scope::Node(beat.node), need).await?;
        let room = match room {
            Room::Made(()) => Room::Made(self.orders(beat, false).await?.frees),
            Room::Later => Room::Later,
            Room::Impossible { evictable } => Room::Impossible { evictable },
        };
        Ok((room, saves))
    }

    async fn take_repairs(self, _: Context, node: NodeId) -> Answer<Vec<Job>> {
        self.0.leader.take_repairs(node).await
    }

    async fn drain(self, _: Context, node: NodeId, cache: bool) -> Answer<()> {
        self.0.proposer.commit(Command::Drain { node, cache: cache || !self.0.evicts }).await
    }

    async fn unsaved(self, _: Context, node: NodeId, from: u32, wanted: Option<Worth>) -> Answer<Unsaved> {
        self.0.read(|catalog| Ok(catalog.unsaved(node, from, wanted, self.0.evicts))).await
    }

    async fn leave(self, _: Context, node: NodeId) -> Answer<()> {
        self.0.proposer.commit(Command::Expire(node)).await
    }

    async fn floor(self, _: Context, disk: NodeId) -> Answer<Option<u32>> {
        let floor = self.0.read(|catalog| Ok(catalog.floor(disk))).await?;
        self.0.proposer.wait_for_sync(SyncReason::Floor).await.map(|()| floor)
    }

    async fn resume(self, _: Context, disk: NodeId, floor: u32, info: NodeInfo) -> Answer<Outcome> {
        info.check().map_err(MasterError::Invalid)?;
        self.take_back(disk, Command::Resume { disk, floor, info }).await
    }

    async fn rejoin(self, _: Context, node: NodeId, epoch: u64, info: NodeInfo) -> Answer<Outcome> {
        info.check().map_err(MasterError::Invalid)?;
        self.take_back(node, Command::Rejoin { node, epoch, info }).await
    }

    async fn extents(self, _: Context, disk: NodeId, from: u32) -> Answer<(Vec<Extent>, Option<u32>)> {
        self.0.read(|catalog| Ok(catalog.extents_on(disk, from, 4 * MAX_REQUEST_KEYS as u32))).await
    }

    async fn report_damage(self, _: Context, node: NodeId, ids: Batch<AllocationId>) -> Answer<()> {
        self.0.proposer.commit(Command::Lose { node, ids: ids.into_vec() }).await
    }

    async fn mark_disk_offline(self, _: Context, disk: NodeId) -> Answer<()> {
        self.0.proposer.commit(Command::Park(disk)).await
    }

    async fn readable(
        self,
        _: Context,
        namespaces: Batch<Namespace>,
        ranges: Batch<Extent>,
    ) -> Answer<Vec<bool>> {
        let namespaces = BTreeSet::from_iter(namespaces.into_vec());
        let judge = |catalog: &Catalog| {
            let leases = self.0.leases.lock();
            let namespace_of = |range| leases.namespace_of(catalog, range);
            Vec::from_iter(
                ranges.iter().map(|range| namespace_of(range).is_some_and(|name| namespaces.contains(name))),
            )
        };
        // An extent never changes its namespace, so only a refusal can come from a stale catalog.
        let verdicts = judge(&self.0.replica.catalog());
        if verdicts.contains(&false) { self.0.read(|catalog| Ok(judge(catalog))).await } else { Ok(verdicts) }
    }
}
