//! The catalog as one namespace sees it.
//!
//! Keys go in and come out under the names that their users gave them, and batches of any size are cut into requests.
//! Every method ends by its deadline. A change that was sent and has no answer gives `OutcomeUnknown`.

use std::{sync::Arc, time::Duration};

use shardwell_raft::Receipt;
use shardwell_store::{
    Found, Key, Namespace, Ticket, Touch, WriterId,
    catalog::{Copied, Cursor, EventPage, Interest, Mode, Outcome, Put, Reserved},
    limits::MAX_REQUEST_KEYS,
    models::{Change, Summary},
    namespace::strip_namespace,
};
use tokio::time::Instant;

use super::{LeaderClient, Tickets, session::Session};
use crate::{
    Env, Error, Result,
    batch::{Batch, requests},
    monitor::ModelActivity,
    protocol::{
        ClientBeat, ClusterMap, Located, LookupOptions, Page, Pulse, Report, ShardPage, Spared, request,
    },
};

#[derive(Clone)]
pub(crate) struct CatalogClient {
    leader: Arc<LeaderClient>,
    session: Arc<Session>,
    namespace: Arc<Namespace>,
}

impl CatalogClient {
    /// Opens a session.
    pub async fn open(
        leader: LeaderClient,
        namespace: Namespace,
        env: &Env,
        deadline: Instant,
    ) -> Result<Self> {
        let session = Arc::new(Session::open(&leader, env, deadline).await?);
        Ok(Self { leader: Arc::new(leader), session, namespace: Arc::new(namespace) })
    }

    /// The same session, over connections of its own.
    pub fn reconnected(&self) -> Self {
        Self { leader: Arc::new(self.leader.reconnected()), ..self.clone() }
    }

    /// The same session, in another namespace.
    pub fn in_namespace(&self, namespace: Namespace) -> Self {
        Self { namespace: Arc::new(namespace), ..self.clone() }
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    pub fn leader(&self) -> &LeaderClient {
        &self.leader
    }

    pub fn tickets(&self) -> &Arc<Tickets> {
        &self.session.tickets
    }

    pub fn writer(&self) -> WriterId {
        self.session.tickets.writer
    }

    pub async fn cluster_map(&self, deadline: Instant) -> Result<ClusterMap> {
        let map = self.leader.call(request!(Client::ClusterMap {}), deadline).await?;
        self.leader.learn(map.master_addresses());
        Ok(map)
    }

    /// Keeps the session alive, and tells the leader which tickets are finished.
    pub async fn heartbeat(&self, beat: ClientBeat, wants_map: bool, deadline: Instant) -> Result<Pulse> {
        let pulse = self.leader.call(request!(Client::Heartbeat { beat, wants_map }), deadline).await?;
        pulse.map.iter().for_each(|map| self.leader.learn(map.master_addresses()));
        pulse.changes.iter().for_each(|changes| self.leader.learn(changes.masters.clone()));
        Ok(pulse)
    }

    /// A heartbeat that says nothing of the map or of traffic.
    pub fn beat(&self, report: Report) -> ClientBeat {
        self.session.beat(report)
    }

    pub async fn close(&self, report: Report, deadline: Instant) -> Result<()> {
        self.leader.call(request!(Client::CloseSession { beat: self.session.beat(report) }), deadline).await
    }

    /// `kind` says how the engine names its chunks.
    pub async fn report_engine(
        &self,
        activity: ModelActivity,
        kind: Option<Vec<u8>>,
        deadline: Instant,
    ) -> Result<()> {
        let kind = kind.map(|kind| (self.namespace().clone(), kind));
        self.leader
            .call(request!(Client::ReportEngine { reporter: self.writer(), activity, kind }), deadline)
            .await
    }

    pub async fn engine_kinds(&self, model: &str, deadline: Instant) -> Result<Vec<Vec<u8>>> {
        self.leader
            .call(
                request!(Client::EngineKinds { namespace: self.namespace().clone(), model: model.into() }),
                deadline,
            )
            .await
    }

    pub async fn lookup(
        &self,
        keys: Vec<Key>,
        touch: Touch,
        deadline: Instant,
    ) -> Result<Vec<Option<Found>>> {
        Ok(self.lookup_with(keys, LookupOptions { touch, may_be_early: false }, deadline).await?.0)
    }

    /// With the receipts that must be [confirmed](Self::confirm) before the answer counts.
    pub async fn lookup_with(
        &self,
        keys: Vec<Key>,
        options: LookupOptions,
        deadline: Instant,
    ) -> Result<(Vec<Option<Found>>, Vec<Receipt>)> {
        let is_sound =
            |found: &Found| found.is_well_formed() || (found.is_staged() && found.extents().next().is_none());
        let (total, mut answers, mut receipts) = (keys.len(), Vec::with_capacity(keys.len()), Vec::new());
        for mut keys in self.key_batches(keys) {
            loop {
                let Located { found, receipt } = self
                    .leader
                    .call(request!(Client::Lookup { keys: keys.clone(), options }), deadline)
                    .await
                    .map_err(|error| cut_short(error, answers.len(), total))?;
                if !(1..=keys.len()).contains(&found.len()) || !found.iter().flatten().all(is_sound) {
                    return Err(Error::mismatched_answer());
                }
                let rest = &keys[found.len()..];
                answers.extend(found);
                receipts.extend(receipt);
                if rest.is_empty() {
                    break;
                }
                keys = rest.to_vec().into();
            }
        }
        Ok((answers, receipts))
    }

    /// Whether the lookups that gave these receipts were answered by the leader.
    pub async fn confirm(&self, receipts: Vec<Receipt>, deadline: Instant) -> Result<bool> {
        for receipt in receipts {
            if !self.leader.call(request!(Client::Confirm { receipt }), deadline).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub async fn exists(&self, keys: Vec<Key>, touch: Touch, deadline: Instant) -> Result<Vec<bool>> {
        let (total, mut answers) = (keys.len(), Vec::with_capacity(keys.len()));
        for keys in self.key_batches(keys) {
            let (count, done) = (keys.len(), answers.len());
            let exist = self.leader.call(request!(Client::Exists { keys, touch }), deadline).await;
            answers.extend(one_each(count, exist).map_err(|error| cut_short(error, done, total))?);
        }
        Ok(answers)
    }

    /// `after` is that of the page before.
    pub async fn list(&self, prefix: &Key, after: Option<Key>, deadline: Instant) -> Result<Page> {
        let prefix = self.namespace.add_to_prefix(prefix);
        let Page { keys, after } =
            self.leader.call(request!(Client::List { prefix, after }), deadline).await?;
        Ok(Page { keys: keys.into_iter().map(strip_namespace).collect(), after })
    }

    /// Ends the leases that these tickets have on these versions.
    pub async fn release_leases(&self, leases: &[(Ticket, u64)], deadline: Instant) -> Result<()> {
        for leases in leases.chunks(MAX_REQUEST_KEYS) {
            self.leader.call(request!(Client::Release { leases: leases.to_vec().into() }), deadline).await?;
        }
        Ok(())
    }

    /// Commits objects whose bytes are in place.
    pub async fn put(&self, puts: Vec<Put>, deadline: Instant) -> Vec<Result<Outcome>> {
        let mut results = Vec::with_capacity(puts.len());
        let puts = puts.into_iter().map(|put| Put { key: self.namespace.add_namespace(put.key), ..put });
        for puts in requests(puts, Put::encoded_len) {
            let request = |request| request!(Client::Put { request, puts: puts.clone() });
            append(
                &mut results,
                puts.len(),
                self.session.change(&self.leader, puts.len(), &request, deadline).await,
            );
        }
        results
    }

    pub async fn remove(&self, keys: Vec<Key>, spared: Spared, deadline: Instant) -> Vec<Result<Outcome>> {
        let mut results = Vec::with_capacity(keys.len());
        for keys in self.key_batches(keys) {
            let request = |request| request!(Client::Remove { request, keys: keys.clone(), spared });
            append(
                &mut results,
                keys.len(),
                self.session.change(&self.leader, keys.len(), &request, deadline).await,
            );
        }
        results
    }

    /// Announces staged writes of these keys and sizes. A reservation ends with its ticket, so a failure leaves nothing.
    pub async fn reserve(
        &self,
        holder: Ticket,
        items: Vec<(Key, u64)>,
        mode: Mode,
        deadline: Instant,
    ) -> Vec<Result<Reserved>> {
        let mut results = Vec::with_capacity(items.len());
        let items = items.into_iter().map(|(key, size)| (self.namespace.add_namespace(key), size));
        for keys in requests(items, |(key, _)| key.as_bytes().len()) {
            let count = keys.len();
            let reserved = self.leader.call(request!(Client::Reserve { holder, keys, mode }), deadline).await;
            append(&mut results, count, one_each(count, reserved));
        }
        results
    }

    /// Ends each ticket's reservation of one key, or else everything that the ticket holds.
    pub async fn unreserve(&self, items: Vec<(Ticket, Option<Key>)>, deadline: Instant) -> Result<()> {
        let items =
            items.into_iter().map(|(holder, key)| (holder, key.map(|key| self.namespace.add_namespace(key))));
        for keys in requests(items, |(_, key)| key.as_ref().map_or(0, |key| key.as_bytes().len())) {
            self.leader.call(request!(Client::Unreserve { keys }), deadline).await?;
        }
        Ok(())
    }

    /// The copies come from jobs, whose keys have their namespace already.
    pub async fn add_replicas(&self, copies: Vec<Copied>, deadline: Instant) -> Result<Vec<Outcome>> {
        let count = copies.len();
        one_each(
            count,
            self.leader.change(request!(Client::AddReplicas { copies: copies.into() }), deadline).await,
        )
    }

    /// `None` if there is no such version.
    pub async fn change_model(&self, change: Change, deadline: Instant) -> Result<Option<Summary>> {
        // What these two take ends with their ticket, so their failure leaves nothing.
        let is_held = matches!(change, Change::Enlist { .. } | Change::Open { .. });
        let delivery = self.leader.deliver(request!(Client::ChangeModel { change }), deadline).await;
        if is_held { delivery.result } else { delivery.of_change() }?.map_err(Error::Conflict)
    }

    /// With the revision. If that is the one `seen`, the leader waits a moment for a newer one.
    pub async fn versions(
        &self,
        model: Option<&str>,
        seen: Option<u64>,
        deadline: Instant,
    ) -> Result<(u64, Vec<Summary>)> {
        let model = model.map(|model| self.namespace.add_to_model(model));
        let (revision, mut summaries) =
            self.leader.call(request!(Client::Versions { model, seen }), deadline).await?;
        summaries.retain(|summary| self.namespace.has_model(&summary.terms.model));
        Ok((revision, summaries))
    }

    pub async fn shards(&self, version: u64, after: Option<Key>, deadline: Instant) -> Result<ShardPage> {
        self.leader.call(request!(Client::Shards { version, after }), deadline).await
    }

    /// The page's keys keep their namespaces, since `interest` may cover several.
    pub async fn events(
        &self,
        interest: Interest,
        cursor: Option<Cursor>,
        wait: Duration,
        nonce: u32,
        deadline: Instant,
    ) -> Result<EventPage> {
        self.leader.call(request!(Client::Events { interest, cursor, wait, nonce }), deadline).await
    }

    fn key_batches(&self, keys: Vec<Key>) -> Vec<Batch<Key>> {
        requests(keys.into_iter().map(|key| self.namespace.add_namespace(key)), |key| key.as_bytes().len())
    }
}

/// A leader that has answered part of a batch is not at fault.
fn cut_short(error: Error, done: usize, total: usize) -> Error {
    match error {
        Error::Unavailable(cause) if done > 0 => Error::Unavailable(format!(
            "the timeout passed after {done} of the batch's {total} keys: {cause}"
        )),
        other => other,
    }
}

fn one_each<T>(count: usize, answers: Result<Vec<T>>) -> Result<Vec<T>> {
    Some(answers?).filter(|answers| answers.len() == count).ok_or_else(Error::mismatched_answer)
}

/// Adds a result for each of a request's `count` items.
fn append<T: Clone>(results: &mut Vec<Result<T>>, count: usize, answers: Result<Vec<T>>) {
    match answers {
        Ok(answers) => results.extend(answers.into_iter().map(Ok)),
        Err(error) => results.extend(std::iter::repeat_n(Err(error), count)),
    }
}
