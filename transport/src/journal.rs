//! What a memory file says of itself and its extents, so that another process can take them up.
//!
//! It follows the id table in the file: a header, and then a record for each slot. A record is written before its id is
//! published, so a process that is killed at any moment leaves a whole record for every id in the table. It is a stored
//! format.

use std::{
    io,
    ops::Range,
    os::fd::{AsFd, OwnedFd},
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

use rustix::{
    fs::{self, FallocateFlags},
    mm::ProtFlags,
};
use shardwell_store::{AllocationId, NodeId, Ticket, WriterId, ledger::Ledger};

use crate::{codec::malformed, mapping::Mapping, pages::HUGE_PAGE};

const MAGIC: u64 = u64::from_le_bytes(*b"SHWLMEMO");
const VERSION: u64 = 1;
const HEADER_WORDS: u64 = 16;
/// The generation, the range's start and end, the writer and its ticket's number.
const RECORD_WORDS: u64 = 5;
/// The table and the records get their pages for this many slots at a time.
const SLOTS_AT_ONCE: u64 = 1 << 16;

/// The header's words. It lies at the start of the file's last huge page, where it can be found without the capacity.
#[derive(Clone, Copy)]
enum Word {
    Magic,
    Version,
    Capacity,
    /// A copy of the file may be torn or old, and is told by this.
    Inode,
    Node,
    Epoch,
    /// Slots that have their pages.
    Backed,
}

/// What a file held when it was opened.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Header {
    pub capacity: u64,
    pub has_joined: bool,
}

/// The last use of a slot.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SlotRecord {
    pub id: AllocationId,
    pub range: Range<u64>,
    pub ticket: Ticket,
}

#[derive(Debug)]
pub struct Journal {
    file: OwnedFd,
    header: Mapping,
    records: Mapping,
    table_offset: u64,
    records_offset: u64,
    slot_count: u64,
}

impl Header {
    /// `None` for a file that was never finished, or is a copy.
    pub fn read(file: &OwnedFd) -> io::Result<Option<Self>> {
        let status = fs::fstat(file)?;
        let Some(offset) = (status.st_size as u64).checked_sub(HUGE_PAGE) else { return Ok(None) };
        let mut words = [0u64; HEADER_WORDS as usize];
        rustix::io::pread(file, bytemuck::cast_slice_mut::<u64, u8>(&mut words), offset)?;
        let word = |word: Word| words[word as usize];
        match (word(Word::Magic), word(Word::Version)) {
            (MAGIC, VERSION) if word(Word::Inode) == status.st_ino => {
                Ok(Some(Self { capacity: word(Word::Capacity), has_joined: word(Word::Node) != 0 }))
            }
            (MAGIC, VERSION) | (0, _) => Ok(None),
            (MAGIC, later) => Err(malformed(format!(
                "its memory has format {later}, and the newest of this release is {VERSION}"
            ))),
            _ => Err(malformed("it has a file that is not a node's memory")),
        }
    }
}

impl Journal {
    /// The length of the whole file.
    pub(crate) fn file_len(capacity: u64, table: &Range<u64>) -> u64 {
        table.end.next_multiple_of(HUGE_PAGE) + records_len(capacity) + HUGE_PAGE
    }

    /// Maps it, and counts one more start. The file must have its length.
    pub(crate) fn open(file: OwnedFd, capacity: u64, table: &Range<u64>) -> io::Result<Self> {
        let (records_offset, records_len) = (table.end.next_multiple_of(HUGE_PAGE), records_len(capacity));
        let map =
            |offset, len| Mapping::shared(file.as_fd(), offset, len, ProtFlags::READ | ProtFlags::WRITE);
        fs::fallocate(&file, FallocateFlags::empty(), records_offset + records_len, HEADER_WORDS * 8)?;
        let journal = Self {
            header: map(records_offset + records_len, HEADER_WORDS * 8)?,
            records: map(records_offset, records_len)?,
            table_offset: table.start,
            records_offset,
            slot_count: Ledger::slot_count(capacity).into(),
            file,
        };
        journal.back_slots(1)?;
        journal.header(Word::Epoch).fetch_add(1, SeqCst);
        let inode = fs::fstat(&journal.file)?.st_ino;
        for (word, value) in
            [(Word::Version, VERSION), (Word::Capacity, capacity), (Word::Inode, inode), (Word::Magic, MAGIC)]
        {
            journal.header(word).store(value, SeqCst);
        }
        Ok(journal)
    }

    /// The incarnation that the extents belong to.
    pub fn node(&self) -> Option<NodeId> {
        Some(NodeId(self.header(Word::Node).load(SeqCst))).filter(|node| node.0 != 0)
    }

    pub fn set_node(&self, node: Option<NodeId>) {
        self.header(Word::Node).store(node.map_or(0, |node| node.0), SeqCst);
    }

    /// How many processes have had the file, this one included.
    pub fn epoch(&self) -> u64 {
        self.header(Word::Epoch).load(SeqCst)
    }

    /// Gives the first slots their pages. On a file system that is full, a write to any other page would be fatal.
    pub fn back_slots(&self, count: u64) -> io::Result<()> {
        let (backed, wanted) = (self.backed(), count.next_multiple_of(SLOTS_AT_ONCE).min(self.slot_count));
        if wanted > backed {
            for (offset, bytes) in [(self.table_offset, 8), (self.records_offset, RECORD_WORDS * 8)] {
                let (start, len) = (offset + backed * bytes, (wanted - backed) * bytes);
                fs::fallocate(&self.file, FallocateFlags::empty(), start, len)?;
            }
            self.header(Word::Backed).store(wanted, SeqCst);
        }
        Ok(())
    }

    /// The slot must have its pages, and its id must not be in the table yet.
    pub fn write(&self, SlotRecord { id, range, ticket }: &SlotRecord) {
        let values = [id.generation().into(), range.start, range.end, ticket.writer.0, ticket.number];
        self.record(id.slot()).into_iter().zip(values).for_each(|(word, value)| word.store(value, SeqCst));
    }

    /// Those of every slot that was ever used, in order.
    pub fn records(&self) -> impl Iterator<Item = SlotRecord> {
        (0..self.backed() as u32).filter_map(|slot| {
            let [generation, start, end, writer, number] = self.record(slot).map(|word| word.load(SeqCst));
            (generation > 0).then(|| SlotRecord {
                id: AllocationId::new(slot, generation.try_into().unwrap_or(u32::MAX)),
                range: start..end,
                ticket: Ticket { writer: WriterId(writer), number },
            })
        })
    }

    fn backed(&self) -> u64 {
        self.header(Word::Backed).load(SeqCst).min(self.slot_count)
    }

    fn header(&self, word: Word) -> &AtomicU64 {
        word_of(&self.header, word as u64)
    }

    fn record(&self, slot: u32) -> [&AtomicU64; RECORD_WORDS as usize] {
        std::array::from_fn(|word| word_of(&self.records, u64::from(slot) * RECORD_WORDS + word as u64))
    }
}

fn records_len(capacity: u64) -> u64 {
    (u64::from(Ledger::slot_count(capacity)) * RECORD_WORDS * 8).next_multiple_of(HUGE_PAGE)
}

fn word_of(mapping: &Mapping, position: u64) -> &AtomicU64 {
    assert!(position < mapping.len() / 8, "a journal has a record for each of its segment's slots");
    // SAFETY: the word is aligned, inside a writable mapping that it borrows, and only ever accessed atomically.
    unsafe { AtomicU64::from_ptr((mapping.start() + position * 8) as *mut u64) }
}
