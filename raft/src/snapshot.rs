//! The snapshot format: a magic word and version, then frames. A frame is a checksum of the rest of it, a
//! length, a count and that many encoded values, the numbers being four bytes, little-endian. The first
//! frame holds the head, later ones hold catalog records, and an empty one marks the end.

use std::io;

use openraft::type_config::alias::SnapshotMetaOf;
use serde::Serialize;
use shardwell_store::{
    catalog::{Catalog, Image, Record, Restorer},
    limits::MAX_FRAME_BYTES,
};
use shardwell_transport::codec::{self, malformed};

use crate::{Types, disk::Blob, stored::SnapshotHead};

const MAGIC: &[u8; 8] = b"SHWLSNAP";
const VERSION: u32 = 1;
const FRAME_HEAD: usize = 12;
const FRAME_TARGET: usize = 1 << 20;

pub(crate) fn write(blob: &mut dyn Blob, meta: &SnapshotMetaOf<Types>, image: &Image) -> io::Result<()> {
    blob.append(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
    let mut frame = FrameWriter { blob, bytes: vec![0; FRAME_HEAD], count: 0 };
    frame.push(&SnapshotHead::of(meta))?;
    frame.finish()?;
    for record in image.records() {
        if frame.bytes.len() >= FRAME_TARGET {
            frame.finish()?;
        }
        frame.push(&record)?;
    }
    frame.finish()?;
    frame.finish()
}

pub(crate) fn read_meta(blob: &dyn Blob) -> io::Result<SnapshotMetaOf<Types>> {
    FrameReader::open(blob).map(|(meta, _)| meta).map_err(explain)
}

/// The snapshot's bytes in pieces, each with its offset.
pub(crate) fn chunks(blob: &dyn Blob) -> impl Iterator<Item = io::Result<(u64, Vec<u8>)>> {
    (0..blob.size()).step_by(FRAME_TARGET).map(|offset| {
        let mut bytes = vec![0; (blob.size() - offset).min(FRAME_TARGET as u64) as usize];
        blob.read_at(offset, &mut bytes).map(|()| (offset, bytes))
    })
}

/// Checks every frame's checksum.
pub(crate) fn verify(blob: &dyn Blob) -> io::Result<SnapshotMetaOf<Types>> {
    let (meta, mut frames) = FrameReader::open(blob).map_err(explain)?;
    while frames.advance().map_err(explain)? > 0 {}
    Ok(meta)
}

pub(crate) fn read(blob: &dyn Blob, seed: u64) -> io::Result<(SnapshotMetaOf<Types>, Catalog)> {
    let restore = || {
        let (meta, mut frames) = FrameReader::open(blob)?;
        let mut restorer = Restorer::new(seed);
        while let count @ 1.. = frames.advance()? {
            for record in codec::decode_each::<Record<'_>>(&frames.bytes, count) {
                restorer.add(record?).map_err(malformed)?;
            }
        }
        Ok((meta, restorer.finish().map_err(malformed)?))
    };
    restore().map_err(explain)
}

fn explain(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => malformed("cannot read the snapshot: it is cut short"),
        kind => io::Error::new(kind, format!("cannot read the snapshot: {error}")),
    }
}

struct FrameWriter<'a> {
    blob: &'a mut dyn Blob,
    bytes: Vec<u8>,
    count: u32,
}

impl FrameWriter<'_> {
    fn push(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.count += 1;
        codec::encode_into(&mut self.bytes, value)
    }

    fn finish(&mut self) -> io::Result<()> {
        let len = (self.bytes.len() - FRAME_HEAD) as u32;
        self.bytes[4..8].copy_from_slice(&len.to_le_bytes());
        self.bytes[8..12].copy_from_slice(&std::mem::take(&mut self.count).to_le_bytes());
        let checksum = crc32fast::hash(&self.bytes[4..]);
        self.bytes[..4].copy_from_slice(&checksum.to_le_bytes());
        self.blob.append(&self.bytes)?;
        self.bytes.truncate(FRAME_HEAD);
        Ok(())
    }
}

struct FrameReader<'a> {
    blob: &'a dyn Blob,
    offset: u64,
    bytes: Vec<u8>,
}

impl<'a> FrameReader<'a> {
    fn open(blob: &'a dyn Blob) -> io::Result<(SnapshotMetaOf<Types>, Self)> {
        let mut start = [0; 12];
        blob.read_at(0, &mut start)?;
        if start[..8] != *MAGIC {
            return Err(malformed("it is not a Shardwell snapshot"));
        }
        if word(&start, 2) != VERSION {
            return Err(malformed(format!(
                "it has format {}, and this release reads format {VERSION}",
                word(&start, 2)
            )));
        }
        let mut reader = Self { blob, offset: start.len() as u64, bytes: Vec::new() };
        reader.advance()?;
        Ok((codec::decode::<SnapshotHead>(&reader.bytes)?.into_raft()?, reader))
    }

    /// Loads the next frame, and returns its count.
    fn advance(&mut self) -> io::Result<u32> {
        let damaged = malformed(format!("it is damaged after byte {}", self.offset));
        let mut head = [0; FRAME_HEAD];
        self.blob.read_at(self.offset, &mut head)?;
        let len = word(&head, 1) as usize;
        if len > MAX_FRAME_BYTES {
            return Err(damaged);
        }
        self.bytes.resize(len, 0);
        self.blob.read_at(self.offset + FRAME_HEAD as u64, &mut self.bytes)?;
        self.offset += (FRAME_HEAD + len) as u64;
        let mut checksum = crc32fast::Hasher::new();
        checksum.update(&head[4..]);
        checksum.update(&self.bytes);
        if checksum.finalize() == word(&head, 0) { Ok(word(&head, 2)) } else { Err(damaged) }
    }
}

fn word(bytes: &[u8; 12], index: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[index])
}
