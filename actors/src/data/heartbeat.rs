//! The actor that keeps a connection's session alive and its cluster map fresh, reports its counts, and closes what is idle.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use shardwell_store::NodeId;
use tokio::time::Instant;

use super::allocator::SpaceAllocator;
use crate::{
    Result,
    cluster::{CatalogClient, ClusterView},
    protocol::{ClientBeat, MapRevision, NodeReport, Report},
    statistics::{Counters, Tally},
    supervise::{Mailbox, Role, Supervised},
};

const BEAT_INTERVAL: Duration = Duration::from_millis(500);
/// With more clients they beat less often, so that the leader's load stays the same. A session lasts 10 s.
const CLIENTS_AT_FULL_PACE: u64 = 1000;
const MAX_SLOWDOWN: u64 = 6;
/// The nodes whose traffic a beat reports.
const BUSIEST: usize = 64;
const BEAT_TIMEOUT: Duration = Duration::from_secs(3);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Asks for a heartbeat before the next one is due.
pub(super) struct BeatNow;

/// A running heartbeat. If it is dropped, the session expires.
pub(crate) struct Heartbeat {
    beater: Beater,
    actor: Supervised,
}

#[derive(Clone)]
struct Beater {
    catalog: CatalogClient,
    view: Arc<ClusterView>,
    allocator: SpaceAllocator,
    counters: Arc<Counters>,
    /// How many reports the leader has acknowledged, and the counts as of the last.
    reported: Arc<Mutex<(u64, Tally)>>,
    /// What the leader's changes to the map apply to.
    map: Arc<Mutex<(MapRevision, BTreeMap<NodeId, NodeReport>)>>,
}

impl Heartbeat {
    /// Returns after the first beat. The leader takes an unknown writer for a dead one, so no write may come before.
    pub(super) async fn start(
        mailbox: &Mailbox<BeatNow>,
        catalog: CatalogClient,
        view: Arc<ClusterView>,
        allocator: SpaceAllocator,
        counters: Arc<Counters>,
        deadline: Instant,
    ) -> Result<Self> {
        let beater =
            Beater { catalog, view, allocator, counters, reported: Arc::default(), map: Arc::default() };
        beater.beat(deadline).await?;
        let fresh = beater.clone();
        Ok(Self { actor: mailbox.supervise(move || fresh.clone()).await?, beater })
    }

    /// Sends the last report, and ends the session.
    pub(super) async fn close(self, timeout: Duration) {
        let Self { beater, actor } = self;
        drop(actor);
        let report = beater.report(&beater.counters.read());
        if let Err(error) = beater.catalog.close(report, Instant::now() + CLOSE_TIMEOUT.min(timeout)).await {
            tracing::debug!("left the session to expire: {error}");
        }
    }
}

impl Beater {
    fn report(&self, counts: &Tally) -> Report {
        let (round, reported) = &*self.reported.lock();
        Report { round: *round, growth: counts.since(reported).collect() }
    }

    fn take_traffic(&self) -> Vec<(NodeId, u64)> {
        let peers = self.view.peers();
        let traffic = peers.values().map(|peer| (peer.id, peer.traffic.swap(0, Relaxed)));
        let mut traffic: Vec<_> = traffic.filter(|(_, bytes)| *bytes > 0).collect();
        traffic.sort_unstable_by_key(|(_, bytes)| Reverse(*bytes));
        traffic.truncate(BUSIEST);
        traffic
    }

    async fn try_beat(&self) -> bool {
        let beat = self.beat(Instant::now() + BEAT_TIMEOUT).await;
        self.view.prepare_near_nodes();
        beat.inspect_err(|error| tracing::debug!("missed a heartbeat: {error}")).is_ok()
    }

    async fn beat(&self, deadline: Instant) -> Result<()> {
        let counts = self.counters.read();
        let (map, traffic) = (Some(self.map.lock().0), self.take_traffic().into());
        let beat = ClientBeat { map, traffic, ..self.catalog.beat(self.report(&counts)) };
        let pulse = self.catalog.heartbeat(beat, self.view.is_due(), deadline).await?;
        if let Some(changes) = pulse.changes {
            let ((revision, nodes), lease_ttl) = (&mut *self.map.lock(), changes.lease_ttl);
            *revision = changes.revision;
            changes.apply_to(nodes);
            self.view.update_nodes(nodes.values(), lease_ttl);
        } else if let Some(map) = pulse.map {
            self.view.update(&map);
        } else if let Some(silent) = pulse.silent {
            self.view.update_silent(silent);
        }
        self.catalog
            .leader()
            .set_slowdown(pulse.clients.div_ceil(CLIENTS_AT_FULL_PACE).clamp(1, MAX_SLOWDOWN) as u8);
        let reported = &mut *self.reported.lock();
        *reported = (reported.0 + 1, counts);
        Ok(())
    }
}

impl Role for Beater {
    type Message = BeatNow;
    const NAME: &'static str = "client's heartbeat";

    async fn handle(&mut self, _: BeatNow) {
        self.try_beat().await;
    }

    async fn tick(&mut self) -> Option<Duration> {
        self.allocator.expire_spares();
        let was_heard = self.try_beat().await;
        self.catalog.leader().sweeper().sweep_if_due();
        Some(BEAT_INTERVAL * if was_heard { self.catalog.leader().slowdown().into() } else { 1 })
    }
}
