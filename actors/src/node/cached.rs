//! Keeps a node's cached replicas of hot objects within their share of its memory.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;
use shardwell_store::{
    Key,
    limits::MAX_REQUEST_KEYS,
    repair::{CACHE_SHARE, Job},
};
use tokio::time::Instant;

/// A replica makes way for another only after this long, so that more hot objects than fit do not chase each other.
const SHORTEST_STAY: Duration = Duration::from_secs(30);
const MAX_COUNT: usize = 1 << 16;

#[derive(Default)]
pub(super) struct CachedReplicas(Mutex<State>);

#[derive(Default)]
struct State {
    /// The oldest first. Some may have been evicted since.
    admitted: VecDeque<(Instant, Key, u64)>,
    weight: u64,
}

impl CachedReplicas {
    /// Keeps the jobs that fit in a memory of `capacity`, and returns the keys whose replicas have to go for them.
    pub fn admit(&self, jobs: &mut Vec<Job>, capacity: u64) -> Vec<Key> {
        let (State { admitted, weight }, mut displaced) = (&mut *self.0.lock(), Vec::new());
        jobs.retain(|job| {
            let needed = job.source.size.saturating_add(job.key.as_bytes().len() as u64);
            let Some(limit) = (capacity / CACHE_SHARE).checked_sub(needed) else { return false };
            while (*weight > limit || admitted.len() >= MAX_COUNT) && displaced.len() < MAX_REQUEST_KEYS {
                let Some((_, key, freed)) =
                    admitted.pop_front_if(|(since, ..)| since.elapsed() >= SHORTEST_STAY)
                else {
                    break;
                };
                *weight -= freed;
                displaced.push(key);
            }
            let fits = *weight <= limit && admitted.len() < MAX_COUNT;
            if fits {
                *weight += needed;
                admitted.push_back((Instant::now(), job.key.clone(), needed));
            }
            fits
        });
        displaced
    }
}

#[cfg(test)]
mod tests {
    use shardwell_store::{Object, catalog::Purpose};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_oldest_replicas_make_way_once_they_have_had_their_time() {
        let cached = CachedReplicas::default();
        let admit = |keys: &str, size| {
            let source =
                Object { size, policy: Default::default(), tensor: None, extents: Default::default() };
            let job =
                |key| Job { key: [key].into(), source: source.clone(), evict: true, purpose: Purpose::Cache };
            let mut jobs = keys.bytes().map(job).collect();
            let displaced = cached.admit(&mut jobs, 6 * CACHE_SHARE);
            (jobs.len(), displaced)
        };
        assert_eq!([admit("abcd", 1), admit("e", 1)], [(3, vec![]), (0, vec![])]);
        tokio::time::advance(SHORTEST_STAY).await;
        assert_eq!([admit("f", u64::MAX), admit("g", 2)], [(0, vec![]), (1, vec!["a".into(), "b".into()])]);
    }
}
