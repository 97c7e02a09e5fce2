//! turmoil's TCP as Shardwell's network. Every byte sent goes into the run's trace.

use std::{
    cell::Cell,
    io,
    net::Ipv4Addr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use shardwell_transport::net::{BoxStream, Listener, Network, Resolver, Stream};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    runtime::Handle,
};
use turmoil::net::{TcpListener, TcpStream};

use crate::history::Record;

/// Every server has this port, or for a disk the next, so a restarted one is found at its predecessor's address.
pub const PORT: u16 = 7000;
/// Where a connection's first bytes have the newest protocol version of their sender.
const NEWEST_VERSION_AT: usize = 10;

thread_local! {
    static IS_RELAYED: Cell<bool> = const { Cell::new(false) };
}

/// turmoil's sockets work only on the simulation's thread, so this one's connections go through a task there.
pub fn relay_this_thread() {
    IS_RELAYED.set(true);
}

/// One process's network.
#[derive(Clone)]
pub struct SimNetwork {
    record: Arc<Record>,
    /// Whether the process passes for a release that has only protocol version 1.
    is_old: bool,
    host: Handle,
    /// Whether a connection to a node hangs where turmoil would refuse it, as it does across a partition.
    pub hides_refusals: bool,
    /// Only where lookups take time.
    resolver: Option<Arc<Resolver>>,
}

impl SimNetwork {
    /// For the host that calls this.
    pub fn new(record: Arc<Record>, is_old: bool, lookup_time: Duration) -> Self {
        let resolver = Resolver::new(move |host| {
            let (address, answered) = (turmoil::lookup(host), tokio::time::sleep(lookup_time));
            Box::pin(answered.map(move |()| Ok(vec![(address, 0).into()])))
        });
        let resolver = (!lookup_time.is_zero()).then(|| Arc::new(resolver));
        Self { record, is_old, host: Handle::current(), hides_refusals: false, resolver }
    }

    async fn connect_here(&self, address: &str) -> io::Result<BoxStream> {
        let connected = match &self.resolver {
            Some(resolver) => TcpStream::connect(resolver.resolve(address).await?[0]).await,
            None => TcpStream::connect(address).await,
        };
        if connected.is_err() && self.hides_refusals && address.starts_with("node") {
            std::future::pending::<()>().await;
        }
        Ok(self.trace(connected?))
    }

    fn trace(&self, stream: TcpStream) -> BoxStream {
        Box::new(Traced { stream, network: self.clone(), sent: 0, received: 0 })
    }

    async fn connect_through_host(self, address: String) -> io::Result<BoxStream> {
        let mut far = self.connect_here(&address).await?;
        let (near, mut middle) = tokio::io::duplex(1 << 16);
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut middle, &mut far).await });
        Ok(Box::new(near) as BoxStream)
    }
}

impl Network for SimNetwork {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<BoxStream>> {
        if IS_RELAYED.get() {
            return Box::pin(async {
                self.host.spawn(self.clone().connect_through_host(address.into())).await?
            });
        }
        Box::pin(self.connect_here(address))
    }

    fn look_up<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async move {
            OptionFuture::from(self.resolver.as_ref().map(|resolver| resolver.learn(address)))
                .await
                .unwrap_or(Ok(()))
        })
    }

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        let port = PORT + u16::from(address.ends_with(":0"));
        Box::pin(async move {
            Ok(Box::new(SimListener(TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await?, self.clone()))
                as _)
        })
    }
}

struct SimListener(TcpListener, SimNetwork);

impl Listener for SimListener {
    fn accept(&mut self) -> BoxFuture<'_, io::Result<BoxStream>> {
        Box::pin(async { Ok(self.1.trace(self.0.accept().await?.0)) })
    }

    fn port(&self) -> u16 {
        self.0.local_addr().map_or(PORT, |address| address.port())
    }
}

struct Traced {
    stream: TcpStream,
    network: SimNetwork,
    sent: usize,
    received: usize,
}

impl Traced {
    /// For an old process, makes both sides' handshakes say version 1. `bytes` come after `passed` others.
    fn age(&self, bytes: &mut [u8], passed: usize) {
        let version = NEWEST_VERSION_AT.checked_sub(passed).and_then(|position| bytes.get_mut(position));
        version.filter(|_| self.network.is_old).into_iter().for_each(|version| *version = 1);
    }
}

impl Stream for Traced {}

impl AsyncRead for Traced {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.age(&mut buffer.filled_mut()[start..], self.received);
        self.received += buffer.filled().len() - start;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Traced {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let mut bytes = bytes.to_vec();
        self.age(&mut bytes, self.sent);
        let written = ready!(Pin::new(&mut self.stream).poll_write(cx, &bytes))?;
        self.sent += written;
        self.network.record.trace(&bytes[..written]);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
