//! Writers that mapped a memory file while an earlier process had it. They may still be copying into it.

use std::{collections::BTreeSet, io, sync::Arc, time::Duration};

use shardwell_store::WriterId;
use shardwell_transport::shm::{Sharing, Visitors};

use super::storage::NodeStorage;

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// Less than this is as soon faulted in by its first readers.
const PREFAULT_ABOVE: u64 = 64 << 20;

/// Takes up the file's extents. The future ends when the last of those writers has let go of the memory.
pub(super) fn take_over(
    storage: Arc<NodeStorage>,
    sharing: Option<Arc<dyn Sharing>>,
) -> io::Result<impl Future<Output = ()>> {
    let segment = storage.segment.clone();
    let find = move || -> io::Result<BTreeSet<WriterId>> {
        sharing
            .as_ref()
            .map_or(Ok(BTreeSet::new()), |sharing| Ok(sharing.writers_of(&segment)?.into_iter().collect()))
    };
    let mut inherited = find()?;
    inherited.iter().for_each(|writer| storage.mapped(*writer));
    storage.recall_extents();
    if storage.ledger().used_bytes() > PREFAULT_ABOVE {
        storage.segment.prefault();
    }
    Ok(async move {
        while !inherited.is_empty() {
            tokio::time::sleep(CHECK_EVERY).await;
            let Ok(present) = find() else { continue };
            inherited
                .extract_if(.., |writer| !present.contains(writer))
                .for_each(|gone| storage.unmapped(gone, false));
        }
    })
}
