//! A node's disk. It outlasts the node, and can be made to fail.

use std::{io, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use shardwell_store::DISK_PAGE;
use shardwell_transport::disk::{Area, Volume};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Health {
    Good,
    /// Calls take longer than anybody waits for them.
    Stalled,
    Full,
    /// Pages are acknowledged and never arrive, which leaves an earlier extent's in their place.
    Forgetful,
}

#[derive(Debug)]
pub struct SimVolume {
    capacity: u64,
    areas: Mutex<[Vec<u8>; 3]>,
    pub health: Mutex<Health>,
    latency: Duration,
}

impl SimVolume {
    pub fn new(capacity: u64, latency: Duration) -> Self {
        let areas = [32, capacity, capacity / DISK_PAGE * 8].map(|len| vec![0; len as usize]);
        Self { capacity, areas: Mutex::new(areas), health: Mutex::new(Health::Good), latency }
    }

    /// Flips a bit in about half the pages, and in a few checksums.
    pub fn rot(&self, random: &mut Rng) {
        let mut areas = self.areas.lock();
        for page in areas[Area::Pages as usize].chunks_mut(DISK_PAGE as usize) {
            page[random.usize(..256)] ^= u8::from(random.bool());
        }
        for checksum in areas[Area::Checksums as usize].chunks_mut(8) {
            checksum[0] ^= u8::from(random.u8(..8) == 0);
        }
    }
}

impl Volume for SimVolume {
    fn capacity(&self) -> u64 {
        self.capacity
    }

    fn read(&self, area: Area, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        bytes.copy_from_slice(&self.areas.lock()[area as usize][offset as usize..][..bytes.len()]);
        Ok(())
    }

    fn write(&self, area: Area, offset: u64, bytes: &[u8]) -> io::Result<()> {
        match *self.health.lock() {
            Health::Full if area != Area::Label => return Err(io::ErrorKind::StorageFull.into()),
            Health::Forgetful if area != Area::Label => {}
            _ => self.areas.lock()[area as usize][offset as usize..][..bytes.len()].copy_from_slice(bytes),
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    fn pretended_latency(&self) -> Option<Duration> {
        Some(if *self.health.lock() == Health::Stalled { Duration::from_secs(8) } else { self.latency })
    }
}
