//! The tensors of a version, put together from its shards.

use std::{collections::BTreeMap, sync::Arc};

use shardwell_store::{Found, Key, Object, limits::MAX_REPLICAS, models};
use shardwell_tensor::{DType, GeometryError, Origin, check_tiling};
use smallvec::SmallVec;

use super::duplicates::Duplicates;
use crate::{Error, Result, client::call::ClientCore, error::invalid};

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

#[derive(Debug)]
pub(super) struct Manifest {
    /// Each tensor's shards tile it.
    pub tensors: BTreeMap<String, (TensorSpec, Option<Found>)>,
    pub shards: u64,
}

impl Manifest {
    /// Shards that several ranks published are added to `duplicates`, if that is given.
    pub async fn fetch(
        client: &ClientCore,
        id: u64,
        mut duplicates: Option<&mut Vec<Duplicates>>,
    ) -> Result<Self> {
        let (mut by_name, mut shards, mut after) = (BTreeMap::<String, Vec<Object>>::new(), 0, None::<Key>);
        loop {
            let call = client.begin(0)?;
            let page = call.catalog.shards(id, after, call.deadline).await?;
            for (key, object) in page.shards {
                let (_, name) = models::parse_key(key.as_bytes())
                    .filter(|_| object.is_well_formed())
                    .ok_or_else(Error::mismatched_answer)?;
                by_name.entry(String::from_utf8_lossy(name).into()).or_default().push(object);
                shards += 1;
            }
            after = page.after;
            if after.is_none() {
                break;
            }
        }
        let call = client.begin(0)?;
        let nodes = by_name.values().flatten().flat_map(|object| &object.extents).map(|extent| extent.node);
        if call.view.peers_with(nodes).is_none() {
            call.refresh_map(call.deadline).await?;
        }
        let tensor = |(name, objects): (String, _)| match join(id, &name, objects, duplicates.as_deref_mut())
        {
            Ok(tensor) => Ok((name, tensor)),
            Err(GeometryError::Incomplete(cause)) => {
                Err(Error::Incomplete(format!("tensor {name:?}: {cause}")))
            }
            Err(cause) => Err(invalid!("tensor {name:?}: {cause}")),
        };
        let tensors = by_name.into_iter().map(tensor).collect::<Result<_>>()?;
        Ok(Self { tensors, shards })
    }
}

/// Shards that several ranks published become replicas of one, so that a reader takes each once, from any.
fn join(
    id: u64,
    name: &str,
    objects: Vec<Object>,
    mut duplicates: Option<&mut Vec<Duplicates>>,
) -> Result<(TensorSpec, Option<Found>), GeometryError> {
    let (mut spec, mut by_box) = (None, BTreeMap::<_, SmallVec<[Object; 1]>>::new());
    for mut object in objects {
        let meta =
            object.tensor.as_mut().ok_or_else(|| GeometryError::Invalid("it is not a tensor".into()))?;
        let first = spec.get_or_insert_with(|| TensorSpec {
            dtype: meta.dtype,
            shape: meta.shape.clone(),
            origin: meta.origin,
        });
        if (first.dtype, &first.shape) != (meta.dtype, &meta.shape) {
            let (one, other) =
                (format!("{} {:?}", first.dtype, first.shape), format!("{} {:?}", meta.dtype, meta.shape));
            return Err(GeometryError::Invalid(format!("its ranks give it as {one} and as {other}")));
        }
        // Only the boxes matter, whatever axes they were described by.
        Arc::make_mut(meta).axes.clear();
        let place = (meta.region.offset.clone(), meta.region.shape.clone());
        by_box.entry(place).or_default().push(object);
    }
    let spec = spec.ok_or_else(|| GeometryError::Incomplete("it has no shard".into()))?;
    let mut parts = SmallVec::with_capacity(by_box.len());
    for mut same in by_box.into_values() {
        if let Some(duplicates) = duplicates.as_mut().filter(|_| same.len() > 1) {
            duplicates.push(Duplicates { name: name.into(), shards: same.to_vec() });
        }
        let mut part = same.remove(0);
        for other in same {
            if other.size == part.size && part.replicas().count() < MAX_REPLICAS.into() {
                part.extents.extend(other.extents);
            }
        }
        parts.push(part);
    }
    let found = Found { version: id, parts };
    let boxes: Vec<_> = found.parts.iter().filter_map(|part| Some(&part.tensor.as_ref()?.region)).collect();
    check_tiling(&spec.shape, &boxes)?;
    Ok((spec, Some(found)))
}
