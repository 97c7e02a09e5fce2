//! Byte streams between processes. The actors reach the network only through [`Network`], so that a
//! simulator can stand in for it.

mod handshake;
mod in_process;
mod os;
pub mod rpc;

use std::{
    io::{self, IoSliceMut},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures::future::BoxFuture;
pub use handshake::{Service, dial, is_incompatible};
pub use in_process::InProcess;
pub use os::OsNetwork;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    task::JoinSet,
};

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {
    /// Reads into several buffers at once. The default fills the first.
    fn poll_read_vectored(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        let Some(first) = buffers.first_mut() else { return Poll::Ready(Ok(0)) };
        let mut buffer = ReadBuf::new(first);
        ready!(Pin::new(self).poll_read(cx, &mut buffer))?;
        Poll::Ready(Ok(buffer.filled().len()))
    }
}

pub type BoxStream = Box<dyn Stream>;

pub trait Listener: Send + Sync {
    fn accept(&mut self) -> BoxFuture<'_, io::Result<BoxStream>>;

    /// The port that was really bound.
    fn port(&self) -> u16;
}

/// Addresses are `HOST:PORT`.
pub trait Network: Send + Sync {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<BoxStream>>;

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>>;
}

/// Connections that one listener serves at a time. More wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 16_384;

/// Runs `handle` for each connection that asks for one of `services`. A connection that fails ends alone,
/// and all end when this future is dropped.
pub async fn serve<F>(
    mut listener: Box<dyn Listener>,
    services: &'static [Service],
    handle: impl Fn(Service, BoxStream) -> F + Clone + Send + 'static,
) where
    F: Future<Output = io::Result<()>> + Send,
{
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            biased;
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => accepted,
        };
        let mut stream = match accepted {
            Ok(stream) => stream,
            Err(error) => {
                // Usually a lack of descriptors, which passes as connections close.
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let handle = handle.clone();
        connections.spawn(async move {
            let served = match handshake::answer(&mut stream, services).await {
                Ok(service) => handle(service, stream).await,
                Err(error) => Err(error),
            };
            match served {
                Err(error) if error.kind() == io::ErrorKind::InvalidData || is_incompatible(&error) => {
                    tracing::warn!("closed a connection: {error}");
                }
                Err(error) => tracing::debug!("a connection ended: {error}"),
                Ok(()) => {}
            }
        });
    }
}

/// Fails with `TimedOut` if `work` takes longer than `limit`.
pub async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {limit:?}"));
    tokio::time::timeout(limit, work).await.map_err(late)?
}
