//! Proves that this master still led after a read began, with as few messages as will do.
//!
//! A later leader needs the vote of a majority, and each master stores a vote before it gives it. So if the stored votes of a
//! majority still name this master and its term, no later leader had acknowledged anything when they were read. No clock is
//! involved. openraft's ReadIndex proves the same, but through every follower and through each one's Raft task, so it serves
//! only when this way gives no answer.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use serde::{Deserialize, Serialize};
use shardwell_transport::net::{Network, Service};
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::{Instant, timeout},
};

use crate::{
    log_store::LogStore,
    network::{PeerLink, PeersClient},
    timing::CALL_TIMEOUT,
};

/// Every so many rounds all followers are asked, to find the nearest.
const SURVEY_EVERY: u64 = 1024;
/// How much longer than usual a round waits for its followers.
const PATIENCE: Duration = Duration::from_millis(10);
/// If even the quickest rounds take this long, a client gains from copying during them.
const SLOW: Duration = Duration::from_micros(300);

/// Names the round that is to confirm a read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    master: u64,
    term: u64,
    round: u64,
}

/// One round runs at a time, for all reads that came during the one before.
#[derive(Default)]
pub(crate) struct Rounds {
    begun: AtomicU64,
    wanted: Notify,
    progress: watch::Sender<Progress>,
    are_slow: AtomicBool,
}

#[derive(Debug, Clone, Copy, Default)]
struct Progress {
    ended: u64,
    /// The latest round that succeeded, and its term.
    confirmed: u64,
    term: u64,
}

/// The voters that a leader may ask.
#[derive(PartialEq, Eq)]
pub(crate) struct Followers {
    pub addresses: BTreeMap<u64, String>,
    /// How many of them make a majority with the leader.
    pub needed: usize,
}

impl Rounds {
    pub fn are_slow(&self) -> bool {
        self.are_slow.load(SeqCst)
    }

    /// The round that it names begins after this call.
    pub fn request(&self, master: u64, term: u64) -> Receipt {
        let round = self.begun.load(SeqCst) + 1;
        self.wanted.notify_one();
        Receipt { master, term, round }
    }

    /// Whether the round confirmed its term. A receipt may come from a client, and so name a round that nobody has asked for.
    pub async fn wait(&self, master: u64, receipt: Receipt) -> bool {
        if receipt.master != master || receipt.round > self.begun.load(SeqCst) + 1 {
            return false;
        }
        let mut progress = self.progress.subscribe();
        let ended =
            timeout(2 * CALL_TIMEOUT, progress.wait_for(|progress| progress.ended >= receipt.round)).await;
        let progress = ended.ok().and_then(Result::ok);
        progress.is_some_and(|progress| progress.confirmed >= receipt.round && progress.term == receipt.term)
    }
}

/// What the rounds need of their master.
pub(crate) trait Leadership: Clone {
    fn id(&self) -> u64;
    fn leading_term(&self) -> Option<u64>;
    fn followers(&self) -> Option<Followers>;
    fn read_index(&self) -> impl Future<Output = Option<()>> + Send;
    fn log(&self) -> &LogStore;
    fn network(&self) -> &Arc<dyn Network>;
    fn rounds(&self) -> &Rounds;
}

pub(crate) struct Confirmer<R> {
    replica: R,
    links: BTreeMap<u64, Arc<PeerLink>>,
    /// The followers that made the last majority.
    nearest: Vec<u64>,
    /// The quickest round since the last survey.
    quickest: Duration,
    /// Each yields its round, and its follower if that agreed. One that comes too late for its round still ends in order.
    calls: JoinSet<(u64, Option<u64>)>,
}

impl<R: Leadership> Confirmer<R> {
    pub fn new(replica: R) -> Self {
        Self {
            replica,
            links: BTreeMap::new(),
            nearest: Vec::new(),
            quickest: Duration::ZERO,
            calls: JoinSet::new(),
        }
    }

    pub async fn run(mut self) {
        let replica = self.replica.clone();
        let Rounds { begun, wanted, progress, are_slow } = replica.rounds();
        loop {
            wanted.notified().await;
            let round = begun.fetch_add(1, SeqCst) + 1;
            let confirmed = self.confirm(round).await;
            are_slow.store(!self.nearest.is_empty() && self.quickest >= SLOW, SeqCst);
            progress.send_modify(|progress| match confirmed {
                Some(term) => *progress = Progress { ended: round, confirmed: round, term },
                None => progress.ended = round,
            });
        }
    }

    /// The term that a majority has confirmed.
    async fn confirm(&mut self, round: u64) -> Option<u64> {
        let (term, began) = (self.replica.leading_term()?, Instant::now());
        let mut asked = std::mem::take(&mut self.nearest);
        asked.retain(|_| !round.is_multiple_of(SURVEY_EVERY));
        if let Some(followers) = self.replica.followers()
            && let Ok(Some(agreed)) =
                timeout(PATIENCE + 3 * self.quickest, self.ask(&followers, &asked, term, round)).await
            && self.replica.log().has_voted_for(self.replica.id(), term)
            && self.replica.followers() == Some(followers)
        {
            self.quickest =
                if asked.is_empty() { began.elapsed() } else { began.elapsed().min(self.quickest) };
            self.nearest = agreed;
            return Some(term);
        }
        let began = Instant::now();
        self.replica.read_index().await?;
        self.quickest = began.elapsed();
        self.replica.leading_term().filter(|now| *now == term)
    }

    /// Asks these followers, or all if none is named. Returns those that make a majority.
    async fn ask(&mut self, followers: &Followers, named: &[u64], term: u64, round: u64) -> Option<Vec<u64>> {
        self.links
            .retain(|id, link| followers.addresses.get(id).is_some_and(|address| address == link.address()));
        let (leader, mut open) = (self.replica.id(), 0);
        for (&id, address) in
            followers.addresses.iter().filter(|(id, _)| named.is_empty() || named.contains(id))
        {
            let dial = || Arc::new(PeerLink::new(self.replica.network().clone(), address, Service::Raft));
            let link = self.links.entry(id).or_insert_with(dial).clone();
            self.calls.spawn(async move {
                let ask = async |peer: PeersClient, context| peer.follows(context, id, leader, term).await;
                (round, matches!(link.call(CALL_TIMEOUT, ask).await, Ok(true)).then_some(id))
            });
            open += 1;
        }
        let mut agreed = Vec::new();
        while agreed.len() < followers.needed && open > 0 {
            if let (answered, follower) = self.calls.join_next().await?.ok()?
                && answered == round
            {
                agreed.extend(follower);
                open -= 1;
            }
        }
        (agreed.len() >= followers.needed).then_some(agreed)
    }
}
