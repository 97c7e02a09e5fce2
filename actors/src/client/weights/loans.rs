//! The endpoint through which a client lends the memory of versions that it publishes in place, and reads such versions.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::{
    Config, Result, Transport,
    address::{advertised, host_of},
    cluster::OpenTicket,
    direct::{Endpoint, EndpointConfig, Region},
    statistics::{Counter, Counters, Path},
};

/// One rank's part of a version that is published in place. The version ends with the ticket.
pub(super) struct Loan {
    pub step: u64,
    pub ticket: Arc<OpenTicket>,
    pub regions: Vec<Region>,
}

pub(super) struct Loans {
    config: EndpointConfig,
    endpoint: OnceCell<Endpoint>,
    /// By model and rank.
    current: Mutex<BTreeMap<(String, u32), Loan>>,
    /// How much of the endpoint's traffic the client's counters have.
    counted: [AtomicU64; 3],
}

impl Loan {
    /// Returns when nothing touches the memory any more.
    pub async fn release(&self) {
        join_all(self.regions.iter().map(Region::released)).await;
    }
}

impl Loans {
    /// The endpoint is on the host of the client's node, at any port.
    pub fn new(config: &Config, transport: Transport) -> Self {
        let listen = host_of(config.listen.trim()).map_or(config.listen.clone(), |host| format!("{host}:0"));
        let advertise = config.advertise.as_deref().map(|given| {
            let address = advertised(&listen, Some(given));
            address.and_then(|address| Ok(host_of(&address)?.into())).unwrap_or(given.into())
        });
        let config = EndpointConfig {
            listen,
            advertise,
            access: config.access.clone(),
            timeout: config.timeout,
            transport: Some(transport),
            rdma_devices: config
                .masters
                .as_ref()
                .map_or(Some("none".into()), |_| config.rdma_devices.clone()),
            env: config.env.clone(),
            ..EndpointConfig::default()
        };
        Self { config, endpoint: OnceCell::new(), current: Mutex::default(), counted: Default::default() }
    }

    /// The first call starts it.
    pub async fn endpoint(&self) -> Result<&Endpoint> {
        let start = async || match self.config.env.is_real() {
            true => Endpoint::start(self.config.clone()),
            false => Endpoint::start_here(self.config.clone()).await,
        };
        self.endpoint.get_or_try_init(start).await
    }

    /// Returns the rank's earlier loan.
    pub fn replace(&self, model: &str, rank: u32, loan: Option<Loan>) -> Option<Loan> {
        let (mut current, key) = (self.current.lock(), (model.into(), rank));
        match loan {
            Some(loan) => current.insert(key, loan),
            None => current.remove(&key),
        }
    }

    pub fn take(&self, is_over: impl Fn(&str, u64) -> bool) -> Vec<Loan> {
        let mut current = self.current.lock();
        current.extract_if(.., |(model, _), loan| is_over(model, loan.step)).map(|(_, loan)| loan).collect()
    }

    pub fn count_traffic(&self, counters: &Counters) {
        let Some(moved) = self.endpoint.get().map(Endpoint::moved) else { return };
        let totals = [(Path::Shm, moved.gpu + moved.shm), (Path::Tcp, moved.tcp), (Path::Rdma, moved.rdma)];
        for ((path, total), counted) in totals.into_iter().zip(&self.counted) {
            counters.add(
                Counter::Bytes { path, read: true },
                total.saturating_sub(counted.fetch_max(total, Relaxed)),
            );
        }
    }

    pub async fn close(&self) {
        for loan in self.take(|_, _| true) {
            loan.release().await;
        }
        if let Some(endpoint) = self.endpoint.get() {
            endpoint.closed().await;
        }
    }
}
