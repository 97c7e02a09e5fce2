use std::{io, net::SocketAddr, time::Duration};

use anyhow::Context;
use axum::Router;
use futures::future::BoxFuture;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use shardwell_transport::net::{self, BoxStream, Certificate, Door, Followed, Stranger, within};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

/// For a request's head, and between requests.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_HEAD_BYTES: usize = 192 << 10;

pub struct Site {
    listener: TcpListener,
    address: SocketAddr,
    what: &'static str,
    /// With one, it speaks only HTTPS.
    pub certificate: Option<Followed<Certificate>>,
}

impl Site {
    pub async fn bind(address: &str, what: &'static str) -> anyhow::Result<Self> {
        let bound = shardwell_transport::net::bind(address.trim()).await;
        let listener = bound.with_context(|| format!("cannot serve {what} on {address}"))?;
        Ok(Self { address: listener.local_addr()?, listener, what, certificate: None })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn is_exposed(&self) -> bool {
        !self.address.ip().to_canonical().is_loopback()
    }

    /// Serves the routes until `tasks` is dropped. Every connection stays a stranger, and may have to give way.
    pub fn serve(self, routes: Router, tasks: &mut JoinSet<()>) {
        let (certificate, scheme) =
            (self.certificate.clone(), self.certificate.as_ref().map_or("http", |_| "https"));
        tracing::info!(url = %format_args!("{scheme}://{}", self.address), "serving {}", self.what);
        tasks.spawn(net::admit(self, net::Capacity::Half, move |stream, stranger: Stranger| {
            stranger.prove(converse(Box::new(stream), certificate.clone(), routes.clone()))
        }));
    }
}

async fn converse(
    mut stream: BoxStream,
    certificate: Option<Followed<Certificate>>,
    routes: Router,
) -> io::Result<()> {
    if let Some(certificate) = certificate {
        stream = within(PATIENCE, certificate.get().accept(stream)).await?;
    }
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(MAX_HEAD_BYTES);
    let served = builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes)).await;
    served.map_err(|error| {
        io::Error::new(
            if error.is_parse() { io::ErrorKind::InvalidData } else { io::ErrorKind::Other },
            error,
        )
    })
}

impl Door for Site {
    type Connection = TcpStream;

    fn accept(&mut self) -> BoxFuture<'_, io::Result<(TcpStream, String)>> {
        Box::pin(async { self.listener.accept().await.map(|(stream, peer)| (stream, peer.to_string())) })
    }
}
