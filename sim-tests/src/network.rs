//! turmoil's TCP as Shardwell's network. Every byte sent goes into the run's trace.

use std::{
    io,
    net::Ipv4Addr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures::future::BoxFuture;
use shardwell_transport::net::{BoxStream, Listener, Network, Stream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use turmoil::net::{TcpListener, TcpStream};

use crate::history::Record;

/// Every server has this port, or for a disk the next, so a restarted one is found at its predecessor's address.
pub const PORT: u16 = 7000;

pub struct SimNetwork(pub Arc<Record>);

impl Network for SimNetwork {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<BoxStream>> {
        Box::pin(async move { Ok(Box::new(Traced(TcpStream::connect(address).await?, self.0.clone())) as _) })
    }

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        let port = PORT + u16::from(address.ends_with(":0"));
        Box::pin(async move {
            Ok(Box::new(Traced(TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await?, self.0.clone())) as _)
        })
    }
}

struct Traced<T>(T, Arc<Record>);

impl Listener for Traced<TcpListener> {
    fn accept(&mut self) -> BoxFuture<'_, io::Result<BoxStream>> {
        Box::pin(async { Ok(Box::new(Traced(self.0.accept().await?.0, self.1.clone())) as _) })
    }

    fn port(&self) -> u16 {
        self.0.local_addr().map_or(PORT, |address| address.port())
    }
}

impl Stream for Traced<TcpStream> {}

impl AsyncRead for Traced<TcpStream> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Traced<TcpStream> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.0).poll_write(cx, bytes))?;
        self.1.trace(&bytes[..written]);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
