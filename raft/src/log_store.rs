//! openraft's log storage over a [`Log`], with group commit.

use std::{
    fmt::Debug,
    io,
    ops::{Bound, Range, RangeBounds},
    sync::Arc,
    time::Duration,
};

use openraft::{
    LogState, OptionalSend, RaftLogReader,
    storage::{IOFlushed, RaftLogStorage},
    type_config::alias::{EntryOf, LogIdOf, VoteOf},
};
use parking_lot::Mutex;
use shardwell_store::limits::REQUEST_BYTES_TARGET;
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

use crate::{
    Types,
    disk::{Change, Flushed, Log},
    stored::{self, LogId, Payload, Vote},
    timing::SHORTEST_ELECTION_TIMEOUT,
};

/// How long a lone master leaves entries unsynced.
const LAZY_SYNC: Duration = Duration::from_millis(10);
/// A log notes each sync with its next write, or else after this long.
const IDLE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct LogStore(Arc<Inner>);

struct Inner {
    state: Mutex<State>,
    dirtied: Notify,
    urgent: Notify,
}

struct State {
    log: Box<dyn Log>,
    /// The id under which entries count before they are synced, whenever that id is the only member.
    lazy_as: Option<u64>,
    alone: bool,
    /// Whether something was written since the last sync began.
    dirty: bool,
    syncing: bool,
    waiters: Vec<Flushed>,
    failure: Option<Arc<io::Error>>,
    last_vote: LastVote,
}

#[derive(Clone, Copy)]
enum LastVote {
    None,
    Syncing,
    Synced(Instant),
}

impl LogStore {
    /// Nothing is synced unless the returned future runs.
    pub fn new(log: Box<dyn Log>) -> (Self, impl Future<Output = ()> + Send) {
        // What an earlier process left may not have been synced.
        let state = State {
            log,
            lazy_as: None,
            alone: false,
            dirty: true,
            syncing: false,
            waiters: Vec::new(),
            failure: None,
            last_vote: LastVote::None,
        };
        let store =
            Self(Arc::new(Inner { state: Mutex::new(state), dirtied: Notify::new(), urgent: Notify::new() }));
        (store.clone(), store.sync_forever())
    }

    /// Lets entries count once the operating system has them, for as long as `id` is the only member.
    pub fn relax_when_alone(&self, id: u64, alone: bool) {
        let mut state = self.0.state.lock();
        (state.lazy_as, state.alone) = (Some(id), alone);
    }

    /// This disk's Raft id. An empty disk takes `fresh`, since it has forgotten any vote it gave.
    pub async fn identity(&self, fresh: u64) -> io::Result<u64> {
        let stored = self.0.state.lock().log.state().identity;
        if stored.is_none() {
            self.write(Change::Identity(fresh))?;
        }
        self.sync().await.map(|()| stored.unwrap_or(fresh))
    }

    /// Returns once everything written so far is on stable storage.
    pub async fn sync(&self) -> io::Result<()> {
        let (sender, receiver) = oneshot::channel();
        self.after_sync(Box::new(|result| drop(sender.send(result))));
        receiver.await.map_err(io::Error::other)?
    }

    /// Fails while a vote is being synced, and for an election timeout after that. openraft's timers run on during the
    /// sync, so on slow disks each election would be overtaken by the next. No pre-vote is asked or given meanwhile.
    pub fn check_not_voting(&self) -> Result<(), &'static str> {
        let is_voting = match self.0.state.lock().last_vote {
            LastVote::None => false,
            LastVote::Syncing => true,
            LastVote::Synced(at) => at.elapsed() < SHORTEST_ELECTION_TIMEOUT,
        };
        if is_voting { Err("an election is under way") } else { Ok(()) }
    }

    pub fn has_voted_for(&self, candidate: u64, term: u64) -> bool {
        self.0
            .state
            .lock()
            .log
            .state()
            .vote
            .is_some_and(|vote| (vote.candidate, vote.term) == (candidate, term))
    }

    /// Has the log note that it is synced. If that fails, so does its next write.
    pub fn note_syncs(&self) {
        self.0.state.lock().log.flush(false, Box::new(drop)).ok();
    }

    fn after_sync(&self, done: Flushed) {
        let mut state = self.0.state.lock();
        if !state.dirty && !state.syncing && state.failure.is_none() {
            drop(state);
            return done(Ok(()));
        }
        state.waiters.push(done);
        self.0.dirtied.notify_one();
        self.0.urgent.notify_one();
    }

    fn write(&self, change: Change) -> io::Result<()> {
        let mut state = self.0.state.lock();
        if let Change::Append(_, Payload::Members(members)) = &change {
            state.alone = state.lazy_as.is_some_and(|id| members.is_only(id));
        }
        if !std::mem::replace(&mut state.dirty, true) {
            self.0.dirtied.notify_one();
        }
        state.log.write(change)
    }

    /// One sync at a time covers everything that arrived during the one before.
    async fn sync_forever(self) {
        loop {
            if tokio::time::timeout(IDLE, self.0.dirtied.notified()).await.is_err() {
                self.note_syncs();
                self.0.dirtied.notified().await;
            }
            tokio::time::timeout(LAZY_SYNC, self.0.urgent.notified()).await.ok();
            let (sender, receiver) = oneshot::channel();
            let (waiters, begun) = {
                let mut state = self.0.state.lock();
                state.syncing = std::mem::take(&mut state.dirty);
                let begun = state
                    .syncing
                    .then(|| state.log.flush(true, Box::new(|result| drop(sender.send(result)))));
                (std::mem::take(&mut state.waiters), begun)
            };
            let result = match begun {
                Some(Ok(())) => {
                    receiver.await.unwrap_or_else(|_| Err(io::Error::other("the log's writer stopped")))
                }
                other => other.unwrap_or(Ok(())),
            };
            let failure = {
                let mut state = self.0.state.lock();
                state.syncing = false;
                // After a failed sync the kernel may have dropped the pages, so no later one proves anything.
                state.failure = state.failure.take().or(result.err().map(Arc::new));
                state.failure.clone()
            };
            for done in waiters {
                done(failure.clone().map_or(Ok(()), |error| Err(io::Error::new(error.kind(), error))));
            }
        }
    }

    fn read(&self, range: Range<u64>, mut budget: u64) -> io::Result<Vec<EntryOf<Types>>> {
        let (state, mut entries) = (self.0.state.lock(), Vec::new());
        for entry in state.log.read(range.start..range.end.max(range.start)) {
            let entry = entry?;
            budget = budget.saturating_sub(entry.1.weight());
            entries.push(stored::to_entry(entry)?);
            if budget == 0 {
                break;
            }
        }
        Ok(entries)
    }
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<EntryOf<Types>>>
    where
        R: RangeBounds<u64> + Clone + Debug + OptionalSend,
    {
        let start = match range.start_bound() {
            Bound::Included(index) => *index,
            Bound::Excluded(index) => index.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(index) => index.saturating_add(1),
            Bound::Excluded(index) => *index,
            Bound::Unbounded => u64::MAX,
        };
        self.read(start..end, u64::MAX)
    }

    /// What this returns is sent in one frame.
    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<EntryOf<Types>>> {
        self.read(start..end, REQUEST_BYTES_TARGET as u64)
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.0.state.lock().log.state().vote.map(Vote::to_raft))
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let state = self.0.state.lock().log.state();
        Ok(LogState {
            last_purged_log_id: state.purged.map(LogId::to_raft),
            last_log_id: state.last.map(LogId::to_raft),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        let (vote, earlier) = (Vote::of(vote), self.0.state.lock().log.state().vote);
        // That the candidate has won promises nothing new, so it is synced with the winner's first entry. Raft's task would
        // handle no heartbeat during a sync of its own.
        if earlier == Some(Vote { committed: false, ..vote }) {
            return self.0.state.lock().log.write(Change::Vote(vote));
        }
        self.write(Change::Vote(vote))?;
        self.0.state.lock().last_vote = LastVote::Syncing;
        let synced = self.sync().await;
        self.0.state.lock().last_vote = LastVote::Synced(Instant::now());
        synced
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + OptionalSend,
    {
        entries
            .into_iter()
            .map(stored::from_entry)
            .try_for_each(|(id, payload)| self.write(Change::Append(id, payload)))?;
        let done: Flushed = Box::new(|result| callback.io_completed(result));
        let mut state = self.0.state.lock();
        if state.alone && state.failure.is_none() {
            return state.log.flush(false, done);
        }
        drop(state);
        self.after_sync(done);
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        let state = self.0.state.lock().log.state();
        let kept = last.map(|id| id.index).max(state.purged.map(|id| id.index));
        if kept >= state.last.map(|id| id.index) {
            return Ok(());
        }
        self.write(Change::Truncate(kept.map_or(0, |index| index + 1)))
    }

    async fn purge(&mut self, id: LogIdOf<Types>) -> io::Result<()> {
        self.write(Change::Purge(LogId::of(&id)))
    }
}
