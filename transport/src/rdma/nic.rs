use std::{fmt, io, sync::Arc};

use super::{
    Endpoint, NicInfo,
    discovery::{AMAZON, IS_EFA},
    fabric,
    port::Port,
    settings::Settings,
    verbs::{Device, QueuePair},
};
use crate::{TransferError, pages::PAGE};

/// One port of an open device.
#[derive(Debug, Clone)]
pub struct Nic {
    pub(super) device: Arc<Device>,
    pub(super) settings: Arc<Settings>,
    pub(super) region_bytes: u64,
    pub(super) needs_grh: bool,
    found: Port,
}

impl Nic {
    /// An error names the port, and says why it cannot be used.
    pub(super) fn open(found: Port, settings: Arc<Settings>) -> Result<Self, String> {
        let (name, port) = (&found.name, found.port);
        let device = Device::open(name).map_err(|error| format!("{name}: {error}"))?;
        QueuePair::check_support(device.clone(), &found, &settings.path).map_err(|error| {
            let partition = settings.path.pkey_index;
            match error.kind() {
                _ if device.vendor() == AMAZON || name.starts_with("efa") => format!("{name} {IS_EFA}"),
                io::ErrorKind::InvalidInput if partition.value != 0 => {
                    format!("{name}:{port} refuses partition index {partition}: {error}")
                }
                io::ErrorKind::OutOfMemory => {
                    format!("{name}:{port} cannot make a reliable queue pair, perhaps for the memlock limit: {error}")
                }
                _ => format!("{name}:{port} cannot make a reliable queue pair, which devices such as EFA lack: {error}"),
            }
        })?;
        let needs_grh =
            QueuePair::needs_grh(&device, &found).map_err(|error| format!("{name}:{port}: {error}"))?;
        let region_bytes = (settings.region_bytes.min(device.max_region()) / PAGE * PAGE).max(PAGE);
        Ok(Self { device, settings, region_bytes, needs_grh, found })
    }

    pub(super) fn info(&self) -> NicInfo {
        let Port { name, port, gid, is_ethernet, .. } = self.found.clone();
        NicInfo { device: name, port, gid, is_ethernet, needs_grh: self.needs_grh, is_far: false }
    }

    pub(super) fn queue_pair(&self) -> Result<QueuePair, TransferError> {
        QueuePair::new(self.device.clone(), self, &self.settings.path).map_err(fabric)
    }

    /// The call can block for a second, so it gets a thread of its own.
    pub(super) async fn connect(
        &self,
        mut pair: QueuePair,
        theirs: Endpoint,
        with_grh: bool,
    ) -> Result<QueuePair, TransferError> {
        let (port, path) = (self.found.clone(), self.settings.path);
        let connecting =
            tokio::task::spawn_blocking(move || pair.connect(&port, &path, &theirs, with_grh).map(|()| pair));
        connecting.await.map_err(io::Error::other)?.map_err(fabric)
    }
}

impl std::ops::Deref for Nic {
    type Target = Port;

    fn deref(&self) -> &Port {
        &self.found
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.found.fmt(f)
    }
}
