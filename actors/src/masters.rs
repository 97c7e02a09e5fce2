//! Reaches the leader, whichever master that is. Clients and nodes both go through here.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use futures::future::select_all;
use parking_lot::Mutex;
use shardwell_transport::net::{self, Network, Service, rpc::Link};
use tarpc::{client::RpcError, context::Context};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout, timeout_at},
};

use crate::{
    Error, Result,
    address::{host_of, is_wildcard, parse_addresses},
    protocol::{Answer, MasterRpcClient, MasterRpcRequest, MasterRpcResponse, Refusal},
};

/// How long a call goes unanswered before the other masters are asked whether the leader has changed.
const DOUBT_AFTER: Duration = Duration::from_millis(350);
/// The first attempt's limit. It doubles, so that a slow answer still gets through.
const FIRST_ATTEMPT: Duration = Duration::from_secs(2);
/// How long the other masters have to name a leader, once one has refused this process's credentials.
const DENIAL_PATIENCE: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(40);

type MasterLink = Link<MasterRpcRequest, MasterRpcResponse>;

/// What a process knows about the masters.
#[derive(Debug)]
struct Directory {
    /// The addresses given at the start. They are kept, since the masters' own may not be reachable.
    seeds: Vec<String>,
    learned: Vec<String>,
    leader: String,
    /// The term in which `leader` was named; 0 when it is a guess.
    term: u64,
}

pub(crate) struct Masters {
    network: Arc<dyn Network>,
    directory: Arc<Mutex<Directory>>,
    links: Mutex<BTreeMap<String, Arc<MasterLink>>>,
}

impl Masters {
    pub fn new(network: Arc<dyn Network>, list: &str) -> Result<Self> {
        let seeds = parse_addresses(list)?;
        let directory = Directory { leader: seeds[0].clone(), seeds, learned: Vec::new(), term: 0 };
        Ok(Self { network, directory: Arc::new(Mutex::new(directory)), links: Mutex::default() })
    }

    /// The same knowledge, over connections of its own.
    pub fn reconnected(&self) -> Self {
        Self { network: self.network.clone(), directory: self.directory.clone(), links: Mutex::default() }
    }

    pub fn network(&self) -> &dyn Network {
        &*self.network
    }

    pub fn learn(&self, mut masters: Vec<String>) {
        // From here, such an address would lead to this host and not to the master's.
        masters.retain(|address| !host_of(address).is_ok_and(is_wildcard));
        if !masters.is_empty() {
            self.directory.lock().learned = masters;
            let known = self.addresses();
            self.links.lock().retain(|address, _| known.contains(address));
        }
    }

    /// Repeats a request until the leader answers it or the deadline passes.
    pub async fn call<T, F>(
        &self,
        deadline: Instant,
        request: impl Fn(MasterRpcClient, Context) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Answer<T>, RpcError>>,
    {
        let (mut last_fault, mut limit, mut denied_since) = (None, FIRST_ATTEMPT, None);
        let attempts = async {
            loop {
                let (address, failed) = (self.directory.lock().leader.clone(), Notify::new());
                let insist = async {
                    loop {
                        let fault = match self.link(&address).call(limit, &request).await {
                            Ok(Ok(value)) => return Ok(value),
                            Ok(Err(Refusal::Invalid(cause))) => return Err(Error::InvalidArgument(cause)),
                            Ok(Err(Refusal::NotLeader)) => {
                                io::Error::other("it is not the leader, or has no quorum")
                            }
                            Err(error) => error,
                        };
                        let alone = self.addresses().len() == 1;
                        if net::is_incompatible(&fault) && alone {
                            return Err(Error::Incompatible(format!("master {address}: {fault}")));
                        }
                        if net::is_denied(&fault)
                            && (alone
                                || denied_since.get_or_insert_with(Instant::now).elapsed() > DENIAL_PATIENCE)
                        {
                            return Err(Error::AccessDenied(format!("master {address}: {fault}")));
                        }
                        if fault.kind() == io::ErrorKind::TimedOut {
                            limit = limit.saturating_mul(2);
                        }
                        last_fault = Some(format!("{address}: {fault}"));
                        self.directory.lock().term = 0;
                        failed.notify_one();
                        sleep(if alone { RETRY_PAUSE } else { 4 * RETRY_PAUSE }).await;
                    }
                };
                // It runs beside the retries, since on a slow network one answer may take longer than several
                // of them. A frozen or cut-off leader gives no error; only its successor tells.
                let replaced = async {
                    timeout(DOUBT_AFTER, failed.notified()).await.ok();
                    Box::pin(self.find_successor(&address)).await;
                };
                tokio::select! {
                    biased;
                    result = insist => return result,
                    () = replaced => sleep(Duration::from_millis(2)).await,
                }
            }
        };
        let outcome = timeout_at(deadline, attempts).await;
        outcome.unwrap_or_else(|_| {
            let cause = last_fault.map_or_else(String::new, |fault| format!(" ({fault})"));
            Err(Error::Unavailable(format!(
                "no leader among {} answered in time{cause}",
                self.addresses().join(",")
            )))
        })
    }

    /// Returns once the directory names another leader than `current`.
    async fn find_successor(&self, current: &str) {
        let watch = async |address: String| {
            let link = self.link(&address);
            while self.directory.lock().leader == current {
                let locate = async |master: MasterRpcClient, context| master.locate(context).await;
                if let Ok(found) = link.call(FIRST_ATTEMPT, locate).await {
                    // A master that was removed knows no leader, and its list is stale.
                    if found.leader.is_some() || self.directory.lock().learned.is_empty() {
                        self.learn(found.masters);
                    }
                    let mut directory = self.directory.lock();
                    if let Some(leader) = found.leader.filter(|_| found.term > directory.term) {
                        (directory.leader, directory.term) =
                            (if found.here { address.clone() } else { leader }, found.term);
                    }
                    if directory.leader != current {
                        return;
                    }
                }
                sleep(RETRY_PAUSE).await;
            }
        };
        select_all(self.addresses().into_iter().map(|address| Box::pin(watch(address)))).await;
    }

    pub fn addresses(&self) -> Vec<String> {
        let directory = self.directory.lock();
        let learned = directory.learned.iter().filter(|address| !directory.seeds.contains(address));
        directory.seeds.iter().chain(learned).cloned().collect()
    }

    fn link(&self, address: &str) -> Arc<MasterLink> {
        let mut links = self.links.lock();
        if let Some(link) = links.get(address) {
            return link.clone();
        }
        let link = Arc::new(Link::new(self.network.clone(), address, Service::Master));
        links.insert(address.into(), link.clone());
        link
    }
}

/// Calls the leader: `ask!(masters, deadline, method(arguments))`. The arguments are evaluated for each attempt.
macro_rules! ask {
    ($masters:expr, $deadline:expr, $method:ident($($argument:expr),*)) => {
        $masters.call($deadline, async |master, context| master.$method(context, $($argument),*).await).await
    };
}
pub(crate) use ask;
