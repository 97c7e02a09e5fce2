//! Adds up what clients report, and keeps its recent history. None of it is replicated.

use std::collections::{BTreeMap, VecDeque};

use shardwell_store::{Millis, WriterId, eviction::Scope};

use crate::{monitor::Sample, protocol::Report, statistics::Tally};

const SAMPLE_EVERY: Millis = 2000;
/// Half an hour.
const SAMPLES: usize = 900;
/// Far longer than a report can be on its way.
const REMEMBER_FOR: Millis = 60_000;

#[derive(Default)]
pub(super) struct Activity {
    pub totals: Tally,
    /// Each writer's latest round, what has been counted of it, and when.
    rounds: BTreeMap<WriterId, (u64, Tally, Millis)>,
    /// By scope: dropped, and left to another tier.
    evictions: [[u64; 2]; 3],
    pub versions_lost: u64,
    pub history: VecDeque<Sample>,
}

impl Activity {
    /// A report may come several times, and grown, before its sender hears that it has arrived.
    pub fn hear(&mut self, writer: WriterId, report: &Report, now: Millis) {
        if report.growth.is_empty() {
            return;
        }
        let (round, counted, heard) = self.rounds.entry(writer).or_default();
        if report.round < *round {
            return;
        }
        if report.round > *round {
            (*round, *counted) = (report.round, Tally::default());
        }
        let mut reported = Tally::default();
        reported.add(report.growth.iter().copied());
        let news: Vec<_> = reported.since(counted).collect();
        self.totals.add(news.iter().copied());
        counted.add(news.into_iter());
        *heard = now;
    }

    pub fn evicted(&mut self, scope: &Scope, is_in_another_tier: bool) {
        let cause = match scope {
            Scope::Node(_) => 0,
            Scope::Namespace(_) => 1,
            Scope::Keys => 2,
        };
        self.evictions[cause][usize::from(is_in_another_tier)] += 1;
    }

    pub fn evictions(&self) -> Vec<([&'static str; 2], u64)> {
        let by_cause = ["space", "quota", "max_keys"].into_iter().zip(self.evictions);
        by_cause
            .flat_map(|(cause, [dropped, kept])| {
                [([cause, "dropped"], dropped), ([cause, "other_tier"], kept)]
            })
            .collect()
    }

    pub fn tick(&mut self, now: Millis) {
        if self.history.back().is_some_and(|last| now < last.millis + SAMPLE_EVERY) {
            return;
        }
        self.rounds.retain(|_, (.., heard)| now < *heard + REMEMBER_FOR);
        self.history.retain(|sample| now < sample.millis + SAMPLES as Millis * SAMPLE_EVERY);
        let totals = self.totals.statistics();
        let (bytes, sum) =
            (totals.traffic, |counts: &[u64]| counts.iter().fold(0, |sum, count| count.saturating_add(sum)));
        self.history.push_back(Sample {
            millis: now,
            hits: sum(&Vec::from_iter(totals.hits.into_values())),
            misses: totals.misses,
            found: totals.found,
            absent: totals.absent,
            bytes_read: sum(&[bytes.shm_read, bytes.tcp_read, bytes.rdma_read]),
            bytes_written: sum(&[bytes.shm_written, bytes.tcp_written, bytes.rdma_written]),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_grown_and_late_reports_count_once() {
        let mut activity = Activity::default();
        for (writer, round, misses) in
            [(1, 0, 2), (1, 0, 2), (1, 0, 5), (1, 0, 2), (2, 0, 10), (1, 1, 100), (1, 0, 5)]
        {
            activity.hear(WriterId(writer), &Report { round, growth: vec![(3, misses), (255, 1)].into() }, 0);
        }
        assert_eq!(activity.totals.statistics().misses, 115);
    }
}
