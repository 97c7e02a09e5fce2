//! Copies a rank's tensors aside, so that its trainer may go on while they are published.

use std::collections::BTreeMap;

use shardwell_transport::{Alias, Engine, Scratch, Source, Target};

use super::items::{Item, Packed, pack, unpack};
use crate::{
    Result,
    client::{lifetime::ClientCore, weights::waves},
};

/// Host memory is taken in pieces of about this size.
const HOST_WAVE_BYTES: u64 = 256 << 20;

enum Room<'r> {
    Own(Scratch),
    Given(Target<'r>),
}

/// Each room, with what it holds.
pub(super) struct Snapshot<'r>(Vec<(Room<'r>, Vec<Packed>)>);

impl<'r> Snapshot<'r> {
    /// Items go to the given room on their own device. Those on the host may instead take `host_bytes` of new memory. The
    /// items that find no room are returned.
    pub fn take<'a>(
        client: &ClientCore,
        mut items: Vec<Item<'a>>,
        given: Vec<Target<'r>>,
        host_bytes: u64,
    ) -> Result<(Self, Vec<Item<'a>>)> {
        let mut fitting = |gpu, mut free: u64| {
            let fits = |item: &mut Item<'_>| {
                let left = free.checked_sub(item.packed_len()).filter(|_| item.gpu() == gpu);
                left.inspect(|left| free = *left).is_some()
            };
            Vec::from_iter(items.extract_if(.., fits))
        };
        let mut rooms = Vec::new();
        for room in given {
            let call = client.begin(0)?;
            let room = Engine::settle(room, call.deadline)?;
            let packed = pack(call, &fitting(room.gpu(), room.len()), &room)?;
            rooms.push((Room::Given(room), packed));
        }
        for wave in waves(&fitting(None, host_bytes), HOST_WAVE_BYTES, Item::packed_len) {
            let call = client.begin(0)?;
            let mut scratch = call.mover.engine().scratch(None, wave.iter().map(Item::packed_len).sum())?;
            let packed = pack(call, wave, &scratch.target())?;
            rooms.push((Room::Own(scratch), packed));
        }
        Ok((Self(rooms), items))
    }

    /// The bytes that items need on each GPU.
    pub fn needs(items: &[Item<'_>]) -> BTreeMap<u32, u64> {
        let mut needs = BTreeMap::new();
        for (gpu, len) in items.iter().filter_map(|item| Some((item.gpu()?, item.packed_len()))) {
            *needs.entry(gpu).or_default() += len;
        }
        needs
    }

    pub fn memories(&self) -> Vec<Source<'_>> {
        let memories = self.0.iter().map(|(room, _)| match room {
            Room::Own(scratch) => scratch.source(),
            Room::Given(target) => target.as_source(),
        });
        memories.collect()
    }

    /// `memories` are its own.
    pub fn items<'a>(&self, memories: &'a [Source<'a>]) -> Result<Vec<Item<'a>>> {
        let items = self.0.iter().zip(memories).map(|((_, packed), memory)| unpack(packed, memory));
        Ok(items.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }
}
