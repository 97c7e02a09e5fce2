//! The copies between a region of this endpoint and one of a peer's.

use std::{ops::Range, sync::Arc};

use shardwell_tensor::{MAX_DIMS, StridedCopy};

use super::{Descriptor, Exposure};

/// A copy without dimensions: its offset in the peer's region, its offset in the local one, and its length. A GPU moves a
/// page in less time than it takes to handle a [`StridedCopy`] a few times.
pub(super) type Run = [u64; 3];

/// Each copy lies within both regions and is not empty. The runs are numbered before the others.
#[derive(Debug, Clone)]
pub struct Leg {
    pub local: Arc<Exposure>,
    pub remote: Descriptor,
    runs: Vec<Run>,
    /// Their object side is the peer's region, and [ascends](StridedCopy::ascends).
    strided: Vec<StridedCopy>,
    len: u64,
}

impl Leg {
    pub fn new(local: Arc<Exposure>, remote: Descriptor) -> Self {
        Self { local, remote, runs: Vec::new(), strided: Vec::new(), len: 0 }
    }

    /// The error says what is wrong with the copy.
    pub fn push(&mut self, mut copy: StridedCopy) -> Result<(), String> {
        if copy.is_empty() {
            return Ok(());
        }
        copy.dims.sort_by_key(|dim| std::cmp::Reverse(dim.object_stride));
        if !copy.ascends() {
            return Err(format!(
                "a copy has over {MAX_DIMS} dimensions, or its runs overlap in the peer's region"
            ));
        }
        self.check(copy.memory_bounds().map_or(u64::MAX, |bounds| bounds.end), copy.object_end())?;
        match copy.simplified() {
            StridedCopy { object, memory, run, dims } if dims.is_empty() => {
                self.push_run(memory, object, run)
            }
            copy => {
                self.len = self.len.saturating_add(copy.len());
                self.strided.push(copy);
                Ok(())
            }
        }
    }

    #[inline]
    pub fn push_run(&mut self, local: u64, remote: u64, len: u64) -> Result<(), String> {
        if len == 0 {
            return Ok(());
        }
        self.check(local.saturating_add(len), remote.saturating_add(len))?;
        self.len = self.len.saturating_add(len);
        match self.runs.last_mut() {
            Some([theirs, ours, run]) if (*theirs + *run, *ours + *run) == (remote, local) => *run += len,
            _ => self.runs.push([remote, local, len]),
        }
        Ok(())
    }

    pub fn reserve(&mut self, runs: usize) {
        self.runs.reserve(runs);
    }

    /// Takes the copies of a leg between the same regions.
    pub fn append(&mut self, mut other: Self) {
        assert!(Arc::ptr_eq(&self.local, &other.local) && self.remote == other.remote);
        self.len = self.len.saturating_add(other.len);
        self.runs.append(&mut other.runs);
        self.strided.append(&mut other.strided);
    }

    pub fn bytes(&self) -> u64 {
        self.len
    }

    #[inline]
    pub fn copies(&self) -> usize {
        self.runs.len() + self.strided.len()
    }

    /// The payload of the copy with this number.
    #[inline]
    pub(super) fn len_of(&self, number: usize) -> Option<u64> {
        let strided = || self.strided.get(number - self.runs.len()).map(StridedCopy::len);
        self.runs.get(number).map(|[.., len]| *len).or_else(strided)
    }

    pub(super) fn select(&self, numbers: &Range<usize>) -> (&[Run], &[StridedCopy]) {
        let (start, end, border) = (numbers.start, numbers.end, self.runs.len());
        (
            &self.runs[start.min(border)..end.min(border)],
            &self.strided[start.max(border) - border..end.max(border) - border],
        )
    }

    #[inline]
    fn check(&self, local_end: u64, remote_end: u64) -> Result<(), String> {
        #[cold]
        fn leaves(whose: &str, len: u64) -> Result<(), String> {
            Err(format!("a copy leaves {whose} region of {len} bytes"))
        }
        match (self.local.descriptor.len, self.remote.len) {
            (ours, _) if local_end > ours => leaves("the local", ours),
            (_, theirs) if remote_end > theirs || remote_end == u64::MAX => leaves("the peer's", theirs),
            _ => Ok(()),
        }
    }
}

pub(super) fn as_copy(&[remote, local, len]: &Run) -> StridedCopy {
    StridedCopy::contiguous(remote, local, len)
}
