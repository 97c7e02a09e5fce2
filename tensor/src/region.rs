use std::fmt;

use serde::{Deserialize, Serialize};

/// The most dimensions that a tensor may have.
pub const MAX_DIMS: usize = 32;

/// A box of a tensor's elements.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    /// The index of its first element.
    pub offset: Vec<u64>,
    /// Its extent along each dimension.
    pub shape: Vec<u64>,
}

impl Region {
    /// All of a tensor of this shape.
    pub fn whole(shape: &[u64]) -> Self {
        Self { offset: vec![0; shape.len()], shape: shape.to_vec() }
    }

    /// The number of elements; saturates.
    pub fn volume(&self) -> u64 {
        volume(&self.shape)
    }

    /// Whether the box has the rank of `shape` and lies inside it.
    pub fn fits(&self, shape: &[u64]) -> bool {
        self.offset.len() == shape.len()
            && self.shape.len() == shape.len()
            && self.spans().zip(shape).all(|((_, end), extent)| end <= *extent)
    }

    /// Whether two boxes of one tensor share an element.
    pub fn overlaps(&self, other: &Region) -> bool {
        self.spans().zip(other.spans()).all(|(a, b)| a.0.max(b.0) < a.1.min(b.1))
    }

    /// The elements that two boxes of one tensor share.
    pub fn intersect(&self, other: &Region) -> Option<Region> {
        self.overlaps(other).then(|| {
            let shared = self.spans().zip(other.spans()).map(|(a, b)| (a.0.max(b.0), a.1.min(b.1)));
            let (offset, shape) = shared.map(|(start, end)| (start, end - start)).unzip();
            Region { offset, shape }
        })
    }

    fn spans(&self) -> impl Iterator<Item = (u64, u64)> {
        self.offset.iter().zip(&self.shape).map(|(start, len)| (*start, start.saturating_add(*len)))
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spans: Vec<_> = self.spans().map(|(start, end)| format!("{start}:{end}")).collect();
        write!(f, "[{}]", spans.join(", "))
    }
}

pub(crate) fn volume(shape: &[u64]) -> u64 {
    shape.iter().fold(1, |volume, extent| volume.saturating_mul(*extent))
}
