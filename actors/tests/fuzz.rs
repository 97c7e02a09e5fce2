//! Replays a real session's traffic, damaged at random, at a master and a node in this process. None of it
//! may panic. `FUZZ_ROUNDS` makes the run longer.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use fastrand::Rng;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use shardwell::{
    Admin, Axis, Client, Config, Env, PutOptions, Removal, Selection, Shard, TensorSource, parse_addresses,
    parse_size,
    server::{Master, MasterConfig, Node, NodeConfig},
};
use shardwell_raft::disk::MemoryDisk;
use shardwell_store::catalog::{Record, Restorer};
use shardwell_transport::{
    codec,
    net::{BoxStream, InProcess, Listener, Network, Stream},
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

const MASTER: &str = "master:1";
/// Fresh servers for every so many rounds, since a valid mutant may remove the node or fill it.
const ROUNDS_PER_CLUSTER: u64 = 200;

fn rounds() -> u64 {
    std::env::var("FUZZ_ROUNDS").map_or(6000, |rounds| rounds.parse().unwrap())
}

/// The largest integer that the encoding has, and the largest of four bytes. Single changes of bytes would never make them.
const HUGE_INTEGERS: [&[u8]; 2] =
    [&[253, 255, 255, 255, 255, 255, 255, 255, 255], &[252, 255, 255, 255, 255]];

fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>) {
    let mut mutator = mutatis::Session::new().seed(rng.u64(..));
    for _ in 0..rng.u8(1..4) {
        match HUGE_INTEGERS.get(rng.usize(..6)).filter(|_| !bytes.is_empty()) {
            Some(integer) => {
                let at = rng.usize(..bytes.len());
                bytes.splice(at..=at, integer.iter().copied());
            }
            None => mutator.mutate(bytes).unwrap(),
        }
    }
}

/// The address of a connection, and each write to it.
type Tape = (String, Vec<Vec<u8>>);

#[derive(Default)]
struct Recorder {
    network: InProcess,
    tapes: Mutex<Vec<Arc<Mutex<Tape>>>>,
}

impl Network for Recorder {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<BoxStream>> {
        let tape = Arc::new(Mutex::new((address.to_owned(), Vec::new())));
        self.tapes.lock().push(tape.clone());
        Box::pin(async { Ok(Box::new(Recorded(self.network.connect(address).await?, tape)) as _) })
    }

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        self.network.listen(address)
    }
}

struct Recorded(BoxStream, Arc<Mutex<Tape>>);

impl Stream for Recorded {}

impl AsyncRead for Recorded {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Recorded {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.0).poll_write(cx, bytes))?;
        self.1.lock().1.push(bytes[..written].to_vec());
        Poll::Ready(Ok(written))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

/// Starts a cluster and uses most of its calls.
async fn session(env: &Env) -> (Master, Node, Client) {
    let (mut master, mut node, mut client) =
        (MasterConfig::new(MASTER), NodeConfig::new(MASTER, 1 << 16), Config::cluster(MASTER));
    (master.env, node.env, client.env, node.listen) =
        (env.clone(), env.clone(), env.clone(), "node:1".into());
    let master = Master::start_on(master, Arc::new(MemoryDisk::default())).await.unwrap();
    let (node, client) = (Node::start(node).await.unwrap(), Client::start(client).await.unwrap());
    for key in ["a", "b", "c"] {
        client.put(key, &[1; 30_000]).await.unwrap();
    }
    for rank in 0..2 {
        let shard = TensorSource::from_slice(&[1u16; 12], &[3, 4]).unwrap();
        client.put_shard("w", shard, Shard::new(&[Axis::tp(rank, 2, 0)])).await.unwrap();
    }
    client.get_tensor("w", Selection::shard(&[Axis::tp(1, 2, 1)])).await.unwrap();
    let staged = client.stage(&[("s".into(), 4), ("t".into(), 4)], &PutOptions::default()).await;
    client.abort(&[staged[0].as_ref().unwrap()]).await.unwrap();
    let leases = client.lease(["w"], None).await.unwrap();
    client.release(&[leases[0].as_ref().unwrap()]).await.unwrap();
    client.exists(["a", "w"]).await.unwrap();
    client.remove_prefix("b", Removal::UnlessLeased).await.unwrap();
    (master, node, client)
}

/// Damages one write. Most keep a true length in front, so that the damage reaches the decoder behind it.
fn damage(rng: &mut Rng, write: &mut Vec<u8>) {
    let framed_by =
        |encode: &fn(u32) -> [u8; 4]| write.len() > 4 && write[..4] == encode(write.len() as u32 - 4);
    match [u32::to_be_bytes, u32::to_le_bytes].into_iter().find(framed_by).filter(|_| rng.u8(..8) > 0) {
        Some(encode) => {
            let mut body = write.split_off(4);
            mutate(rng, &mut body);
            *write = [&encode(body.len() as u32)[..], &body].concat();
        }
        None => mutate(rng, write),
    }
}

#[tokio::test(start_paused = true)]
async fn damaged_requests_never_panic_a_server() {
    static PANICS: AtomicUsize = AtomicUsize::new(0);
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        PANICS.fetch_add(1, Relaxed);
        report(panic);
    }));
    for seed in 0..rounds() / ROUNDS_PER_CLUSTER {
        let (recorder, rng) = (Arc::new(Recorder::default()), &mut Rng::with_seed(seed));
        let env = Env::new(recorder.clone(), None, seed);
        let (master, _node, _client) = session(&env).await;
        tokio::time::sleep(Duration::from_millis(600)).await;
        let mut tapes: Vec<Tape> = recorder.tapes.lock().iter().map(|tape| tape.lock().clone()).collect();
        tapes.iter_mut().for_each(|(_, writes)| writes.retain(|write| (1..1000).contains(&write.len())));

        for _ in 0..ROUNDS_PER_CLUSTER {
            let (address, writes) = rng.choice(&tapes).unwrap();
            let mut sent = [writes[0].clone(), rng.choice(writes).unwrap().clone(), vec![0; 64]];
            let position = usize::from(rng.u8(..20) > 0);
            damage(rng, &mut sent[position]);
            let mut stream = recorder.network.connect(address).await.unwrap();
            for bytes in sent {
                stream.write_all(&bytes).await.ok();
                tokio::time::timeout(Duration::from_millis(2), stream.read_to_end(&mut Vec::new()))
                    .await
                    .ok();
            }
        }
        Admin::in_env(MASTER, Duration::from_secs(60), env).unwrap().status().await.unwrap();
        master.replica().catalog().validate().unwrap();
        assert_eq!(PANICS.load(Relaxed), 0, "seed {seed}");
    }
}

/// What a snapshot's checksums would stop, in case they ever fail to.
#[tokio::test(start_paused = true)]
async fn damaged_snapshot_records_are_restored_or_refused() {
    let (master, ..) = session(&Env::new(Arc::new(InProcess::default()), None, 0)).await;
    let image = master.replica().catalog().image();
    let records: Vec<_> = image.records().map(|record| codec::encode(&record).unwrap()).collect();
    let restore = |records: &[Vec<u8>]| {
        let mut restorer = Restorer::new(0);
        let add = |bytes: &Vec<u8>| {
            codec::decode::<Record<'_>>(bytes).is_ok_and(|record| restorer.add(record).is_ok())
        };
        records.iter().all(add) && restorer.finish().is_ok()
    };
    assert!(restore(&records));
    let refused = (0..rounds()).filter(|seed| {
        let (rng, mut damaged) = (&mut Rng::with_seed(*seed), records.clone());
        let position = rng.usize(..records.len());
        mutate(rng, &mut damaged[position]);
        !restore(&damaged)
    });
    assert!(refused.count() > 0);
}

#[test]
fn damaged_sizes_and_addresses_are_parsed_or_refused() {
    let rng = &mut Rng::with_seed(0);
    for valid in ["18446744073709551615", "16383.999999 PiB", "a:1, [::1]:65535"]
        .iter()
        .cycle()
        .take(rounds() as usize)
    {
        let mut bytes = valid.as_bytes().to_vec();
        mutate(rng, &mut bytes);
        let text = String::from_utf8_lossy(&bytes);
        if let Ok(size) = parse_size(&text) {
            assert_eq!(parse_size(&size.to_string()), Ok(size));
        }
        if let Ok(addresses) = parse_addresses(&text) {
            assert_eq!(parse_addresses(&addresses.join(",")), Ok(addresses));
        }
    }
}
