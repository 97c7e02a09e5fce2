//! Groups the pages that a batch touches into runs that each take one system call.

use std::ops::Range;

use shardwell_store::{AllocationId, DISK_PAGE};

use crate::Plan;

pub(super) const WINDOW_BYTES: u64 = 2 << 20;

/// Pages of one extent.
#[derive(Debug, Clone)]
pub(super) struct Cut {
    /// Its position in the batch.
    pub transfer: usize,
    pub id: AllocationId,
    pub range: Range<u64>,
}

/// Cuts that follow each other on the disk. There is at least one.
#[derive(Debug, Clone)]
pub(super) struct Window(pub Vec<Cut>);

impl Window {
    pub fn range(&self) -> Range<u64> {
        self.0[0].range.start..self.0[self.0.len() - 1].range.end
    }
}

/// The plans' object offsets are offsets on the disk.
pub(super) fn windows<'p, 'a: 'p, A: 'p>(
    transfers: impl Iterator<Item = (usize, AllocationId, &'p Plan<'a, A>)>,
) -> Vec<Window> {
    let mut cuts = Vec::new();
    for (transfer, id, plan) in transfers {
        cuts.extend(plan.steps().iter().map(|step| {
            let range =
                step.copy.object / DISK_PAGE * DISK_PAGE..step.copy.object_end().next_multiple_of(DISK_PAGE);
            Cut { transfer, id, range }
        }));
    }
    cuts.sort_by_key(|cut| (cut.transfer, cut.range.start));
    cuts.dedup_by(|next, kept| {
        let touches = next.transfer == kept.transfer && next.range.start <= kept.range.end;
        if touches {
            kept.range.end = kept.range.end.max(next.range.end);
        }
        touches
    });
    cuts.sort_by_key(|cut| cut.range.start);

    let mut windows = Vec::<Window>::new();
    for mut cut in cuts {
        while !cut.range.is_empty() {
            let start = cut.range.start;
            let continued = windows.last_mut().filter(|last| last.range().end == start);
            let continued = continued.filter(|last| start - last.range().start < WINDOW_BYTES);
            let end =
                cut.range.end.min(continued.as_ref().map_or(start, |last| last.range().start) + WINDOW_BYTES);
            let part = Cut { range: start..end, ..cut };
            match continued {
                Some(last) => last.0.push(part),
                None => windows.push(Window(vec![part])),
            }
            cut.range.start = end;
        }
    }
    windows
}
