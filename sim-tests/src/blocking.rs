//! Runs calls of the blocking client, each on a real thread with one of that client's own runtimes.
//!
//! The thread and the simulation take turns, so only one runs at a time and a seed still replays. In each turn the thread
//! gets the simulated time, and polls its call a few times. Its connections are relayed by its host.

use std::{
    pin::pin,
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
    task::Poll,
    thread::{self, JoinHandle},
    time::Duration,
};

use fastrand::Rng;
use shardwell::{Blocking, Client, Error};

use crate::{determinism, history::Record, network};

const TURN_EVERY: Duration = Duration::from_millis(4);
/// Enough for a message to pass through the runtime's other tasks.
const POLLS_PER_TURN: usize = 6;

#[derive(Clone)]
pub struct Caller(pub Arc<Blocking>, pub Arc<Record>);

/// The simulation's end of a thread. Dropping it, as a crash does, drops the call.
struct Turns<T> {
    times: Option<Sender<Duration>>,
    /// `None` ends a turn in which the call did not end.
    results: Receiver<Option<Result<T, Error>>>,
    thread: Option<JoinHandle<()>>,
}

impl<T> Drop for Turns<T> {
    fn drop(&mut self) {
        self.times = None;
        self.thread.take().into_iter().for_each(|thread| thread.join().expect("a caller's thread panicked"));
    }
}

impl Caller {
    /// A call that takes long may be interrupted, as by Ctrl-C.
    pub async fn run<T: Send + 'static>(
        &self,
        mut random: Rng,
        call: impl AsyncFnOnce(&Client) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let ((times, turns), (end_turn, results), blocking) =
            (mpsc::channel(), mpsc::channel(), self.0.clone());
        let thread = thread::spawn(move || {
            determinism::begin(random.u64(..));
            network::relay_this_thread();
            let take_turn = || turns.recv().map(determinism::advance_to).map_err(|_| Error::Closed);
            let in_turns = async |client: &Client| {
                let mut call = pin!(call(client));
                loop {
                    for _ in 0..POLLS_PER_TURN {
                        if let Poll::Ready(result) = futures::poll!(&mut call) {
                            return Ok(result);
                        }
                        tokio::task::yield_now().await;
                    }
                    end_turn.send(None).ok();
                    take_turn()?;
                }
            };
            let result = take_turn().and_then(|()| blocking.run_unless(in_turns, || random.u8(..3) == 0));
            end_turn.send(Some(result)).ok();
        });
        let turns = Turns { times: Some(times), results, thread: Some(thread) };
        loop {
            turns
                .times
                .iter()
                .for_each(|times| times.send(determinism::elapsed()).expect("the thread waits for its turn"));
            if let Some(result) = turns.results.recv().expect("the thread ends each turn") {
                self.1.count("blocking calls", 1);
                self.1.count("interrupted", matches!(result, Err(Error::Interrupted)).into());
                return result;
            }
            tokio::time::sleep(TURN_EVERY).await;
        }
    }
}
