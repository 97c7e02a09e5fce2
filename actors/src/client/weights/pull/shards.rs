//! Finds the shards of an open version and of its bases, and reads them from their nodes.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
};

use parking_lot::Mutex;
use shardwell_tensor::StridedCopy;
use shardwell_transport::{Alias, Target};

use crate::{
    Error, Get, Result,
    client::{
        lifetime::ClientCore,
        read::read,
        weights::{
            VersionInfo, WAVE_BYTES,
            manifest::{Listing, Manifest, Shard},
            waves,
        },
    },
};

/// Some of a shard's bytes, and where they go.
#[derive(Debug, Clone)]
pub(super) struct Read<'r> {
    pub shard: Arc<Shard>,
    pub copy: StridedCopy,
    pub memory: &'r Target<'r>,
}

/// What is known of the shards of an open version, and of its bases.
pub(super) struct Listings {
    pub id: u64,
    pub info: VersionInfo,
    /// It ends when the masters cannot arrange copies, so that only one read waits for them.
    pub may_relay: AtomicBool,
    known: Mutex<BTreeMap<u64, Arc<Listing>>>,
}

impl Read<'_> {
    pub fn get<'g>(&'g self, found: &'g [Option<shardwell_store::Found>]) -> Get<'g> {
        Get::strided(&*self.shard.name, self.memory.reborrow(), self.copy.clone()).of_version(found)
    }
}

impl Listings {
    pub fn new(id: u64, info: VersionInfo) -> Self {
        Self { id, info, may_relay: true.into(), known: Mutex::default() }
    }

    /// Asks the master, and checks that no shard is missing.
    pub async fn manifest(&self, client: &ClientCore) -> Result<Manifest> {
        match self.refresh(client, self.id).await?.manifest() {
            Ok(manifest) if manifest.len() as u64 == self.info.tensors => Ok(manifest),
            Ok(left) => Err(self
                .loss(client, format!("{} of its {} tensors are left", left.len(), self.info.tensors))
                .await),
            Err(Error::Incomplete(cause)) => Err(self.loss(client, cause).await),
            Err(error) => Err(error),
        }
    }

    /// What a version has in the place of a shard.
    pub async fn counterpart(&self, client: &ClientCore, version: u64, shard: &Shard) -> Result<Arc<Shard>> {
        let known = self.known.lock().get(&version).and_then(|listing| listing.counterpart(shard));
        if let Some(found) = known {
            return Ok(found);
        }
        match self.refresh(client, version).await?.counterpart(shard) {
            Some(found) => Ok(found),
            None => Err(self
                .loss(client, format!("tensor {:?} lacks the part {}", shard.name, shard.meta.region))
                .await),
        }
    }

    /// Reads objects from their nodes. If they have moved since they were listed, it lists them again.
    pub async fn read_stored(&self, client: &ClientCore, reads: &[Read<'_>]) -> Result<()> {
        for wave in waves(reads, WAVE_BYTES, |read| read.copy.len()) {
            let mut retries = 0..1;
            loop {
                let mut shards = Vec::with_capacity(wave.len());
                for Read { shard, .. } in wave {
                    shards.push(self.counterpart(client, shard.version, shard).await?);
                }
                let gets =
                    Vec::from_iter(wave.iter().zip(&shards).map(|(read, shard)| read.get(&shard.found)));
                let gots = read(client.begin(gets.len())?, &gets).await;
                match gots.into_iter().try_for_each(|got| got.map(drop)) {
                    Err(Error::Unavailable(_)) if retries.next().is_some() => self.known.lock().clear(),
                    result => break result?,
                }
            }
        }
        Ok(())
    }

    async fn refresh(&self, client: &ClientCore, version: u64) -> Result<Arc<Listing>> {
        let listing = Arc::new(Listing::fetch(client, version).await?);
        self.known.lock().insert(version, listing.clone());
        Ok(listing)
    }

    async fn loss(&self, client: &ClientCore, cause: String) -> Error {
        let Ok(call) = client.begin(0) else { return Error::Closed };
        let fate = match call.refresh_map(call.deadline).await.is_ok_and(|map| !map.away.is_empty()) {
            true => "has lost shards, or has them on the disk of a node that is down",
            false => "has lost shards",
        };
        Error::Incomplete(format!("step {} of model {:?} {fate}: {cause}", self.info.step, self.info.model))
    }
}
