//! The tensors of a version, put together from its shards.

use std::{collections::BTreeMap, sync::Arc};

use shardwell_store::{Found, Key, Object, models};
use shardwell_tensor::{DType, GeometryError, Origin, Region, TensorMeta, check_tiling};

use super::encoding::{Edition, Encoding, Header};
use crate::{Error, Result, client::lifetime::ClientCore, error::invalid};

/// One tensor of a version.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorSpec {
    /// The type of the elements.
    pub dtype: DType,
    /// The shape of the whole tensor.
    pub shape: Vec<u64>,
    /// The library that it was published from.
    pub origin: Origin,
}

impl TensorSpec {
    /// Bytes in the whole tensor.
    pub fn size(&self) -> u64 {
        self.shape.iter().fold(self.dtype.size(), |size, extent| size.saturating_mul(*extent))
    }
}

/// One box of one tensor of one version.
#[derive(Debug, Clone)]
pub(super) struct Shard {
    pub version: u64,
    pub key: Key,
    pub name: String,
    pub meta: Arc<TensorMeta>,
    /// With the rank that wrote it, unless the object is simply the elements.
    pub encoding: Option<(u32, Encoding)>,
    /// Where its object is, as a read takes it.
    pub found: [Option<Found>; 1],
}

/// All shards of a version that are left.
#[derive(Debug, Default)]
pub(super) struct Listing {
    /// Each tensor's, in the order of [`Shard::place`].
    by_name: BTreeMap<String, Vec<Arc<Shard>>>,
    pub count: u64,
}

/// Each tensor with shards that tile it.
pub(super) type Manifest = BTreeMap<String, (TensorSpec, Vec<Arc<Shard>>)>;

impl Shard {
    fn new(version: u64, key: Key, object: Object) -> Result<Self> {
        let parsed = models::parse_key(key.as_bytes()).filter(|_| object.is_well_formed());
        let (header, name) = Header::parse(parsed.ok_or_else(Error::mismatched_answer)?.1, object.size)?;
        let (meta, encoding) = match header {
            Some(Header { meta, rank, encoding }) => (Arc::new(meta), Some((rank, encoding))),
            None => {
                (object.tensor.clone().ok_or_else(|| invalid!("tensor {name:?}: it is not a tensor"))?, None)
            }
        };
        Ok(Self {
            version,
            key,
            name,
            meta,
            encoding,
            found: [Some(Found { version, parts: [object].into() })],
        })
    }

    pub fn object(&self) -> Option<&Object> {
        self.found[0].as_ref()?.parts.first()
    }

    pub fn encoding(&self) -> Option<&Encoding> {
        self.encoding.as_ref().map(|(_, encoding)| encoding)
    }

    /// `None` unless it is a delta.
    pub fn edition(&self) -> Option<Edition> {
        let Encoding::Delta { digest, .. } = self.encoding()? else { return None };
        Some(Edition { version: self.version, digest: *digest })
    }

    /// The bytes that reads of it count in: its object's, or those in its publisher's memory.
    pub fn len(&self) -> u64 {
        match self.encoding() {
            Some(Encoding::InPlace { .. }) => self.meta.data_len(),
            _ => self.object().map_or(0, |object| object.size),
        }
    }

    fn place(&self) -> (&[u64], &[u64], Option<u32>) {
        let Region { offset, shape } = &self.meta.region;
        (offset, shape, self.encoding.as_ref().map(|(rank, _)| *rank))
    }
}

impl Listing {
    pub async fn fetch(client: &ClientCore, id: u64) -> Result<Self> {
        let (mut listing, mut after) = (Self::default(), None::<Key>);
        loop {
            let call = client.begin(0)?;
            let page = call.catalog.shards(id, after, call.deadline).await?;
            for (key, object) in page.shards {
                let shard = Shard::new(id, key, object)?;
                listing.by_name.entry(shard.name.clone()).or_default().push(Arc::new(shard));
                listing.count += 1;
            }
            after = page.after;
            if after.is_none() {
                break;
            }
        }
        listing.by_name.values_mut().for_each(|shards| shards.sort_by(|a, b| a.place().cmp(&b.place())));
        let (call, objects) =
            (client.begin(0)?, listing.by_name.values().flatten().filter_map(|shard| shard.object()));
        if call
            .view
            .peers_with(objects.flat_map(|object| &object.extents).map(|extent| extent.node))
            .is_none()
        {
            call.refresh_map(call.deadline).await?;
        }
        Ok(listing)
    }

    /// What it has in the place of a shard of this or another version.
    pub fn counterpart(&self, shard: &Shard) -> Option<Arc<Shard>> {
        let shards = self.by_name.get(&shard.name)?;
        let shards = &shards[shards.partition_point(|other| other.place() < shard.place())..];
        let same = &shards[..shards.partition_point(|other| other.place() == shard.place())];
        (same.first()?.meta.dtype == shard.meta.dtype).then(|| merge(same))
    }

    /// The groups of two or more shards that hold the same box of a tensor.
    pub fn duplicates(&self) -> impl Iterator<Item = &[Arc<Shard>]> {
        self.by_name.values().flat_map(|shards| by_box(shards)).filter(|same| same.len() > 1)
    }

    pub fn manifest(&self) -> Result<Manifest> {
        let tensor = |(name, shards): (&String, &Vec<_>)| match join(shards) {
            Ok(tensor) => Ok((name.clone(), tensor)),
            Err(GeometryError::Incomplete(cause)) => {
                Err(Error::Incomplete(format!("tensor {name:?}: {cause}")))
            }
            Err(cause) => Err(invalid!("tensor {name:?}: {cause}")),
        };
        self.by_name.iter().map(tensor).collect()
    }
}

fn by_box(shards: &[Arc<Shard>]) -> impl Iterator<Item = &[Arc<Shard>]> {
    shards.chunk_by(|a, b| a.meta.region == b.meta.region)
}

fn join(shards: &[Arc<Shard>]) -> Result<(TensorSpec, Vec<Arc<Shard>>), GeometryError> {
    let first = &shards.first().ok_or_else(|| GeometryError::Incomplete("it has no shard".into()))?.meta;
    let mut metas = shards.iter().map(|shard| &shard.meta);
    if let Some(other) = metas.find(|meta| (meta.dtype, &meta.shape) != (first.dtype, &first.shape)) {
        let [one, other] = [first, other].map(|meta| format!("{} {:?}", meta.dtype, meta.shape));
        return Err(GeometryError::Invalid(format!("its ranks give it as {one} and as {other}")));
    }
    let parts: Vec<_> = by_box(shards).map(merge).collect();
    check_tiling(&first.shape, &Vec::from_iter(parts.iter().map(|part| &part.meta.region)))?;
    Ok((TensorSpec { dtype: first.dtype, shape: first.shape.clone(), origin: first.origin }, parts))
}

/// Plain shards that several ranks published become replicas of one, so that a reader takes each once, from any.
fn merge(same: &[Arc<Shard>]) -> Arc<Shard> {
    let mut merged = same[0].clone();
    for other in same[1..].iter().filter(|other| other.encoding.is_none()).filter_map(|other| other.object())
    {
        if let Some(found) = &mut Arc::make_mut(&mut merged).found[0] {
            found.parts[0].add_replicas_of(other);
        }
    }
    merged
}
