//! What a client promises when servers stop answering, and what it counts. Time is simulated wherever no real socket is used.

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use shardwell::{
    Admin, Client, Config, DType, Env, Error, KvCache, KvOptions, Layout, Prompt, PublishOptions, Pull, Put,
    PutOptions, TensorSource, TensorTarget, Which,
    server::{Master, MasterConfig, Node, NodeConfig},
};
use shardwell_raft::disk::MemoryDisk;
use shardwell_store::WriterId;
use shardwell_transport::{
    Segment,
    net::{BoxStream, InProcess, Listener, Network, Token},
    shm::{Attachment, Guests, OsSharing, Sharing, Visitors},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::Instant,
};

const MASTER: &str = "master:1";
const NODES: [&str; 2] = ["a:1", "b:1"];
const TIMEOUT: Duration = Duration::from_secs(1);

/// A caller's network, which delivers every request and can lose a server's answers.
#[derive(Clone, Default)]
struct Lossy {
    network: Arc<InProcess>,
    answers_left: Arc<Mutex<BTreeMap<String, u32>>>,
}

impl Lossy {
    fn lose_answers(&self, address: &str, after: u32) {
        self.answers_left.lock().insert(address.into(), after);
    }

    fn delivers(&self, address: &str) -> bool {
        let mut answers_left = self.answers_left.lock();
        answers_left.get_mut(address).is_none_or(|left| std::mem::replace(left, left.saturating_sub(1)) > 0)
    }
}

impl Network for Lossy {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<BoxStream>> {
        let (lossy, server) = (self.clone(), address.to_owned());
        Box::pin(async {
            let (mut from_server, mut to_server) = tokio::io::split(self.network.connect(address).await?);
            let (near, far) = tokio::io::duplex(1 << 16);
            let (mut from_client, mut to_client) = tokio::io::split(far);
            tokio::spawn(async move { tokio::io::copy(&mut from_client, &mut to_server).await });
            tokio::spawn(async move {
                let mut bytes = vec![0; 1 << 16];
                while let count @ 1.. = from_server.read(&mut bytes).await? {
                    if lossy.delivers(&server) {
                        to_client.write_all(&bytes[..count]).await?;
                    }
                }
                io::Result::Ok(())
            });
            Ok(Box::new(near) as _)
        })
    }

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        self.network.listen(address)
    }
}

struct Cluster {
    lossy: Lossy,
    client: Client,
    _servers: (Master, Vec<Node>),
}

impl Cluster {
    async fn start(sharing: Option<Arc<dyn Sharing>>) -> Self {
        let lossy = Lossy::default();
        let (env, mut master, mut nodes) =
            (Env::new(lossy.network.clone(), sharing.clone(), 0), MasterConfig::new(MASTER), Vec::new());
        master.env = env.clone();
        let master = Master::start_on(master, Arc::new(MemoryDisk::default())).await.unwrap();
        for address in NODES {
            let mut node = NodeConfig::new(MASTER, 1 << 20);
            (node.listen, node.env) = (address.into(), env.clone());
            nodes.push(Node::start(node).await.unwrap());
        }
        let mut client = Config::cluster(MASTER);
        (client.timeout, client.env) = (TIMEOUT, Env::new(Arc::new(lossy.clone()), sharing, 1));
        Self { client: Client::start(client).await.unwrap(), lossy, _servers: (master, nodes) }
    }
}

fn on(node: &str) -> PutOptions {
    let mut options = PutOptions::default();
    options.preferred_nodes = vec![node.into()];
    options
}

/// One layer of four blocks, each of which is a chunk of one token.
const KV_SHAPE: [u64; 5] = [2, 4, 1, 1, 1];
const KV_TABLE: &[i64] = &[0, 1, 2, 3];

/// Saves a prompt of two tokens on the first node.
async fn save_prompt(client: &Client) -> KvCache {
    let mut options = KvOptions::default();
    options.chunk_tokens = 1;
    let cache =
        KvCache::new("model", &[vec![Layout::contiguous(DType::U8, &KV_SHAPE).unwrap()]], &options).unwrap();
    let tensors = [TensorSource::from_slice(&[7u8; 8], &KV_SHAPE).unwrap()];
    assert_eq!(
        client.save_kv(&cache, &tensors, Prompt::new(&[1, 2]), &[KV_TABLE], &on(NODES[0])).await,
        Ok(2)
    );
    cache
}

async fn restore(client: &Client, cache: &KvCache, tokens: &[u32]) -> Result<usize, Error> {
    let mut elements = [0u8; 8];
    let tensors = [TensorTarget::from_slice(&mut elements, &KV_SHAPE).unwrap()];
    client.restore_kv(cache, &tensors, Prompt::new(tokens), &[KV_TABLE]).await
}

#[tokio::test(start_paused = true)]
async fn a_kv_restore_has_one_deadline() {
    let cluster = Cluster::start(None).await;
    let cache = save_prompt(&cluster.client).await;
    cluster.lossy.lose_answers(NODES[0], 0);
    let began = Instant::now();
    assert!(matches!(restore(&cluster.client, &cache, &[1, 2]).await, Err(Error::Unavailable(_))));
    assert!(began.elapsed() < TIMEOUT + TIMEOUT / 10, "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_ping_that_was_lost_does_not_count_against_a_node_that_has_answered_since() {
    let cluster = Cluster::start(None).await;
    assert_eq!(cluster.client.write(&[Put::bytes("key", b"value")], &on(NODES[0])).await, [Ok(true)]);
    cluster.lossy.lose_answers(NODES[0], 0);
    assert!(matches!(cluster.client.get("key").await, Err(Error::Unavailable(_))));
    cluster.lossy.lose_answers(NODES[0], u32::MAX);
    // The lost ping times out during these reads.
    for _ in 0..400 {
        assert_eq!(*cluster.client.get("key").await.unwrap(), *b"value");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn kv_calls_count_the_chunks_that_they_miss() {
    let cluster = Cluster::start(None).await;
    let (client, cache) = (&cluster.client, save_prompt(&cluster.client).await);
    assert_eq!(restore(client, &cache, &[1, 5, 6]).await, Ok(1));
    assert_eq!(client.open_kv(&cache, Prompt::new(&[9])).await.unwrap().tokens(), 0);
    assert_eq!(client.lookup_kv(&cache, Prompt::new(&[1, 2, 3])).await, Ok(2));
    let counts = client.statistics();
    assert_eq!((counts.hits["dram"], counts.misses, counts.found, counts.absent), (1, 3, 2, 1));
}

#[tokio::test(start_paused = true)]
async fn an_operators_change_without_an_answer_has_an_unknown_outcome() {
    let cluster = Cluster::start(None).await;
    let new_admin =
        || Admin::in_env(MASTER, TIMEOUT, Env::new(Arc::new(cluster.lossy.clone()), None, 2)).unwrap();
    let admin = new_admin();
    let lose_answers_after = async |count| {
        cluster.lossy.lose_answers(MASTER, u32::MAX);
        let status = admin.status().await.unwrap();
        cluster.lossy.lose_answers(MASTER, count);
        status
    };
    cluster.client.close().await;
    lose_answers_after(0).await;
    assert!(matches!(admin.set_quota("team", Some(5)).await, Err(Error::OutcomeUnknown(_))));
    assert!(lose_answers_after(1).await.namespaces.iter().any(|space| space.quota == Some(5)));
    assert!(matches!(admin.remove_master(MASTER).await, Err(Error::OutcomeUnknown(_))));
    // The first of these loses the answer to its request, and the second that to its next look at the cluster.
    for (node, answers) in NODES.into_iter().zip([1, 2]) {
        lose_answers_after(answers).await;
        assert!(matches!(admin.drain(node).await, Err(Error::OutcomeUnknown(_))));
    }
    // Nothing can have been sent over a connection that was never made.
    assert!(matches!(new_admin().set_quota("team", None).await, Err(Error::Unavailable(_))));
}

#[tokio::test(start_paused = true)]
async fn a_copy_whose_node_does_not_answer_has_an_unknown_outcome() {
    let cluster = Cluster::start(None).await;
    for node in NODES {
        assert_eq!(cluster.client.write(&[Put::bytes(node, b"value")], &on(node)).await, [Ok(true)]);
    }
    cluster.lossy.lose_answers(NODES[1], 0);
    assert!(matches!(cluster.client.copy_to(NODES[0], NODES[1]).await, Err(Error::OutcomeUnknown(_))));
    assert_eq!(cluster.client.stat([NODES[0]]).await.unwrap().remove(0).unwrap().parts[0].replicas.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn two_pulls_into_one_slice_take_turns() {
    let cluster = Cluster::start(None).await;
    let (client, mut versions) = (&cluster.client, Vec::new());
    for (step, node) in (0..).zip(NODES) {
        let mut options = PublishOptions::default();
        options.preferred_nodes = vec![node.into()];
        let elements = [step];
        let tensors = [Put::tensor("w", TensorSource::from_slice(&elements, &[1]).unwrap())];
        client.publish("model", step, &tensors, &options).await.unwrap();
        versions.push(client.open_version("model", Which::Step(step), Duration::ZERO).await.unwrap());
    }
    cluster.lossy.lose_answers(NODES[0], 0);
    let mut target = [9u64];
    let pulls = [Pull::new("w", TensorTarget::from_slice(&mut target, &[1]).unwrap())];
    let mut second = Box::pin(client.pull(&versions[1], &pulls));
    tokio::select! {
        biased;
        first = client.pull(&versions[0], &pulls) => panic!("the first pull gave {first:?} without its node"),
        _ = &mut second => panic!("the second pull ran beside the first"),
        () = tokio::time::sleep(TIMEOUT / 2) => {}
    }
    assert_eq!(second.await, Ok(()));
    assert_eq!(target, [1]);
}

/// Real shared memory, of which the first mapping fails.
#[derive(Default)]
struct FailsOnce(OsSharing, AtomicBool);

impl Sharing for FailsOnce {
    fn host(&self) -> &str {
        self.0.host()
    }

    fn writers_of(&self, _: &Segment) -> io::Result<Vec<WriterId>> {
        Ok(Vec::new())
    }

    fn offer(
        &self,
        name: &str,
        segment: Arc<Segment>,
        visitors: Arc<dyn Visitors>,
        guests: Guests,
    ) -> io::Result<BoxFuture<'static, ()>> {
        self.0.offer(name, segment, visitors, guests)
    }

    fn attach<'a>(
        &'a self,
        name: &'a str,
        writer: WriterId,
        token: Option<&'a Token>,
    ) -> BoxFuture<'a, io::Result<Box<dyn Attachment>>> {
        match self.1.swap(true, Relaxed) {
            true => self.0.attach(name, writer, token),
            false => Box::pin(async { Err(io::Error::other("too many open files")) }),
        }
    }
}

#[tokio::test]
async fn shared_memory_is_tried_again_after_a_failure() {
    let cluster = Cluster::start(Some(Arc::new(FailsOnce::default()))).await;
    let client = &cluster.client;
    let staged = client.stage(&[("early".into(), 2)], &on(NODES[0])).await.remove(0).unwrap();
    assert_eq!(client.write(&[Put::bytes("key", b"value")], &on(NODES[0])).await, [Ok(true)]);
    let mapped = async {
        while client.traffic().shm_read == 0 {
            client.get("key").await.ok();
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), mapped).await.unwrap();
    // The node does not know that this room's writer can reach it through a mapping.
    assert_eq!(client.fill(&[shardwell::Fill::bytes(&staged, 0, b"ab")]).await, [Ok(2)]);
    assert_eq!((client.traffic().tcp_written, client.traffic().shm_written), (7, 0));
}

#[tokio::test(start_paused = true)]
async fn a_rank_whose_draft_has_ended_is_aborted_even_if_it_cannot_learn_why() {
    let mut errors = Vec::new();
    for answers in 0..4 {
        let cluster = Cluster::start(None).await;
        let begin = async |rank| {
            let mut options = PublishOptions::default();
            (options.rank, options.ranks) = (rank, 2);
            cluster.client.draft("model", 0, &options).await.unwrap()
        };
        let (mut draft, other) = tokio::join!(begin(0), begin(1));
        drop(other);
        tokio::time::sleep(10 * TIMEOUT).await;
        cluster.lossy.lose_answers(MASTER, answers);
        let weight = Put::tensor("weight", TensorSource::from_slice(&[1u8], &[1]).unwrap());
        errors.push(draft.add(&[weight]).await.unwrap_err());
    }
    assert!(
        errors.iter().all(|error| matches!(error, Error::Aborted(_) | Error::Unavailable(_))),
        "{errors:?}"
    );
    assert!(
        errors.iter().any(|error| error.to_string().contains("before this rank had written")),
        "{errors:?}"
    );
}
