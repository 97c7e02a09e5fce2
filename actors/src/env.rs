use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::SystemTime,
};

use parking_lot::Mutex;
use shardwell_transport::{
    net::{Guarded, Listener, Network, OsNetwork},
    rdma::Nics,
    shm::{OsSharing, Sharing},
};

use crate::{
    Access, Error, Result, Transport,
    address::{advertised, host_of},
    error::invalid,
};

/// Everything outside the process that an actor depends on, apart from tokio's clock and a master's disk.
/// Simulations supply their own. It is not a stable interface.
#[derive(Clone)]
pub struct Env {
    pub(crate) network: Arc<dyn Network>,
    /// `None` keeps this process's memory to itself.
    pub(crate) sharing: Option<Arc<dyn Sharing>>,
    /// Whether RDMA devices and `SHARDWELL_` variables count.
    is_real: bool,
    /// Whether it may listen beyond loopback. `None` until it has its credentials.
    may_expose: Option<bool>,
    random: Arc<Mutex<fastrand::Rng>>,
    created: SystemTime,
}

impl Env {
    /// A world with the given network, shared memory and randomness.
    pub fn new(network: Arc<dyn Network>, sharing: Option<Arc<dyn Sharing>>, seed: u64) -> Self {
        Self {
            network,
            sharing,
            is_real: false,
            may_expose: None,
            random: Arc::new(Mutex::new(fastrand::Rng::with_seed(seed))),
            created: SystemTime::now(),
        }
    }

    /// The same world with credentials, unless it has them already.
    pub(crate) fn secured(self, access: &Access) -> Result<Self> {
        if self.may_expose.is_some() {
            return Ok(self);
        }
        let access = if self.is_real { access.clone().completed()? } else { access.clone() };
        Ok(Self {
            network: Arc::new(Guarded(self.network, access.credentials()?)),
            may_expose: Some(access.token.is_some() || access.insecure == Some(true)),
            ..self
        })
    }

    /// Whether it may listen beyond loopback.
    pub(crate) fn may_expose(&self) -> bool {
        self.may_expose == Some(true)
    }

    pub(crate) fn is_real(&self) -> bool {
        self.is_real
    }

    /// Equal for processes that can share memory. Empty if this one cannot.
    pub(crate) fn host(&self) -> &str {
        self.sharing.as_ref().map_or("", |sharing| sharing.host())
    }

    pub(crate) fn random(&self) -> u64 {
        self.random.lock().u64(..)
    }

    /// When this process was started, at the latest.
    pub(crate) fn born(&self) -> SystemTime {
        let real = || Some(SystemTime::now() - shardwell_transport::host::process_age()?);
        if self.is_real { real().unwrap_or(SystemTime::UNIX_EPOCH).min(self.created) } else { self.created }
    }

    /// The failure domain, from this setting or else from the environment's.
    pub(crate) fn domain(&self, given: Option<&str>) -> Option<String> {
        let variable = std::env::var_os("SHARDWELL_DOMAIN").filter(|_| self.is_real);
        let variable = variable.as_ref().map(|text| text.to_string_lossy());
        let mut names = given.into_iter().chain(variable.as_deref()).map(str::trim);
        names.find(|name| !name.is_empty()).map(Into::into)
    }

    /// The transport and the NICs, from these settings or else from the environment's.
    pub(crate) fn paths(
        &self,
        transport: Option<Transport>,
        devices: Option<&str>,
    ) -> Result<(Transport, Nics)> {
        let setting = |name| std::env::var_os(name).filter(|_| self.is_real).unwrap_or_default();
        let from_environment = || {
            let text = setting("SHARDWELL_TRANSPORT");
            text.to_string_lossy().parse().map_err(|error| invalid!("SHARDWELL_TRANSPORT: {error}"))
        };
        let transport = transport.map_or_else(from_environment, Ok)?;
        if transport == Transport::Tcp || !self.is_real {
            return Ok((transport, Nics::default()));
        }
        let fallback = setting("SHARDWELL_RDMA_DEVICES");
        let devices =
            devices.filter(|list| !list.trim().is_empty()).map_or(fallback.to_string_lossy(), Into::into);
        let nics = Nics::open(&devices).map_err(Error::InvalidArgument)?;
        if nics.usable.is_empty() && transport == Transport::Rdma {
            return Err(Error::System(format!("the transport is rdma, but {}", nics.why_none())));
        }
        // Hosts often have ports without a cable, which are only worth a word if they were asked for.
        let were_named = !["", "none"].contains(&&*devices.trim().to_ascii_lowercase());
        static WARNED: AtomicBool = AtomicBool::new(false);
        match (nics.usable.is_empty(), nics.problems.is_empty(), were_named) {
            (true, false, _) | (true, _, true) if !WARNED.swap(true, Relaxed) => {
                tracing::warn!("no RDMA, so other hosts are reached over TCP: {}", nics.why_none());
            }
            (false, false, true) => tracing::warn!("left out of RDMA: {}", nics.problems.join("; ")),
            _ => {}
        }
        Ok((transport, nics))
    }

    /// Returns the listener, and the address at which others reach it.
    pub(crate) async fn listen(
        &self,
        address: &str,
        advertise: Option<&str>,
    ) -> Result<(Box<dyn Listener>, String)> {
        let host = host_of(address)?;
        if self.network.credentials().tls.as_ref().is_some_and(|tls| !tls.get().can_serve()) {
            return Err(invalid!("with a tls-ca, whatever listens needs a tls-cert and a tls-key"));
        }
        let bound = self.network.listen(address).await;
        let listener =
            bound.map_err(|error| Error::System(format!("cannot listen on {address}: {error}")))?;
        if listener.is_exposed() && !self.may_expose() {
            return Err(invalid!(
                "listening on {address} would let anyone who reaches it read and change all that it serves; set \
                 SHARDWELL_TOKEN, or accept that with --insecure or SHARDWELL_INSECURE=1"
            ));
        }
        let address = advertised(&format!("{host}:{}", listener.port()), advertise)?;
        Ok((listener, address))
    }
}

impl Default for Env {
    fn default() -> Self {
        // A forked child inherits its parent's hash keys, so they alone would repeat the parent's ids.
        let seed = RandomState::new().hash_one((std::process::id(), SystemTime::now()));
        Self { is_real: true, ..Self::new(Arc::new(OsNetwork), Some(Arc::new(OsSharing::default())), seed) }
    }
}

impl fmt::Debug for Env {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Env").finish_non_exhaustive()
    }
}
