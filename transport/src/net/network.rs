use std::{io, sync::Arc};

use futures::future::BoxFuture;

use super::{BoxStream, Credentials};

pub trait Listener: Send + Sync {
    fn accept(&mut self) -> BoxFuture<'_, io::Result<BoxStream>>;

    /// The port that was really bound.
    fn port(&self) -> u16;

    /// Whether other hosts may be able to reach it.
    fn is_exposed(&self) -> bool {
        false
    }
}

/// Addresses are `HOST:PORT`.
pub trait Network: Send + Sync {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<BoxStream>>;

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>>;

    /// Returns once `connect` need not wait for a name server.
    fn look_up<'a>(&'a self, _address: &'a str) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async { Ok(()) })
    }

    /// What both ends of a connection must have.
    fn credentials(&self) -> &Credentials {
        Credentials::NONE
    }

    /// Whether its connections count against the process's limit on descriptors.
    fn uses_descriptors(&self) -> bool {
        false
    }
}

/// A network on which every connection needs these credentials.
pub struct Guarded(pub Arc<dyn Network>, pub Credentials);

impl Network for Guarded {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<BoxStream>> {
        self.0.connect(address)
    }

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        self.0.listen(address)
    }

    fn look_up<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<()>> {
        self.0.look_up(address)
    }

    fn credentials(&self) -> &Credentials {
        &self.1
    }

    fn uses_descriptors(&self) -> bool {
        self.0.uses_descriptors()
    }
}
