//! Divides a transfer's copies into requests.

use std::ops::Range;

use shardwell_tensor::StridedCopy;

use super::{
    Leg,
    leg::{Run, as_copy},
};
use crate::tcp::MAX_SPANS;

/// Half the limit, because cutting a copy can add two for each dimension.
pub(super) const MAX_COPIES: usize = MAX_SPANS / 2;

/// The copies of one request.
#[derive(Debug, Default)]
pub(super) struct Portion {
    parts: Vec<Part>,
    pub len: u64,
}

#[derive(Debug)]
struct Part {
    leg: usize,
    copies: Range<usize>,
    /// Of a single copy, the payload that is meant.
    slice: Option<Range<u64>>,
}

impl Portion {
    /// The position of each part's leg.
    pub fn legs(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().map(|part| part.leg)
    }

    /// Each part's leg, its runs and its other copies.
    pub fn copies<'l>(&self, legs: &'l [Leg]) -> impl Iterator<Item = (usize, &'l [Run], Vec<StridedCopy>)> {
        self.parts.iter().map(|Part { leg, copies, slice }| {
            let ((runs, strided), mut sliced) = (legs[*leg].select(copies), Vec::new());
            let Some(slice) = slice else { return (*leg, runs, strided.to_vec()) };
            for whole in runs.iter().map(as_copy).chain(strided.iter().cloned()) {
                whole.slice(slice.clone(), &mut |copy| sliced.push(copy));
            }
            (*leg, &[][..], sliced)
        })
    }
}

/// How far some legs have been handed out.
#[derive(Debug)]
pub(super) struct Cursor {
    /// The positions of those that are left, last first.
    legs: Vec<usize>,
    copy: usize,
    done: u64,
    portion_bytes: u64,
}

impl Cursor {
    pub fn new(mut legs: Vec<usize>, portion_bytes: u64) -> Self {
        legs.reverse();
        Self { legs, copy: 0, done: 0, portion_bytes }
    }

    pub fn next(&mut self, legs: &[Leg]) -> Option<Portion> {
        let (mut portion, mut count) = (Portion::default(), 0);
        while let Some(&leg) = self.legs.last()
            && portion.len < self.portion_bytes
            && count < MAX_COPIES
        {
            let (copies, first) = (&legs[leg], self.copy);
            while let Some(len) = copies.len_of(self.copy)
                && self.done == 0
                && len <= self.portion_bytes - portion.len
                && count < MAX_COPIES
            {
                (portion.len, self.copy, count) = (portion.len + len, self.copy + 1, count + 1);
            }
            match copies.len_of(self.copy) {
                _ if self.copy > first => {
                    portion.parts.push(Part { leg, copies: first..self.copy, slice: None })
                }
                None => (_, self.copy) = (self.legs.pop(), 0),
                Some(len) => {
                    let end = len.min(self.done + self.portion_bytes - portion.len);
                    portion.parts.push(Part { leg, copies: first..first + 1, slice: Some(self.done..end) });
                    (portion.len, count) = (portion.len + end - self.done, count + 1);
                    (self.copy, self.done) = if end == len { (first + 1, 0) } else { (first, end) };
                }
            }
        }
        (portion.len > 0).then_some(portion)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use shardwell_tensor::Dim;

    use super::*;
    use crate::{
        Place, Target,
        direct::{Core, Reach, Settings},
        net::OsNetwork,
    };

    #[test]
    fn portions_pair_the_same_bytes_as_their_legs_within_their_limits() {
        let core = Core::new(Settings {
            id: 1,
            address: String::new(),
            network: Arc::new(OsNetwork),
            nics: Default::default(),
            is_sharing: false,
            is_bound_to_rdma: false,
            is_listed: false,
            lanes: 1,
        });
        // SAFETY: no copy is run.
        let region =
            core.expose(unsafe { Target::from_raw(8, 1 << 20, Place::Host) }, Reach::Read, Box::new(()));
        let region = region.unwrap();
        let pairs = |leg: usize, copy: &StridedCopy, all: &mut Vec<_>| {
            copy.for_each_run(&mut |object, memory| {
                all.extend((0..copy.run).map(|at| (leg, object + at, memory + at)))
            });
        };
        for seed in 0..100 {
            let (rng, mut expected, mut cut) = (&mut fastrand::Rng::with_seed(seed), Vec::new(), Vec::new());
            let mut legs = vec![Leg::new(region.clone(), region.descriptor.clone()); rng.usize(1..5)];
            for (number, leg) in legs.iter_mut().enumerate() {
                for _ in 0..if seed == 0 { 9000 } else { rng.usize(..20) } {
                    let mut copy = StridedCopy::contiguous(rng.u64(..50), rng.u64(500..550), rng.u64(..9));
                    let strides = [(10, -20), (100, 7)].into_iter().take(rng.usize(..3));
                    copy.dims.extend(strides.map(|(object_stride, memory_stride)| Dim {
                        count: rng.u64(..5),
                        object_stride,
                        memory_stride,
                    }));
                    pairs(number, &copy, &mut expected);
                    leg.push(copy).unwrap();
                }
            }
            let most = if seed == 0 { u64::MAX / 2 } else { rng.u64(1..200) };
            let mut cursor = Cursor::new((0..legs.len()).collect(), most);
            while let Some(portion) = cursor.next(&legs) {
                let (before, mut count) = (cut.len(), 0);
                for (leg, runs, mut copies) in portion.copies(&legs) {
                    copies.extend(runs.iter().map(as_copy));
                    count += copies.len();
                    copies.iter().for_each(|copy| pairs(leg, copy, &mut cut));
                }
                assert!(
                    portion.len == (cut.len() - before) as u64 && portion.len <= most && count <= MAX_SPANS
                );
            }
            [&mut cut, &mut expected].into_iter().for_each(|pairs| pairs.sort_unstable());
            assert_eq!(cut, expected, "seed {seed}");
        }
    }
}
