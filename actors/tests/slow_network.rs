//! Clients and nodes on a network whose round trips outlast their pauses between retries.

use std::{io, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use shardwell::{
    Admin, Client, Config, Env, Put, PutOptions,
    server::{Master, MasterConfig, Node, NodeConfig},
};
use shardwell_raft::disk::MemoryDisk;
use shardwell_transport::{
    MemoryFile,
    net::{BoxStream, InProcess, Listener, Network},
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const MASTER: &str = "master:1";
const ROUND_TRIP: Duration = Duration::from_millis(300);

/// A network whose answers each take this long.
struct Slow(Arc<InProcess>, Duration);

impl Network for Slow {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<BoxStream>> {
        let round_trip = self.1;
        Box::pin(async move {
            let (mut from_server, mut to_server) = tokio::io::split(self.0.connect(address).await?);
            let (near, far) = tokio::io::duplex(1 << 16);
            let (mut from_client, mut to_client) = tokio::io::split(far);
            tokio::spawn(async move { tokio::io::copy(&mut from_client, &mut to_server).await });
            tokio::spawn(async move {
                let mut bytes = vec![0; 1 << 16];
                while let count @ 1.. = from_server.read(&mut bytes).await? {
                    tokio::time::sleep(round_trip).await;
                    to_client.write_all(&bytes[..count]).await?;
                }
                io::Result::Ok(())
            });
            Ok(Box::new(near) as _)
        })
    }

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        self.0.listen(address)
    }
}

#[tokio::test(start_paused = true)]
async fn the_leader_is_found_while_a_dead_master_refuses_at_once() {
    let (env, mut config) =
        (Env::new(Arc::new(Slow(Arc::default(), ROUND_TRIP)), None, 0), MasterConfig::new("alive:1"));
    config.env = env.clone();
    let _master = Master::start_on(config, Arc::new(MemoryDisk::default())).await.unwrap();
    let admin = Admin::in_env("dead:1,alive:1", 10 * ROUND_TRIP, env).unwrap();
    assert_eq!(admin.status().await.unwrap().leader, "alive:1");
}

#[derive(Debug, Clone, Copy)]
enum FirstCall {
    Write,
    Copy,
    Read,
}

/// The masters list a node as soon as it has joined, which is before the node hears so.
#[tokio::test(start_paused = true)]
async fn a_node_serves_from_the_moment_that_it_is_listed() {
    use FirstCall::{Copy, Read, Write};
    for (call, has_file) in [(Write, false), (Write, true), (Copy, false), (Copy, true), (Read, true)] {
        let network = Arc::new(InProcess::default());
        let (env, mut master) = (Env::new(network.clone(), None, 0), MasterConfig::new(MASTER));
        master.env = env.clone();
        let _master = Master::start_on(master, Arc::new(MemoryDisk::default())).await.unwrap();
        let admin = Admin::in_env(MASTER, ROUND_TRIP, env.clone()).unwrap();
        let connect = || {
            let mut config = Config::cluster(MASTER);
            config.env = env.clone();
            Client::start(config)
        };
        let put_on = async |client: &Client, node: &str| {
            let mut options = PutOptions::default();
            options.preferred_nodes = vec![node.into()];
            assert_eq!(client.write(&[Put::bytes("key", b"value")], &options).await, [Ok(true)]);
        };

        let mut near = NodeConfig::new(MASTER, 1 << 20);
        (near.listen, near.env) = ("near:1".into(), env.clone());
        let _near = Node::start(near).await.unwrap();
        let mut far = NodeConfig::new(MASTER, 1 << 20);
        (far.name, far.memory_file) = (Some("far".into()), has_file.then(|| MemoryFile::unnamed().unwrap()));
        match call {
            Write => {}
            Copy => put_on(&connect().await.unwrap(), "near:1").await,
            Read => {
                (far.listen, far.env) = ("before:1".into(), env.clone());
                let _earlier_process = Node::start(far.clone()).await.unwrap();
                put_on(&connect().await.unwrap(), "far").await;
            }
        }

        (far.listen, far.env) = ("far:1".into(), Env::new(Arc::new(Slow(network, ROUND_TRIP / 2)), None, 1));
        let far = tokio::spawn(Node::start(far));
        while !admin.status().await.unwrap().nodes.iter().any(|node| node.address == "far:1") {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let client = connect().await.unwrap();
        assert!(!far.is_finished());
        match call {
            Write => put_on(&client, "far").await,
            Copy => client.copy_to("key", "far").await.unwrap(),
            Read => {}
        }
        assert_eq!(*client.get("key").await.unwrap(), *b"value");
        let stat = client.stat(["key"]).await.unwrap().remove(0).unwrap();
        assert!(stat.parts[0].replicas.contains(&vec!["far".into()]), "{call:?}: {stat:?}");
    }
}
