//! Two ranks publish step after step, while every client pulls. No pull may mix steps, or two tries at one.

use std::{sync::Arc, time::Duration};

use shardwell::{
    Axis, Client, Error, PublishOptions, Pull, Put, Selection, Shard, TensorSource, TensorTarget, Which,
};
use tokio::{sync::watch, time::sleep};

use crate::{
    history::Record,
    workload::{Mode, pausable},
};

const MODEL: &str = "model";
pub const RANKS: u32 = 2;
pub const KEEP: u32 = 2;
const TENSORS: [&str; 2] = ["a", "b"];
const COLUMNS: usize = 16;

pub struct Trainee {
    pub client: Client,
    pub record: Arc<Record>,
    pub mode: watch::Receiver<Mode>,
    pub random: fastrand::Rng,
    /// Whether nodes may be lost faster than their shards are repaired.
    pub reckless: bool,
}

impl Trainee {
    /// Each rank fills its row of every tensor with the step, and a number that is new for each try.
    pub async fn publish_forever(mut self, rank: u32) {
        let mut options = PublishOptions::default();
        (options.rank, options.ranks, options.keep, options.replicas) = (rank, RANKS, KEEP, 2);
        options.wait = Duration::from_secs(2);
        while *self.mode.borrow() != Mode::Rest {
            let publish = async {
                let step =
                    self.client.versions(Some(MODEL)).await?.last().map_or(0, |latest| latest.step + 1);
                let row = [step << 32 | u64::from(self.record.new_value()); COLUMNS];
                let shard = |name| {
                    Ok(Put::shard(
                        name,
                        TensorSource::from_slice(&row, &[1, COLUMNS as u64])?,
                        Shard::new(&[Axis::tp(rank, RANKS, 0)]),
                    ))
                };
                let shards = TENSORS.into_iter().map(shard).collect::<Result<Vec<_>, Error>>()?;
                self.client.publish(MODEL, step, &shards, &options).await
            };
            let judged = async {
                match publish.await {
                    Err(error @ (Error::InvalidArgument(_) | Error::System(_))) => {
                        self.record.violation(format!("a publish failed: {error}"))
                    }
                    other => tracing::debug!("rank {rank} published: {other:?}"),
                }
            };
            pausable(self.mode.clone(), self.random.u32(1..12), judged).await;
            sleep(Duration::from_millis(self.random.u64(..300))).await;
        }
    }

    pub async fn pull_forever(mut self) {
        while *self.mode.borrow() != Mode::Rest {
            let (mode, stop_at, dawdle) =
                (self.mode.clone(), self.random.u32(1..6), Duration::from_millis(self.random.u64(..1500)));
            let judged = async {
                match self.pull(dawdle).await {
                    Ok(()) | Err(Error::NoVersion(_) | Error::Unavailable(_)) => {}
                    // Only a reader that was silent for long, or a reckless run, loses a version's shards.
                    Err(Error::Incomplete(cause)) => tracing::debug!("{cause}"),
                    Err(error) => self.record.violation(format!("a pull failed: {error}")),
                }
            };
            pausable(mode, stop_at, judged).await;
            sleep(Duration::from_millis(100)).await;
        }
        // Whatever was published last must still be whole.
        match self.pull(Duration::ZERO).await {
            Err(error) if !self.reckless && !matches!(error, Error::NoVersion(_)) => {
                self.record.violation(format!("the last pull failed: {error}"))
            }
            _ => {}
        }
    }

    /// Takes half the columns of one tensor, and a while later of the other.
    async fn pull(&self, dawdle: Duration) -> Result<(), Error> {
        let began = self.record.now();
        let version = self.client.open_version(MODEL, Which::Latest, Duration::ZERO).await?;
        let mut halves = [[0u64; COLUMNS]; TENSORS.len()];
        for (name, half) in TENSORS.into_iter().zip(&mut halves) {
            let target = TensorTarget::from_slice(half, &[RANKS.into(), COLUMNS as u64 / 2])?;
            self.client
                .pull(&version, &[Pull::new(name, target).select(Selection::shard(&[Axis::tp(1, 2, 1)]))])
                .await?;
            sleep(dawdle).await;
        }
        let step = version.info().step;
        let one_try = |row: &[u64]| row.iter().all(|word| *word == row[0] && word >> 32 == step);
        if halves[0] != halves[1] || !halves[0].chunks(COLUMNS / 2).all(one_try) {
            self.record.violation(format!("a pull of step {step} gave {halves:x?}"));
        }
        // Only a reckless run loses a version, and so publishes its step again.
        let edition = if self.reckless { version.id() } else { 0 };
        self.record.pulled((step, edition), [halves[0][0], halves[0][COLUMNS / 2]], began);
        Ok(())
    }
}
