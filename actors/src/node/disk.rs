//! A node whose segment is on a disk. The catalog is its index, so it takes its old place there if it can.

use std::path::PathBuf;

use shardwell_store::{AllocationId, NodeId, catalog::Outcome, limits::MAX_REQUEST_KEYS};
use shardwell_transport::disk::Shelf;
use tokio::time::Instant;

use super::{Core, ERRAND_TIMEOUT};
use crate::{Result, masters::ask};

/// A directory for what a node's memory has no room for.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct DiskConfig {
    /// It is created if need be. One node at a time can use it.
    pub directory: PathBuf,
    /// In bytes. The default is the size that it had, and at first eight times the memory.
    pub size: Option<u64>,
}

impl DiskConfig {
    /// With the default size.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self { directory: directory.into(), size: None }
    }
}

impl Core {
    /// Becomes the node that the disk's label names, unless the cluster has forgotten that.
    pub(super) async fn resume(&self, shelf: &Shelf, deadline: Instant) -> Result<Option<NodeId>> {
        let Some(disk) = shelf.label().await? else { return Ok(None) };
        loop {
            let Some(floor) = ask!(self.masters, deadline, floor(disk))? else { return Ok(None) };
            if ask!(self.masters, deadline, resume(disk, floor, self.info.clone()))? == Outcome::Done {
                break;
            }
        }
        let Some(floor) = ask!(self.masters, deadline, floor(disk))? else { return Ok(None) };
        let (mut extents, mut next) = (Vec::new(), self.memory.is_blank().then_some(0));
        while let Some(from) = next {
            let (page, after) = ask!(self.masters, Instant::now() + ERRAND_TIMEOUT, extents(disk, from))?;
            extents.extend(page);
            next = after.filter(|after| *after > from);
        }
        self.memory.restore(floor, &extents);
        Ok(Some(disk))
    }

    /// Tells the leader of extents that cannot be read, so that their keys stop being found.
    pub(super) async fn report_damage(&self) -> Option<()> {
        let node = self.memory.incarnation()?;
        loop {
            let ids: Vec<AllocationId> =
                self.memory.damage.lock().iter().copied().take(MAX_REQUEST_KEYS).collect();
            ids.first()?;
            ask!(self.masters, Instant::now() + ERRAND_TIMEOUT, lose(node, ids.clone().into())).ok()?;
            let mut damage = self.memory.damage.lock();
            if let count @ 1.. = ids.iter().filter(|id| damage.remove(id)).count() {
                tracing::warn!("dropped {count} extents that could not be read back from the disk");
            }
        }
    }
}
