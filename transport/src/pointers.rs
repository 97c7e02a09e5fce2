//! Tells host addresses from GPU addresses, for callers who give only an integer.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use parking_lot::RwLock;

use crate::{Engine, Memory, Place, cuda, rdma::Pinned};

/// Address ranges that a caller has announced. Each is classified once.
#[derive(Debug, Default)]
pub struct Registry {
    /// By their start.
    ranges: RwLock<BTreeMap<u64, Announced>>,
}

/// A range's end, its place, and what keeps it registered with NICs.
type Announced = (u64, Place, Arc<Pinned>);

impl Registry {
    /// # Safety
    ///
    /// The range must stay mapped to the same pages until it is unregistered, or the registry is dropped.
    pub unsafe fn register(&self, engine: &Engine, start: u64, len: u64) -> Result<(), String> {
        let end = start.checked_add(len).filter(|_| start != 0 && len != 0);
        let end = end.ok_or_else(|| format!("{len} bytes at {start:#x} are not a range of memory"))?;
        let place = cuda::device_range(start).map_or(Place::Host, |(_, place)| place);
        let mut ranges = self.ranges.write();
        if let Some((other, _)) =
            ranges.range(..end).next_back().filter(|(_, (other_end, ..))| *other_end > start)
        {
            return Err(format!("the range at {start:#x} overlaps the one registered at {other:#x}"));
        }
        // SAFETY: the caller's promise.
        ranges.insert(start, (end, place, unsafe { engine.pin(&Memory::from_raw(start, len, place)) }));
        Ok(())
    }

    pub fn unregister(&self, start: u64) -> Result<(), String> {
        self.ranges
            .write()
            .remove(&start)
            .map(drop)
            .ok_or_else(|| format!("no registered range starts at {start:#x}"))
    }

    /// The bytes from an address to the end of the range that it is in, or 0 if it is in none.
    pub fn bytes_from(&self, address: u64) -> u64 {
        self.ranges
            .read()
            .range(..=address)
            .next_back()
            .map_or(0, |(_, (end, ..))| end.saturating_sub(address))
    }

    /// For the addresses of one call.
    pub fn classifier(&self) -> Classifier<'_> {
        Classifier { registry: self, last: (0..0, Place::Host) }
    }
}

/// Remembers the last range, which a call's next address is usually in too.
#[derive(Debug)]
pub struct Classifier<'a> {
    registry: &'a Registry,
    last: (Range<u64>, Place),
}

impl Classifier<'_> {
    #[inline]
    pub fn place(&mut self, address: u64) -> Place {
        if !self.last.0.contains(&address) {
            let registered = {
                let ranges = self.registry.ranges.read();
                ranges.range(..=address).next_back().map(|(start, (end, place, _))| (*start..*end, *place))
            };
            let known = registered
                .filter(|(range, _)| range.contains(&address))
                .or_else(|| cuda::device_range(address));
            self.last = known.unwrap_or((0..0, Place::Host));
        }
        self.last.1
    }
}
