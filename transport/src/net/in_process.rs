use std::{collections::BTreeMap, io};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{io::DuplexStream, sync::mpsc};

use super::{BoxStream, Listener, Network, Stream};

const PIPE_BYTES: usize = 256 << 10;
const BACKLOG: usize = 128;

/// A network that ends at the process's edge, so that an embedded store opens no port.
#[derive(Debug, Default)]
pub struct InProcess {
    listeners: Mutex<BTreeMap<String, mpsc::Sender<DuplexStream>>>,
}

impl Network for InProcess {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<BoxStream>> {
        let listener = self.listeners.lock().get(address).cloned();
        Box::pin(async move {
            let (ours, theirs) = tokio::io::duplex(PIPE_BYTES);
            let refused = io::ErrorKind::ConnectionRefused;
            listener.ok_or(refused)?.send(theirs).await.map_err(|_| refused)?;
            Ok(Box::new(ours) as _)
        })
    }

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        let (sender, incoming) = mpsc::channel(BACKLOG);
        let (mut listeners, (host, port)) =
            (self.listeners.lock(), address.rsplit_once(':').unwrap_or_default());
        let port = port.parse().ok().filter(|port| *port != 0).unwrap_or(u16::MAX - listeners.len() as u16);
        listeners.insert(format!("{host}:{port}"), sender);
        Box::pin(async move { Ok(Box::new(InProcessListener { incoming, port }) as _) })
    }
}

struct InProcessListener {
    incoming: mpsc::Receiver<DuplexStream>,
    port: u16,
}

impl Listener for InProcessListener {
    fn accept(&mut self) -> BoxFuture<'_, io::Result<BoxStream>> {
        Box::pin(async { Ok(Box::new(self.incoming.recv().await.ok_or(io::ErrorKind::NotConnected)?) as _) })
    }

    fn port(&self) -> u16 {
        self.port
    }
}

impl Stream for DuplexStream {}
