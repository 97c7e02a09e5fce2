//! The Rust client against a master and nodes on loopback.

use std::time::Duration;

use half::bf16;
use shardwell::{
    Axis, Client, Config, Error, Fill, Get, Put, PutOptions, Selection, Shard, TensorSource, TensorTarget,
    Transport,
    server::{Master, MasterConfig, Node, NodeConfig},
};
use tempfile::TempDir;

struct Cluster {
    master: Master,
    node: Node,
    _data: TempDir,
}

impl Cluster {
    async fn start() -> Self {
        let data = TempDir::new().unwrap();
        let master = Master::start(MasterConfig::new("127.0.0.1:0"), data.path()).await.unwrap();
        let node = Node::start(NodeConfig::new(master.address(), 64 << 20)).await.unwrap();
        Self { master, node, _data: data }
    }

    async fn client(&self, transport: Transport) -> Client {
        let mut config = Config::cluster(self.master.address());
        config.transport = Some(transport);
        Client::start(config).await.unwrap()
    }
}

#[tokio::test]
async fn columns_go_in_over_one_path_and_rows_come_out_over_the_other() {
    let cluster = Cluster::start().await;
    let (near, far) = (cluster.client(Transport::Auto).await, cluster.client(Transport::Tcp).await);
    let element = |row: u8, column: u8| bf16::from(row * 10 + column);
    for column in 0..3 {
        let elements: Vec<_> = (0..5).map(|row| element(row, column)).collect();
        let shard = Shard::new(&[Axis::tp(column.into(), 3, 1)]);
        assert!(
            near.put_shard("w", TensorSource::from_slice(&elements, &[5, 1]).unwrap(), shard).await.unwrap()
        );
    }
    let mut rows = [bf16::ZERO; 6];
    let target = TensorTarget::from_slice(&mut rows, &[2, 3]).unwrap();
    // A spawned task shows that the calls' futures may cross threads.
    let whole =
        tokio::spawn(async move { near.get_tensor("w", Selection::default()).await }).await.unwrap().unwrap();
    far.read(&mut [Get::tensor("w", Selection::shard(&[Axis::tp(1, 2, 0)])).into_tensor(target)]).await[0]
        .as_ref()
        .unwrap();

    assert_eq!(rows, [3, 4].map(|row| [0, 1, 2].map(|column| element(row, column))).as_flattened());
    assert_eq!((whole.shape(), &whole.elements::<bf16>().unwrap()[9..]), (&[5, 3][..], &rows[..]));
    assert!(matches!(whole.elements::<u16>(), Err(Error::InvalidArgument(_))));
    assert_eq!((far.traffic().tcp_read, far.traffic().shm_read), (12, 0));
}

#[tokio::test]
async fn a_write_that_is_dropped_half_way_leaves_nothing_behind() {
    let cluster = Cluster::start().await;
    let (client, value) = (cluster.client(Transport::Tcp).await, vec![7; 48 << 20]);
    let (puts, options) = ([Put::bytes("key", &value)], PutOptions::default());
    let until_used = async |wanted: bool| {
        while (cluster.node.used_bytes() > 0) != wanted {
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        biased;
        () = until_used(true) => {}
        _ = client.write(&puts, &options) => panic!("the write ended before it was seen to allocate"),
    }
    tokio::time::timeout(Duration::from_secs(60), until_used(false)).await.unwrap();
    assert_eq!(client.exists(["key"]).await, Ok(vec![false]));
    assert_eq!(client.put("key", &value).await, Ok(true));
    client.close().await;
    assert_eq!(client.exists(["key"]).await, Err(Error::Closed));
}

#[tokio::test]
async fn a_staged_value_whose_fill_was_dropped_cannot_be_committed() {
    let cluster = Cluster::start().await;
    let client = cluster.client(Transport::Tcp).await;
    let staged = client.stage(&[("sound".into(), 2), ("torn".into(), 2)], &PutOptions::default()).await;
    let [sound, torn] = [0, 1].map(|position| staged[position].as_ref().unwrap());
    assert!(futures::FutureExt::now_or_never(client.fill(&[Fill::bytes(torn, 0, b"xx")])).is_none());
    assert_eq!(client.fill(&[sound, torn].map(|staged| Fill::bytes(staged, 0, b"ab"))).await, [Ok(2), Ok(2)]);
    assert!(matches!(client.commit(&[sound, torn]).await[..], [Ok(true), Err(Error::Unavailable(_))]));

    let lease = client.lease(["sound"], None).await.unwrap().remove(0).unwrap();
    client.upsert("sound", b"other").await.unwrap();
    let got = client.read(&mut [Get::range("sound", 1..).under(&lease)]).await.remove(0).unwrap();
    assert_eq!(*got.buffer.unwrap(), *b"b");
}
