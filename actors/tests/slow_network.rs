//! A client on a network whose round trips outlast its pauses between retries.

use std::{io, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use shardwell::{
    Admin, Env,
    server::{Master, MasterConfig},
};
use shardwell_raft::disk::MemoryDisk;
use shardwell_transport::net::{BoxStream, InProcess, Listener, Network};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const ROUND_TRIP: Duration = Duration::from_millis(300);

#[derive(Default)]
struct Slow(InProcess);

impl Network for Slow {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<BoxStream>> {
        Box::pin(async {
            let (mut from_server, mut to_server) = tokio::io::split(self.0.connect(address).await?);
            let (near, far) = tokio::io::duplex(1 << 16);
            let (mut from_client, mut to_client) = tokio::io::split(far);
            tokio::spawn(async move { tokio::io::copy(&mut from_client, &mut to_server).await });
            tokio::spawn(async move {
                let mut bytes = vec![0; 1 << 16];
                while let count @ 1.. = from_server.read(&mut bytes).await? {
                    tokio::time::sleep(ROUND_TRIP).await;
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
    let (env, mut config) = (Env::new(Arc::new(Slow::default()), None, 0), MasterConfig::new("alive:1"));
    config.env = env.clone();
    let _master = Master::start_on(config, Arc::new(MemoryDisk::default())).await.unwrap();
    let admin = Admin::in_env("dead:1,alive:1", 10 * ROUND_TRIP, env).unwrap();
    assert_eq!(admin.status().await.unwrap().leader, "alive:1");
}
