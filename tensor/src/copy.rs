use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// One level of repetition in a [`StridedCopy`]. Strides are in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dim {
    pub count: u64,
    pub object_stride: u64,
    pub memory_stride: i64,
}

/// Equal runs of bytes, each paired between a stored object and the caller's memory.
///
/// It has no direction: reads and writes use the same plans. On the object's side the runs ascend and
/// never overlap. Their bytes, taken in that order, are the copy's *payload*.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StridedCopy {
    /// Where the first run lies in the object.
    pub object: u64,
    /// Where the first run lies in memory.
    pub memory: u64,
    /// Bytes in each run.
    pub run: u64,
    /// Outermost first. A plan for pages has thousands of copies with one.
    pub dims: SmallVec<[Dim; 1]>,
}

/// A small vector's own `clone` goes element by element.
impl Clone for StridedCopy {
    #[inline]
    fn clone(&self) -> Self {
        Self { dims: SmallVec::from_slice(&self.dims), ..*self }
    }
}

impl StridedCopy {
    #[inline]
    pub fn contiguous(object: u64, memory: u64, len: u64) -> Self {
        Self { object, memory, run: len, dims: SmallVec::new() }
    }

    /// The same copy with runs as long, and dimensions as few, as both sides allow.
    pub fn simplified(mut self) -> Self {
        if self.is_empty() {
            return Self::contiguous(self.object, self.memory, 0);
        }
        let continues = |outer: &Dim, count: u64, object_stride: u64, memory_stride: i64| {
            Some(outer.object_stride) == object_stride.checked_mul(count)
                && i128::from(outer.memory_stride) == i128::from(memory_stride) * i128::from(count)
        };
        let mut inner_first = SmallVec::<[Dim; 1]>::new();
        for dim in self.dims.iter().rev().filter(|dim| dim.count > 1) {
            match inner_first.last_mut() {
                None if continues(dim, self.run, 1, 1) => self.run *= dim.count,
                Some(inner) if continues(dim, inner.count, inner.object_stride, inner.memory_stride) => {
                    inner.count *= dim.count;
                }
                _ => inner_first.push(*dim),
            }
        }
        inner_first.reverse();
        self.dims = inner_first;
        self
    }

    /// Bytes of payload. Saturates, so that it can be compared with a limit before the copy is trusted.
    #[inline]
    pub fn len(&self) -> u64 {
        self.dims.iter().fold(self.run, |len, dim| len.saturating_mul(dim.count))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// One past the last object byte touched.
    #[inline]
    pub fn object_end(&self) -> u64 {
        let reach = |dim: &Dim| dim.count.saturating_sub(1).saturating_mul(dim.object_stride);
        self.dims.iter().map(reach).fold(self.object.saturating_add(self.run), u64::saturating_add)
    }

    /// Whether its runs ascend on the object's side without overlapping, as every path takes for granted.
    pub fn ascends(&self) -> bool {
        let reach = self.dims.iter().rev().filter(|dim| dim.count > 1).try_fold(self.run, |reach, dim| {
            let stride = Some(dim.object_stride).filter(|stride| *stride >= reach)?;
            (dim.count - 1).checked_mul(stride)?.checked_add(reach)
        });
        reach.is_some() && self.dims.len() <= crate::MAX_DIMS
    }

    /// The memory touched, or `None` if that leaves the range of `u64`.
    pub fn memory_bounds(&self) -> Option<Range<u64>> {
        let mut bounds = self.memory..self.memory.checked_add(self.run)?;
        for dim in &self.dims {
            let reach = dim.count.saturating_sub(1).checked_mul(dim.memory_stride.unsigned_abs())?;
            if dim.memory_stride < 0 {
                bounds.start = bounds.start.checked_sub(reach)?;
            } else {
                bounds.end = bounds.end.checked_add(reach)?;
            }
        }
        Some(bounds)
    }

    /// The copy between the same memory and a gapless stream that holds the payload from `position` on.
    pub fn packed(&self, position: u64) -> Self {
        let mut packed = Self { object: position, ..self.clone() };
        let mut stride = self.run;
        for dim in packed.dims.iter_mut().rev() {
            dim.object_stride = stride;
            stride = stride.saturating_mul(dim.count);
        }
        packed.simplified()
    }

    /// The copy whose memory is this one's object, as the object's holder sees it.
    pub fn mirrored(&self) -> Self {
        let dims = self.dims.iter().map(|dim| Dim { memory_stride: dim.object_stride as i64, ..*dim });
        Self { memory: self.object, dims: dims.collect(), ..*self }
    }

    /// The copy with its sides exchanged. Its runs must ascend in memory too.
    pub fn reversed(&self) -> Self {
        let reverse = |dim: &Dim| Dim {
            count: dim.count,
            object_stride: dim.memory_stride as u64,
            memory_stride: dim.object_stride as i64,
        };
        Self {
            object: self.memory,
            memory: self.object,
            run: self.run,
            dims: self.dims.iter().map(reverse).collect(),
        }
    }

    /// Emits, in order, copies that together move exactly the payload bytes in `range`.
    pub fn slice(&self, range: Range<u64>, emit: &mut impl FnMut(StridedCopy)) {
        let range = range.start..range.end.min(self.len());
        if !range.is_empty() {
            self.slice_level(0, self.object, self.memory, self.len(), range, emit);
        }
    }

    /// Emits the parts of this copy that touch the object's bytes in `range`.
    pub fn clip(&self, range: Range<u64>, emit: &mut impl FnMut(StridedCopy)) {
        self.slice(self.payload_before(range.start)..self.payload_before(range.end), emit);
    }

    /// Calls `visit` with the object and memory position of each index of the outermost `depth` dimensions.
    pub fn for_each_outer(&self, depth: usize, visit: &mut impl FnMut(u64, u64)) {
        fn walk(dims: &[Dim], object: u64, memory: u64, visit: &mut impl FnMut(u64, u64)) {
            let Some((dim, inner)) = dims.split_first() else { return visit(object, memory) };
            for index in 0..dim.count {
                let (object, memory) = dim.advance(object, memory, index);
                walk(inner, object, memory, visit);
            }
        }
        walk(&self.dims[..depth], self.object, self.memory, visit);
    }

    /// Calls `visit` with the object and memory position of each run, in payload order.
    pub fn for_each_run(&self, visit: &mut impl FnMut(u64, u64)) {
        self.for_each_outer(self.dims.len(), visit);
    }

    /// Payload bytes that lie before `offset` in the object.
    fn payload_before(&self, offset: u64) -> u64 {
        let mut size = self.len();
        if size == 0 {
            return 0;
        }
        let (mut rest, mut payload) = (offset.saturating_sub(self.object), 0);
        for dim in &self.dims {
            size /= dim.count;
            let index = rest.checked_div(dim.object_stride).unwrap_or(0).min(dim.count - 1);
            payload += index * size;
            rest -= index * dim.object_stride;
        }
        payload + rest.min(self.run)
    }

    /// Slices the block of `size` payload bytes that `dims[level..]` describe from the given positions.
    fn slice_level(
        &self,
        level: usize,
        object: u64,
        memory: u64,
        size: u64,
        range: Range<u64>,
        emit: &mut impl FnMut(StridedCopy),
    ) {
        let Some(dim) = self.dims.get(level) else {
            return emit(Self::contiguous(
                object + range.start,
                memory + range.start,
                range.end - range.start,
            ));
        };
        let step = size / dim.count;
        let mut at = range.start;
        while at < range.end {
            let (index, within) = (at / step, at % step);
            let (object, memory) = dim.advance(object, memory, index);
            let count = if within == 0 { (range.end - at) / step } else { 0 };
            if count == 0 {
                let end = step.min(within + range.end - at);
                self.slice_level(level + 1, object, memory, step, within..end, emit);
                at += end - within;
            } else {
                let outer = (count > 1).then_some(Dim { count, ..*dim });
                let dims = outer.into_iter().chain(self.dims[level + 1..].iter().copied()).collect();
                emit(Self { object, memory, run: self.run, dims });
                at += count * step;
            }
        }
    }
}

impl Dim {
    /// The object and memory positions `steps` further along this dimension.
    #[inline]
    pub fn advance(&self, object: u64, memory: u64, steps: u64) -> (u64, u64) {
        let memory_shift = self.memory_stride.wrapping_mul(steps as i64);
        (object + steps * self.object_stride, memory.wrapping_add_signed(memory_shift))
    }
}
