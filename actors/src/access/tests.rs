//! Callers that send what the real client never would, to a real master and node.

use std::{io, sync::Arc, time::Duration};

use shardwell_raft::disk::MemoryDisk;
use shardwell_store::{
    AllocationId, Extent, Found, GroupId, Key, Namespace, NodeId, Object, Policy, SessionId, Ticket, Touch,
    WriterId,
    catalog::{Copied, Interest, Mode, Outcome, Purpose, Put, RequestId},
    eviction::Need,
    liveness::Progress,
    models::{self, Change, Terms, Which},
    repair::Job,
    v1::Convert,
};
use shardwell_transport::{
    Engine, Memory, Plan, Source, Target,
    net::{self, InProcess, Service, rpc::Link},
    tcp,
};
use tarpc::client::Channel;
use tokio::time::{Instant, sleep};

use super::*;
use crate::{
    Client, Config, Env, Removal,
    cluster::LeaderClient,
    protocol::{
        Allocate, Applied, ClientBeat, LookupOptions, MasterRequest, MasterResponse, NodeBeat, NodeRpcClient,
        NodeRpcRequest, NodeRpcResponse, Report, Request, Urgency, request, requests, v1,
    },
    server::{Master, MasterConfig, Node, NodeConfig},
};

const MASTER: &str = "master:1";
const LIMIT: Duration = Duration::from_secs(5);
const TICKET: Ticket = Ticket { writer: WriterId(7), number: 0 };
const SECRET: [u8; 100] = [0x5e; 100];
/// Each token is its name. The master's own is `admin`.
const GRANTS: &str = "
    node = { role = 'node', tokens = 'node' }
    write = { role = 'write', tokens = 'write' }
    read = { role = 'read', tokens = 'read' }
    a = { role = 'write', namespaces = ['a', 'default'], tokens = 'a' }
    b = { role = 'write', namespaces = 'b', tokens = 'b' }
    b-read = { role = 'read', namespaces = 'b', tokens = 'b-read' }
";

struct Cluster {
    master: Master,
    node: Node,
    network: Arc<InProcess>,
    _grants: tempfile::NamedTempFile,
}

struct Caller {
    env: Env,
    leader: LeaderClient,
    node: NodeId,
    address: String,
    session: SessionId,
    sequence: u64,
}

fn env_of(network: &Arc<InProcess>, token: &str, grants: Option<&Path>) -> Env {
    let access =
        Access { token: Token::new(token).ok(), grants: grants.map(Into::into), ..Access::default() };
    let seed = token.bytes().map(u64::from).sum();
    Env::new(network.clone(), None, seed).secured(&access).unwrap()
}

fn space(name: &str) -> Namespace {
    name.parse().unwrap()
}

fn key(namespace: &str, name: &str) -> Key {
    space(namespace).add_namespace(name.into())
}

fn object(extents: &[Extent]) -> Object {
    let policy = Policy { replicas: 1, ..Policy::default() };
    Object {
        size: extents.iter().map(|extent| extent.len).sum(),
        policy,
        tensor: None,
        extents: extents.into(),
    }
}

fn terms(namespace: &str) -> Terms {
    Terms { model: space(namespace).add_to_model("m"), step: 1, ranks: 1, keep: 1 }
}

impl Cluster {
    async fn start() -> Self {
        let (network, grants) = (Arc::default(), tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&grants, GRANTS).unwrap();
        let env = |token| env_of(&network, token, Some(grants.path()));
        let config = MasterConfig { env: env("admin"), ..MasterConfig::new(MASTER) };
        let master = Master::start_on(config, Arc::new(MemoryDisk::default())).await.unwrap();
        let node =
            Node::start(NodeConfig { env: env("node"), ..NodeConfig::new(MASTER, 1 << 16) }).await.unwrap();
        Self { master, node, network, _grants: grants }
    }

    async fn client(&self, token: &str, namespace: &str) -> Client {
        let (env, namespace) = (env_of(&self.network, token, None), Some(namespace.into()));
        Client::start(Config { env, namespace, ..Config::cluster(MASTER) }).await.unwrap()
    }

    async fn caller(&self, token: &str) -> Caller {
        let env = env_of(&self.network, token, None);
        let leader = LeaderClient::new(env.network.clone(), MASTER).unwrap();
        let session =
            leader.call(request!(Client::OpenSession { nonce: 1 }), Instant::now() + LIMIT).await.unwrap();
        let (node, address) = (self.node.incarnation().unwrap(), self.node.address().into());
        let caller = Caller { env, leader, node, address, session, sequence: 0 };
        caller.ask(request!(Client::Heartbeat { beat: beat(session, 0), wants_map: false })).await;
        caller
    }

    /// Stores `SECRET` in the namespace `b`.
    async fn secret(&self) -> (Client, Extent) {
        let owner = self.client("b", "b").await;
        owner.put("secret", &SECRET).await.unwrap();
        (owner, self.caller("b").await.find(key("b", "secret")).await.unwrap().parts[0].extents[0])
    }
}

/// It says that the first `finished` tickets of `TICKET`'s writer are.
fn beat(session: SessionId, finished: u64) -> ClientBeat {
    let (progress, report) =
        (Progress { next: finished, open: Vec::new() }, Report { round: 0, growth: vec![].into() });
    ClientBeat { session, writer: TICKET.writer, progress, report, map: None, traffic: vec![].into() }
}

fn touching(touch: Touch) -> LookupOptions {
    LookupOptions { touch, may_be_early: false }
}

impl Caller {
    async fn ask<T: Send>(&self, request: Request<T>) -> T {
        self.leader.call(request, Instant::now() + LIMIT).await.unwrap()
    }

    async fn change(&self, change: Change) -> Option<models::Summary> {
        self.ask(request!(Client::ChangeModel { change })).await.unwrap()
    }

    async fn find(&self, key: Key) -> Option<Found> {
        self.ask(request!(Client::Lookup { keys: vec![key].into(), options: touching(Touch::Peek) }))
            .await
            .found
            .remove(0)
    }

    async fn may_ask_master(&self, request: MasterRequest) -> bool {
        let link = Link::<Channel<MasterRequest, MasterResponse>>::new(
            self.env.network.clone(),
            MASTER,
            Service::Master,
        );
        let send = async |master: Channel<_, _>, context| master.call(context, request).await;
        is_allowed(link.call(LIMIT, send).await)
    }

    async fn ask_node(&self, request: NodeRpcRequest) -> io::Result<NodeRpcResponse> {
        let send = async |node: Channel<_, _>, context| node.call(context, request).await;
        self.node_link().call(LIMIT, send).await
    }

    fn node_link(&self) -> Link<Channel<NodeRpcRequest, NodeRpcResponse>> {
        Link::new(self.env.network.clone(), &self.address, Service::Node)
    }

    async fn allocate(&self, size: u64) -> Extent {
        let request =
            Allocate { node: self.node, ticket: TICKET, sizes: vec![size], urgency: Urgency::FreeRoomOnly };
        let send = async |node: NodeRpcClient, context| node.allocate(context, request).await;
        self.node_link().call(LIMIT, send).await.unwrap().unwrap().extents.remove(0).unwrap()[0]
    }

    async fn transfer<A: shardwell_transport::Access>(&self, at: Extent, memory: Memory<'_, A>) -> bool {
        let mut plan = Plan::default();
        plan.push_pieces(&[memory], 0..at.len).unwrap();
        let placed = plan.placed(0..at.len, at.offset);
        let request = tcp::requests([(at.id, &placed)].into_iter(), u64::MAX).remove(0);
        let connections = tcp::Connections::new(self.env.network.clone(), self.node, self.address.clone());
        let valid = connections.exchange(&Engine::default(), &request, Instant::now() + LIMIT).await;
        valid.is_ok_and(|valid| valid == [true])
    }

    /// What came over the wire, whether or not the node called it valid.
    async fn read(&self, at: Extent) -> (bool, Vec<u8>) {
        let mut bytes = vec![0; at.len as usize];
        (self.transfer(at, Target::from(&mut bytes[..])).await, bytes)
    }

    async fn write(&self, at: Extent, byte: u8) -> bool {
        self.transfer(at, Source::from(&vec![byte; at.len as usize][..])).await
    }

    async fn commit(&mut self, key: Key, object: Object) -> Outcome {
        self.sequence += 1;
        let request = RequestId { session: self.session, slot: 0, sequence: self.sequence };
        let puts = vec![Put { key, object, mode: Mode::Create }].into();
        let Applied::Outcomes(outcomes) = self.ask(request!(Client::Put { request, puts })).await else {
            panic!()
        };
        outcomes[0]
    }
}

fn is_allowed<T>(answer: io::Result<T>) -> bool {
    answer.inspect_err(|error| assert!(net::is_forbidden(error), "{error}")).is_ok()
}

#[tokio::test(start_paused = true)]
async fn each_method_of_a_master_is_refused_to_all_but_these() {
    use requests::{Admin as A, Client as C, Node as N};
    let cluster = Cluster::start().await;
    let (node, disk, ours) = (NodeId(0), NodeId(0), || key("b", "key"));
    let info = cluster.master.replica().catalog().nodes().next().unwrap().1.clone();
    let info = shardwell_store::NodeInfo { capacity: 0, ..info };
    let beat =
        NodeBeat { node, used: 0, allocated: 0, freed: Default::default(), is_stopping: false, slowdown: 1 };
    let request = RequestId { session: SessionId(0), slot: 0, sequence: 0 };
    let extent = Extent { node, id: AllocationId::new(0, 1), offset: 0, len: 1 };
    let copy = |extents: &[Extent]| Copied {
        key: ours(),
        source: extent,
        extents: extents.into(),
        purpose: Purpose::Move,
    };
    let events = |namespace: Option<&str>, prefix: &[u8]| C::Events {
        interest: Interest { namespace: namespace.map(space), prefix: prefix.into(), lists: true },
        cursor: None,
        wait: Duration::ZERO,
        nonce: 0,
    };
    let change = |change| C::ChangeModel { change };
    let of_clients = |requests: Vec<C>| Vec::from_iter(requests.into_iter().map(MasterRequest::Client));
    let need = Need { required: 0, wanted: 0, disk: None };
    let table = [
        (
            "b-read b read write node admin",
            of_clients(vec![
                C::Lookup { keys: vec![ours()].into(), options: touching(Touch::Peek) },
                C::Lookup {
                    keys: vec![models::shard_key(1, 0, 0, &space("b"), b"w")].into(),
                    options: touching(Touch::Peek),
                },
                C::Exists { keys: vec![ours()].into(), touch: Touch::Peek },
                C::List { prefix: ours(), after: None },
                C::Versions { model: Some(terms("b").model), seen: None },
                events(Some("b"), b""),
                C::EngineKinds { namespace: space("b"), model: "m".into() },
                C::ReportEngine {
                    reporter: TICKET.writer,
                    activity: Default::default(),
                    kind: Some((space("b"), Vec::new())),
                },
                change(Change::Open { model: terms("b").model, which: Which::Latest, holder: TICKET }),
            ]),
        ),
        (
            "read write node admin",
            of_clients(vec![
                C::Lookup { keys: vec![key("a", "key"), ours()].into(), options: touching(Touch::Peek) },
                C::List { prefix: b"\xffspaceb".into(), after: None },
                events(None, b""),
                events(Some("default"), b"\xffspace"),
            ]),
        ),
        ("read write node admin", [A::History {}, A::Engines {}].map(MasterRequest::Admin).into()),
        (
            "b write node admin",
            of_clients(vec![
                C::Put {
                    request,
                    puts: vec![Put { key: ours(), object: object(&[]), mode: Mode::Create }].into(),
                },
                C::Remove { request, keys: vec![ours()].into(), spared: Default::default() },
                C::Reserve { holder: TICKET, keys: vec![(ours(), 1)].into(), mode: Mode::Create },
                C::AddReplicas { copies: vec![copy(&[])].into() },
                change(Change::Enlist { terms: terms("b"), rank: 0, holder: TICKET }),
            ]),
        ),
        (
            "a b write node admin",
            of_clients(vec![
                change(Change::Retire(vec![])),
                change(Change::Lose(0)),
                change(Change::Publish { id: 0, tensors: 0, bytes: 0 }),
            ]),
        ),
        ("write node admin", of_clients(vec![C::AddReplicas { copies: vec![copy(&[extent])].into() }])),
        (
            "node admin",
            [
                N::Join { nonce: 0, info: info.clone() },
                N::Heartbeat { beat },
                N::AuditExtents { node, claims: vec![].into() },
                N::MakeRoom { beat, need },
                N::TakeRepairs { node },
                N::Drain { node, cache: true },
                N::Unsaved { node, from: 0, wanted: None },
                N::Leave { node },
                N::Floor { disk },
                N::Rejoin { node, epoch: 0, info: info.clone() },
                N::Resume { disk, floor: 0, info },
                N::Extents { disk, from: 0 },
                N::ReportDamage { disk, ids: vec![].into() },
                N::MarkDiskOffline { disk },
                N::Readable { namespaces: vec![].into(), ranges: vec![].into() },
            ]
            .map(MasterRequest::Node)
            .into(),
        ),
        (
            "admin",
            [
                A::RemoveMaster { address: "nobody:1".into() },
                A::SetQuota { namespace: space("b"), quota: None },
            ]
            .map(MasterRequest::Admin)
            .into(),
        ),
    ];
    for token in ["a", "b", "b-read", "read", "write", "node", "admin"] {
        let caller = cluster.caller(token).await;
        for (allowed, requests) in &table {
            for request in requests {
                let expected = allowed.split(' ').any(|name| name == token);
                assert_eq!(caller.may_ask_master(request.clone()).await, expected, "{token}: {request:?}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_method_of_a_node_is_refused_to_all_but_these() {
    let cluster = Cluster::start().await;
    let job = || -> v1::types::Job {
        Job { key: key("b", "key"), source: object(&[]), evict: false, purpose: Purpose::Add }.convert()
    };
    for token in ["a", "b", "b-read", "read", "write", "node"] {
        let caller = cluster.caller(token).await;
        let request = Allocate { node: caller.node, ticket: TICKET, sizes: vec![], urgency: Urgency::Evict };
        for (allowed, request) in [
            ("a b b-read read write node", NodeRpcRequest::Masters {}),
            ("b b-read read write node", NodeRpcRequest::Promote { jobs: vec![job()].into() }),
            ("a b write node", NodeRpcRequest::Allocate { request }),
            ("b write node", NodeRpcRequest::Copy { job: job() }),
            ("node", NodeRpcRequest::Vouch { tenant: token.into(), extents: vec![].into() }),
        ] {
            let (expected, shown) =
                (allowed.split(' ').any(|name| name == token), format!("{token}: {request:?}"));
            assert_eq!(is_allowed(caller.ask_node(request).await), expected, "{shown}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_reads_no_byte_outside_its_own_values() {
    let cluster = Cluster::start().await;
    let (mut a, (_owner, secret)) = (cluster.caller("a").await, cluster.secret().await);
    let own = a.allocate(10).await;
    assert!(a.write(own, 1).await && a.commit(key("a", "own"), object(&[own])).await == Outcome::Done);
    assert_eq!(a.read(own).await, (true, vec![1; 10]));
    for forged in [
        secret,
        Extent { id: own.id, ..secret },
        Extent { len: 11, ..own },
        Extent { offset: 0, len: 200, ..own },
    ] {
        assert_eq!(a.read(forged).await, (false, vec![0; forged.len as usize]), "{forged:?}");
    }
    for token in ["b-read", "read"] {
        assert_eq!(cluster.caller(token).await.read(secret).await, (true, SECRET.into()));
    }
}

#[tokio::test(start_paused = true)]
async fn only_its_owner_writes_or_commits_an_extent() {
    let cluster = Cluster::start().await;
    let (mut a, mut b) = (cluster.caller("a").await, cluster.caller("b").await);
    let (theirs, own) = (b.allocate(100).await, a.allocate(100).await);
    assert!(b.write(theirs, 2).await && a.write(own, 1).await);
    for token in ["a", "b-read", "read"] {
        assert!(!cluster.caller(token).await.write(theirs, 9).await, "{token}");
    }
    assert!(
        !a.write(Extent { id: own.id, ..theirs }, 9).await && !a.write(Extent { len: 101, ..own }, 9).await
    );
    let unborn = AllocationId::new(theirs.id.slot(), u32::MAX);
    for forged in
        [theirs, Extent { id: own.id, ..theirs }, Extent { len: 128, ..own }, Extent { id: unborn, ..own }]
    {
        assert_eq!(a.commit(key("a", "stolen"), object(&[forged])).await, Outcome::StaleExtent, "{forged:?}");
    }
    assert_eq!(b.commit(key("b", "key"), object(&[theirs])).await, Outcome::Done);
    assert_eq!(b.read(theirs).await, (true, vec![2; 100]));
}

#[tokio::test(start_paused = true)]
async fn a_retry_of_a_commit_gets_the_first_answer_after_its_node_has_gone() {
    let cluster = Cluster::start().await;
    let mut a = cluster.caller("a").await;
    let own = a.allocate(1).await;
    assert!(a.write(own, 1).await && a.commit(key("a", "key"), object(&[own])).await == Outcome::Done);
    drop(cluster.node);
    a.sequence -= 1;
    assert_eq!(a.commit(key("a", "key"), object(&[own])).await, Outcome::Done);
}

#[tokio::test(start_paused = true)]
async fn memory_that_held_anothers_bytes_shows_none_of_them() {
    let cluster = Cluster::start().await;
    let (owner, secret) = cluster.secret().await;
    owner.remove(["secret"], Removal::Always).await.unwrap();
    while cluster.node.holds(secret.id) {
        sleep(Duration::from_millis(50)).await;
    }
    let mut a = cluster.caller("a").await;
    let own = a.allocate(100).await;
    assert_eq!((own.offset, a.read(own).await), (secret.offset, (false, vec![0; 100])));
    assert_eq!(a.commit(key("a", "key"), object(&[own])).await, Outcome::StaleExtent);
    assert!(a.write(Extent { offset: own.offset + 99, len: 1, ..own }, 1).await);
    assert_eq!(a.commit(key("a", "key"), object(&[own])).await, Outcome::Done);
    assert_eq!(a.read(own).await, (true, [&[0; 99][..], &[1]].concat()));
}

#[tokio::test(start_paused = true)]
async fn a_node_copies_nothing_for_a_tenant_but_what_the_key_holds() {
    let cluster = Cluster::start().await;
    let env = env_of(&cluster.network, "node", Some(cluster._grants.path()));
    let (mut a, (_owner, secret)) = (cluster.caller("a").await, cluster.secret().await);
    let own = a.allocate(100).await;
    assert!(a.write(own, 1).await && a.commit(key("a", "own"), object(&[own])).await == Outcome::Done);
    let other = Node::start(NodeConfig { env, ..NodeConfig::new(MASTER, 1 << 12) }).await.unwrap();
    a.address = other.address().into();
    // The catalog compares only the first extent, and the node may read either replica.
    let forged = Object { size: 100, ..object(&[own, secret]) };
    for (source, expected) in [(forged, Outcome::Missing), (object(&[own]), Outcome::Done)] {
        let job = Job { key: key("a", "own"), source, evict: false, purpose: Purpose::Add }.convert();
        let Ok(NodeRpcResponse::Copy(Ok(outcome))) = a.ask_node(NodeRpcRequest::Copy { job }).await else {
            panic!()
        };
        assert_eq!(Convert::<Outcome>::convert(outcome), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn sessions_tickets_and_leases_of_others_are_out_of_reach() {
    let cluster = Cluster::start().await;
    for owner in ["b", "write"] {
        let mut owner = cluster.caller(owner).await;
        let (leased, pending, name) =
            (owner.allocate(10).await, owner.allocate(10).await, format!("{:?}", owner.session));
        let (stored, staged) = (key("b", &name), key("b", &(name + " staged")));
        assert!(
            owner.write(leased, 1).await
                && owner.commit(stored.clone(), object(&[leased])).await == Outcome::Done
        );
        let hold = request!(Client::Lookup {
            keys: vec![stored.clone()].into(),
            options: touching(Touch::Hold(TICKET, 60_000))
        });
        let version = owner.ask(hold).await.found.remove(0).unwrap().version;
        let (request, keys) =
            (RequestId { session: owner.session, slot: 1, sequence: 0 }, vec![stored].into());
        owner.ask(request!(Client::Remove { request, keys, spared: Default::default() })).await;
        let keys = vec![(staged.clone(), 10)].into();
        owner.ask(request!(Client::Reserve { holder: TICKET, keys, mode: Mode::Create })).await;

        for other in ["a", "b-read", "read"] {
            let other = cluster.caller(other).await;
            other.ask(request!(Client::Release { leases: vec![(TICKET, version)].into() })).await;
            other.ask(request!(Client::Unreserve { keys: vec![(TICKET, None)].into() })).await;
            other.ask(request!(Client::CloseSession { beat: beat(owner.session, 9) })).await;
        }
        let request = RequestId { session: owner.session, slot: 0, sequence: u64::MAX };
        let usurp = request!(Client::Put { request, puts: vec![].into() });
        assert!(matches!(cluster.caller("a").await.ask(usurp).await, Applied::UnknownSession));
        sleep(Duration::from_secs(3)).await;

        assert!(owner.find(staged.clone()).await.unwrap().is_staged());
        assert_eq!(owner.read(leased).await, (true, vec![1; 10]));
        assert!(!cluster.caller("a").await.read(leased).await.0);
        assert!(
            owner.write(pending, 1).await && owner.commit(staged, object(&[pending])).await == Outcome::Done
        );
    }
}

#[tokio::test(start_paused = true)]
async fn versions_and_groups_of_others_are_out_of_reach() {
    let cluster = Cluster::start().await;
    let (mut a, mut b) = (cluster.caller("a").await, cluster.caller("b").await);
    let id = b.change(Change::Enlist { terms: terms("b"), rank: 0, holder: TICKET }).await.unwrap().id;
    let shard = |namespace, number| models::shard_key(id, 0, number, &space(namespace), b"secret name");
    // As many as one page of a listing passes over.
    let puts = (0..4096)
        .map(|number| Put { key: shard("b", number), object: object(&[]), mode: Mode::Create })
        .collect();
    b.ask(request!(Client::Put { request: RequestId { session: b.session, slot: 1, sequence: 0 }, puts }))
        .await;

    assert_eq!(a.commit(shard("a", 0), object(&[])).await, Outcome::Missing);
    assert_eq!(a.change(Change::Fail { id, cause: "no".into() }).await, None);
    b.change(Change::Finish { id, rank: 0, shards: 4096 }).await;
    b.change(Change::Publish { id, tensors: 1, bytes: 0 }).await;
    a.change(Change::Retire(vec![id])).await;
    a.change(Change::Lose(id)).await;
    let versions = || request!(Client::Versions { model: None, seen: None });
    assert!(matches!(b.ask(versions()).await.1[0].state, models::State::Published { .. }));
    assert_eq!(a.ask(versions()).await.1, []);
    let shards = || request!(Client::Shards { version: id, after: None });
    assert_eq!((a.ask(shards()).await.shards.len(), b.ask(shards()).await.shards.len()), (0, 4096));
    let page = a.ask(request!(Client::List { prefix: Key::default(), after: None })).await;
    assert_eq!(page.after, Some(models::key_prefix(id + 1).into()));
    let interest = Interest { namespace: Some(space("default")), prefix: Key::default(), lists: true };
    let page =
        a.ask(request!(Client::Events { interest, cursor: None, wait: Duration::ZERO, nonce: 0 })).await;
    assert_eq!(page.cursor.listed, Some(models::key_prefix(id + 1).into()));
    assert!(a.ask(request!(Admin::Namespaces {})).await.iter().all(|(name, ..)| *name != space("b")));

    let mut grouped = object(&[]);
    grouped.policy.group = GroupId::named(b"group");
    b.commit(key("b", "key"), grouped.clone()).await;
    grouped.policy.group = b.find(key("b", "key")).await.unwrap().group();
    a.commit(key("a", "key"), grouped.clone()).await;
    let group = a.find(key("a", "key")).await.unwrap().group();
    assert!(group.is_some() && group != grouped.policy.group);
}
