//! Serves the events to ZeroMQ subscribers. Each follows the leader by itself, so any master can serve them.

use std::{io, sync::Arc, time::Duration};

use anyhow::ensure;
use shardwell::{Access, Client, EventOptions};
use shardwell_transport::net::{self, Stranger};
use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    sync::{Mutex, Semaphore},
};

use super::{
    mooncake::Publication,
    zmtp::{self, Incoming},
};
use crate::http::Site;

const MAX_SUBSCRIBERS: usize = 256;
const WAIT: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// `address` may be written as ZeroMQ does, like `tcp://*:5557`.
pub async fn bind(address: &str, access: &Access) -> anyhow::Result<Site> {
    let address = address.trim().to_ascii_lowercase();
    let plain = address.strip_prefix("tcp://").unwrap_or(&address);
    ensure!(!plain.contains("://"), "events are served over TCP only, and not on {address:?}");
    let plain = plain.strip_prefix("*:").map_or(plain.into(), |port| format!("0.0.0.0:{port}"));
    let site = Site::bind(&plain, "events").await?;
    ensure!(
        !site.is_exposed() || access.insecure == Some(true),
        "ZeroMQ subscribers cannot send a token and see every key, so serving them beyond loopback needs --insecure"
    );
    tracing::info!(url = %format_args!("tcp://{}", site.address()), "serving events");
    Ok(site)
}

/// `connect` is called for each subscriber until it succeeds, since a master serves before there is a leader.
pub async fn serve<F>(
    site: Site,
    options: EventOptions,
    backend_id: String,
    connect: impl Fn() -> F + Clone + Send + 'static,
) where
    F: Future<Output = shardwell::Result<Client>> + Send,
{
    let seats = Arc::new(Semaphore::new(MAX_SUBSCRIBERS));
    let subscriber = move |mut stream: TcpStream, stranger: Stranger| {
        let (seats, connect, options) = (seats.clone(), connect.clone(), options.clone());
        let publication = Publication::new(backend_id.clone());
        async move {
            stream.set_nodelay(true)?;
            stranger.prove(await_subscription(&mut stream)).await?;
            let full = |_| {
                io::Error::new(
                    io::ErrorKind::InvalidData,
                    format!("{MAX_SUBSCRIBERS} subscribers are the limit"),
                )
            };
            let _seat = seats.try_acquire().map_err(full)?;
            publish(stream, connect, options, publication).await
        }
    };
    net::admit(site, net::Capacity::Half, subscriber).await;
}

/// The messages have an empty topic, which only an empty subscription matches.
async fn await_subscription(stream: &mut TcpStream) -> io::Result<()> {
    zmtp::shake_hands(stream).await?;
    loop {
        match zmtp::receive(stream).await? {
            Incoming::Subscription(topic) if topic.is_empty() => return Ok(()),
            Incoming::Ping(pong) => stream.write_all(&pong).await?,
            _ => {}
        }
    }
}

async fn publish<F: Future<Output = shardwell::Result<Client>>>(
    stream: TcpStream,
    connect: impl Fn() -> F,
    options: EventOptions,
    mut publication: Publication,
) -> io::Result<()> {
    let (mut incoming, outgoing) = stream.into_split();
    let outgoing = &Mutex::new(outgoing);
    let listen = async {
        loop {
            if let Incoming::Ping(pong) = zmtp::receive(&mut incoming).await? {
                outgoing.lock().await.write_all(&pong).await?;
            }
        }
    };
    let send = async move {
        let mut events = loop {
            let connected = connect();
            match connected.await.and_then(|client| client.events(options.clone())) {
                Ok(events) => break events,
                Err(error) => pause(&error).await,
            }
        };
        loop {
            match events.poll(WAIT).await {
                Ok(events) => {
                    for message in publication.messages(&events) {
                        outgoing.lock().await.write_all(&message.map_err(io::Error::other)?).await?;
                    }
                }
                Err(error) => pause(&error).await,
            }
        }
    };
    tokio::select! {
        ended = listen => ended,
        ended = send => ended,
    }
}

/// The subscriber stays connected, since a reconnection would cost it its index.
async fn pause(error: &shardwell::Error) {
    tracing::warn!(%error, "cannot read events for a subscriber");
    let is_lasting = !matches!(error, shardwell::Error::Unavailable(_));
    tokio::time::sleep(RETRY_PAUSE * if is_lasting { 20 } else { 1 }).await;
}
