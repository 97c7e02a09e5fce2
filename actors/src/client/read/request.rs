//! What a read is given, and how that becomes copy plans once the keys are looked up.

use std::ops::{Bound, RangeBounds};

use shardwell_store::{Found, Key, Object};
use shardwell_tensor::{Layout, Selection, StridedCopy, TensorMeta, assemble};
use shardwell_transport::{Buffer, Engine, Plan, Target, Writable};
use smallvec::{SmallVec, smallvec};

use crate::{
    Error, Result,
    client::{Lease, Tensor, TensorInfo, TensorTarget, keys::readable, kv::Pages},
    error::invalid,
};

/// One item of [`Client::read`](crate::Client::read). Without a target it returns a new buffer.
#[derive(Debug)]
pub struct Get<'a> {
    pub(in crate::client) keys: SmallVec<[Key; 1]>,
    want: Want,
    target: Destination<'a>,
    pub(super) locations: Locations<'a>,
    /// False for the later parts of a value that is read in several calls, so that the value is one hit.
    pub(super) is_counted: bool,
    pub(super) may_promote: bool,
}

/// Where a read learns the places of its bytes. With an earlier lookup, the read gives that value or none.
#[derive(Debug, Clone, Copy)]
pub(in crate::client) enum Locations<'a> {
    /// Every attempt asks the master.
    LookUp,
    /// The first attempt uses these locations. Retries ask the master again.
    FirstAttempt(&'a [Option<Found>]),
    /// Like `FirstAttempt`, with the lease's locations. The read fails if the lease ends.
    Leased(&'a Lease),
    /// Every attempt uses these locations.
    Fixed(&'a [Option<Found>]),
}

impl<'a> Locations<'a> {
    pub(super) fn earlier(self) -> Option<&'a [Option<Found>]> {
        match self {
            Self::LookUp => None,
            Self::FirstAttempt(found) | Self::Fixed(found) => Some(found),
            Self::Leased(lease) => Some(lease.located()),
        }
    }

    pub(super) fn lease(self) -> Option<&'a Lease> {
        if let Self::Leased(lease) = self { Some(lease) } else { None }
    }
}

#[derive(Debug)]
enum Want {
    Bytes { start: u64, end: Option<u64> },
    Tensor(Selection),
}

#[derive(Debug)]
enum Destination<'a> {
    NewBuffer,
    Pieces(Vec<Target<'a>>),
    /// Pieces, and the offset in the object that each is filled from.
    Ranges(Vec<Target<'a>>, Vec<u64>),
    /// Memory, and the copy from the object into it.
    Strided(Target<'a>, StridedCopy),
    Tensor(TensorTarget<'a>),
    Pages(Pages<'a, Writable>),
}

/// The result of one [`Get`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Got {
    /// Bytes delivered.
    pub size: u64,
    /// The bytes, if the read had no target.
    pub buffer: Option<Buffer>,
    /// What they are, if a tensor was asked for.
    pub tensor: Option<TensorInfo>,
}

impl Got {
    /// The result of a tensor read that had no target.
    pub fn into_tensor(self) -> Option<Tensor> {
        Some(Tensor { info: self.tensor?, data: self.buffer? })
    }
}

/// The stored objects that a read needs, each with the plan that copies its share.
pub(in crate::client) type Fetches<'f, 'm> = SmallVec<[(&'f Object, Plan<'m, Writable>); 1]>;

impl<'a> Get<'a> {
    /// All of a key's bytes.
    pub fn bytes(key: impl Into<Key>) -> Self {
        Self::range(key, ..)
    }

    /// A range of a key's bytes. It must lie inside the object.
    pub fn range(key: impl Into<Key>, range: impl RangeBounds<u64>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(end) => Some(end.saturating_add(1)),
            Bound::Excluded(end) => Some(*end),
            Bound::Unbounded => None,
        };
        Self {
            keys: smallvec![key.into()],
            want: Want::Bytes { start, end },
            target: Destination::NewBuffer,
            locations: Locations::LookUp,
            is_counted: true,
            may_promote: true,
        }
    }

    /// Fills each piece of memory from its own offset in a key's bytes.
    pub fn ranges(key: impl Into<Key>, pieces: Vec<(u64, Target<'a>)>) -> Self {
        let (offsets, pieces) = pieces.into_iter().unzip();
        Self { target: Destination::Ranges(pieces, offsets), ..Self::bytes(key) }
    }

    pub(in crate::client) fn strided(key: impl Into<Key>, memory: Target<'a>, copy: StridedCopy) -> Self {
        Self { target: Destination::Strided(memory, copy), ..Self::bytes(key) }
    }

    /// Reads the value that a lease on the same key holds.
    pub fn under(self, lease: &'a Lease) -> Self {
        self.at(Locations::Leased(lease))
    }

    /// Part or all of a tensor, in whatever layout it was written.
    pub fn tensor(key: impl Into<Key>, selection: Selection) -> Self {
        Self::joined(vec![key.into()], selection)
    }

    /// A tensor whose shards have keys of their own. The first key that exists decides the layout.
    #[doc(hidden)]
    pub fn joined(keys: Vec<Key>, selection: Selection) -> Self {
        Self {
            keys: keys.into(),
            want: Want::Tensor(selection),
            target: Destination::NewBuffer,
            locations: Locations::LookUp,
            is_counted: true,
            may_promote: true,
        }
    }

    /// Scatters the bytes over pieces of memory, in order. They may have room to spare. A tensor needs one
    /// piece, and arrives row-major.
    pub fn into_pieces(self, pieces: Vec<Target<'a>>) -> Self {
        Self { target: Destination::Pieces(pieces), ..self }
    }

    /// Fills a tensor, which must have the type and shape of what was selected.
    pub fn into_tensor(self, tensor: TensorTarget<'a>) -> Self {
        Self { target: Destination::Tensor(tensor), ..self }
    }

    pub(in crate::client) fn pages(key: Key, pages: Pages<'a, Writable>) -> Self {
        let heads = Self::tensor(key, Selection::of(&pages.shard().region));
        Self { target: Destination::Pages(pages), ..heads }
    }

    pub(in crate::client) fn at(self, locations: Locations<'a>) -> Self {
        Self { locations, ..self }
    }

    /// For a part of a version, which is read under its tensor's name. A promotion would need its key.
    pub(in crate::client) fn of_version(self, shards: &'a [Option<Found>]) -> Self {
        Self { locations: Locations::Fixed(shards), may_promote: false, ..self }
    }

    pub(in crate::client) fn counted(self, is_counted: bool) -> Self {
        Self { is_counted, ..self }
    }

    /// Whether it selects from a tensor at its caller's word, unlike a KV chunk.
    pub(super) fn is_selection(&self) -> bool {
        matches!(self.want, Want::Tensor(_)) && !matches!(self.target, Destination::Pages(_))
    }

    pub(in crate::client) fn check(&self) -> Result<()> {
        if self.keys.is_empty() {
            return Err(invalid!("a read needs a key"));
        }
        self.keys.iter().try_for_each(Key::check).map_err(Error::InvalidArgument)?;
        if let Some(lease) = self.locations.lease() {
            if self.keys[..] != *std::slice::from_ref(lease.key()) {
                return Err(invalid!(
                    "key {:?} cannot be read under a lease on {:?}",
                    self.keys[0],
                    lease.key()
                ));
            }
            lease.check()?;
        }
        match (&self.want, &self.target) {
            (Want::Bytes { .. }, Destination::Tensor(_)) => {
                Err(invalid!("bytes cannot be read into a tensor"))
            }
            (Want::Tensor(_), Destination::Pieces(pieces)) if pieces.len() != 1 => {
                Err(invalid!("a tensor is read into one piece"))
            }
            (_, Destination::Tensor(view)) if view.layout.may_overlap() => {
                Err(invalid!("the target tensor's elements share memory, as in a broadcast view"))
            }
            _ => Ok(()),
        }
    }

    /// Plans the read against what its keys hold, and describes the result in `got`.
    pub(in crate::client) fn plan<'f, 'm>(
        &'m self,
        found: &'f [Option<Found>],
        engine: &Engine,
        got: &'m mut Got,
    ) -> Result<Fetches<'f, 'm>> {
        let key = &self.keys[0];
        let first = readable(key, found.iter().flatten().min_by_key(|found| found.is_staged()))?;
        match &self.want {
            Want::Bytes { .. } if first.is_sharded() => {
                Err(invalid!("key {key:?} holds shards; read it as a tensor"))
            }
            Want::Bytes { start, end } => {
                let object = &first.parts[0];
                let inside = |start: u64, end: u64| match object.size {
                    size if start <= end && end <= size => Ok(start..end),
                    size => Err(invalid!("bytes {start} to {end} are not within the {size} of key {key:?}")),
                };
                let mut plan = Plan::default();
                if let Destination::Strided(memory, copy) = &self.target {
                    inside(copy.object, copy.object_end())?;
                    plan.push(memory, copy.clone())?;
                    got.size = plan.len();
                    return Ok(smallvec![(object, plan)]);
                }
                if let Destination::Ranges(pieces, offsets) = &self.target {
                    for (piece, start) in pieces.iter().zip(offsets) {
                        plan.push_pieces(
                            std::slice::from_ref(piece),
                            inside(*start, start.saturating_add(piece.len()))?,
                        )?;
                    }
                    got.size = plan.len();
                    return Ok(smallvec![(object, plan)]);
                }
                let range = inside(*start, end.unwrap_or(object.size))?;
                got.size = range.end - range.start;
                match self.pieces(got.size)? {
                    Some(pieces) => plan.push_pieces(pieces, range)?,
                    None => plan.push_pieces(&[new_buffer(engine, got)?], range)?,
                }
                Ok(smallvec![(object, plan)])
            }
            Want::Tensor(selection) => {
                let parts = found.iter().flatten().flat_map(|found| &found.parts);
                let (objects, shards): (Vec<&Object>, Vec<&TensorMeta>) =
                    parts.filter_map(|object| Some((object, object.tensor.as_deref()?))).unzip();
                let meta =
                    *shards.first().ok_or_else(|| invalid!("key {key:?} holds bytes, not a tensor"))?;
                let assembly = assemble(&shards, selection).map_err(|error| match error.into() {
                    Error::Incomplete(cause) => {
                        Error::Incomplete(format!("key {key:?} is incomplete: {cause}"))
                    }
                    other => invalid!("key {key:?}: {other}"),
                })?;
                if let Destination::Pages(pages) = &self.target {
                    return assembly
                        .sources
                        .iter()
                        .map(|at| Ok((objects[*at], pages.plan(shards[*at])?)))
                        .collect();
                }
                let (region, packed) =
                    (&assembly.region, Layout::contiguous(meta.dtype, &assembly.region.shape)?);
                got.size = packed.data_len();
                got.tensor = Some(TensorInfo {
                    dtype: meta.dtype,
                    full_shape: meta.shape.clone(),
                    region: region.clone(),
                    origin: meta.origin,
                });

                let fresh;
                let (memory, first, layout) = match (&self.target, self.pieces(got.size)?) {
                    (Destination::Tensor(view), _) => (&view.memory, view.first, &view.layout),
                    (_, Some(pieces)) => (&pieces[0], 0, &packed),
                    (_, None) => {
                        fresh = new_buffer(engine, got)?;
                        (&fresh, 0, &packed)
                    }
                };
                if (layout.dtype(), layout.shape()) != (meta.dtype, &region.shape[..]) {
                    let (dtype, shape) = (layout.dtype(), layout.shape());
                    return Err(invalid!(
                        "key {key:?} gives {} {:?}, but the target is {dtype} {shape:?}",
                        meta.dtype,
                        region.shape
                    ));
                }
                let fetch = |source: &usize| {
                    let mut plan = Plan::default();
                    shards[*source]
                        .plan_read(region, layout, first)
                        .map_or(Ok(()), |copy| plan.push(memory, copy))?;
                    Ok((objects[*source], plan))
                };
                assembly.sources.iter().map(fetch).collect()
            }
        }
    }

    /// The target's pieces, if it has them and they hold `size` bytes.
    fn pieces(&self, size: u64) -> Result<Option<&[Target<'a>]>> {
        let Destination::Pieces(pieces) = &self.target else { return Ok(None) };
        match pieces.iter().map(Target::len).fold(0, u64::saturating_add) {
            room if room < size => {
                Err(invalid!("key {:?} gives {size} bytes, but the target holds {room}", self.keys[0]))
            }
            _ => Ok(Some(pieces)),
        }
    }
}

fn new_buffer<'m>(engine: &Engine, got: &'m mut Got) -> Result<Target<'m>> {
    Ok((&mut **got.buffer.insert(engine.buffer(got.size)?)).into())
}
