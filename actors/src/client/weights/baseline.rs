//! What a publisher keeps of its last step, to find out what has changed.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
};

use shardwell_tensor::TensorMeta;
use shardwell_transport::Scratch;

/// One rank's shards of one version.
pub(super) struct Baseline {
    pub id: u64,
    pub step: u64,
    pub replicas: u8,
    /// By name and offset.
    pub shards: BTreeMap<(String, Vec<u64>), Kept>,
}

pub(super) struct Kept {
    pub meta: TensorMeta,
    /// The shards of one wave share their memory.
    pub memory: Arc<Scratch>,
    pub offset: usize,
    pub digest: u64,
    pub stripes: Stripes,
}

/// The stripes that together cover a shard, newest first: each version, and how many bytes it has.
#[derive(Debug, Default, Clone)]
pub(super) struct Stripes {
    versions: VecDeque<(u64, u64)>,
    /// Where the next one starts.
    next: u64,
}

impl Kept {
    pub fn bytes(&self) -> &[u8] {
        &self.memory.bytes()[self.offset..][..self.meta.data_len() as usize]
    }
}

impl Stripes {
    /// The next stripe of a shard of `total` bytes. It stops at the shard's end.
    pub fn next(&self, len: u64, total: u64) -> Range<u64> {
        self.next..total.min(self.next + len)
    }

    /// Adds the next stripe, or one of all bytes.
    pub fn add(&mut self, version: u64, stripe: &Range<u64>, total: u64) {
        self.versions.push_front((version, stripe.end - stripe.start));
        self.next = if stripe.end == total { 0 } else { stripe.end };
        let mut covered = 0;
        self.versions.retain(|(_, len)| {
            covered += len;
            covered - len < total
        });
    }

    /// The earlier versions that a new reader of the newest needs.
    pub fn bases(&self) -> impl Iterator<Item = u64> {
        self.versions.iter().skip(1).map(|(version, _)| *version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bases_are_just_enough_to_cover_the_shard() {
        let (random, mut stripes, mut newest) =
            (&mut fastrand::Rng::with_seed(0), Stripes::default(), [0; 50]);
        for version in 1..500 {
            let is_whole = version == 1 || random.u8(..40) == 0;
            let stripe = if is_whole { 0..50 } else { stripes.next(random.u64(1..20), 50) };
            stripes.add(version, &stripe, 50);
            newest[stripe.start as usize..stripe.end as usize].fill(version);
            assert!(stripes.bases().eq((*newest.iter().min().unwrap()..version).rev()));
        }
    }
}
