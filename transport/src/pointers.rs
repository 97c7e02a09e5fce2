//! Tells host addresses from GPU addresses, for callers who give only an integer.

use std::{collections::BTreeMap, ops::Range, str::FromStr, sync::Arc};

use parking_lot::RwLock;

use crate::{After, Engine, Memory, Place, cuda, rdma::Pinned};

/// CUDA's handle for the stream that `cudaMemcpy` uses.
const LEGACY_STREAM: u64 = 1;

/// What a copy at a bare GPU address waits for, since its caller names no stream.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum GpuWait {
    /// All work on the GPU.
    #[default]
    Device,
    /// What `cudaMemcpy` waits for: the default stream, and through it all streams that are not non-blocking.
    Stream,
}

impl GpuWait {
    pub const VARIABLE: &str = "SHARDWELL_GPU_WAIT";

    pub fn from_environment() -> Result<Self, String> {
        let text = std::env::var_os(Self::VARIABLE).unwrap_or_default();
        text.to_string_lossy().parse().map_err(|cause| format!("{}: {cause}", Self::VARIABLE))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Device => "device",
            Self::Stream => "stream",
        }
    }
}

impl FromStr for GpuWait {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "" | "device" => Ok(Self::Device),
            "stream" => Ok(Self::Stream),
            _ => Err(format!("{text:?} is neither device nor stream")),
        }
    }
}

/// Address ranges that a caller has announced. Each is classified once.
#[derive(Debug, Default)]
pub struct Registry {
    wait: GpuWait,
    /// By their start.
    ranges: RwLock<BTreeMap<u64, Announced>>,
}

/// A range's end, its place, and what keeps it registered with NICs.
type Announced = (u64, Place, Arc<Pinned>);

impl Registry {
    pub fn new(wait: GpuWait) -> Self {
        Self { wait, ..Self::default() }
    }

    /// # Safety
    ///
    /// The range must stay mapped to the same pages until it is unregistered, or the registry is dropped.
    pub unsafe fn register(&self, engine: &Engine, start: u64, len: u64) -> Result<(), String> {
        let end = start.checked_add(len).filter(|_| start != 0 && len != 0);
        let end = end.ok_or_else(|| format!("{len} bytes at {start:#x} are not a range of memory"))?;
        let place = self.gpu_range(start).map_or(Place::Host, |(_, place)| place);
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

    fn gpu_range(&self, address: u64) -> Option<(Range<u64>, Place)> {
        let after = match self.wait {
            GpuWait::Device => After::Device,
            GpuWait::Stream => After::Stream(LEGACY_STREAM),
        };
        cuda::device_range(address).map(|(range, ordinal)| (range, Place::Cuda { ordinal, after }))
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
                .or_else(|| self.registry.gpu_range(address));
            self.last = known.unwrap_or((0..0, Place::Host));
        }
        self.last.1
    }
}
