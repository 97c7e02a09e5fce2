use std::{sync::Arc, time::Duration};

use shardwell_raft::Receipt;
use shardwell_store::{
    Key, Millis, Namespace, Object, SessionId, Ticket, Touch, WriterId,
    catalog::{
        Catalog, Command, Copied, Cursor, EventPage, Interest, Mode, NodeState, Outcome, Put, Removal,
        RequestId, Reserved,
    },
    limits::{MAX_HELD_EXTENTS, MAX_KEY_BYTES, MAX_REQUEST_KEYS, MAX_TTL, REQUEST_BYTES_TARGET},
    models,
};
use shardwell_transport::codec;
use tarpc::context::Context;

use super::{
    Backend, events,
    limits::{check_keys, check_request},
};
use crate::{
    batch::Batch,
    monitor::ModelActivity,
    protocol::{
        Answer, Applied, BEAT_HOLD, ClientBeat, ClientRpc, ClusterMap, Located, LookupOptions, MasterError,
        Page, Pulse, ShardPage, Spared, Whereabouts, v1::types::recognise_report,
    },
};

#[derive(Clone)]
pub(super) struct ClientService(pub Arc<Backend>);

impl ClientService {
    async fn map(&self) -> Answer<ClusterMap> {
        let nodes = self.0.leader.nodes().await?;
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

    /// With whether the client may have the whole map.
    async fn hear_client(&self, beat: ClientBeat, wants_map: bool) -> Answer<(Pulse, bool)> {
        let (writer, report) = (beat.writer, beat.report.clone());
        let answer = self.0.leader.hear_client(beat, wants_map).await?;
        self.0.replica.check_lease().await?;
        self.0.activity.lock().hear(writer, &report, self.0.clock.now());
        Ok(answer)
    }
}

impl ClientRpc for ClientService {
    async fn locate(self, _: Context) -> Whereabouts {
        let (term, leader) = self.0.replica.leader().unzip();
        let masters = self.0.replica.master_addresses();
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
        self.0.proposer.open_session(nonce).await
    }

    async fn heartbeat(self, _: Context, beat: ClientBeat, wants_map: bool) -> Answer<Pulse> {
        let (mut pulse, gets_map) = self.hear_client(beat, wants_map).await?;
        if let Some(changes) = &mut pulse.changes {
            (changes.masters, changes.lease_ttl) = (self.0.replica.master_addresses(), self.0.lease_ttl);
        }
        Ok(Pulse { map: if gets_map { Some(self.map().await?) } else { None }, ..pulse })
    }

    async fn close_session(self, _: Context, beat: ClientBeat) -> Answer<()> {
        let command = Command::CloseSessions(vec![beat.session]);
        self.hear_client(beat, false).await?;
        self.0.proposer.commit(command).await
    }

    async fn report_engine(
        self,
        _: Context,
        reporter: WriterId,
        activity: ModelActivity,
        kind: Option<(Namespace, Vec<u8>)>,
    ) -> Answer<()> {
        self.0.replica.leading_term().ok_or(MasterError::NotLeader)?;
        self.0.engines.lock().hear(reporter, activity, kind, self.0.clock.now())
    }

    async fn engine_kinds(self, _: Context, namespace: Namespace, model: String) -> Answer<Vec<Vec<u8>>> {
        self.0.replica.leading_term().ok_or(MasterError::NotLeader)?;
        Ok(self.0.engines.lock().kinds(&namespace, &model, self.0.clock.now()))
    }

    async fn lookup(self, _: Context, keys: Batch<Key>, options: LookupOptions) -> Answer<Located> {
        check_keys(&keys)?;
        let LookupOptions { touch, may_be_early } = options;
        let hold = match touch {
            Touch::Hold(..) if self.0.leases.lock().is_full() => {
                return Err(MasterError::LimitReached(format!(
                    "leases hold {MAX_HELD_EXTENTS} extents, which is the limit"
                )));
            }
            Touch::Hold(ticket, ttl) => Some((ticket, ttl.min(MAX_TTL.as_millis() as Millis))),
            _ => None,
        };
        let look_up = |catalog: &Catalog| {
            let (mut answers, mut bytes, now) = (Vec::with_capacity(keys.len()), 0, self.0.clock.now());
            // The table is locked throughout, so that the evictor sees a key either held or not yet looked up.
            let mut hold = hold.map(|(ticket, ttl)| (self.0.leases.lock(), ticket, now + ttl));
            for found in catalog.lookup(&keys, touch, now, self.0.lease_ttl) {
                let found = found?;
                if let (Some((leases, ticket, until)), Some(found)) = (&mut hold, &found) {
                    leases.hold(*ticket, found, *until);
                }
                bytes +=
                    found.iter().flat_map(|found| &found.parts).map(|part| part.encoded_len()).sum::<usize>();
                answers.push(found);
                if bytes >= REQUEST_BYTES_TARGET {
                    break;
                }
            }
            Ok(answers)
        };
        if let Some(receipt) = may_be_early.then(|| self.0.replica.begin_slow_barrier()).flatten()
            && let Ok(found) = look_up(&self.0.replica.catalog())
        {
            return Ok(Located { found, receipt: Some(receipt) });
        }
        Ok(Located { found: self.0.read(look_up).await?, receipt: None })
    }

    async fn confirm(self, _: Context, receipt: Receipt) -> Answer<bool> {
        Ok(self.0.replica.confirm(receipt).await.is_ok())
    }

    async fn exists(self, _: Context, keys: Batch<Key>, touch: Touch) -> Answer<Vec<bool>> {
        check_keys(&keys)?;
        self.0.read(|catalog| catalog.exists(&keys, touch, self.0.clock.now(), self.0.lease_ttl)).await
    }

    async fn list(self, _: Context, prefix: Key, after: Option<Key>) -> Answer<Page> {
        if shardwell_store::namespace::split(prefix.as_bytes()).1.len() > MAX_KEY_BYTES {
            return Err(MasterError::Invalid(format!("a prefix is limited to {MAX_KEY_BYTES} bytes")));
        }
        self.0
            .read(|catalog| {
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

    async fn release(self, _: Context, leases: Batch<(Ticket, u64)>) -> Answer<()> {
        self.0.leader.release(leases.into_vec()).await
    }

    async fn put(self, _: Context, request: RequestId, puts: Batch<Put>) -> Answer<Applied> {
        check_request(puts.iter().map(Put::encoded_len))?;
        if !puts.iter().all(|put| put.object.is_well_formed()) {
            return Err(MasterError::Invalid("an object's extents or tensor do not match its size".into()));
        }
        let _admitted = self.0.admission.admit(&puts).await;
        self.0.proposer.put(request, puts.into_vec(), self.0.admission.max_keys).await
    }

    async fn remove(
        self,
        _: Context,
        request: RequestId,
        keys: Batch<Key>,
        spared: Spared,
    ) -> Answer<Applied> {
        check_keys(&keys)?;
        let removals = {
            let catalog = self.0.replica.catalog();
            let leased = if spared.leased {
                catalog.watched(&keys, self.0.clock.now())
            } else {
                vec![false; keys.len()]
            };
            let removal = |(key, leased): (&Key, bool)| Removal {
                key: key.clone(),
                spare: leased || (spared.foreign && !catalog.is_by(key, request.session)),
                only_on: spared.outside,
            };
            keys.iter().zip(leased).map(removal).collect()
        };
        self.0.proposer.remove(request, removals).await
    }

    async fn reserve(
        self,
        _: Context,
        holder: Ticket,
        keys: Batch<(Key, u64)>,
        mode: Mode,
    ) -> Answer<Vec<Reserved>> {
        check_request(keys.iter().map(|(key, _)| key.as_bytes().len()))?;
        // Copies that nothing evicts would take the room of the next version.
        if keys.iter().any(|(key, _)| models::relayed_version(key.as_bytes()).is_some())
            && (!self.0.evicts || self.0.replica.catalog().cluster_version() < 2)
        {
            return Err(MasterError::Invalid("this cluster keeps no relayed copies".into()));
        }
        self.0.proposer.reserve(holder, keys.into_vec(), mode).await
    }

    async fn unreserve(self, _: Context, keys: Batch<(Ticket, Option<Key>)>) -> Answer<()> {
        check_request(keys.iter().map(|(_, key)| key.as_ref().map_or(0, |key| key.as_bytes().len())))?;
        self.0.proposer.commit(Command::Release(keys.into_vec())).await
    }

    async fn add_replicas(self, _: Context, copies: Batch<Copied>) -> Answer<Vec<Outcome>> {
        check_request(copies.iter().map(|copy| copy.key.as_bytes().len() + size_of_val(&copy.extents[..])))?;
        self.0.proposer.add_replicas(copies.into_vec()).await
    }

    async fn change_model(self, _: Context, change: models::Change) -> Answer<models::Answer> {
        check_request([codec::encode(&change).map_or(usize::MAX, |bytes| bytes.len())].into_iter())?;
        Ok(self.0.proposer.change_model(change).await?.map(|summary| summary.map(recognise_report)))
    }

    async fn versions(
        self,
        _: Context,
        model: Option<String>,
        seen: Option<u64>,
    ) -> Answer<(u64, Vec<models::Summary>)> {
        let mut changes = self.0.proposer.watch_models();
        if seen == Some(self.0.replica.catalog().models().revision()) {
            tokio::time::timeout(BEAT_HOLD, changes.changed()).await.ok();
        }
        let (revision, summaries) = self
            .0
            .read(|catalog| Ok((catalog.models().revision(), catalog.models().summaries(model.as_deref()))))
            .await?;
        Ok((revision, summaries.into_iter().map(recognise_report).collect()))
    }

    async fn events(
        self,
        _: Context,
        interest: Interest,
        cursor: Option<Cursor>,
        wait: Duration,
        nonce: u32,
    ) -> Answer<EventPage> {
        events::next_page(&self.0, &interest, cursor.as_ref(), wait, nonce).await
    }

    async fn shards(self, _: Context, version: u64, after: Option<Key>) -> Answer<ShardPage> {
        self.0
            .read(|catalog| {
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
}
