//! Reaches the leader, whichever master that is.
//!
//! A request is repeated until a leader answers it or its deadline passes. Meanwhile every known master is asked who
//! leads, because a leader that is frozen or cut off gives no error. A change that may have reached a leader, and has no
//! answer by the deadline, ends in `OutcomeUnknown`. Any other failure means that nothing was changed.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::{BoxFuture, select_all};
use parking_lot::Mutex;
use shardwell_transport::net::{self, Network, Service, rpc::Link};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{channel::MasterChannel, pool::Pool};
use crate::{
    Error, Result,
    address::{host_of, is_wildcard, parse_addresses},
    idle::Sweeper,
    protocol::{Answer, MasterError, MasterRequest, MasterResponse, Request, requests, responses},
};

/// How long a call goes unanswered before the other masters are asked whether the leader has changed.
const DOUBT_AFTER: Duration = Duration::from_millis(350);
/// The first attempt's limit. It doubles, so that a slow answer still gets through.
const FIRST_ATTEMPT: Duration = Duration::from_secs(2);
/// How long the other masters have to name a leader, once one has refused this process's credentials.
const DENIAL_PATIENCE: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(40);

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

pub(crate) struct LeaderClient {
    network: Arc<dyn Network>,
    directory: Arc<Mutex<Directory>>,
    links: Arc<Pool<String, Link<MasterChannel>>>,
    sweeper: Sweeper,
    /// Stretches the search for a leader, so that a crowd of nodes or idle clients does not swamp an election.
    slowdown: AtomicU8,
}

/// How a request ended.
pub(super) struct Delivery<T> {
    pub result: Result<T>,
    /// Whether an attempt without a clear answer may have taken effect.
    pub is_in_doubt: bool,
}

/// Keeps the value of a response, or returns its error. `None` for the response to another method.
type Accept<'a> = &'a mut (dyn FnMut(MasterResponse) -> Option<Answer<()>> + Send);

/// One request, and what its attempts have met so far.
struct Attempts<'a> {
    message: MasterRequest,
    accept: Accept<'a>,
    limit: Duration,
    last_fault: Option<String>,
    denied_since: Option<Instant>,
    is_in_doubt: bool,
}

impl<T> Delivery<T> {
    /// The result of a request that changes something.
    pub fn of_change(self) -> Result<T> {
        self.result.map_err(|error| match error {
            Error::Unavailable(cause)
            | Error::Incompatible(cause)
            | Error::AccessDenied(cause)
            | Error::System(cause)
                if self.is_in_doubt =>
            {
                Error::Unavailable(cause).after_change()
            }
            other => other,
        })
    }
}

impl LeaderClient {
    pub fn new(network: Arc<dyn Network>, list: &str) -> Result<Self> {
        let seeds = parse_addresses(list)?;
        let directory = Directory { leader: seeds[0].clone(), seeds, learned: Vec::new(), term: 0 };
        Ok(Self::over(network, Arc::new(Mutex::new(directory)), Sweeper::new()))
    }

    fn over(network: Arc<dyn Network>, directory: Arc<Mutex<Directory>>, sweeper: Sweeper) -> Self {
        Self {
            network,
            directory,
            links: sweeper.adopt(Pool::default()),
            sweeper,
            slowdown: AtomicU8::new(1),
        }
    }

    /// The same knowledge, over connections of its own.
    pub fn reconnected(&self) -> Self {
        Self::over(self.network.clone(), self.directory.clone(), self.sweeper.clone())
    }

    /// It has the connections of all that were reconnected from this one.
    pub fn sweeper(&self) -> &Sweeper {
        &self.sweeper
    }

    pub fn slowdown(&self) -> u8 {
        self.slowdown.load(Relaxed)
    }

    pub fn set_slowdown(&self, factor: u8) {
        self.slowdown.store(factor.max(1), Relaxed);
    }

    fn retry_pause(&self) -> Duration {
        RETRY_PAUSE * u32::from(self.slowdown()).pow(2)
    }

    pub fn network(&self) -> &dyn Network {
        &*self.network
    }

    pub fn learn(&self, mut masters: Vec<String>) {
        // From here, such an address would lead to this host and not to the master's.
        masters.retain(|address| !host_of(address).is_ok_and(is_wildcard));
        if !masters.is_empty() {
            self.directory.lock().learned = masters;
        }
    }

    pub fn addresses(&self) -> Vec<String> {
        let directory = self.directory.lock();
        let learned = directory.learned.iter().filter(|address| !directory.seeds.contains(address));
        directory.seeds.iter().chain(learned).cloned().collect()
    }

    /// For a request that changes nothing, or nothing that outlasts its failure.
    pub async fn call<T: Send>(&self, request: Request<T>, deadline: Instant) -> Result<T> {
        self.deliver(request, deadline).await.result
    }

    /// For a change that is harmless to repeat.
    pub async fn change<T: Send>(&self, request: Request<T>, deadline: Instant) -> Result<T> {
        self.deliver(request, deadline).await.of_change()
    }

    pub(super) async fn deliver<T: Send>(
        &self,
        Request { message, answer }: Request<T>,
        deadline: Instant,
    ) -> Delivery<T> {
        let mut value = None;
        let mut accept = |response| Some(answer(response)?.map(|answered| value = Some(answered)));
        let Delivery { result, is_in_doubt } = self.send(message, &mut accept, deadline).await;
        Delivery { result: result.and_then(|()| value.ok_or_else(Error::mismatched_answer)), is_in_doubt }
    }

    /// Boxed, so that the callers' futures stay small and this one is compiled once.
    fn send<'a>(
        &'a self,
        message: MasterRequest,
        accept: Accept<'a>,
        deadline: Instant,
    ) -> BoxFuture<'a, Delivery<()>> {
        Box::pin(async move {
            if deadline <= Instant::now() {
                let late = Error::Unavailable("the timeout passed before the masters could be asked".into());
                return Delivery { result: Err(late), is_in_doubt: false };
            }
            let mut attempts = Attempts {
                message,
                accept,
                limit: FIRST_ATTEMPT,
                last_fault: None,
                denied_since: None,
                is_in_doubt: false,
            };
            let result =
                timeout_at(deadline, self.follow_leaders(&mut attempts)).await.unwrap_or_else(|_| {
                    let cause =
                        attempts.last_fault.take().map_or_else(String::new, |fault| format!(" ({fault})"));
                    Err(Error::Unavailable(format!(
                        "no leader among {} answered in time{cause}",
                        self.addresses().join(",")
                    )))
                });
            Delivery { result, is_in_doubt: attempts.is_in_doubt }
        })
    }

    async fn follow_leaders(&self, attempts: &mut Attempts<'_>) -> Result<()> {
        loop {
            let (address, failed) = (self.directory.lock().leader.clone(), Notify::new());
            // The search runs beside the retries, since on a slow network one answer may take longer than several of them.
            let replaced = async {
                timeout(DOUBT_AFTER * self.slowdown().into(), failed.notified()).await.ok();
                Box::pin(self.find_successor(&address)).await;
            };
            tokio::select! {
                biased;
                result = self.repeat(&address, attempts, &failed) => return result,
                () = replaced => sleep(Duration::from_millis(2)).await,
            }
        }
    }

    /// Asks one master until it answers, or fails in a way that asking again cannot mend.
    async fn repeat(&self, address: &str, attempts: &mut Attempts<'_>, failed: &Notify) -> Result<()> {
        loop {
            let Err(fault) = self.attempt(address, attempts).await? else { return Ok(()) };
            let alone = self.addresses().len() == 1;
            if net::is_incompatible(&fault) && alone {
                return Err(Error::Incompatible(format!("master {address}: {fault}")));
            }
            if net::is_denied(&fault)
                && (alone
                    || attempts.denied_since.get_or_insert_with(Instant::now).elapsed() > DENIAL_PATIENCE)
            {
                return Err(Error::AccessDenied(format!("master {address}: {fault}")));
            }
            if fault.kind() == io::ErrorKind::TimedOut {
                attempts.limit = attempts.limit.saturating_mul(2);
            }
            attempts.last_fault = Some(format!("{address}: {fault}"));
            self.directory.lock().term = 0;
            failed.notify_one();
            sleep(self.retry_pause() * if alone { 1 } else { 4 }).await;
        }
    }

    /// The outer error is final, and the inner one may pass.
    async fn attempt(&self, address: &str, attempts: &mut Attempts<'_>) -> Result<io::Result<()>> {
        let Attempts { message, accept, limit, is_in_doubt, .. } = attempts;
        let was_in_doubt = *is_in_doubt;
        let send = |master: MasterChannel, context| {
            *is_in_doubt = true;
            master.call(context, message.clone())
        };
        let response = match self.link(address).call(*limit, send).await {
            Ok(response) => response,
            Err(fault) if net::is_forbidden(&fault) => {
                *is_in_doubt = was_in_doubt;
                return Err(Error::AccessDenied(fault.to_string()));
            }
            Err(fault) => {
                // A master that has no room for the connection has not looked at the request.
                *is_in_doubt &= was_in_doubt || fault.kind() != io::ErrorKind::ConnectionRefused;
                return Ok(Err(fault));
            }
        };
        let answer =
            response.map(|response| accept(response).ok_or_else(Error::mismatched_answer)).transpose()?;
        *is_in_doubt = was_in_doubt
            || matches!(answer, Some(Err(MasterError::OutcomeUnknown | MasterError::Internal(_))));
        match answer {
            Some(Ok(())) => Ok(Ok(())),
            Some(Err(MasterError::NotLeader | MasterError::OutcomeUnknown)) => {
                Ok(Err(io::Error::other("it is not the leader, or has no quorum")))
            }
            Some(Err(MasterError::Invalid(cause))) => Err(Error::InvalidArgument(cause)),
            Some(Err(MasterError::LimitReached(cause))) => Err(Error::NoSpace(cause)),
            Some(Err(MasterError::Internal(cause))) => {
                Err(Error::System(format!("master {address}: {cause}")))
            }
            None => Err(Error::Incompatible(format!(
                "this needs protocol version 2, and the newest of master {address} is 1"
            ))),
        }
    }

    /// Returns once the directory names another leader than `current`.
    async fn find_successor(&self, current: &str) {
        let watch = async |address: String| {
            let link = self.link(&address);
            while self.directory.lock().leader == current {
                let locate = |master: MasterChannel, context| {
                    master.call(context, MasterRequest::Client(requests::Client::Locate {}))
                };
                if let Ok(Some(MasterResponse::Client(responses::Client::Locate(found)))) =
                    link.call(FIRST_ATTEMPT, locate).await
                {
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
                sleep(self.retry_pause()).await;
            }
        };
        select_all(self.addresses().into_iter().map(|address| Box::pin(watch(address)))).await;
    }

    fn link(&self, address: &str) -> Arc<Link<MasterChannel>> {
        let connect = || Link::new(self.network.clone(), address, Service::Master);
        self.links.find(address).unwrap_or_else(|| self.links.get_or_insert(address.into(), connect))
    }
}
