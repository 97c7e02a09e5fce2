//! The bytes of a log file, and how a torn end is told from damage.
//!
//! A record is a length, its complement, an encoded [`Change`] and that one's CRC-32, the numbers being four bytes,
//! little-endian. Without the complement, a damaged length could pass for a torn end and cut the log short.
//!
//! Unsynced sectors reach the disk in any order, so a power cut can leave zeros with whole records behind them. Damage can
//! look the same. *Marks* tell the two apart: each says how much of its file had been synced when it was written. A mark is
//! stored as a truncation beyond every index, which release 0.1.0 replays without effect.
//!
//! That release writes no marks. Every release restates the identity when it opens a file, and this one puts a mark right
//! behind it, so an identity without a mark begins a stretch that has none.

use std::{io, ops::Range};

use shardwell_transport::codec;

use super::Change;
use crate::stored::Vote;

pub(super) const SECTOR: usize = 512;
const HEAD: usize = 8;
const FIRST_MARK: u64 = 1 << 63;

/// `synced` is how many bytes of the file are known to be on stable storage.
pub(super) fn mark(synced: u64) -> Change {
    Change::Truncate(FIRST_MARK + synced)
}

fn as_mark(change: &Change) -> Option<u64> {
    if let Change::Truncate(index) = change { index.checked_sub(FIRST_MARK) } else { None }
}

pub(super) fn encode(change: &Change) -> io::Result<Vec<u8>> {
    let size = if let Change::Append(_, payload) = change { payload.weight() } else { 64 };
    let mut record = Vec::with_capacity(size as usize);
    record.resize(HEAD, 0);
    codec::encode_into(&mut record, change)?;
    let len = (record.len() - HEAD) as u32;
    record[..HEAD].copy_from_slice([len, !len].map(u32::to_le_bytes).as_flattened());
    record.extend(crc32fast::hash(&record[HEAD..]).to_le_bytes());
    if let Change::Identity(_) = change {
        record.extend(encode(&mark(0))?);
    }
    Ok(record)
}

/// The change at the start of `bytes` and its record's length, if that record is whole.
pub(super) fn decode(bytes: &[u8]) -> Option<(Change, usize)> {
    let len = record_len(bytes)?;
    let (body, checksum) = bytes.get(HEAD..len)?.split_last_chunk()?;
    let change =
        (crc32fast::hash(body) == u32::from_le_bytes(*checksum)).then(|| codec::decode(body).ok())??;
    Some((change, len))
}

fn record_len(bytes: &[u8]) -> Option<usize> {
    let head = u64::from_le_bytes(*bytes.first_chunk()?);
    (head as u32 == !(head >> 32) as u32).then_some(HEAD + head as u32 as usize + 4)
}

/// Reads a log's files in their order.
#[derive(Default)]
pub(super) struct Reader {
    /// Whether the process that wrote the last record also wrote marks.
    has_marks: bool,
    vote: Option<Vote>,
}

impl Reader {
    /// Applies the whole records at the start of a file, and returns where they end.
    pub fn replay(&mut self, file: &[u8], mut apply: impl FnMut(Change, Range<u64>)) -> usize {
        let mut start = 0;
        while let Some((change, len)) = decode(&file[start..]) {
            match change {
                Change::Identity(_) => self.has_marks = false,
                Change::Vote(vote) => self.vote = Some(vote),
                _ => {}
            }
            match as_mark(&change) {
                Some(_) => self.has_marks = true,
                None => apply(change, start as u64..(start + len) as u64),
            }
            start += len;
        }
        start
    }

    /// Whether a power cut explains the bytes from `end`, where a replay stopped.
    pub fn is_torn(&self, file: &[u8], end: usize) -> bool {
        let may_be_unsynced = |change: Change| match change {
            _ if let Some(synced) = as_mark(&change) => synced <= end as u64,
            // Without marks, anything new may have been acknowledged.
            Change::Append(..) | Change::Truncate(_) => self.has_marks,
            Change::Vote(vote) => self.has_marks || self.vote == Some(vote),
            Change::Identity(_) | Change::Purge(_) => true,
        };
        lacks_a_sector(file, end) && whole_records(&file[end..]).all(may_be_unsynced)
    }
}

/// Whether part of the record at `start` was never written. That part is beyond the file's end, or zeros up to a sector's.
fn lacks_a_sector(file: &[u8], start: usize) -> bool {
    let len = record_len(&file[start..]);
    let end = start + len.unwrap_or(HEAD);
    let is_blank = |from: usize| {
        file[from..(from + 1).next_multiple_of(SECTOR).min(file.len())].iter().all(|byte| *byte == 0)
    };
    // The record's first sector may have reached the disk when it held only earlier records.
    end > file.len()
        || len.is_none() && is_blank(start)
        || ((start + 1).next_multiple_of(SECTOR)..end).step_by(SECTOR).any(is_blank)
}

/// Every whole record in `bytes`, wherever it starts.
fn whole_records(mut bytes: &[u8]) -> impl Iterator<Item = Change> {
    std::iter::from_fn(move || {
        let (start, (change, len)) =
            (0..bytes.len()).find_map(|start| Some((start, decode(&bytes[start..])?)))?;
        bytes = &bytes[start + len..];
        Some(change)
    })
}
