//! Checks that ranks which gave the same elements gave the same bytes. Readers take such shards for replicas of one.

use std::{mem::discriminant, sync::Arc};

use crate::{
    Error, Get, Result,
    batch::cut,
    client::{
        lifetime::ClientCore,
        read::read,
        weights::{
            encoding::Encoding,
            manifest::{Listing, Shard},
        },
    },
    error::invalid,
};

/// Bytes of one shard that are compared at a time, and of all that are read at once.
const PIECE_BYTES: u64 = 8 << 20;
const WAVE_BYTES: u64 = 64 << 20;
const WAVE_PIECES: usize = 4096;

pub(super) async fn compare(client: &ClientCore, listing: &Listing) -> Result<()> {
    for (one, other) in listing.duplicates().flat_map(|same| same.iter().zip(&same[1..])) {
        if one.encoding().map(discriminant) != other.encoding().map(discriminant) {
            let name = &one.name;
            return Err(invalid!(
                "tensor {name:?}: ranks give the same elements, but not all as deltas or in place"
            ));
        }
        if one.encoding().map(Encoding::digests) != other.encoding().map(Encoding::digests) {
            return Err(differs(one));
        }
    }
    // Each range is read of every shard in turn, and compared with the one before.
    let pieces = listing.duplicates().filter(|same| same[0].encoding.is_none()).flat_map(|same| {
        let len = same[0].meta.data_len();
        let ranges =
            (0..len).step_by(PIECE_BYTES as usize).map(move |start| (start, PIECE_BYTES.min(len - start)));
        ranges.flat_map(move |range| {
            same.iter().enumerate().map(move |(position, shard)| (shard, position, range))
        })
    });
    let mut previous = None;
    for wave in cut(pieces, WAVE_BYTES, WAVE_PIECES, |(.., (_, len)): &(&Arc<Shard>, usize, (u64, u64))| *len)
    {
        let gets = wave.iter().map(|(shard, _, (start, len))| {
            let start = start + shard.meta.data_offset;
            Get::range(format!("tensor {}", shard.name), start..start + len)
                .of_version(&shard.found)
                .counted(false)
        });
        let gots = read(client.begin(0)?, &gets.collect::<Vec<_>>()).await;
        for ((shard, position, _), got) in wave.iter().zip(gots) {
            let earlier = std::mem::replace(&mut previous, got?.buffer);
            if *position > 0 && earlier.as_deref() != previous.as_deref() {
                return Err(differs(shard));
            }
        }
    }
    Ok(())
}

fn differs(shard: &Shard) -> Error {
    invalid!(
        "tensor {:?}: ranks give the same elements with different values; give them on one rank only, as shards, or \
         under different names",
        shard.name
    )
}
