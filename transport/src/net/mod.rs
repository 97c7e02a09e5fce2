//! Byte streams between processes. The actors reach the network only through [`Network`], so that a
//! simulator can stand in for it.

mod credentials;
mod handshake;
mod in_process;
mod lobby;
mod os;
mod polling;
pub mod rpc;
#[cfg(test)]
mod tests;
mod tls;

use std::{
    io::{self, IoSliceMut},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

pub use credentials::{Credentials, Guarded, Token};
use futures::future::BoxFuture;
pub use handshake::{Service, dial, is_denied, is_incompatible};
pub(crate) use handshake::{answer_locally, denied, dial_locally};
pub use in_process::InProcess;
pub use lobby::{Door, Stranger, admit, refused_connections};
pub use os::OsNetwork;
pub use polling::allow_polling;
pub(crate) use polling::eagerly;
pub use tls::Tls;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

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

    /// The other end, for the log.
    fn peer(&self) -> String {
        String::new()
    }
}

pub type BoxStream = Box<dyn Stream>;

pub trait Listener: Send + Sync {
    fn accept(&mut self) -> BoxFuture<'_, io::Result<BoxStream>>;

    /// The port that was really bound.
    fn port(&self) -> u16;

    /// Whether other hosts may be able to reach it.
    fn is_exposed(&self) -> bool {
        false
    }
}

impl<'l> Door for Box<dyn Listener + 'l> {
    type Connection = BoxStream;

    fn accept(&mut self) -> BoxFuture<'_, io::Result<(BoxStream, String)>> {
        Box::pin(async {
            let stream = Listener::accept(&mut **self).await?;
            let peer = stream.peer();
            Ok((stream, peer))
        })
    }
}

/// Addresses are `HOST:PORT`.
pub trait Network: Send + Sync {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<BoxStream>>;

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>>;

    /// What both ends of a connection must have.
    fn credentials(&self) -> &Credentials {
        Credentials::NONE
    }
}

/// Runs `handle` for each connection that has the credentials and asks for one of `services`, until this future
/// is dropped.
pub async fn serve<F>(
    listener: Box<dyn Listener>,
    credentials: Credentials,
    services: &'static [Service],
    handle: impl Fn(Service, BoxStream) -> F + Clone + Send + 'static,
) where
    F: Future<Output = io::Result<()>> + Send,
{
    let greet = move |stream, stranger: Stranger| {
        let (credentials, handle) = (credentials.clone(), handle.clone());
        async move {
            let (service, stream) = stranger.prove(handshake::answer(stream, services, &credentials)).await?;
            handle(service, stream).await
        }
    };
    admit(listener, greet).await;
}

/// TLS holds bytes back until they are flushed.
pub(crate) async fn send(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

/// Fails with `TimedOut` if `work` takes longer than `limit`.
pub async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {limit:?}"));
    tokio::time::timeout(limit, work).await.map_err(late)?
}
