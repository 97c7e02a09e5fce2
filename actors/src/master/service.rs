//! Answers clients and nodes. Lookups and commits run on the request's own task, without a mailbox.

use std::{io, sync::Arc, time::Duration};

use shardwell_store::{
    AllocationId, Extent, Found, Key, Millis, Namespace, NodeId, NodeInfo, Object, SessionId, Ticket, Touch,
    catalog::{
        Account, Catalog, Command, EvictionInFlight, Mode, NodeState, Outcome, Put, Removal, Reply,
        RequestId, Reserved, Standing,
    },
    eviction::{Need, Scope},
    ledger::{Claim, Verdict},
    limits::{
        MAX_HELD_EXTENTS, MAX_KEY_BYTES, MAX_NAMESPACES, MAX_REQUEST_KEYS, MAX_TTL, REQUEST_BYTES_TARGET,
    },
    models,
    repair::{Copied, Job},
    roster::{Frees, WriteState},
};
use shardwell_transport::{
    codec,
    net::{BoxStream, rpc},
};
use tarpc::context::Context;

use super::{Core, evictor::MakeRoom, warden::Message};
use crate::protocol::{
    Answer, BEAT_HOLD, ClientBeat, ClusterMap, MasterRpc, NodeBeat, Orders, Page, Refusal, Room, ShardPage,
    Spared, Whereabouts,
};
use crate::{batch::Batch, monitor::Sample};

/// What one command may weigh, so that a few of them always fit in a frame between masters.
const MAX_COMMAND_BYTES: usize = 4 * REQUEST_BYTES_TARGET;

#[derive(Clone)]
struct Server(Arc<Core>);

pub(super) async fn serve(core: Arc<Core>, stream: BoxStream) -> io::Result<()> {
    rpc::serve(stream, move |request| request.execute(Server(core.clone()).serve())).await
}

/// Checks a request, given the size of each of its items.
fn check_request(sizes: impl Iterator<Item = usize>) -> Answer<()> {
    match sizes.sum() {
        ..=MAX_COMMAND_BYTES => Ok(()),
        bytes => {
            Err(Refusal::Invalid(format!("a request has {bytes} bytes; the limit is {MAX_COMMAND_BYTES}")))
        }
    }
}

fn check_keys(keys: &[Key]) -> Answer<()> {
    check_request(keys.iter().map(|key| key.as_bytes().len()))
}

fn only_outcome(reply: Reply) -> Answer<Outcome> {
    match reply {
        Reply::Outcomes(outcomes) => outcomes.first().copied().ok_or(Refusal::NotLeader),
        _ => Err(Refusal::NotLeader),
    }
}

impl Server {
    /// Reads linearizably.
    async fn read<T>(&self, query: impl Fn(&Catalog) -> Result<T, EvictionInFlight>) -> Answer<T> {
        loop {
            self.0.replica.barrier().await?;
            if let Ok(answer) = query(&self.0.replica.catalog()) {
                return Ok(answer);
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Commits a command that issues an identity, which must never be issued again after a power cut.
    async fn issue(&self, command: Command) -> Answer<Reply> {
        let reply = self.0.replica.propose(&command).await?;
        self.0.replica.durable().await?;
        Ok(reply)
    }

    async fn map(&self) -> Answer<ClusterMap> {
        let nodes = self.0.warden.ask(Message::Nodes).await.ok_or(Refusal::NotLeader)?;
        let (masters, catalog) = (self.0.replica.masters(), self.0.replica.catalog());
        let away = catalog.nodes().filter(|(.., state)| *state == NodeState::Away);
        Ok(ClusterMap {
            leader: self.0.address.clone(),
            masters,
            nodes,
            away: away.map(|(id, info, _)| (id, info.clone())).collect(),
            keys: catalog.key_count(),
            lease_ttl: self.0.lease_ttl,
        })
    }

    async fn hear_client(&self, beat: ClientBeat) -> Answer<()> {
        let (writer, report) = (beat.writer, beat.report.clone());
        self.0.warden.ask(|reply| Message::ClientBeat(beat, reply)).await.ok_or(Refusal::NotLeader)?;
        self.0.replica.check_lease().await?;
        self.0.activity.lock().hear(writer, &report, self.0.now());
        Ok(())
    }

    /// A node may reuse the memory as soon as it hears, so the removals must be on disk first.
    async fn orders(&self, beat: NodeBeat, hold: bool) -> Answer<Orders> {
        let orders = self
            .0
            .warden
            .ask(|reply| Message::NodeBeat { beat, hold, reply })
            .await
            .ok_or(Refusal::NotLeader)?;
        if !orders.frees.ids.is_empty() {
            self.0.replica.durable().await?;
        }
        Ok(orders)
    }

    fn standings(&self, node: NodeId, claims: &[Claim]) -> Vec<Option<Standing>> {
        let catalog = self.0.replica.catalog();
        claims.iter().map(|claim| catalog.standing(node, claim.id)).collect()
    }
}

impl MasterRpc for Server {
    async fn locate(self, _: Context) -> Whereabouts {
        let (term, leader) = self.0.replica.leader().unzip();
        let masters = self.0.master_addresses();
        Whereabouts {
            term: term.unwrap_or(0),
            leader,
            here: self.0.replica.leading_term().is_some(),
            masters,
        }
    }

    async fn cluster_map(self, _: Context) -> Answer<ClusterMap> {
        self.0.replica.barrier().await?;
        self.map().await
    }

    async fn open_session(self, _: Context, nonce: u32) -> Answer<SessionId> {
        let Reply::Session(session) = self.issue(Command::OpenSession { nonce }).await? else {
            return Err(Refusal::NotLeader);
        };
        Ok(session)
    }

    async fn client_beat(self, _: Context, beat: ClientBeat, wants_map: bool) -> Answer<Option<ClusterMap>> {
        self.hear_client(beat).await?;
        if wants_map { self.map().await.map(Some) } else { Ok(None) }
    }

    async fn close_session(self, _: Context, beat: ClientBeat) -> Answer<()> {
        let command = Command::CloseSessions(vec![beat.session]);
        self.hear_client(beat).await?;
        Ok(self.0.replica.propose(&command).await.map(drop)?)
    }

    async fn lookup(self, _: Context, keys: Batch<Key>, touch: Touch) -> Answer<Vec<Option<Found>>> {
        check_keys(&keys)?;
        let hold = match touch {
            Touch::Hold(..) if self.0.holds.lock().is_full() => {
                return Err(Refusal::Invalid(format!(
                    "leases hold {MAX_HELD_EXTENTS} extents, which is the limit"
                )));
            }
            Touch::Hold(ticket, ttl) => Some((ticket, ttl.min(MAX_TTL.as_millis() as Millis))),
            _ => None,
        };
        self.read(|catalog| {
            let (mut answers, mut bytes, now) = (Vec::with_capacity(keys.len()), 0, self.0.now());
            // Locked throughout, so that the evictor sees a key either held or not yet looked up.
            let mut hold = hold.map(|(ticket, ttl)| (self.0.holds.lock(), ticket, now + ttl));
            for found in catalog.lookup(&keys, touch, now, self.0.lease_ttl) {
                let found = found?;
                if let (Some((holds, ticket, until)), Some(found)) = (&mut hold, &found) {
                    holds.hold(*ticket, found, *until);
                }
                bytes +=
                    found.iter().flat_map(|found| &found.parts).map(|part| part.encoded_len()).sum::<usize>();
                answers.push(found);
                if bytes >= REQUEST_BYTES_TARGET {
                    break;
                }
            }
            Ok(answers)
        })
        .await
    }

    async fn exists(self, _: Context, keys: Batch<Key>, touch: Touch) -> Answer<Vec<bool>> {
        check_keys(&keys)?;
        self.read(|catalog| catalog.exists(&keys, touch, self.0.now(), self.0.lease_ttl)).await
    }

    async fn list(self, _: Context, prefix: Key, after: Option<Key>) -> Answer<Page> {
        if shardwell_store::namespace::split(prefix.as_bytes()).1.len() > MAX_KEY_BYTES {
            return Err(Refusal::Invalid(format!("a prefix is limited to {MAX_KEY_BYTES} bytes")));
        }
        self.read(|catalog| {
            let (mut keys, mut bytes) = (Vec::new(), 0);
            for (visited, (key, shown)) in (1..).zip(catalog.list(prefix.as_bytes(), after.as_ref())) {
                keys.extend(shown.then(|| key.into()));
                bytes += key.len();
                if visited == MAX_REQUEST_KEYS || bytes >= REQUEST_BYTES_TARGET {
                    return Ok(Page { keys, after: Some(key.into()) });
                }
            }
            Ok(Page { keys, after: None })
        })
        .await
    }

    async fn put(self, _: Context, request: RequestId, puts: Batch<Put>) -> Answer<Reply> {
        check_request(puts.iter().map(Put::encoded_len))?;
        if !puts.iter().all(|put| put.object.is_well_formed()) {
            return Err(Refusal::Invalid("an object's extents or tensor do not match its size".into()));
        }
        let _admitted = self.0.admit(&puts).await;
        let command = Command::Put { request, puts: puts.into_vec(), max_keys: self.0.max_keys };
        Ok(self.0.replica.propose(&command).await?)
    }

    async fn remove(self, _: Context, request: RequestId, keys: Batch<Key>, spared: Spared) -> Answer<Reply> {
        check_keys(&keys)?;
        let removals = {
            let catalog = self.0.replica.catalog();
            let leased =
                if spared.leased { catalog.watched(&keys, self.0.now()) } else { vec![false; keys.len()] };
            let removal = |(key, leased): (&Key, bool)| Removal {
                key: key.clone(),
                spare: leased || (spared.foreign && !catalog.is_by(key, request.session)),
                only_on: spared.outside,
            };
            keys.iter().zip(leased).map(removal).collect()
        };
        Ok(self.0.replica.propose(&Command::Remove { request, removals }).await?)
    }

    async fn reserve(
        self,
        _: Context,
        holder: Ticket,
        keys: Batch<(Key, u64)>,
        mode: Mode,
    ) -> Answer<Vec<Reserved>> {
        check_request(keys.iter().map(|(key, _)| key.as_bytes().len()))?;
        match self.0.replica.propose(&Command::Reserve { holder, keys: keys.into_vec(), mode }).await? {
            Reply::Reserved(answers) => Ok(answers),
            _ => Err(Refusal::NotLeader),
        }
    }

    async fn unreserve(self, _: Context, keys: Batch<(Ticket, Option<Key>)>) -> Answer<()> {
        check_request(keys.iter().map(|(_, key)| key.as_ref().map_or(0, |key| key.as_bytes().len())))?;
        Ok(self.0.propose_for_models(&Command::Release(keys.into_vec())).await.map(drop)?)
    }

    async fn change_model(self, _: Context, change: models::Change) -> Answer<models::Answer> {
        check_request([codec::encode(&change).map_or(usize::MAX, |bytes| bytes.len())].into_iter())?;
        // An id that a power cut took back would be given to another version, whose keys it names.
        let issues = matches!(change, models::Change::Enlist { .. });
        let Reply::Model(answer) = self.0.propose_for_models(&Command::Model(change)).await? else {
            return Err(Refusal::NotLeader);
        };
        if issues {
            self.0.replica.durable().await?;
        }
        Ok(answer)
    }

    async fn versions(
        self,
        _: Context,
        model: Option<String>,
        seen: Option<u64>,
    ) -> Answer<(u64, Vec<models::Summary>)> {
        let mut revision = self.0.model_revision.subscribe();
        if seen == Some(self.0.replica.catalog().models().revision()) {
            tokio::time::timeout(BEAT_HOLD, revision.changed()).await.ok();
        }
        self.read(|catalog| Ok((catalog.models().revision(), catalog.models().summaries(model.as_deref()))))
            .await
    }

    async fn shards(self, _: Context, version: u64, after: Option<Key>) -> Answer<ShardPage> {
        self.read(|catalog| {
            let (mut shards, mut bytes) = (Vec::new(), 0);
            for (visited, (key, object)) in (1..).zip(catalog.shards(version, after.as_ref())) {
                bytes += key.len() + object.as_ref().map_or(0, Object::encoded_len);
                shards.extend(object.map(|object| (key.into(), object)));
                if visited == MAX_REQUEST_KEYS || bytes >= REQUEST_BYTES_TARGET {
                    return Ok(ShardPage { shards, after: Some(key.into()) });
                }
            }
            Ok(ShardPage { shards, after: None })
        })
        .await
    }

    async fn release(self, _: Context, leases: Batch<(Ticket, u64)>) -> Answer<()> {
        self.0.warden.ask(|reply| Message::Release(leases.into_vec(), reply)).await.ok_or(Refusal::NotLeader)
    }

    async fn join(self, _: Context, nonce: u32, info: NodeInfo) -> Answer<NodeId> {
        info.check().map_err(Refusal::Invalid)?;
        let Reply::Node(node) = self.issue(Command::Join { nonce, info }).await? else {
            return Err(Refusal::NotLeader);
        };
        Ok(node)
    }

    async fn node_beat(self, _: Context, beat: NodeBeat) -> Answer<Option<Orders>> {
        // The node discards its data on this answer, so it must not come from a stale catalog.
        if !self.0.replica.catalog().is_member(beat.node)
            && !self.read(|catalog| Ok(catalog.is_member(beat.node))).await?
        {
            self.0.replica.durable().await?;
            return Ok(None);
        }
        let orders = self.orders(beat, true).await?;
        // A deposed leader that kept answering would keep the node from the real one, which would expire it.
        self.0.replica.check_lease().await?;
        Ok(Some(orders))
    }

    async fn judge(self, _: Context, node: NodeId, claims: Batch<Claim>) -> Answer<Vec<Verdict>> {
        let owners = claims.iter().map(|claim| claim.owner).collect();
        let writes =
            self.0.warden.ask(|reply| Message::WriteStates(owners, reply)).await.ok_or(Refusal::NotLeader)?;

        // Only the log can decide between a commit that is still on its way and giving the extent up.
        let mut standings = self.standings(node, &claims);
        let orphaned = |position: &usize| {
            standings[*position] == Some(Standing::Fresh) && writes[*position] != WriteState::Running
        };
        let ids: Vec<_> = (0..claims.len()).filter(orphaned).map(|position| claims[position].id).collect();
        if !ids.is_empty() {
            self.0.replica.propose(&Command::Abandon { node, ids }).await?;
            standings = self.standings(node, &claims);
        }
        if standings.contains(&Some(Standing::Retired)) {
            self.0.replica.durable().await?;
        }
        let holds = self.0.holds.lock();
        let verdict = |(pair, claim): (_, &Claim)| match pair {
            (Some(Standing::Referenced), _) => Verdict::Committed,
            _ if holds.covers(node, claim.id) => Verdict::Committed,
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
        let wish = |reply| MakeRoom { scope: Scope::Node(beat.node), need, reply };
        let (room, saves) = self.0.evictor.ask(wish).await.ok_or(Refusal::NotLeader)?;
        let room = match room {
            Room::Made(()) => Room::Made(self.orders(beat, false).await?.frees),
            Room::Later => Room::Later,
            Room::Impossible { evictable } => Room::Impossible { evictable },
        };
        Ok((room, saves))
    }

    async fn take_repairs(self, _: Context, node: NodeId) -> Answer<Vec<Job>> {
        self.0.warden.ask(|reply| Message::TakeRepairs(node, reply)).await.ok_or(Refusal::NotLeader)
    }

    async fn add_replicas(self, _: Context, copies: Batch<Copied>) -> Answer<Vec<Outcome>> {
        check_request(copies.iter().map(|copy| copy.key.as_bytes().len() + size_of_val(&copy.extents[..])))?;
        match self.0.replica.propose(&Command::AddReplicas(copies.into_vec())).await? {
            Reply::Outcomes(outcomes) => Ok(outcomes),
            _ => Err(Refusal::NotLeader),
        }
    }

    async fn drain(self, _: Context, node: NodeId, cache: bool) -> Answer<()> {
        Ok(self.0.replica.propose(&Command::Drain { node, cache }).await.map(drop)?)
    }

    async fn remove_master(self, _: Context, address: String) -> Answer<()> {
        self.0.replica.dismiss(&address).await?.map_err(Refusal::Invalid)
    }

    async fn leave(self, _: Context, node: NodeId) -> Answer<()> {
        Ok(self.0.replica.propose(&Command::Expire(node)).await.map(drop)?)
    }

    async fn floor(self, _: Context, disk: NodeId) -> Answer<Option<u32>> {
        let floor = self.read(|catalog| Ok(catalog.floor(disk))).await?;
        // The node discards its data if there is none.
        self.0.replica.durable().await?;
        Ok(floor)
    }

    async fn resume(self, _: Context, disk: NodeId, floor: u32, info: NodeInfo) -> Answer<Outcome> {
        info.check().map_err(Refusal::Invalid)?;
        let announce = async || {
            self.0.warden.ask(|reply| Message::Resuming(disk, reply)).await.ok_or(Refusal::NotLeader)
        };
        // First so that its silence ends, and again for what was freed in between.
        announce().await?;
        let outcome = only_outcome(self.issue(Command::Resume { disk, floor, info }).await?)?;
        announce().await.map(|()| outcome)
    }

    async fn extents(self, _: Context, disk: NodeId, from: u32) -> Answer<(Vec<Extent>, Option<u32>)> {
        self.read(|catalog| Ok(catalog.extents_on(disk, from, 4 * MAX_REQUEST_KEYS as u32))).await
    }

    async fn lose(self, _: Context, node: NodeId, ids: Batch<AllocationId>) -> Answer<()> {
        Ok(self.0.replica.propose(&Command::Lose { node, ids: ids.into_vec() }).await.map(drop)?)
    }

    async fn park(self, _: Context, disk: NodeId) -> Answer<()> {
        Ok(self.0.replica.propose(&Command::Park(disk)).await.map(drop)?)
    }

    async fn namespaces(self, _: Context) -> Answer<Vec<(Namespace, Account, Option<u64>)>> {
        self.read(|catalog| Ok(catalog.namespaces())).await
    }

    async fn history(self, _: Context) -> Answer<Vec<Sample>> {
        self.0.replica.check_lease().await?;
        Ok(self.0.activity.lock().history.iter().cloned().collect())
    }

    async fn applied(self, _: Context) -> Answer<u64> {
        self.0.replica.barrier().await?;
        Ok(self.0.replica.state().applied)
    }

    async fn set_quota(self, _: Context, namespace: Namespace, quota: Option<u64>) -> Answer<()> {
        match only_outcome(self.0.replica.propose(&Command::SetQuota(namespace, quota)).await?)? {
            Outcome::Done => Ok(()),
            _ => {
                Err(Refusal::Invalid(format!("{MAX_NAMESPACES} namespaces have quotas, which is the limit")))
            }
        }
    }
}
