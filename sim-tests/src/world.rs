//! The simulated hosts, and the director's hold on them.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::{Rc, Weak},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use futures::future::{OptionFuture, join_all};
use shardwell::{
    Admin, Blocking, Client, Config, Env,
    server::{Master, MasterConfig, Node, NodeConfig},
};
use shardwell_raft::disk::MemoryDisk;
use shardwell_store::NodeId;
use shardwell_transport::{MemoryFile, shm::Sharing};
use tokio::sync::{Notify, watch};
use tracing_subscriber::{EnvFilter, fmt::format::Writer};

use crate::{
    blocking::Caller,
    determinism,
    failure::Failure,
    history::Record,
    kv::Engine,
    network::{PORT, SimNetwork},
    plan::{NAMESPACES, Plan},
    sharing::Machine,
    subscriber::Subscribers,
    training::{RANKS, Trainee},
    volume::SimVolume,
    watcher::Watcher,
    workload::{Mode, Worker},
};

const TICK: Duration = Duration::from_millis(4);
const GRACE: Duration = Duration::from_secs(2);
const WORKERS: usize = 2;
/// The longest that anything may take to happen once the faults are over.
const PATIENCE: Duration = Duration::from_secs(90);
/// A lost ping's timeout, the longest pause between pings, and the ping that succeeds.
const LONGEST_DOUBT: Duration = Duration::from_millis(3500);

pub struct World {
    pub sim: turmoil::Sim<'static>,
    pub plan: Plan,
    pub record: Arc<Record>,
    pub random: Rng,
    /// The masters that belong to the cluster, and one host that waits to replace any of them.
    pub masters: Vec<String>,
    pub spare: String,
    pub nodes: Vec<String>,
    pub clients: Vec<String>,
    pub stage: Rc<Stage>,
    pub watcher: Watcher,
}

/// What the hosts and the director share.
pub struct Stage {
    plan: Plan,
    record: Arc<Record>,
    seeds: RefCell<Rng>,
    master_addresses: String,
    pub disks: RefCell<BTreeMap<String, MemoryDisk>>,
    pub volumes: BTreeMap<String, Arc<SimVolume>>,
    memory_files: BTreeMap<String, MemoryFile>,
    /// What each node was when it last started, or `None` once an operator has drained it.
    pub incarnations: RefCell<BTreeMap<String, Option<NodeId>>>,
    /// Masters that ask to be admitted instead of founding the cluster.
    pub newcomers: RefCell<BTreeSet<String>>,
    /// For each master that has run, whether it now passes for a release that has only version 1.
    is_old: RefCell<BTreeMap<String, bool>>,
    masters: RefCell<BTreeMap<String, Weak<Master>>>,
    nodes: RefCell<BTreeMap<String, Weak<Node>>>,
    /// Each node's signal for a planned stop.
    pub stops: BTreeMap<String, Notify>,
    pub modes: RefCell<BTreeMap<String, watch::Sender<Mode>>>,
    /// Clients that have stopped working and read every key.
    pub rested: Cell<usize>,
    /// Operators' commands that have not returned.
    pub operators: Cell<usize>,
    pub subscribers: Subscribers,
}

pub fn address(host: &str) -> String {
    format!("{host}:{PORT}")
}

fn addresses(hosts: &[String]) -> String {
    hosts.iter().map(|host| address(host)).collect::<Vec<_>>().join(",")
}

impl World {
    pub fn new(plan: Plan) -> Self {
        if let Ok(filter) = std::env::var("SHARDWELL_LOG") {
            let clock: fn(&mut Writer<'_>) -> std::fmt::Result =
                |writer| write!(writer, "{:8.3?}", determinism::elapsed());
            let filter =
                if filter.contains('=') { filter } else { format!("shardwell={filter},turmoil=info") };
            tracing_subscriber::fmt()
                .with_timer(clock)
                .with_ansi(false)
                .with_env_filter(EnvFilter::new(filter))
                .init();
        }
        let mut builder = turmoil::Builder::new();
        builder.rng_seed(plan.seed).tick_duration(TICK).simulation_duration(Duration::MAX).tcp_capacity(1024);
        let sim = builder.min_message_latency(Duration::ZERO).max_message_latency(plan.latency).build();
        let named =
            |role: &str, count| (0..count).map(|number| format!("{role}{number}")).collect::<Vec<_>>();
        let (mut masters, nodes, clients) =
            (named("master", plan.masters + 1), named("node", plan.nodes), named("client", plan.clients));
        let (record, mut random) = (Arc::new(Record::default()), Rng::with_seed(!plan.seed));
        let stage = Rc::new(Stage {
            plan,
            record: record.clone(),
            seeds: RefCell::new(random.fork()),
            master_addresses: addresses(&masters),
            disks: Default::default(),
            volumes: (nodes.iter().filter(|_| plan.disk_size > 0))
                .map(|node| {
                    (node.clone(), Arc::new(SimVolume::new(plan.disk_size, plan.sync_time.min(2 * TICK))))
                })
                .collect(),
            memory_files: (nodes.iter().filter(|_| plan.has_memory_files))
                .map(|node| (node.clone(), MemoryFile::unnamed().expect("a memfd can be made")))
                .collect(),
            incarnations: Default::default(),
            newcomers: Default::default(),
            is_old: Default::default(),
            masters: Default::default(),
            nodes: Default::default(),
            stops: nodes.iter().map(|node| (node.clone(), Notify::new())).collect(),
            modes: Default::default(),
            rested: Cell::new(0),
            operators: Cell::new(0),
            subscribers: Subscribers::default(),
        });
        let spare = masters.remove(plan.masters);
        let mut world = Self {
            sim,
            plan,
            record,
            random,
            masters,
            spare,
            nodes,
            clients,
            stage,
            watcher: Watcher::default(),
        };
        world.add_hosts();
        world
    }

    fn add_hosts(&mut self) {
        for name in self.masters.iter().chain([&self.spare]) {
            let (stage, host, founders) = (self.stage.clone(), name.clone(), addresses(&self.masters));
            self.sim.host(name.as_str(), move || stage.clone().master(host.clone(), founders.clone()));
        }
        self.sim.crash(self.spare.as_str());
        // Few machines, so that some clients and nodes share memory and some do not.
        let machines: Vec<_> = (0..2).map(|number| Machine::new(format!("machine{number}"))).collect();
        for name in self.nodes.iter().chain(&self.clients) {
            let machine = match (self.random.usize(..2), self.plan.version_nodes()) {
                (_, apart @ [_, ..]) if self.nodes.contains(name) => usize::from(apart.contains(&&**name)),
                (drawn, _) => drawn,
            };
            let (stage, host, machine) = (self.stage.clone(), name.clone(), machines[machine].clone());
            if self.nodes.contains(name) {
                self.sim.host(name.as_str(), move || stage.clone().node(host.clone(), machine.clone()));
            } else {
                stage.modes.borrow_mut().insert(name.clone(), watch::Sender::new(Mode::Work));
                self.sim.host(name.as_str(), move || stage.clone().client(host.clone(), machine.clone()));
            }
        }
    }

    pub fn hosts(&self) -> Vec<String> {
        self.masters.iter().chain([&self.spare]).chain(&self.nodes).chain(&self.clients).cloned().collect()
    }

    /// Every pair of hosts.
    pub fn links(&self) -> Vec<(String, String)> {
        let hosts = self.hosts();
        (0..hosts.len())
            .flat_map(|a| (0..a).map(move |b| (a, b)))
            .map(|(a, b)| (hosts[a].clone(), hosts[b].clone()))
            .collect()
    }

    /// Every message then takes between no time and `longest`.
    pub fn set_latency(&self, longest: Duration) {
        for (a, b) in self.links() {
            self.sim.set_link_latency(&*a, &*b, Duration::ZERO);
            self.sim.set_link_max_message_latency(&*a, &*b, longest);
        }
    }

    pub fn run_for(&mut self, time: Duration) -> Result<(), Failure> {
        let end = self.sim.elapsed() + time;
        while self.sim.elapsed() < end {
            determinism::advance_to(self.sim.elapsed());
            self.sim.step()?;
            if self.sim.elapsed().as_millis().is_multiple_of(10 * TICK.as_millis())
                && let Some(leader) = self.leader().and_then(|host| self.master(&host))
            {
                let has_old_master =
                    self.masters.iter().any(|host| self.stage.is_old.borrow().get(host) == Some(&true));
                self.watcher.look(&leader.replica().catalog(), &self.plan, has_old_master)?;
            }
        }
        Ok(())
    }

    /// Runs until `unmet` has nothing to complain of, and fails with its complaint if that takes too long.
    pub fn run_until(&mut self, unmet: impl Fn(&Self) -> Result<(), String>) -> Result<(), Failure> {
        let end = self.sim.elapsed() + PATIENCE;
        while let Err(complaint) = unmet(self) {
            if self.sim.elapsed() >= end {
                return Err(format!("no convergence by {end:?}: {complaint}").into());
            }
            self.run_for(25 * TICK)?;
        }
        Ok(())
    }

    /// Like `run_until`, but it stops within a tick of the condition's coming true.
    pub fn run_until_at_once(&mut self, is_met: impl Fn(&Self) -> bool) -> Result<(), Failure> {
        let end = self.sim.elapsed() + PATIENCE;
        while !is_met(self) && self.sim.elapsed() < end {
            self.run_for(TICK)?;
        }
        Ok(())
    }

    /// Starts an operator's command on a host of its own, which no fault touches.
    pub fn operate(&mut self, command: impl AsyncFnOnce(Admin) + 'static) {
        let (stage, host) = (self.stage.clone(), format!("operator{}", self.random.u32(..)));
        stage.operators.update(|count| count + 1);
        self.sim.client(host, async move {
            command(Admin::in_env(&stage.master_addresses, PATIENCE, stage.env(None))?).await;
            stage.operators.update(|count| count - 1);
            Ok(())
        });
    }

    /// Starts a client on a host of its own, which no fault touches.
    pub fn visit(&mut self, work: impl AsyncFnOnce(Client) -> turmoil::Result + 'static) {
        let (stage, host) = (self.stage.clone(), format!("visitor{}", self.random.u32(..)));
        self.sim.client(host, async move {
            let mut config = Config::cluster(&stage.master_addresses);
            (config.timeout, config.env) = (PATIENCE, stage.env(None));
            config.transport = Some(shardwell::Transport::Auto);
            work(Client::start(config).await?).await
        });
    }

    pub fn tell_clients(&self, mode: Mode) {
        for client in self.stage.modes.borrow().values() {
            client.send_replace(mode);
        }
    }

    pub fn master(&self, host: &str) -> Option<Rc<Master>> {
        self.stage.masters.borrow().get(host)?.upgrade()
    }

    pub fn node(&self, host: &str) -> Option<Rc<Node>> {
        self.stage.nodes.borrow().get(host)?.upgrade()
    }

    /// The master that leads in the highest term.
    pub fn leader(&self) -> Option<String> {
        let term = |host: &String| Some((self.master(host)?.replica().leading_term()?, host.clone()));
        self.masters.iter().filter_map(term).max().map(|(_, host)| host)
    }
}

impl Stage {
    fn env(&self, machine: Option<Machine>) -> Env {
        let is_old = self.plan.upgrading && self.seeds.borrow_mut().bool();
        self.env_of_release(machine, is_old)
    }

    /// A founder may be old until it restarts. A lone master is not, since it asks nobody before it raises the version.
    fn master_env(&self, host: &str) -> Env {
        let is_founding = !self.is_old.borrow().contains_key(host) && !self.newcomers.borrow().contains(host);
        let is_old =
            self.plan.upgrading && self.plan.masters > 1 && is_founding && self.seeds.borrow_mut().bool();
        self.is_old.borrow_mut().insert(host.into(), is_old);
        self.env_of_release(None, is_old)
    }

    fn env_of_release(&self, machine: Option<Machine>, is_old: bool) -> Env {
        let sharing = machine.map(|machine| Arc::new(machine) as Arc<dyn Sharing>);
        let mut network = SimNetwork::new(self.record.clone(), is_old, self.plan.lookup_time);
        network.hides_refusals = sharing.is_none() && !self.plan.rejects_probes;
        Env::new(Arc::new(network), sharing, self.seeds.borrow_mut().u64(..))
    }

    async fn master(self: Rc<Self>, host: String, founders: String) -> turmoil::Result {
        let (mut config, plan) = (MasterConfig::new(address(&host)), self.plan);
        if self.newcomers.borrow().contains(&host) {
            config.join = Some(self.master_addresses.clone());
        } else {
            config.peers = Some(founders);
        }
        (config.lease_ttl, config.node_ttl, config.sync) = (plan.lease_ttl, plan.node_ttl, plan.sync);
        (config.max_keys, config.eviction) = (plan.max_keys, plan.eviction);
        config.rejoin_ttl = plan.rejoin_ttl;
        config.event_history = plan.event_history.unwrap_or(config.event_history);
        (config.snapshot_after, config.env) = (plan.snapshot_after, self.master_env(&host));
        let disk = self
            .disks
            .borrow_mut()
            .entry(host.clone())
            .or_insert_with(|| MemoryDisk::with_sync_time(plan.sync_time))
            .clone();
        let master = Rc::new(Master::start_on(config, Arc::new(disk)).await?);
        self.masters.borrow_mut().insert(host, Rc::downgrade(&master));
        Err(master.failure().await.into())
    }

    async fn node(self: Rc<Self>, host: String, machine: Machine) -> turmoil::Result {
        let mut config = NodeConfig::new(&self.master_addresses, self.plan.node_memory);
        (config.listen, config.name, config.env) =
            (address(&host), Some(host.clone()), self.env(Some(machine)));
        config.volume = self.volumes.get(&host).map(|volume| volume.clone() as _);
        config.memory_file = self.memory_files.get(&host).cloned();
        let node = Rc::new(Node::start(config).await?);
        self.note_start(&host, node.incarnation());
        self.nodes.borrow_mut().insert(host.clone(), Rc::downgrade(&node));
        let is_told_to_stop = tokio::select! {
            biased;
            () = node.drained() => false,
            () = self.stops[&host].notified() => true,
        };
        if let Some(node) = Rc::into_inner(node).filter(|_| is_told_to_stop) {
            node.leave(GRACE).await;
            self.record.count("planned stops", 1);
        }
        std::future::pending().await
    }

    fn note_start(&self, host: &str, now: Option<NodeId>) {
        let mut incarnations = self.incarnations.borrow_mut();
        match incarnations.get(host).copied() {
            Some(None) => return,
            Some(before) if before == now => self.record.count("warm restarts", 1),
            Some(_) if self.plan.restarts_are_warm() => {
                self.record.violation(format!("{host} came back empty"))
            }
            _ => {}
        }
        incarnations.insert(host.into(), now);
    }

    async fn client(self: Rc<Self>, host: String, machine: Machine) -> turmoil::Result {
        let namespace = self.plan.namespaces[host["client".len()..].parse::<usize>()?];
        let admin = Admin::in_env(&self.master_addresses, PATIENCE, self.env(None))?;
        while self.plan.quota.is_some() && admin.set_quota(NAMESPACES[1], self.plan.quota).await.is_err() {}
        let client = loop {
            let mut config = Config::cluster(&self.master_addresses);
            (config.timeout, config.transport) = (self.plan.call_timeout, Some(shardwell::Transport::Auto));
            (config.env, config.namespace) = (self.env(Some(machine.clone())), Some(namespace.into()));
            config.listen = format!("{host}:0");
            match Client::start(config).await {
                Err(shardwell::Error::Unavailable(_)) => {}
                started => break started?,
            }
        };
        if self.plan.event_history.is_some() {
            let (stage, host, client) = (self.clone(), host.clone(), client.clone());
            tokio::task::spawn_local(async move {
                stage.subscribers.follow_forever(&host, &client, &stage.record).await
            });
        }
        let blocking = self
            .plan
            .blocking
            .then(|| Caller(Arc::new(Blocking::around(client.clone())), self.record.clone()));
        let worker = || Worker {
            blocking: blocking.clone(),
            client: client.clone(),
            namespace,
            plan: self.plan,
            record: self.record.clone(),
            mode: self.modes.borrow()[&host].subscribe(),
            random: self.seeds.borrow_mut().fork(),
        };
        let trainee = || {
            let Worker { client, record, mode, random, .. } = worker();
            Trainee {
                client,
                record,
                mode,
                random,
                publishing: self.plan.publishing,
                reckless: self.plan.reckless,
            }
        };
        let engine = || {
            let Worker { client, record, mode, random, .. } = worker();
            Engine { client, record, mode, random, timeout: self.plan.call_timeout }
        };
        let rank = (0..RANKS).find(|rank| self.plan.training && host == format!("client{rank}"));
        futures::join!(
            join_all((0..WORKERS).map(|_| worker().run())),
            OptionFuture::from(rank.map(|rank| trainee().publish_forever(rank, self.plan.version_nodes()))),
            OptionFuture::from(self.plan.training.then(|| trainee().pull_forever())),
            OptionFuture::from(self.plan.kv.then(|| engine().run())),
        );
        // A ping that a partition swallowed keeps its node down for this client until it has timed out.
        let began = tokio::time::Instant::now();
        while client.has_doubts() {
            if began.elapsed() > LONGEST_DOUBT {
                return Err("a client still doubts a node after the cluster has settled".into());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        if !worker().read_everything().await {
            return Err("a read failed after the cluster had settled".into());
        }
        self.rested.set(self.rested.get() + 1);
        std::future::pending().await
    }
}
