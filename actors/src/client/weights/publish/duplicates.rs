//! Checks that ranks which gave the same elements gave the same bytes. Readers take such shards for replicas of one.

use shardwell_store::{Found, Object};

use crate::{
    Get, Result,
    batch::cut,
    client::{call::ClientCore, read::read},
    error::invalid,
};

/// Bytes of one shard that are compared at a time, and of all that are read at once.
const PIECE_BYTES: u64 = 8 << 20;
const WAVE_BYTES: u64 = 64 << 20;
const WAVE_PIECES: usize = 4096;

/// Two or more shards that hold the same box of a tensor.
#[derive(Debug)]
pub(super) struct Duplicates {
    pub name: String,
    pub shards: Vec<Object>,
}

pub(super) async fn compare(client: &ClientCore, all: &[Duplicates]) -> Result<()> {
    // Each range is read of every shard in turn, and compared with the one before.
    let pieces = all.iter().flat_map(|same| {
        let len = same.shards[0].tensor.as_ref().map_or(0, |shard| shard.data_len());
        let ranges =
            (0..len).step_by(PIECE_BYTES as usize).map(move |start| (start, PIECE_BYTES.min(len - start)));
        ranges.flat_map(move |range| (0..same.shards.len()).map(move |position| (same, position, range)))
    });
    let mut previous = None;
    for wave in cut(pieces, WAVE_BYTES, WAVE_PIECES, |(.., (_, len))| *len) {
        let locate = |(same, position, _): &(&Duplicates, usize, _)| {
            [Some(Found { version: 1, parts: [same.shards[*position].clone()].into() })]
        };
        let places: Vec<_> = wave.iter().map(locate).collect();
        let gets = wave.iter().zip(&places).map(|((same, position, (start, len)), place)| {
            let start = start + same.shards[*position].tensor.as_ref().map_or(0, |shard| shard.data_offset);
            Get::range(format!("tensor {}", same.name), start..start + len).of_version(place).counted(false)
        });
        let gots = read(client.begin(0)?, &gets.collect::<Vec<_>>()).await;
        for ((same, position, _), got) in wave.iter().zip(gots) {
            let earlier = std::mem::replace(&mut previous, got?.buffer);
            if *position > 0 && earlier.as_deref() != previous.as_deref() {
                return Err(invalid!(
                    "tensor {:?}: ranks give the same elements with different values; give them on one rank only, \
                     as shards, or under different names",
                    same.name
                ));
            }
        }
    }
    Ok(())
}
