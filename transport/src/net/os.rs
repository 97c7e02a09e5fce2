use std::{
    io::{self, IoSliceMut},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    task::{Context, Poll, ready},
};

use futures::future::BoxFuture;
use rustix::net::sockopt;
use tokio::{
    io::Interest,
    net::{TcpListener, TcpSocket, TcpStream},
};

use super::wrapper::{Wrapped, Wrapper};
use super::{BoxStream, Listener, Network, Resolver, Stream};
use crate::fork::Uninherited;

const SAME_HOST_SEND_BUFFER: usize = 256 << 10;
/// What a socket takes beyond its bytes in flight. More would only grow cold before it is sent.
const UNSENT_BYTES: u32 = 384 << 10;
const BACKLOG: u32 = 1024;

/// The operating system's TCP.
#[derive(Debug, Clone, Copy, Default)]
pub struct OsNetwork;

impl Network for OsNetwork {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<BoxStream>> {
        Box::pin(
            async move { tuned(TcpStream::connect(&*Resolver::system().resolve(address).await?).await?) },
        )
    }

    fn look_up<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async move { Resolver::system().learn(address).await })
    }

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        Box::pin(async move {
            let listener = bind(address).await?;
            Ok(Box::new(OsListener { address: listener.local_addr()?, listener: Uninherited::new(listener) })
                as _)
        })
    }

    fn uses_descriptors(&self) -> bool {
        true
    }
}

/// Listens at `HOST:PORT`. `[::]` means every address, on any host: of both families, or of IPv4 where that is all.
pub async fn bind(address: &str) -> io::Result<TcpListener> {
    let any = address.parse().ok().filter(|any: &SocketAddr| any.ip() == Ipv6Addr::UNSPECIFIED);
    let Some(any) = any else { return TcpListener::bind(address).await };
    let socket = match TcpSocket::new_v6() {
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
            return TcpListener::bind((Ipv4Addr::UNSPECIFIED, any.port())).await;
        }
        socket => socket?,
    };
    sockopt::set_ipv6_v6only(&socket, false)?;
    socket.set_reuseaddr(true)?;
    socket.bind(any)?;
    socket.listen(BACKLOG)
}

struct OsListener {
    listener: Uninherited<TcpListener>,
    address: SocketAddr,
}

impl Listener for OsListener {
    fn accept(&mut self) -> BoxFuture<'_, io::Result<BoxStream>> {
        Box::pin(async { tuned(self.listener.accept().await?.0) })
    }

    fn port(&self) -> u16 {
        self.address.port()
    }

    fn is_exposed(&self) -> bool {
        !self.address.ip().to_canonical().is_loopback()
    }
}

fn tuned(stream: TcpStream) -> io::Result<BoxStream> {
    stream.set_nodelay(true)?;
    // Without probes, an idle connection to a host that vanished would be held for ever.
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, std::time::Duration::from_secs(60))?;
    socket2::SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES).ok();
    if stream.peer_addr().is_ok_and(|peer| stream.local_addr().is_ok_and(|own| own.ip() == peer.ip())) {
        // Within a host nothing congests, so pacing only costs; and few bytes in flight stay in the cache.
        sockopt::set_tcp_congestion(&stream, "reno").ok();
        sockopt::set_socket_send_buffer_size(&stream, SAME_HOST_SEND_BUFFER).ok();
    }
    Ok(Box::new(Wrapped(Uninherited::new(stream))))
}

impl Wrapper for Uninherited<TcpStream> {
    type Inner = TcpStream;

    fn inner(&self) -> &TcpStream {
        self
    }

    fn inner_mut(&mut self) -> &mut TcpStream {
        self
    }
}

impl Stream for TcpStream {
    fn peer(&self) -> String {
        self.peer_addr().map(|address| address.to_string()).unwrap_or_default()
    }

    fn poll_read_vectored(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        let (room, mut short): (usize, _) = (buffers.iter().map(|buffer| buffer.len()).sum(), None);
        loop {
            ready!(self.poll_read_ready(cx))?;
            // A short read has emptied the socket, so saying that it would block saves the call that finds that out.
            let read = self.try_io(Interest::READABLE, || match rustix::io::readv(&*self, buffers)? {
                len if len == 0 || len == room => Ok(len),
                len => {
                    short = Some(len);
                    Err(io::ErrorKind::WouldBlock.into())
                }
            });
            match (short, read) {
                (Some(len), _) => return Poll::Ready(Ok(len)),
                (None, Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {}
                (None, read) => return Poll::Ready(read),
            }
        }
    }
}
