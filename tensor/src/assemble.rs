//! Decides which stored shards answer a read.

use std::collections::BTreeMap;

use crate::{
    Axis, GeometryError, Region, TensorMeta, check_tiling, invalid,
    parallel::{normalize, shard_region},
};

/// With more shards than this, one check of them all is the quicker.
const MOST_COMPARED_IN_PAIRS: usize = 128;

/// A range along one dimension, with Python's rules: negative bounds count from the end, and large ones
/// are clamped.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Slice {
    /// The first index.
    pub start: Option<i64>,
    /// One past the last index.
    pub stop: Option<i64>,
}

impl Slice {
    /// Its start and length along a dimension of this extent.
    pub(crate) fn within(self, extent: u64) -> (u64, u64) {
        let resolve = |index: i64| match u64::try_from(index) {
            Ok(index) => index.min(extent),
            Err(_) => extent.saturating_sub(index.unsigned_abs()),
        };
        let start = self.start.map_or(0, resolve);
        (start, self.stop.map_or(extent, resolve).saturating_sub(start))
    }
}

/// The part of a tensor that a reader wants. The default is all of it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Selection {
    /// The reader's place in its own parallel layout, which need not be the writers'.
    pub axes: Vec<Axis>,
    /// Ranges along the leading dimensions of that shard.
    pub slices: Vec<Slice>,
}

impl Selection {
    /// The shard that belongs to a rank.
    pub fn shard(axes: &[Axis]) -> Self {
        Self { axes: axes.to_vec(), slices: Vec::new() }
    }

    /// Ranges along the leading dimensions.
    pub fn slices(slices: &[Slice]) -> Self {
        Self { axes: Vec::new(), slices: slices.to_vec() }
    }

    /// Exactly one box.
    pub fn of(region: &Region) -> Self {
        let bound = |index: u64| Some(index.min(i64::MAX as u64) as i64);
        let slice = |(start, length): (&u64, &u64)| Slice {
            start: bound(*start),
            stop: bound(start.saturating_add(*length)),
        };
        Self { axes: Vec::new(), slices: region.offset.iter().zip(&region.shape).map(slice).collect() }
    }

    /// The selected box of a tensor of this shape.
    pub fn region(&self, shape: &[u64]) -> Result<Region, GeometryError> {
        if self.slices.len() > shape.len() {
            return Err(invalid!("{} slices for a tensor of {} dimensions", self.slices.len(), shape.len()));
        }
        let mut region = shard_region(shape, &normalize(&self.axes, shape.len())?);
        for (dim, slice) in self.slices.iter().enumerate() {
            let (start, length) = slice.within(region.shape[dim]);
            (region.offset[dim], region.shape[dim]) = (region.offset[dim] + start, length);
        }
        Ok(region)
    }

    /// Whether a shard under this non-splitting axis may serve the reader.
    fn admits(&self, stored: &Axis) -> bool {
        let named = self.axes.iter().find(|axis| axis.kind == stored.kind && axis.dim.is_none());
        named.is_none_or(|named| named == stored || (stored.replicates() && named.size != stored.size))
    }
}

/// The answer to a read: a box, and the stored shards that cover it exactly once.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Assembly {
    pub region: Region,
    /// Positions in the list of shards.
    pub sources: Vec<usize>,
}

/// Picks the shards that cover `selection`. Those not in the layout of the first one are never used.
pub fn assemble(shards: &[&TensorMeta], selection: &Selection) -> Result<Assembly, GeometryError> {
    let first = shards.first().ok_or_else(|| GeometryError::Incomplete("no shard is stored".into()))?;
    let region = selection.region(&first.shape)?;

    let mut scopes: BTreeMap<Vec<Axis>, Vec<usize>> = BTreeMap::new();
    for (position, shard) in shards.iter().enumerate() {
        if shard.same_layout(first) && shard.scope().all(|axis| selection.admits(axis)) {
            scopes.entry(shard.sorted_scope()).or_default().push(position);
        }
    }
    let Some(reference) = scopes.keys().next() else {
        let axes: Vec<_> = selection.axes.iter().map(Axis::to_string).collect();
        return Err(GeometryError::Incomplete(format!("no shard is stored for {}", axes.join(", "))));
    };
    let mut differing = scopes.keys().flat_map(|scope| scope.iter().zip(reference)).filter(|(a, b)| a != b);
    if let Some((axis, _)) = differing.find(|(axis, _)| !axis.replicates()) {
        let kind = axis.kind.name();
        return Err(invalid!(
            "different tensors are stored under several {kind} ranks; name the {kind} rank"
        ));
    }

    let mut best = 0;
    for candidates in scopes.values() {
        let share = |&position: &usize| Some((position, shards[position].region.intersect(&region)?));
        let shares: Vec<_> = candidates.iter().filter_map(share).collect();
        let held = shares.iter().map(|(_, shared)| shared.volume()).fold(0, u64::saturating_add);
        if shares.len() > MOST_COMPARED_IN_PAIRS && held < region.volume() {
            best = best.max(held);
            continue;
        }
        if shares.len() > MOST_COMPARED_IN_PAIRS && tiles(&region, shares.iter().map(|(_, shared)| shared)) {
            return Ok(Assembly { region, sources: shares.iter().map(|(position, _)| *position).collect() });
        }
        let (mut sources, mut covered) = (Vec::<usize>::new(), 0);
        for (position, shared) in shares {
            if !sources.iter().any(|&taken| shards[taken].region.overlaps(&shared)) {
                sources.push(position);
                covered += shared.volume();
            }
        }
        if covered == region.volume() {
            return Ok(Assembly { region, sources });
        }
        best = best.max(covered);
    }
    let total = region.volume();
    Err(GeometryError::Incomplete(format!(
        "the stored shards hold {best} of the {total} elements of {region}"
    )))
}

/// Whether boxes within `region` hold each of its elements exactly once.
fn tiles<'a>(region: &Region, boxes: impl Iterator<Item = &'a Region>) -> bool {
    let relative = |part: &Region| Region {
        offset: part.offset.iter().zip(&region.offset).map(|(start, origin)| start - origin).collect(),
        shape: part.shape.clone(),
    };
    check_tiling(&region.shape, &Vec::from_iter(&Vec::from_iter(boxes.map(relative)))).is_ok()
}
