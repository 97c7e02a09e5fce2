//! `/metrics`, for Prometheus. Counters grow only on the leader, and only it describes the cluster, so a sum over
//! all masters counts everything once.

use std::sync::Arc;

use axum::{
    Router,
    extract::State,
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
    routing::get,
};
use prometheus::{
    TEXT_FORMAT, TextEncoder,
    proto::{Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType},
};
use shardwell::{
    Latency, Statistics, Status,
    monitor::{Curve, FACTORS, MasterFigures, RaftState},
};

use super::{
    context::{Answer, Context, Shared},
    health::{Node, is_ready},
    mooncake::fill,
};

pub fn master_routes() -> Router<Arc<Context>> {
    Router::new().route("/metrics", get(of_master))
}

pub fn node_routes() -> Router<Node> {
    let of_node = async |State(node): State<Node>| {
        let mut page = Page::of_process();
        page.one(
            "shardwell_node_ready",
            "Whether this node is a member that takes writes.",
            is_ready(&node).into(),
        );
        page.into_response()
    };
    Router::new().route("/metrics", get(of_node))
}

async fn of_master(State(context): Shared) -> Answer<Page> {
    let MasterFigures {
        raft,
        statistics,
        evictions,
        versions_lost,
        keys_lacking_replicas,
        sessions,
        cluster_version,
        curves,
        ..
    } = context.master()?.figures();
    let mut page = Page::of_process();
    page.raft(raft);
    page.one(
        "shardwell_cluster_version",
        "The newest version whose commands may be logged.",
        cluster_version.into(),
    );
    page.clients(statistics);
    page.many(
        "shardwell_evictions_total",
        "Keys evicted: dropped, or left to another tier.",
        ["cause", "outcome"],
        evictions,
    );
    page.one(
        "shardwell_versions_lost_total",
        "Published versions that lost a shard with its node.",
        versions_lost,
    );
    if raft.knows_leader
        && let Ok(status) = context.admin.status().await
    {
        let (used, capacity) = fill(status.nodes.iter());
        page.one("master_allocated_bytes", "Bytes in use on all nodes.", used);
        page.one("master_total_capacity_bytes", "Bytes that all nodes lend.", capacity);
        page.one("master_key_count", "Keys in the catalog.", status.objects);
        if raft.is_leader {
            page.one("shardwell_repair_backlog_keys", "Keys that lack replicas.", keys_lacking_replicas);
            page.one("shardwell_sessions", "Open sessions of clients.", sessions);
            page.cluster(&status);
            page.predictions(&curves);
        }
    }
    Ok(page)
}

struct Page(Vec<MetricFamily>);

impl Page {
    fn of_process() -> Self {
        let mut page = Self(Vec::new());
        page.many(
            "shardwell_build_info",
            "The release that runs.",
            ["version"],
            [([env!("CARGO_PKG_VERSION")], 1)],
        );
        let refused = shardwell_transport::net::refused_connections();
        page.one(
            "shardwell_connections_refused_total",
            "Connections closed for their credentials or bytes.",
            refused,
        );
        page
    }

    fn raft(&mut self, raft: RaftState) {
        self.one("shardwell_raft_is_leader", "Whether this master leads.", raft.is_leader.into());
        self.one(
            "shardwell_raft_knows_leader",
            "Whether this master knows a leader.",
            raft.knows_leader.into(),
        );
        self.one("shardwell_raft_term", "The current term.", raft.term);
        self.one("shardwell_raft_voters", "Masters with a vote.", raft.voters);
        self.one("shardwell_raft_last_index", "The last entry in this master's log.", raft.last);
        self.one("shardwell_raft_applied_index", "The last entry in its catalog.", raft.applied);
        self.one("shardwell_raft_snapshot_index", "The last entry in its snapshot.", raft.snapshot);
    }

    fn clients(
        &mut self,
        Statistics { hits, misses, found, absent, stored, refusals, traffic, latency, .. }: Statistics,
    ) {
        let labelled = |(name, count)| ([name], count);
        self.many(
            "shardwell_read_hits_total",
            "Reads that succeeded.",
            ["tier"],
            hits.into_iter().map(labelled),
        );
        self.one("shardwell_read_misses_total", "Reads of what was missing or incomplete.", misses);
        self.many(
            "shardwell_exists_total",
            "Keys asked about.",
            ["result"],
            [(["found"], found), (["absent"], absent)],
        );
        self.one("shardwell_objects_stored_total", "Objects and shards stored.", stored);
        self.many(
            "shardwell_write_refusals_total",
            "Writes that failed.",
            ["cause"],
            refusals.into_iter().map(labelled),
        );
        let bytes = [
            (["shm", "read"], traffic.shm_read),
            (["shm", "write"], traffic.shm_written),
            (["tcp", "read"], traffic.tcp_read),
            (["tcp", "write"], traffic.tcp_written),
            (["rdma", "read"], traffic.rdma_read),
            (["rdma", "write"], traffic.rdma_written),
        ];
        self.many(
            "shardwell_transferred_bytes_total",
            "Payload moved, repairs included.",
            ["path", "direction"],
            bytes,
        );
        self.one(
            "shardwell_rdma_fallbacks_total",
            "Requests that took TCP because RDMA had failed.",
            traffic.rdma_fallbacks,
        );
        let calls = latency.iter().map(|(call, latency)| {
            let mut metric = labelled_metric(["call"], [call]);
            metric.set_histogram(histogram(latency));
            metric
        });
        self.add(
            "shardwell_call_duration_seconds",
            "Whole calls, as clients time them.",
            MetricType::HISTOGRAM,
            calls.collect(),
        );
    }

    fn cluster(&mut self, Status { nodes, away_nodes, away_disks, namespaces, .. }: &Status) {
        let in_state = |state| ([state], nodes.iter().filter(|node| node.state == state).count() as u64);
        self.many(
            "shardwell_nodes",
            "Nodes, by state.",
            ["state"],
            ["serving", "suspect", "draining", "blocked"].map(in_state),
        );
        self.one(
            "shardwell_nodes_away",
            "Silent nodes whose objects are kept for them.",
            away_nodes.len() as u64,
        );
        self.one("shardwell_disks_away", "Disks whose node is down.", away_disks.len() as u64);
        let disks = nodes
            .iter()
            .flat_map(|node| &node.disk)
            .map(|disk| ([&*disk.name, &disk.id, "disk"], disk.used, disk.capacity));
        let tiers = nodes
            .iter()
            .map(|node| ([&*node.name, &node.id, node.tier], node.used, node.capacity))
            .chain(disks);
        // Not `node` or `namespace`, which a Prometheus on Kubernetes sets itself.
        let labels = ["name", "id", "tier"];
        self.many(
            "shardwell_node_used_bytes",
            "Bytes in use.",
            labels,
            tiers.clone().map(|(names, used, _)| (names, used)),
        );
        self.many(
            "shardwell_node_capacity_bytes",
            "Bytes lent.",
            labels,
            tiers.map(|(names, _, capacity)| (names, capacity)),
        );
        let (label, spaces) = (["name"], || namespaces.iter().map(|space| ([&space.name], space)));
        self.many(
            "shardwell_namespace_keys",
            "Keys.",
            label,
            spaces().map(|(name, space)| (name, space.objects)),
        );
        self.many(
            "shardwell_namespace_used_bytes",
            "Bytes that count against a quota.",
            label,
            spaces().map(|(name, space)| (name, space.used)),
        );
        self.many(
            "shardwell_namespace_quota_bytes",
            "Quotas.",
            label,
            spaces().filter_map(|(name, space)| Some((name, space.quota?))),
        );
    }

    fn predictions(&mut self, curves: &[Curve]) {
        let points = curves.iter().flat_map(|curve| {
            FACTORS.iter().zip(curve.predicted).map(|(factor, ratio)| {
                let values = [curve.namespace.to_string(), factor.to_string()];
                let (mut metric, mut gauge) =
                    (labelled_metric(["namespace", "capacity"], values), Gauge::default());
                gauge.set_value(ratio);
                metric.set_gauge(gauge);
                metric
            })
        });
        self.add(
            "shardwell_predicted_hit_ratio",
            "The hit ratio to expect at a multiple of today's capacity.",
            MetricType::GAUGE,
            points.collect(),
        );
    }

    fn one(&mut self, name: &str, help: &str, value: u64) {
        self.many::<0, &str>(name, help, [], [([], value)]);
    }

    /// A counter if its name says so, and else a gauge.
    fn many<const N: usize, V: AsRef<str>>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&str; N],
        rows: impl IntoIterator<Item = ([V; N], u64)>,
    ) {
        let metrics = rows.into_iter().map(|(values, value)| {
            let (mut metric, mut counter, mut gauge) =
                (labelled_metric(labels, values), Counter::default(), Gauge::default());
            counter.set_value(value as f64);
            gauge.set_value(value as f64);
            metric.set_counter(counter);
            metric.set_gauge(gauge);
            metric
        });
        self.add(
            name,
            help,
            if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE },
            metrics.collect(),
        );
    }

    fn add(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        let mut family = MetricFamily::default();
        family.set_name(name.into());
        family.set_help(help.into());
        family.set_field_type(kind);
        family.set_metric(metrics);
        self.0.extend((!family.get_metric().is_empty()).then_some(family));
    }
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        let text = TextEncoder::new().encode_to_string(&self.0);
        let text = text.map_err(|error| (axum::http::StatusCode::INTERNAL_SERVER_ERROR, error.to_string()));
        ([(CONTENT_TYPE, TEXT_FORMAT)], text).into_response()
    }
}

fn labelled_metric<const N: usize>(names: [&str; N], values: [impl AsRef<str>; N]) -> Metric {
    let pairs = names.into_iter().zip(values).map(|(name, value)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value.as_ref().into());
        pair
    });
    Metric::from_label(pairs.collect())
}

fn histogram(latency: &Latency) -> Histogram {
    let buckets = latency.buckets.iter().map(|(bound, calls)| {
        let mut bucket = Bucket::default();
        bucket.set_upper_bound(*bound);
        bucket.set_cumulative_count(*calls);
        bucket
    });
    let mut histogram = Histogram::default();
    histogram.set_bucket(buckets.collect());
    histogram.set_sample_count(latency.calls);
    histogram.set_sample_sum(latency.seconds);
    histogram
}
