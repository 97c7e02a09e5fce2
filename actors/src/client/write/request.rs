//! What a write is given, and how that becomes a copy plan.

use std::{num::NonZero, sync::Arc, time::Duration};

use shardwell_store::{
    GroupId, Key, Namespace, Pin, Policy,
    catalog::Mode,
    limits::{MAX_OBJECT_BYTES, MAX_REPLICAS, MAX_TTL},
};
use shardwell_tensor::{Axis, DType, Origin, TensorMeta};
use shardwell_transport::{Plan, ReadOnly, Rows, Source};

use crate::{
    Error, Result,
    client::{TensorSource, kv::Pages},
    data::Placement,
    error::invalid,
};

/// A kind of memory that nodes lend.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tier {
    /// Host memory.
    #[default]
    Dram,
    /// GPU memory.
    Gpu,
}

/// How the items of a write are stored.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct PutOptions {
    /// Whether to replace what a key holds. A shard replaces the same shard, and any that it cannot join.
    pub replace: bool,
    /// Copies to keep, each on a node of its own.
    pub replicas: u8,
    /// The fewest copies to settle for. `None` means all of them.
    pub min_replicas: Option<u8>,
    /// Names of nodes to try first, in order. Unknown names are ignored.
    pub preferred_nodes: Vec<String>,
    /// Where to put them, unless no node of that kind can take them.
    pub tier: Tier,
    /// How firmly to resist eviction.
    pub pin: Pin,
    /// How long a soft pin outlasts the key's last use. `None` leaves it to the master.
    pub soft_pin_ttl: Option<Duration>,
    /// The name of a group for all items, or one for each; an empty name is none. The keys of a group share
    /// their leases and pins, and are evicted together.
    pub groups: Vec<Key>,
    /// Whether a key that is being staged counts as existing.
    #[doc(hidden)]
    pub defer_to_staged: bool,
    /// Whether a replaced value's pin stays, if it is firmer.
    #[doc(hidden)]
    pub keep_pin: bool,
    /// Whether nodes on this host are no better than others.
    #[doc(hidden)]
    pub spread: bool,
    /// Whether only the preferred nodes will do.
    #[doc(hidden)]
    pub only_preferred: bool,
}

impl Default for PutOptions {
    fn default() -> Self {
        Self {
            replace: false,
            replicas: 1,
            min_replicas: None,
            preferred_nodes: Vec::new(),
            tier: Tier::Dram,
            pin: Pin::None,
            soft_pin_ttl: None,
            groups: Vec::new(),
            defer_to_staged: false,
            keep_pin: false,
            spread: false,
            only_preferred: false,
        }
    }
}

impl PutOptions {
    /// The defaults, but replacing.
    pub fn upsert() -> Self {
        Self { replace: true, ..Self::default() }
    }

    pub(crate) fn check(&self, items: usize) -> Result<()> {
        if self.groups.len() > 1 && self.groups.len() != items {
            return Err(invalid!("{items} keys were given with {} groups", self.groups.len()));
        }
        if self.soft_pin_ttl.is_some_and(|ttl| ttl > MAX_TTL || self.pin == Pin::None) {
            return Err(invalid!("a soft pin's time needs a pin, and is limited to 24 hours"));
        }
        if !(1..=MAX_REPLICAS).contains(&self.replicas)
            || !(1..=self.replicas.into()).contains(&self.fewest_replicas())
        {
            return Err(invalid!(
                "replicas must be from 1 to {MAX_REPLICAS}, and no fewer than their minimum"
            ));
        }
        Ok(())
    }

    pub(in crate::client) fn mode(&self) -> Mode {
        match self.replace {
            true if self.keep_pin => Mode::Update,
            true => Mode::Replace,
            false if self.defer_to_staged => Mode::Defer,
            false => Mode::Create,
        }
    }

    pub(in crate::client) fn policy(&self, position: usize, shard: bool, namespace: &Namespace) -> Policy {
        let group = self.groups.get(position).or(self.groups.first());
        Policy {
            replicas: self.replicas,
            pin: self.pin,
            shard,
            soft_pin_ttl: self.soft_pin_ttl.and_then(|ttl| NonZero::new((ttl.as_millis() as u32).max(1))),
            group: group
                .filter(|name| !name.as_bytes().is_empty())
                .and_then(|name| GroupId::named(namespace.add_namespace(name.clone()).as_bytes())),
        }
    }

    pub(super) fn placement(&self) -> Placement<'_> {
        Placement {
            replicas: self.replicas.into(),
            fewest: self.fewest_replicas(),
            preferred: &self.preferred_nodes,
            only_preferred: self.only_preferred,
            on_gpu: self.tier == Tier::Gpu,
            spread: self.spread,
        }
    }

    fn fewest_replicas(&self) -> usize {
        self.min_replicas.unwrap_or(self.replicas).into()
    }
}

/// Where one rank's tensor belongs in the whole.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shard {
    /// The rank's place in its parallel layout.
    pub axes: Vec<Axis>,
    /// The shape of the whole. It is needed when the split is uneven.
    pub full_shape: Option<Vec<u64>>,
    /// The index of the shard's first element. It is needed when the split does not follow [`Axis`].
    pub offset: Option<Vec<u64>>,
}

impl Shard {
    /// One of equal shards.
    pub fn new(axes: &[Axis]) -> Self {
        Self { axes: axes.to_vec(), ..Self::default() }
    }
}

/// One item of [`Client::write`](crate::Client::write).
#[derive(Debug)]
pub struct Put<'a> {
    pub(in crate::client) key: Key,
    pieces: Vec<Source<'a>>,
    /// Follows the pieces.
    elements: Option<TensorSource<'a>>,
    /// Takes the place of both.
    pages: Option<Pages<'a, ReadOnly>>,
    /// Takes the place of all three: rows, and the shard that their FP8 form is.
    pub(super) fp8: Option<(Rows<'a, ReadOnly>, &'a TensorMeta)>,
    /// Present if the elements are stored as a tensor.
    shard: Option<Shard>,
    origin: Origin,
    /// Whether it joins other shards under the key.
    pub(in crate::client) joins: bool,
    /// Present if other ranks may publish the same elements. It says whether this rank should be the one to write them.
    pub(in crate::client) has_turn: Option<bool>,
    pub(in crate::client) form: Form,
}

/// How a version stores a tensor's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::client) enum Form {
    Plain,
    Converted(DType),
    BlockFp8,
}

/// A checked [`Put`].
#[derive(Default)]
pub(in crate::client) struct Content<'a> {
    pub size: u64,
    pub tensor: Option<Arc<TensorMeta>>,
    /// Empty for rows that have yet to be converted.
    pub plan: Plan<'a, ReadOnly>,
}

impl<'a> Put<'a> {
    /// Bytes in host memory.
    pub fn bytes(key: impl Into<Key>, bytes: &'a [u8]) -> Self {
        Self::pieces(key, vec![bytes.into()])
    }

    /// The concatenation of pieces of host or GPU memory.
    pub fn pieces(key: impl Into<Key>, pieces: Vec<Source<'a>>) -> Self {
        Self {
            key: key.into(),
            pieces,
            elements: None,
            pages: None,
            fp8: None,
            shard: None,
            origin: Origin::Other,
            joins: false,
            has_turn: None,
            form: Form::Plain,
        }
    }

    /// A tensor's elements in row-major order, as plain bytes.
    pub fn elements(key: impl Into<Key>, tensor: TensorSource<'a>) -> Self {
        Self { elements: Some(tensor), ..Self::pieces(key, Vec::new()) }
    }

    /// A whole tensor.
    pub fn tensor(key: impl Into<Key>, tensor: TensorSource<'a>) -> Self {
        Self { joins: false, ..Self::shard(key, tensor, Shard::default()) }
    }

    /// One shard of the tensor under a key. Other ranks add theirs under the same key.
    pub fn shard(key: impl Into<Key>, tensor: TensorSource<'a>, shard: Shard) -> Self {
        Self { shard: Some(shard), joins: true, ..Self::elements(key, tensor) }
    }

    pub(in crate::client) fn pages(key: Key, pages: Pages<'a, ReadOnly>) -> Self {
        Self { pages: Some(pages), joins: true, ..Self::pieces(key, Vec::new()) }
    }

    pub(in crate::client) fn fp8(key: Key, rows: Rows<'a, ReadOnly>, shard: &'a TensorMeta) -> Self {
        Self { fp8: Some((rows, shard)), joins: true, ..Self::pieces(key, Vec::new()) }
    }

    /// Records which library a tensor comes from.
    pub fn origin(self, origin: Origin) -> Self {
        Self { origin, ..self }
    }

    /// In a version, stores float32, bfloat16 or float16 elements as another of those types.
    pub fn converted(self, dtype: DType) -> Self {
        Self { form: Form::Converted(dtype), ..self }
    }

    /// In a version, stores such elements as `float8_e4m3fn`, with a float32 scale for each 128 x 128 block of the last two
    /// dimensions. The scales are a tensor whose name ends in `_scale_inv`. A shard must have whole blocks.
    pub fn block_fp8(self) -> Self {
        Self { form: Form::BlockFp8, ..self }
    }

    /// Stores `header` in front of a tensor's elements, for formats that keep one there.
    #[doc(hidden)]
    pub fn header(mut self, header: &'a [u8]) -> Self {
        self.pieces.insert(0, header.into());
        self
    }

    /// Makes a shard an ordinary object, for formats that give each shard a key of its own.
    #[doc(hidden)]
    pub fn standalone(self) -> Self {
        Self { joins: false, ..self }
    }

    /// In a version, marks elements of which other ranks may hold equal copies, so that only one rank writes them. That is
    /// the rank that `has_turn`, or another if that one does not give them.
    #[doc(hidden)]
    pub fn replicated(self, has_turn: bool) -> Self {
        Self { has_turn: Some(has_turn), ..self }
    }

    fn element_bytes(&self) -> u64 {
        self.elements.as_ref().map_or(0, |view| view.layout.data_len())
    }

    /// The memory of its elements.
    pub(in crate::client) fn into_memory(self) -> Option<Source<'a>> {
        self.elements.map(|view| view.memory)
    }

    /// Its elements and their place in the whole, if they are stored as a tensor.
    pub(in crate::client) fn describe(&self) -> Result<Option<(TensorMeta, &TensorSource<'a>)>> {
        self.key.check().map_err(Error::InvalidArgument)?;
        let (Some(view), Some(Shard { axes, full_shape, offset })) = (&self.elements, &self.shard) else {
            return Ok(None);
        };
        let (dtype, shape) = (view.layout.dtype(), view.layout.shape());
        let mut meta = TensorMeta::describe(dtype, shape, axes, full_shape.as_deref(), offset.as_deref())?;
        meta.origin = self.origin;
        Ok(Some((meta, view)))
    }

    pub(in crate::client) fn content(&self) -> Result<Content<'a>> {
        self.key.check().map_err(Error::InvalidArgument)?;
        if self.form != Form::Plain {
            return Err(invalid!("only the tensors of a version are converted"));
        }
        if let Some((_, shard)) = self.fp8 {
            check_size(shard.data_len())?;
            return Ok(Content {
                size: shard.data_len(),
                tensor: Some(Arc::new(shard.clone())),
                plan: Plan::default(),
            });
        }
        if let Some(pages) = &self.pages {
            let (shard, size) = (pages.shard(), pages.shard().data_len());
            check_size(size)?;
            return Ok(Content { size, tensor: Some(Arc::new(shard.clone())), plan: pages.plan(shard)? });
        }
        let mut plan = Plan::default();
        plan.push_pieces(&self.pieces, 0..u64::MAX)?;
        let data_offset = plan.len();
        let size = data_offset.saturating_add(self.element_bytes());
        check_size(size)?;
        let mut content = Content { size, tensor: None, plan };
        let Some(view) = &self.elements else { return Ok(content) };
        content.plan.push(&view.memory, view.layout.plan_whole(data_offset, view.first))?;
        if let Some((mut meta, _)) = self.describe()? {
            meta.data_offset = data_offset;
            content.tensor = Some(Arc::new(meta));
        }
        Ok(content)
    }
}

pub(in crate::client) fn check_size(size: u64) -> Result<()> {
    match size {
        ..=MAX_OBJECT_BYTES => Ok(()),
        _ => Err(invalid!("an object has {size} bytes; the limit is {MAX_OBJECT_BYTES}")),
    }
}
