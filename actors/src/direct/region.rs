use std::{fmt, sync::Arc, time::Duration};

use futures::{FutureExt, future::OptionFuture};
use shardwell_transport::{
    Access, ReadOnly, Writable,
    direct::{self, Core, Exposure},
};

use crate::{Error, Result, deadline::deadline_after, error::invalid};

const COPY_TIMEOUT: Duration = Duration::from_secs(60);

/// Memory that an [`Endpoint`](super::Endpoint) transfers from and to. Dropping it begins its release.
pub struct Region {
    /// Only a forked child takes it, to leak it: its locks belong to the parent.
    inner: Option<(Arc<Core>, Arc<Exposure>)>,
    descriptor: Descriptor,
    process: u32,
}

/// What a peer needs to reach a [`Region`]. It never comes to mean another, and is of no use without the endpoint's token.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Descriptor(pub(super) direct::Descriptor);

impl Region {
    pub(super) fn new(core: Arc<Core>, exposure: Arc<Exposure>) -> Self {
        let descriptor = Descriptor(exposure.descriptor.clone());
        Self { inner: Some((core, exposure)), descriptor, process: std::process::id() }
    }

    pub(super) fn exposure(&self) -> Result<&Arc<Exposure>> {
        self.inner().map(|(_, exposure)| exposure)
    }

    fn inner(&self) -> Result<&(Arc<Core>, Arc<Exposure>)> {
        self.inner.as_ref().filter(|_| self.process == std::process::id()).ok_or(Error::Forked)
    }

    /// What to give a peer.
    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// Copies bytes out of it.
    pub fn read_bytes(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        self.check(offset, len)?;
        let mut bytes = vec![0; len as usize];
        self.copy::<ReadOnly>(offset, &mut bytes).map(|()| bytes)
    }

    /// Copies bytes into it.
    pub fn write_bytes(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.check(offset, bytes.len() as u64)?;
        if !self.exposure()?.is_writable {
            return Err(invalid!("the region is read-only memory"));
        }
        self.copy::<Writable>(offset, &mut bytes.to_vec())
    }

    /// Fails the transfers that use it, on both sides, and blocks until nothing writes to it or sends from it. It waits for
    /// no peer.
    pub fn release(&self) {
        futures::executor::block_on(self.released());
    }

    /// Like [`release`](Self::release), for async code. The region is stale at once.
    pub fn released(&self) -> impl Future<Output = ()> + use<> {
        let released = self.inner().ok().map(|(core, exposure)| core.release(exposure));
        OptionFuture::from(released).map(drop)
    }

    fn check(&self, offset: u64, len: u64) -> Result<()> {
        let size = self.descriptor.size();
        match offset.checked_add(len) {
            Some(end) if end <= size => Ok(()),
            _ => Err(invalid!("{len} bytes from offset {offset} on leave the region of {size} bytes")),
        }
    }

    fn copy<A: Access>(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let (core, exposure) = self.inner()?;
        Ok(core.run_on_bytes::<A>(exposure, offset, bytes, deadline_after(COPY_TIMEOUT))?)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // The memory's owner lives on until the last use has ended.
        if self.inner().is_ok() { drop(self.released()) } else { std::mem::forget(self.inner.take()) }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(&self.descriptor.0).finish()
    }
}

impl Descriptor {
    /// A few dozen bytes, which later releases can read.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.encode()
    }

    /// The inverse of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        direct::Descriptor::decode(bytes).map(Self).map_err(Error::InvalidArgument)
    }

    /// The region's bytes.
    pub fn size(&self) -> u64 {
        self.0.len
    }

    pub(crate) fn endpoint(&self) -> u64 {
        self.0.endpoint
    }

    /// Where its endpoint is.
    pub fn address(&self) -> &str {
        &self.0.address
    }
}
