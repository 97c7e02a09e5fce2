//! Raft's timers.
//!
//! They are short, so that a dead leader is soon replaced. Disks and networks may be much slower than that, so the timers
//! only say when to begin something, and never cut short what is under way.

use std::{io, sync::Arc, time::Duration};

use openraft::{AsyncRuntime, OptionalSend, SnapshotPolicy, impls::TokioRuntime};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(75);
pub(crate) const SHORTEST_ELECTION_TIMEOUT: Duration = Duration::from_millis(250);
/// This is also the length of a leader's lease.
const LONGEST_ELECTION_TIMEOUT: Duration = Duration::from_millis(400);
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// For a call that is answered only after a sync, which may queue behind another.
pub(crate) const SYNC_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) fn raft_config() -> io::Result<Arc<openraft::Config>> {
    let config = openraft::Config {
        cluster_name: "shardwell".into(),
        // A follower stands for election after the longest timeout plus a random one: 650 to 800 ms.
        heartbeat_interval: HEARTBEAT_INTERVAL.as_millis() as u64,
        election_timeout_min: SHORTEST_ELECTION_TIMEOUT.as_millis() as u64,
        election_timeout_max: LONGEST_ELECTION_TIMEOUT.as_millis() as u64,
        enable_pre_vote: Some(true),
        // A leader that reaches its followers but cannot hear them must fall silent, or they never replace it.
        quorum_loss_probe_interval: Some(1600),
        // Neither the catalog nor the commit index is durable, so a restarted leader must be elected anew.
        enable_leader_restore: Some(false),
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: 32,
        backoff: "20ms 40ms ...200ms".into(),
        ..Default::default()
    };
    config.validate().map(Arc::new).map_err(io::Error::other)
}

/// Tokio, with more time for two calls. openraft gives a vote only the shortest election timeout, and a heartbeat only
/// its interval. It has no setting for either, so its runtime is the one place to change them.
#[derive(Debug)]
pub(crate) struct PatientRuntime(TokioRuntime);

impl AsyncRuntime for PatientRuntime {
    type JoinError = <TokioRuntime as AsyncRuntime>::JoinError;
    type JoinHandle<T: OptionalSend + 'static> = <TokioRuntime as AsyncRuntime>::JoinHandle<T>;
    type Sleep = <TokioRuntime as AsyncRuntime>::Sleep;
    type Instant = <TokioRuntime as AsyncRuntime>::Instant;
    type TimeoutError = <TokioRuntime as AsyncRuntime>::TimeoutError;
    type Timeout<R, T: Future<Output = R> + OptionalSend> = <TokioRuntime as AsyncRuntime>::Timeout<R, T>;
    type ThreadLocalRng = <TokioRuntime as AsyncRuntime>::ThreadLocalRng;
    type Mpsc = <TokioRuntime as AsyncRuntime>::Mpsc;
    type Watch = <TokioRuntime as AsyncRuntime>::Watch;
    type Oneshot = <TokioRuntime as AsyncRuntime>::Oneshot;
    type Mutex<T: OptionalSend + 'static> = <TokioRuntime as AsyncRuntime>::Mutex<T>;

    fn timeout<R, F: Future<Output = R> + OptionalSend>(limit: Duration, future: F) -> Self::Timeout<R, F> {
        let limit = match limit {
            SHORTEST_ELECTION_TIMEOUT => SYNC_TIMEOUT,
            // A later answer could not renew the lease.
            HEARTBEAT_INTERVAL => LONGEST_ELECTION_TIMEOUT,
            other => other,
        };
        TokioRuntime::timeout(limit, future)
    }

    fn timeout_at<R, F: Future<Output = R> + OptionalSend>(
        deadline: Self::Instant,
        future: F,
    ) -> Self::Timeout<R, F> {
        TokioRuntime::timeout_at(deadline, future)
    }

    fn spawn<T>(future: T) -> Self::JoinHandle<T::Output>
    where
        T: Future<Output: OptionalSend + 'static> + OptionalSend + 'static,
    {
        TokioRuntime::spawn(future)
    }

    fn sleep(duration: Duration) -> Self::Sleep {
        TokioRuntime::sleep(duration)
    }

    fn sleep_until(deadline: Self::Instant) -> Self::Sleep {
        TokioRuntime::sleep_until(deadline)
    }

    fn is_panic(error: &Self::JoinError) -> bool {
        TokioRuntime::is_panic(error)
    }

    fn thread_rng() -> Self::ThreadLocalRng {
        TokioRuntime::thread_rng()
    }

    fn new(threads: usize) -> Self {
        Self(TokioRuntime::new(threads))
    }

    fn block_on<F: Future<Output = T>, T>(&mut self, future: F) -> T {
        self.0.block_on(future)
    }
}
