//! A reader's hold on one version, and its reads.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use shardwell_store::models::Which;
use shardwell_tensor::{Converter, Layout, Region, Selection, ViewOp, Window, converter};
use shardwell_transport::{Alias, Plan, Target};

use super::{
    TensorSpec, VersionInfo, WAVE_BYTES, follow,
    manifest::Manifest,
    overlap::{self, Footprint},
    versions, waves,
};
use crate::{
    Error, Get, Got, Result, Tensor, TensorTarget,
    client::{call::ClientCore, read::read, targets::TargetClaim},
    cluster::OpenTicket,
    error::invalid,
};

/// Elements that change type pass through a buffer, this many bytes at a time.
const CONVERSION_BYTES: u64 = 32 << 20;

/// One version of a model. It stays in the cluster until this is released or dropped, and everything that is
/// read through it comes from that one step.
pub struct Version {
    info: VersionInfo,
    id: u64,
    manifest: Manifest,
    ticket: Arc<OpenTicket>,
    released: AtomicBool,
}

/// One item of [`Client::pull`](crate::Client::pull): a part of a named tensor, and where it goes.
#[derive(Debug)]
pub struct Pull<'a> {
    name: String,
    selection: Selection,
    view: &'a [ViewOp],
    target: TensorTarget<'a>,
}

impl<'a> Pull<'a> {
    /// A whole tensor. Between float32, bfloat16 and float16 it is converted to the target's type.
    pub fn new(name: impl Into<String>, target: TensorTarget<'a>) -> Self {
        Self { name: name.into(), selection: Selection::default(), view: &[], target }
    }

    /// Takes only a rank's shard, or slices.
    pub fn select(self, selection: Selection) -> Self {
        Self { selection, ..self }
    }

    /// Takes only what a chain of view operations shows of the selection. That must be a box of the tensor.
    pub fn view(self, view: &'a [ViewOp]) -> Self {
        Self { view, ..self }
    }
}

/// A box of a tensor, and memory that is arranged like it.
struct Piece<'p> {
    name: &'p str,
    region: Region,
    memory: &'p Target<'p>,
    first: u64,
    layout: Layout,
    stored_bytes: u64,
    converter: Option<Converter>,
}

impl Version {
    /// Its model, step and size.
    pub fn info(&self) -> &VersionInfo {
        &self.info
    }

    /// Tells it from an earlier version of the same step.
    #[doc(hidden)]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its tensors, by name.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &TensorSpec)> {
        self.manifest.tensors.iter().map(|(name, (spec, _))| (name.as_str(), spec))
    }

    fn spec(&self, name: &str) -> Result<&TensorSpec> {
        if self.released.load(Relaxed) {
            return Err(invalid!("{self:?} has been released"));
        }
        let known = self.manifest.tensors.get(name).map(|(spec, _)| spec);
        known.ok_or_else(|| Error::NoVersion(format!("{self:?} has no tensor {name:?}")))
    }

    fn resolve<'p>(&self, pull: &'p Pull<'_>) -> Result<Piece<'p>> {
        let (spec, Pull { name, target, .. }) = (self.spec(&pull.name)?, pull);
        let place = || {
            let selected = pull.selection.region(&spec.shape)?;
            let mut window = Window::of(&selected.shape, pull.view)?;
            window.region.offset.iter_mut().zip(selected.offset).for_each(|(start, base)| *start += base);
            window.arrange(&target.layout).map(|layout| (window.region, layout))
        };
        let (region, layout) = place().map_err(|cause| invalid!("tensor {name:?}: {cause}"))?;
        let (from, to) = (spec.dtype, layout.dtype());
        if from != to && converter(from, to).is_none() {
            return Err(invalid!("tensor {name:?} is {from}, which cannot be converted to {to}"));
        }
        if layout.may_overlap() {
            return Err(invalid!(
                "tensor {name:?}: the target's elements share memory, as in a broadcast view"
            ));
        }
        let (memory, stored_bytes) = (&target.memory, region.volume() * from.size());
        Ok(Piece {
            name,
            region,
            memory,
            first: target.first,
            layout,
            stored_bytes,
            converter: converter(from, to),
        })
    }

    async fn manifest(client: &ClientCore, id: u64, info: &VersionInfo) -> Result<Manifest> {
        let cause = match Manifest::fetch(client, id, None).await {
            Ok(manifest) if manifest.tensors.len() as u64 == info.tensors => return Ok(manifest),
            Ok(manifest) => format!("{} of its {} tensors are left", manifest.tensors.len(), info.tensors),
            Err(Error::Incomplete(cause)) => cause,
            Err(error) => return Err(error),
        };
        let call = client.begin(0)?;
        let fate = match call.refresh_map(call.deadline).await.is_ok_and(|map| !map.away.is_empty()) {
            true => "has lost shards, or has them on the disk of a node that is down",
            false => "has lost shards",
        };
        Err(Error::Incomplete(format!("step {} of model {:?} {fate}: {cause}", info.step, info.model)))
    }
}

impl fmt::Debug for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {} of model {:?}", self.info.step, self.info.model)
    }
}

impl<'p> Piece<'p> {
    /// Halves it along its outer dimensions until each part is small enough to convert at once.
    fn cut(self, parts: &mut Vec<Self>) -> Result<()> {
        let dim = self.region.shape.iter().position(|extent| *extent > 1);
        let Some(dim) = dim.filter(|_| self.stored_bytes > CONVERSION_BYTES) else {
            parts.push(self);
            return Ok(());
        };
        let extent = self.region.shape[dim];
        [(0, extent / 2), (extent / 2, extent - extent / 2)].into_iter().try_for_each(|(start, length)| {
            let (mut region, strides) = (self.region.clone(), self.layout.strides());
            (region.offset[dim], region.shape[dim]) = (region.offset[dim] + start, length);
            let layout = Layout::strided(self.layout.dtype(), &region.shape, strides)?;
            let first = self.first.wrapping_add_signed(start as i64 * strides[dim]);
            Self { region, first, layout, stored_bytes: self.stored_bytes / extent * length, ..self }
                .cut(parts)
        })
    }

    fn get(&self) -> Get<'p> {
        let get = Get::tensor(self.name, Selection::of(&self.region));
        match self.converter {
            Some(_) => get,
            None => get.into_tensor(TensorTarget {
                memory: self.memory.reborrow(),
                first: self.first,
                layout: self.layout.clone(),
            }),
        }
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
    let manifest = Version::manifest(client, summary.id, &info).await?;
    Ok(Version { info, id: summary.id, manifest, ticket, released: AtomicBool::new(false) })
}

pub(in crate::client) async fn pull(
    client: &ClientCore,
    version: &Version,
    pulls: &[Pull<'_>],
) -> Result<()> {
    let mut pieces = pulls.iter().map(|pull| version.resolve(pull)).collect::<Result<Vec<_>>>()?;
    pieces.retain(|piece| piece.stored_bytes > 0);
    let footprints: Vec<_> = pieces
        .iter()
        .map(|piece| Footprint::of(piece.memory.address() + piece.first, &piece.layout))
        .collect();
    let _claim =
        TargetClaim::on(pulls.iter().map(|pull| &pull.target)).wait(client.begin(0)?.deadline).await?;
    let (mut by_round, mut newer) = (BTreeMap::<usize, Vec<_>>::new(), None);
    for (piece, round) in pieces.into_iter().zip(overlap::rounds(&footprints)) {
        if let Some(round) = round {
            by_round.entry(round).or_default().push(piece);
        }
    }
    for pieces in by_round.into_values() {
        fill(client, version, &mut newer, pieces).await?;
    }
    Ok(())
}

/// The pieces share no memory.
async fn fill(
    client: &ClientCore,
    version: &Version,
    newer: &mut Option<Manifest>,
    pieces: Vec<Piece<'_>>,
) -> Result<()> {
    let (mut direct, mut converted) = (Vec::with_capacity(pieces.len()), Vec::new());
    for piece in pieces {
        match piece.converter {
            Some(_) => piece.cut(&mut converted)?,
            None => direct.push(piece),
        }
    }
    // Readers of one version begin at different tensors, and so on different nodes.
    let turn = client.connection.env.random() as usize % direct.len().max(1);
    direct.rotate_left(turn);

    let size = |piece: &Piece<'_>| piece.stored_bytes;
    for wave in [waves(&direct, WAVE_BYTES, size), waves(&converted, CONVERSION_BYTES, size)].concat() {
        let gots =
            read_shards(client, version, newer, || wave.iter().map(|piece| piece.get()).collect()).await?;
        for (piece, got) in wave.iter().zip(gots) {
            if let (Some(converter), Some(buffer)) = (piece.converter, got.buffer) {
                let mut plan = Plan::default();
                plan.push(piece.memory, piece.layout.plan_whole(0, piece.first))?;
                let call = client.begin(0)?;
                call.mover.engine().convert(&buffer, converter, &plan, call.deadline)?;
            }
        }
    }
    Ok(())
}

pub(in crate::client) async fn pull_tensor(
    client: &ClientCore,
    version: &Version,
    name: &str,
    selection: Selection,
) -> Result<Tensor> {
    version.spec(name)?;
    let mut gots =
        read_shards(client, version, &mut None, || vec![Get::tensor(name, selection.clone())]).await?;
    gots.pop().and_then(Got::into_tensor).ok_or_else(Error::mismatched_answer)
}

pub(in crate::client) async fn release_version(client: &ClientCore, version: &Version) {
    if !version.released.swap(true, Relaxed) {
        versions::release_ticket(client, &version.ticket).await;
    }
}

/// Reads by the version's manifest. If shards have moved since, it goes on with a `newer` one.
async fn read_shards<'g>(
    client: &ClientCore,
    version: &Version,
    newer: &mut Option<Manifest>,
    gets: impl Fn() -> Vec<Get<'g>>,
) -> Result<Vec<Got>> {
    let mut retries = 0..1;
    loop {
        let tensors = &newer.as_ref().unwrap_or(&version.manifest).tensors;
        let shards = |name: &[u8]| {
            tensors.get(str::from_utf8(name).ok()?).map(|(_, found)| std::slice::from_ref(found))
        };
        let locate = |get: Get<'g>| {
            let found = shards(get.keys[0].as_bytes()).unwrap_or_default();
            get.of_version(found)
        };
        let gets: Vec<_> = gets().into_iter().map(locate).collect();
        let gots = read(client.begin(gets.len())?, &gets).await.into_iter().collect();
        drop(gets);
        match gots {
            Err(Error::Unavailable(_)) if retries.next().is_some() => {
                *newer = Some(Version::manifest(client, version.id, &version.info).await?);
            }
            gots => return gots,
        }
    }
}
