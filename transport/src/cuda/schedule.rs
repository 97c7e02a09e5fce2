//! Cuts a copy between host and GPU memory into submissions. It makes no driver call.
//!
//! Only DMA crosses PCIe, because a kernel that touches host memory holds its multiprocessors while it waits. Long runs
//! go straight to their place. For short ones, a slot's staging memory holds an image of a range of the object: DMA moves
//! the image in one piece, and a kernel scatters or gathers it.

use std::ops::Range;

use shardwell_tensor::{Dim, StridedCopy};

use crate::{TransferError, plan::Copies};

/// Staged bytes keep their offset within this, so that the kernel can use wide words.
const ALIGNMENT: u64 = 256;
/// Narrower rows do not fill the link.
const NARROWEST_ROW: u64 = 256;

/// When DMA alone is fast enough.
#[derive(Debug, Clone, Copy)]
pub(super) struct Limits {
    pub submission_bytes: u64,
    /// A run this long keeps the link busy while the driver submits the next.
    pub direct_run: u64,
    /// The same for the rows of a two-dimensional copy, taken together.
    pub direct_rows: u64,
    pub max_pitch: u64,
    pub has_staging: bool,
}

/// The work of one slot. Every `object` of `direct` and `images` is a host address.
#[derive(Debug, Default)]
pub(super) struct Submission {
    /// DMA to or from the caller's memory.
    pub direct: Vec<StridedCopy>,
    /// DMA to or from the staging memory, from whose start `memory` counts.
    pub images: Vec<StridedCopy>,
    /// The kernel's copies between the staging memory, from whose start `object` counts, and the caller's.
    pub scattered: Vec<StridedCopy>,
    bytes: u64,
}

pub(super) struct Scheduler<'a> {
    limits: Limits,
    fills_memory: bool,
    /// A two-dimensional copy is refused unless it stays within one allocation.
    is_one_allocation: &'a mut dyn FnMut(Range<u64>) -> bool,
    submit: &'a mut dyn FnMut(&Submission) -> Result<(), TransferError>,
    next: Submission,
}

impl<'a> Scheduler<'a> {
    pub fn new(
        limits: Limits,
        fills_memory: bool,
        is_one_allocation: &'a mut dyn FnMut(Range<u64>) -> bool,
        submit: &'a mut dyn FnMut(&Submission) -> Result<(), TransferError>,
    ) -> Self {
        Self { limits, fills_memory, is_one_allocation, submit, next: Submission::default() }
    }

    /// Submits all of `copies`, whose object offsets count from the host address `base`.
    pub fn run(mut self, base: u64, copies: &Copies<'_>) -> Result<(), TransferError> {
        let mut short = Vec::new();
        for (base, steps) in copies.by_object(base) {
            for copy in steps.iter().map(|step| &step.copy) {
                if self.suits_dma(copy) { self.add_direct(base, copy)? } else { short.push(copy) }
            }
            short.sort_unstable_by_key(|copy| copy.object);
            let mut rest = &short[..];
            while let Some((cluster, range)) = take_cluster(&mut rest) {
                match self.image_of(cluster, range) {
                    Some(image) => self.add_staged(base, cluster, &image)?,
                    None => cluster.iter().try_for_each(|copy| self.add_direct(base, copy))?,
                }
            }
            short.clear();
        }
        self.flush()
    }

    fn suits_dma(&mut self, copy: &StridedCopy) -> bool {
        let Limits { direct_run, direct_rows, max_pitch, has_staging, .. } = self.limits;
        let has_long_rows = |rows: &Dim| copy.run >= NARROWEST_ROW && copy.run * rows.count >= direct_rows;
        !has_staging
            || copy.run >= direct_run
            || (as_rows(copy, max_pitch).is_some_and(has_long_rows)
                && copy.memory_bounds().is_some_and(&mut self.is_one_allocation))
    }

    /// The object's bytes that DMA must move for a cluster, unless staging is of no use.
    fn image_of(&self, cluster: &[&StridedCopy], range: Range<u64>) -> Option<StridedCopy> {
        let whole = StridedCopy::contiguous(range.start, 0, range.end - range.start);
        match cluster {
            [only] if only.dims.is_empty() => None,
            // A write's strided copies never overlap, so they have no gaps if they are as long as their range.
            _ if cluster.iter().map(|copy| copy.len()).sum::<u64>() >= whole.run => Some(whole),
            // Only a read may move bytes that nobody asked for.
            _ if self.fills_memory => Some(wanted_columns(cluster, range).unwrap_or(whole)),
            _ => None,
        }
    }

    fn add_direct(&mut self, base: u64, copy: &StridedCopy) -> Result<(), TransferError> {
        let mut done = 0;
        while done < copy.len() {
            let room = self.limits.submission_bytes - self.next.bytes;
            let len = if copy.len() - done <= room { copy.len() - done } else { room };
            // A copy is cut only if it needs several submissions anyway.
            if len < copy.len() && copy.len() <= self.limits.submission_bytes || len == 0 {
                self.flush()?;
                continue;
            }
            let direct = &mut self.next.direct;
            copy.slice(done..done + len, &mut |part| {
                direct.push(StridedCopy { object: base + part.object, ..part })
            });
            self.next.bytes += len;
            done += len;
        }
        Ok(())
    }

    fn add_staged(
        &mut self,
        base: u64,
        mut cluster: &[&StridedCopy],
        image: &StridedCopy,
    ) -> Result<(), TransferError> {
        let (mut start, end) = (image.object, cluster.iter().map(|copy| copy.object_end()).fold(0, u64::max));
        while start < end {
            let position = self.next.bytes + start.wrapping_sub(self.next.bytes) % ALIGNMENT;
            if position >= self.limits.submission_bytes {
                self.flush()?;
                continue;
            }
            let window = start..end.min(start + self.limits.submission_bytes - position);
            let Submission { images, scattered, bytes, .. } = &mut self.next;
            let before = scattered.len();
            for copy in cluster.iter().take_while(|copy| copy.object < window.end) {
                copy.clip(window.clone(), &mut |part| {
                    scattered.push(StridedCopy { object: part.object - window.start + position, ..part });
                });
            }
            if scattered.len() > before {
                image.clip(window.clone(), &mut |part| {
                    let memory = part.object - window.start + position;
                    images.push(StridedCopy { object: base + part.object, memory, ..part });
                });
                *bytes = position + window.end - window.start;
            }
            start = window.end;
            cluster = &cluster[cluster.iter().take_while(|copy| copy.object_end() <= start).count()..];
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), TransferError> {
        if self.next.bytes > 0 {
            (self.submit)(&self.next)?;
        }
        let Submission { direct, images, scattered, bytes } = &mut self.next;
        [direct, images, scattered].into_iter().for_each(Vec::clear);
        *bytes = 0;
        Ok(())
    }
}

/// The innermost dimension, if DMA can take it as the rows of a two-dimensional copy.
pub(super) fn as_rows(copy: &StridedCopy, max_pitch: u64) -> Option<&Dim> {
    let pitches = copy.run..=max_pitch;
    copy.dims.last().filter(|rows| {
        pitches.contains(&rows.object_stride)
            && u64::try_from(rows.memory_stride).is_ok_and(|s| pitches.contains(&s))
    })
}

/// Splits off the first copies whose ranges in the object touch or interleave, and returns their joint range.
fn take_cluster<'s, 'c>(sorted: &mut &'s [&'c StridedCopy]) -> Option<(&'s [&'c StridedCopy], Range<u64>)> {
    let start = sorted.first()?.object;
    let (mut end, mut count) = (start, 0);
    while let Some(copy) = sorted.get(count).filter(|copy| copy.object <= end) {
        (end, count) = (end.max(copy.object_end()), count + 1);
    }
    Some((sorted.split_off(..count)?, start..end))
}

/// The first bytes of each row of `range`, if the cluster wants no others. Some heads of a KV chunk are like that, and
/// so are some columns of a matrix.
fn wanted_columns(cluster: &[&StridedCopy], range: Range<u64>) -> Option<StridedCopy> {
    let pitch = cluster.iter().find_map(|copy| Some(without_gaps(copy).1.last()?.object_stride))?;
    let mut width = 0;
    for copy in cluster {
        let (len, outer) = without_gaps(copy);
        if pitch < NARROWEST_ROW || outer.iter().any(|dim| dim.object_stride % pitch != 0) {
            return None;
        }
        width = width.max((copy.object - range.start) % pitch + len);
    }
    let count = (range.end - range.start).div_ceil(pitch);
    let rows = Dim { count, object_stride: pitch, memory_stride: pitch as i64 };
    (width < pitch).then(|| StridedCopy { object: range.start, memory: 0, run: width, dims: [rows].into() })
}

/// How many bytes in a row a copy has in the object, and the dimensions that repeat them.
fn without_gaps(copy: &StridedCopy) -> (u64, &[Dim]) {
    let (mut len, mut dims) = (copy.run, &copy.dims[..]);
    while let [outer @ .., inner] = dims
        && (inner.object_stride == len || inner.count == 1)
    {
        (len, dims) = (len * inner.count, outer);
    }
    (len, dims)
}

#[cfg(test)]
#[path = "schedule_tests.rs"]
mod tests;
