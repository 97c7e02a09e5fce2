//! Publishing: at once, bit by bit, from a snapshot, or in place. All of them write [`items`] to a [`draft`].

mod delta;
mod draft;
mod duplicates;
mod entry;
mod in_place;
mod items;
mod options;
mod shards;
mod snapshot;

use std::{any::Any, collections::BTreeMap, sync::Arc};

pub use draft::Draft;
pub(in crate::client) use entry::decline;
pub use options::PublishOptions;
use shardwell_store::models::State;

use self::{
    entry::Entry,
    items::{Item, items},
    snapshot::Snapshot,
};
use crate::{Error, Put, Result, Target, client::lifetime::ClientCore, direct::Region, error::invalid};

/// A step whose tensors have been copied aside, from [`Client::start_publish`](crate::Client::start_publish). Nothing more
/// happens until it is given to [`Client::finish_publish`](crate::Client::finish_publish).
#[must_use]
pub struct Publication<'r> {
    model: String,
    step: u64,
    options: PublishOptions,
    snapshot: Snapshot<'r>,
    /// Present if some tensors had no room, and were written already.
    draft: Option<Draft>,
}

impl Publication<'_> {
    pub(in crate::client) async fn finish(self, client: &ClientCore) -> Result<()> {
        let memories = self.snapshot.memories();
        let items = self.snapshot.items(&memories)?;
        let Some(mut draft) = self.draft else {
            return write(client, &self.model, self.step, Ok(&items), &self.options, Vec::new()).await;
        };
        draft.move_to(client);
        draft.add_items(Ok(&items)).await?;
        draft.publish().await
    }
}

pub(in crate::client) async fn publish(
    client: &ClientCore,
    model: &str,
    step: u64,
    tensors: &[Put<'_>],
    options: &PublishOptions,
) -> Result<()> {
    let items = items(tensors, options.delta);
    write(client, model, step, items.as_deref().map_err(Error::clone), options, Vec::new()).await
}

pub(in crate::client) async fn publish_in_place(
    client: &ClientCore,
    model: &str,
    step: u64,
    mut tensors: Vec<Put<'static>>,
    owner: Arc<dyn Any + Send + Sync>,
    options: &PublishOptions,
) -> Result<()> {
    if options.delta {
        return Err(invalid!("a version is published in place or as a delta, but not both"));
    }
    let exposed = in_place::expose(client, &mut tensors, owner.clone()).await;
    match exposed.and_then(|(exposed, regions)| Ok(([exposed, items(&tensors, false)?].concat(), regions))) {
        Ok((items, regions)) => write(client, model, step, Ok(&items), options, regions).await,
        Err(error) => write(client, model, step, Err(error), options, Vec::new()).await,
    }
}

/// The bytes that a snapshot of the tensors takes on each GPU.
pub(in crate::client) fn snapshot_sizes(tensors: &[Put<'_>]) -> Result<BTreeMap<u32, u64>> {
    Ok(Snapshot::needs(&items(tensors, true)?))
}

pub(in crate::client) async fn start<'r>(
    client: &ClientCore,
    (model, step): (&str, u64),
    tensors: &[Put<'_>],
    options: &PublishOptions,
    (rooms, host_bytes): (Vec<Target<'r>>, u64),
) -> Result<Publication<'r>> {
    Entry::new(client, model, step, options)?;
    let taken =
        items(tensors, options.delta).and_then(|items| Snapshot::take(client, items, rooms, host_bytes));
    let (snapshot, left) = match taken {
        Ok(taken) => taken,
        Err(error) => {
            decline(client, model, step, options, error.to_string()).await.ok();
            return Err(error);
        }
    };
    let mut draft = None;
    if !left.is_empty() {
        draft.insert(self::draft(client, model, step, options).await?).add_items(Ok(&left)).await?;
    }
    Ok(Publication { model: model.into(), step, options: options.clone(), snapshot, draft })
}

pub(in crate::client) async fn draft(
    client: &ClientCore,
    model: &str,
    step: u64,
    options: &PublishOptions,
) -> Result<Draft> {
    let mut draft = Entry::new(client, model, step, options)?.gather().await?;
    draft.prepare(false).await.map(|()| draft)
}

/// A rank whose `items` are wrong still joins the others, to tell them.
async fn write(
    client: &ClientCore,
    model: &str,
    step: u64,
    items: Result<&[Item<'_>]>,
    options: &PublishOptions,
    mut regions: Vec<Region>,
) -> Result<()> {
    let mut entry = Entry::new(client, model, step, options)?;
    loop {
        let mut draft = entry.gather().await?;
        let published = async {
            draft.prepare(!regions.is_empty()).await?;
            draft.add_items(items.clone()).await?;
            draft.conclude(&mut regions).await
        };
        let result = published.await;
        if draft.last_state != State::Superseded || !entry.restart() {
            return result;
        }
    }
}
