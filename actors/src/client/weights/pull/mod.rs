//! A reader's hold on one version, and its pulls.
//!
//! A pull becomes [`pieces`], each a box of a tensor. Those become reads of [`shards`]' bytes, which may go through a [`relay`].

mod deltas;
mod follow;
mod in_place;
mod overlap;
mod pieces;
mod reader;
mod refresh;
mod relay;
mod request;
mod shards;

use std::{
    collections::BTreeMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

pub use request::Pull;
use shardwell_store::models::Which;
use shardwell_tensor::Selection;
use shardwell_transport::Alias;

use self::{
    overlap::Footprint,
    pieces::{Piece, Scales, Stored},
    reader::Reader,
    shards::Listings,
};
use super::{TensorSpec, VersionInfo, manifest::Manifest, versions, view::View};
use crate::{
    Error, Result, Tensor, TensorInfo,
    client::{lifetime::ClientCore, targets::TargetClaim},
    cluster::OpenTicket,
    error::invalid,
};

/// One version of a model. It stays in the cluster until this is released or dropped, and everything that is
/// read through it comes from that one step.
pub struct Version {
    listings: Listings,
    manifest: Manifest,
    ticket: Arc<OpenTicket>,
    released: AtomicBool,
}

impl Version {
    /// Its model, step and size.
    pub fn info(&self) -> &VersionInfo {
        &self.listings.info
    }

    /// Tells it from an earlier version of the same step.
    #[doc(hidden)]
    pub fn id(&self) -> u64 {
        self.listings.id
    }

    /// Its tensors, by name.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &TensorSpec)> {
        self.manifest.iter().map(|(name, (spec, _))| (name.as_str(), spec))
    }

    /// Makes pulls go straight to the shards. By default, on a host that has a node, they share what they fetch from other
    /// hosts with other readers.
    #[must_use]
    pub fn without_relays(self) -> Self {
        self.listings.may_relay.store(false, Relaxed);
        self
    }

    fn check(&self, name: &str) -> Result<()> {
        if self.released.load(Relaxed) {
            return Err(invalid!("{self:?} has been released"));
        }
        self.manifest
            .get(name)
            .map(drop)
            .ok_or_else(|| Error::NoVersion(format!("{self:?} has no tensor {name:?}")))
    }

    fn reader<'a>(&'a self, client: &'a ClientCore) -> Reader<'a> {
        Reader { client, listings: &self.listings }
    }
}

impl fmt::Debug for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {} of model {:?}", self.info().step, self.info().model)
    }
}

pub(in crate::client) async fn open_version(
    client: &ClientCore,
    model: &str,
    which: Which,
    wait: Duration,
) -> Result<Version> {
    let ticket = client.connection.catalog.tickets().open();
    let summary = follow::open(client, model, which, wait, ticket.ticket).await?;
    let (_, info) = VersionInfo::of(&summary).ok_or_else(Error::mismatched_answer)?;
    let listings = Listings::new(summary.id, info);
    let manifest = listings.manifest(client).await?;
    Ok(Version { listings, manifest, ticket, released: AtomicBool::new(false) })
}

pub(in crate::client) async fn pull(
    client: &ClientCore,
    version: &Version,
    pulls: &[Pull<'_>],
) -> Result<()> {
    let mut pieces = Vec::with_capacity(pulls.len());
    for pull in pulls {
        version.check(&pull.name)?;
        pull.resolve(&version.manifest, &mut pieces)?;
    }
    pieces.retain(|piece| piece.view.bytes() > 0);
    let footprint = |view: &View<'_, _>| Footprint::of(view.memory.address() + view.first, &view.layout);
    let mut footprints = Vec::from_iter(pieces.iter().map(|piece| footprint(&piece.view)));
    let rounds = overlap::rounds(&footprints);
    // Scales are written with their values, so they cannot take a round of their own.
    footprints.extend(pieces.iter().zip(&rounds).filter_map(|(piece, round)| match &piece.scales {
        Scales::To(scales) if round.is_some() => Some(footprint(scales)),
        _ => None,
    }));
    if footprints.len() > rounds.len()
        && overlap::rounds(&footprints)
            != [&rounds[..], &vec![Some(0); footprints.len() - rounds.len()]].concat()
    {
        return Err(invalid!("the scales of blocks of FP8 share memory with another target"));
    }
    let _claim =
        TargetClaim::on(pulls.iter().flat_map(Pull::targets)).wait(client.begin(0)?.deadline).await?;
    let mut by_round = BTreeMap::<usize, Vec<_>>::new();
    for (piece, round) in pieces.into_iter().zip(rounds) {
        if let Some(round) = round {
            by_round.entry(round).or_default().push(piece);
        }
    }
    for pieces in by_round.into_values() {
        Box::pin(refresh::refresh(version.reader(client), pieces)).await?;
    }
    Ok(())
}

pub(in crate::client) async fn pull_tensor(
    client: &ClientCore,
    version: &Version,
    name: &str,
    selection: Selection,
) -> Result<Tensor> {
    version.check(name)?;
    let (TensorSpec { dtype, shape, origin }, shards) = &version.manifest[name];
    let region = selection.region(shape).map_err(|cause| invalid!("tensor {name:?}: {cause}"))?;
    let mut data = client.connection.mover.engine().buffer(region.volume() * dtype.size())?;
    let memory = (&mut *data).into();
    let piece =
        Piece::plain(Stored { dtype: *dtype, shards }, View::packed(&memory, &mut 0, *dtype, &region)?);
    Box::pin(pieces::fill(version.reader(client), vec![piece])).await?;
    Ok(Tensor {
        info: TensorInfo { dtype: *dtype, full_shape: shape.clone(), region, origin: *origin },
        data,
    })
}

pub(in crate::client) async fn release_version(client: &ClientCore, version: &Version) {
    if !version.released.swap(true, Relaxed) {
        versions::release_ticket(client, &version.ticket).await;
    }
}
