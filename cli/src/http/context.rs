use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use axum::{
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use shardwell::{Access, Admin, Client, Config, Error, Transport, server::Master};
use tokio::sync::OnceCell;

pub const TIMEOUT: Duration = Duration::from_secs(2);

/// What a master's routes share. Any master answers for the cluster, by asking the leader.
pub struct Context {
    /// The masters in this process: one, unless it is `shardwell up`.
    masters: Vec<Weak<Master>>,
    pub(super) listen: String,
    pub(super) access: Access,
    pub(super) admin: Admin,
    addresses: String,
    client: OnceCell<Client>,
}

pub type Shared = State<Arc<Context>>;
pub type Answer<T> = Result<T, Failure>;

impl Context {
    pub fn new(masters: &[Arc<Master>], listen: &str, access: Access) -> shardwell::Result<Self> {
        // A host cannot always reach itself at the address that it advertises.
        let local = match listen.trim().rsplit_once(':') {
            Some((_, "0")) | None => String::new(),
            Some(("0.0.0.0", port)) => format!("127.0.0.1:{port}"),
            Some(("[::]", port)) => format!("[::1]:{port}"),
            Some(_) => listen.into(),
        };
        let addresses = format!("{},{local}", masters[0].address());
        Ok(Self {
            masters: masters.iter().map(Arc::downgrade).collect(),
            listen: listen.trim().into(),
            admin: Admin::with_access(&addresses, TIMEOUT, &access)?,
            access,
            addresses,
            client: OnceCell::new(),
        })
    }

    pub(super) fn master(&self) -> Answer<Arc<Master>> {
        let running = self.masters.iter().filter_map(Weak::upgrade);
        Ok(running.max_by_key(|master| master.is_leader()).ok_or(Error::Closed)?)
    }

    pub async fn client(&self) -> shardwell::Result<&Client> {
        let start = || {
            let mut config = Config::cluster(&self.addresses);
            (config.timeout, config.access, config.transport) =
                (TIMEOUT, self.access.clone(), Some(Transport::Tcp));
            Client::start(config)
        };
        let started = tokio::time::timeout(TIMEOUT, self.client.get_or_try_init(start)).await;
        started.unwrap_or_else(|_| Err(Error::Unavailable("no leader answered in time".into())))
    }
}

pub enum Failure {
    Cluster(Error),
    /// By the asker's grant.
    Forbidden(std::io::Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Cluster(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        match self {
            Self::Forbidden(cause) => (StatusCode::FORBIDDEN, cause.to_string()),
            Self::Cluster(Error::InvalidArgument(cause)) => (StatusCode::BAD_REQUEST, cause),
            Self::Cluster(other) => (StatusCode::SERVICE_UNAVAILABLE, other.to_string()),
        }
        .into_response()
    }
}
