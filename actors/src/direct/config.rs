use std::time::Duration;

use crate::{Access, Env, Transport};

/// How to start an [`Endpoint`](super::Endpoint).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct EndpointConfig {
    /// Where it listens, as `HOST:PORT`. Beyond loopback it needs a token.
    pub listen: String,
    /// The `HOST` or `HOST:PORT` at which peers reach it, if not `listen`.
    pub advertise: Option<String>,
    /// Its token and TLS settings, which its peers must share.
    pub access: Access,
    /// The limit for each transfer.
    pub timeout: Duration,
    /// `None` takes it from `SHARDWELL_TRANSPORT`.
    pub transport: Option<Transport>,
    /// As in [`Config`](crate::Config).
    pub rdma_devices: Option<String>,
    /// Whether peers may ask for its regions by their addresses.
    #[doc(hidden)]
    pub is_listed: bool,
    /// Whether it listens on loopback instead, with a warning, if it has no token.
    #[doc(hidden)]
    pub may_stay_local: bool,
    #[doc(hidden)]
    pub env: Env,
}

impl Default for EndpointConfig {
    fn default() -> Self {
        Self {
            listen: "127.0.0.1:0".into(),
            advertise: None,
            access: Access::default(),
            timeout: Duration::from_secs(30),
            transport: None,
            rdma_devices: None,
            is_listed: false,
            may_stay_local: false,
            env: Env::default(),
        }
    }
}
