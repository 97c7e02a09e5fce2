//! The catalog as openraft's state machine.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use futures::{Stream, TryStreamExt};
use openraft::{
    EntryPayload, OptionalSend, RaftSnapshotBuilder,
    storage::{EntryResponder, RaftStateMachine},
    type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf},
};
use parking_lot::{Mutex, RwLock};
use shardwell_store::catalog::{Catalog, Command, Freed, Image, Reply, check_version};
use shardwell_transport::codec;

use crate::{
    Types,
    disk::{Blob, Disk},
    snapshot,
    stored::Payload,
};

/// A command of this size takes about a millisecond to apply.
const HEAVY_BYTES: usize = 32 << 10;

pub(crate) type Raft = openraft::Raft<Types, Machine>;
pub(crate) type SnapshotData = Box<dyn Blob>;

/// What the state machine shares with readers and snapshot builders.
pub(crate) struct Shared {
    pub catalog: RwLock<Catalog>,
    pub disk: Arc<dyn Disk>,
    /// The weight of the entries applied since the last snapshot was begun.
    pub log_weight: AtomicU64,
    pub snapshot_size: AtomicU64,
    /// The last index in the disk's snapshot. It keeps a slow build from replacing a newer one.
    published: Mutex<Option<u64>>,
    seed: u64,
}

impl Shared {
    /// Runs disk-bound work where it cannot hold up other tasks.
    pub async fn offload<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        if self.disk.blocks() { tokio::task::spawn_blocking(work).await? } else { work() }
    }

    fn publish(&self, blob: &mut dyn Blob, meta: &SnapshotMetaOf<Types>) -> io::Result<()> {
        let (mut published, index) = (self.published.lock(), meta.last_log_id.map(|id| id.index));
        if index >= *published {
            blob.publish()?;
            *published = index;
            self.snapshot_size.store(blob.size(), Relaxed);
        }
        Ok(())
    }
}

pub(crate) struct Machine {
    pub shared: Arc<Shared>,
    applied: SnapshotMetaOf<Types>,
    on_freed: Box<dyn Fn(Freed) + Send + Sync>,
}

impl Machine {
    /// Loads the disk's snapshot. `on_freed` hears of orphaned extents before their command is answered.
    pub async fn open(
        disk: Arc<dyn Disk>,
        seed: u64,
        on_freed: Box<dyn Fn(Freed) + Send + Sync>,
    ) -> io::Result<Self> {
        let (log_weight, snapshot_size, published) = Default::default();
        let catalog = RwLock::new(Catalog::new(seed));
        let shared =
            Arc::new(Shared { catalog, disk: disk.clone(), log_weight, snapshot_size, published, seed });
        let mut machine = Self { shared, applied: Default::default(), on_freed };
        if let Some(blob) = disk.snapshot()? {
            machine.load(blob).await?;
        }
        Ok(machine)
    }

    async fn load(&mut self, mut blob: SnapshotData) -> io::Result<()> {
        let shared = self.shared.clone();
        let load = move || {
            let (meta, catalog) = snapshot::read(&*blob, shared.seed)?;
            shared.publish(&mut *blob, &meta)?;
            let replaced = std::mem::replace(&mut *shared.catalog.write(), catalog);
            // Freeing millions of entries takes a while, so it happens outside the lock.
            drop(replaced);
            shared.log_weight.store(0, Relaxed);
            Ok(meta)
        };
        self.applied = self.shared.offload(load).await?;
        Ok(())
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = Builder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        Ok((self.applied.last_log_id, self.applied.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + OptionalSend,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            self.applied.last_log_id = Some(entry.log_id);
            let (mut reply, mut freed) = (Reply::Done, Freed::new());
            let is_heavy =
                matches!(&entry.payload, EntryPayload::Normal(proposal) if proposal.0.len() > HEAVY_BYTES);
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Membership(members) => {
                    self.applied.last_membership =
                        StoredMembershipOf::<Types>::new(Some(entry.log_id), members);
                }
                EntryPayload::Normal(proposal) => {
                    let command: Command = codec::decode(&proposal.0)?;
                    check_version(command.first_version()).map_err(codec::malformed)?;
                    self.shared.log_weight.fetch_add(Payload::Proposal(proposal).weight(), Relaxed);
                    reply = self.shared.catalog.write().apply(command, &mut freed);
                }
            }
            if !freed.is_empty() {
                (self.on_freed)(freed);
            }
            if let Some(responder) = responder {
                responder.send(reply);
            }
            // A long replay must not starve the heartbeats.
            if is_heavy { tokio::task::yield_now().await } else { tokio::task::consume_budget().await }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        self.shared.log_weight.store(0, Relaxed);
        Builder {
            shared: self.shared.clone(),
            meta: self.applied.clone(),
            image: Some(self.shared.catalog.read().image()),
        }
    }

    async fn install_snapshot(&mut self, _: &SnapshotMetaOf<Types>, blob: SnapshotData) -> io::Result<()> {
        if blob.is_draft() {
            return self.load(blob).await;
        }
        // openraft may also hand over a snapshot that belongs to another disk.
        let mut draft = self.shared.disk.new_snapshot()?;
        snapshot::chunks(&*blob).try_for_each(|chunk| draft.append(&chunk?.1))?;
        self.load(draft).await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, SnapshotData>>> {
        let Some(blob) = self.shared.disk.snapshot()? else { return Ok(None) };
        Ok(Some(openraft::Snapshot { meta: snapshot::read_meta(&*blob)?, snapshot: blob }))
    }
}

pub(crate) struct Builder {
    shared: Arc<Shared>,
    meta: SnapshotMetaOf<Types>,
    image: Option<Image>,
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, SnapshotData>> {
        let image = self.image.take().ok_or_else(|| io::Error::other("a snapshot was built twice"))?;
        let (shared, meta) = (self.shared.clone(), self.meta.clone());
        let build = move || {
            let mut blob = shared.disk.new_snapshot()?;
            snapshot::write(&mut *blob, &meta, &image)?;
            shared.publish(&mut *blob, &meta)?;
            Ok(openraft::Snapshot { meta, snapshot: blob })
        };
        self.shared.offload(build).await
    }
}
