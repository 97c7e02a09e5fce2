//! Two ranks publish step after step, while every client pulls. No pull may mix steps, or two tries at one.
//!
//! A run publishes whole tensors, deltas, or in place. Clients that share a machine with a node relay what they pull.
#![allow(unsafe_code)]

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use shardwell::{
    Axis, Client, DType, Error, Layout, Place, PublishOptions, Pull, Put, Selection, Shard, Source,
    TensorSource, TensorTarget, Which,
};
use tokio::{sync::watch, time::sleep};

use crate::{
    history::Record,
    plan::Publishing,
    workload::{Mode, pausable},
};

const MODEL: &str = "model";
pub const RANKS: u32 = 2;
pub const KEEP: u32 = 2;
const TENSORS: [&str; 2] = ["a", "b"];
const COLUMNS: usize = 16;
/// Readers take the columns from here on. This one has the step, and a number that is new for each try.
const STAMP: usize = COLUMNS / 2;

/// A rank's row of every tensor.
type Row = Arc<[AtomicU64; COLUMNS]>;
/// The pulled half of each rank's row, of each tensor.
type Halves = [[u64; COLUMNS]; TENSORS.len()];

pub struct Trainee {
    pub client: Client,
    pub record: Arc<Record>,
    pub mode: watch::Receiver<Mode>,
    pub random: fastrand::Rng,
    pub publishing: Publishing,
    /// Whether nodes may be lost faster than their shards are repaired.
    pub reckless: bool,
}

impl Trainee {
    pub async fn publish_forever(mut self, rank: u32, preferred_nodes: &[&str]) {
        let (mut options, row) = (PublishOptions::default(), Row::default());
        (options.rank, options.ranks, options.keep, options.replicas) = (rank, RANKS, KEEP, 2);
        options.preferred_nodes = preferred_nodes.iter().map(ToString::to_string).collect();
        (options.wait, options.delta) = (Duration::from_secs(2), self.publishing == Publishing::Deltas);
        while *self.mode.borrow() != Mode::Rest {
            let changed = [STAMP, self.random.usize(..COLUMNS), self.random.usize(..COLUMNS)];
            let judged = async |trainee: &Self| match trainee.train_and_publish(&row, changed, &options).await
            {
                Err(error @ (Error::InvalidArgument(_) | Error::System(_))) => {
                    trainee.record.violation(format!("a publish failed: {error}"))
                }
                other => tracing::debug!("rank {rank} published: {other:?}"),
            };
            let stop_at = self.random.u32(1..12);
            pausable(self.mode.clone(), stop_at, judged(&self)).await;
            let longest = if self.publishing == Publishing::InPlace { 1500 } else { 300 };
            sleep(Duration::from_millis(self.random.u64(..longest))).await;
        }
        while self.publishing == Publishing::InPlace
            && self.client.remove_versions(MODEL, None).await.is_err()
        {}
    }

    /// The row changes while readers may still be reading the last step from it.
    async fn train_and_publish(
        &self,
        row: &Row,
        changed: [usize; 3],
        options: &PublishOptions,
    ) -> Result<(), Error> {
        let step = self.client.versions(Some(MODEL)).await?.last().map_or(0, |latest| latest.step + 1);
        let stamp = step << 32 | u64::from(self.record.new_value());
        changed.into_iter().for_each(|column| row[column].store(stamp, Relaxed));
        self.record.trained(row[STAMP..].iter().map(|word| word.load(Relaxed)).collect());
        let shard = |name| {
            // SAFETY: the row outlives the call, or the version if that is in place, and is only touched atomically.
            let memory =
                unsafe { Source::from_raw(row.as_ptr() as u64, size_of_val(&**row) as u64, Place::Host) };
            let tensor = TensorSource::new(memory, 0, Layout::contiguous(DType::U64, &[1, COLUMNS as u64])?)?;
            Ok(Put::shard(name, tensor, Shard::new(&[Axis::tp(options.rank, RANKS, 0)])))
        };
        let shards = TENSORS.into_iter().map(shard).collect::<Result<Vec<_>, Error>>()?;
        match self.publishing {
            Publishing::InPlace => {
                self.client.publish_in_place(MODEL, step, shards, row.clone(), options).await
            }
            _ => self.client.publish(MODEL, step, &shards, options).await,
        }
    }

    pub async fn pull_forever(mut self) {
        // They stay where they are, so that a pull of a delta can update them.
        let (mut halves, is_in_place) = (Box::<Halves>::default(), self.publishing == Publishing::InPlace);
        while *self.mode.borrow() != Mode::Rest {
            let (mode, stop_at, dawdle) =
                (self.mode.clone(), self.random.u32(1..6), Duration::from_millis(self.random.u64(..1500)));
            let dawdle = if self.random.bool() { dawdle } else { Duration::ZERO };
            if self.random.u8(..8) == 0 {
                halves[0][self.random.usize(..COLUMNS)] = 7;
            }
            let judged = async {
                match self.pull(&mut halves, dawdle).await {
                    Ok(()) | Err(Error::NoVersion(_) | Error::Unavailable(_)) => {}
                    Err(Error::Stale(_)) if is_in_place => self.record.count("stale pulls", 1),
                    // Only a reader that was silent for long, or a reckless run, loses a version's shards.
                    Err(Error::Incomplete(cause)) => tracing::debug!("{cause}"),
                    Err(error) => self.record.violation(format!("a pull failed: {error}")),
                }
            };
            pausable(mode, stop_at, judged).await;
            sleep(Duration::from_millis(100)).await;
        }
        // Whatever was stored last must still be whole, also for a new reader.
        match self.pull(&mut Halves::default(), Duration::ZERO).await {
            Err(error) if !self.reckless && !is_in_place && !matches!(error, Error::NoVersion(_)) => {
                self.record.violation(format!("the last pull failed: {error}"))
            }
            _ => {}
        }
    }

    /// Takes half the columns of one tensor, and a while later of the other.
    async fn pull(&self, halves: &mut Halves, dawdle: Duration) -> Result<(), Error> {
        let began = self.record.now();
        let version = self.client.open_version(MODEL, Which::Latest, Duration::ZERO).await?;
        for (name, half) in TENSORS.into_iter().zip(&mut *halves) {
            let target = TensorTarget::from_slice(half, &[RANKS.into(), COLUMNS as u64 / 2])?;
            self.client
                .pull(&version, &[Pull::new(name, target).select(Selection::shard(&[Axis::tp(1, 2, 1)]))])
                .await?;
            sleep(dawdle).await;
        }
        let step = version.info().step;
        let one_try = |row: &[u64]| row[0] >> 32 == step && self.record.was_trained(row);
        if halves[0] != halves[1] || !halves[0].chunks(COLUMNS / 2).all(one_try) {
            self.record.violation(format!("a pull of step {step} gave {halves:x?}"));
        }
        // Only a reckless run loses a version, and so publishes its step again. One in place ends with its rank.
        let edition = if self.reckless || self.publishing == Publishing::InPlace { version.id() } else { 0 };
        self.record.pulled((step, edition), [halves[0][0], halves[0][COLUMNS / 2]], began);
        match self.publishing {
            Publishing::Whole => {}
            Publishing::Deltas => self.record.count("pulls of deltas", 1),
            Publishing::InPlace => self.record.count("pulls in place", 1),
        }
        Ok(())
    }
}
