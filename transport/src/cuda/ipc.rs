//! Lets another process of this host read a range of the caller's GPU memory.
//!
//! What `cudaMalloc` made has one handle for its allocation. What was mapped piece by piece, as torch's expandable
//! segments are, has a file descriptor for each piece.

use std::{
    ffi::c_void,
    ops::Range,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

use cudarc::driver::sys;
use serde::{Deserialize, Serialize};

use super::{
    device::Device,
    driver,
    shared::{FD, location},
};
use crate::TransferError;

/// A terabyte in the smallest pieces.
const MAX_PIECES: usize = 1 << 19;

/// What another process needs to map a range.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Handle {
    /// Where the range lies in all that is mapped for it.
    offset: u64,
    pub len: u64,
    kind: Kind,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
enum Kind {
    Allocation(Vec<u8>),
    /// The length of each.
    Pieces(Vec<u64>),
}

fn refused(cause: &str) -> TransferError {
    TransferError::Device(cause.into())
}

/// The allocation or the mapped piece that has an address. The context must be current.
fn extent_of(address: u64) -> Result<Range<u64>, TransferError> {
    let (mut start, mut len) = (0, 0);
    // SAFETY: the out-pointers are locals, and any address may be asked about.
    unsafe { driver!(cuMemGetAddressRange_v2(&mut start, &mut len, address)) }?;
    Some(start..start + len as u64)
        .filter(|extent| extent.contains(&address))
        .ok_or(TransferError::OutOfBounds)
}

impl Handle {
    /// Returns it with the address of each piece, for [`export_piece`].
    pub fn of(ordinal: u32, range: Range<u64>) -> Result<(Self, Vec<u64>), TransferError> {
        let _current = Device::get(ordinal)?.enter()?;
        let (first, mut handle) = (extent_of(range.start)?, sys::CUipcMemHandle { reserved: [0; 64] });
        let with = |kind| Self { offset: range.start - first.start, len: range.end - range.start, kind };
        // SAFETY: the out-pointer is a local, and the driver checks the address.
        if unsafe { driver!(cuIpcGetMemHandle(&mut handle, first.start)) }.is_ok() {
            if range.end > first.end {
                return Err(refused("it lies in several allocations"));
            }
            return Ok((with(Kind::Allocation(handle.reserved.map(|byte| byte as u8).into())), Vec::new()));
        }
        export_piece(ordinal, first.start)?;
        let (mut starts, mut lens, mut next) = (Vec::new(), Vec::new(), first.start);
        while next < range.end {
            let end = extent_of(next)?.end;
            starts.push(next);
            lens.push(end - next);
            next = end;
        }
        Ok((with(Kind::Pieces(lens)), starts))
    }

    pub fn pieces(&self) -> usize {
        if let Kind::Pieces(lens) = &self.kind { lens.len() } else { 0 }
    }
}

pub(crate) fn export_piece(ordinal: u32, address: u64) -> Result<OwnedFd, TransferError> {
    let (_current, mut handle, mut file) = (Device::get(ordinal)?.enter()?, 0, -1);
    // SAFETY: the out-pointers are locals of the right types, the driver checks the address, and an exported
    // descriptor is ours to close.
    unsafe {
        driver!(cuMemRetainAllocationHandle(&mut handle, address as *mut c_void))?;
        let exported = driver!(cuMemExportToShareableHandle((&raw mut file).cast(), handle, FD, 0));
        driver!(cuMemRelease(handle)).ok();
        exported.map(|()| OwnedFd::from_raw_fd(file))
    }
}

/// Another process's memory, as one of this process's GPUs sees it.
#[derive(Debug)]
pub(crate) struct Mapped {
    device: &'static Device,
    ordinal: u32,
    handle: Handle,
    base: u64,
    /// Of pieces: the bytes that are reserved, and how many pieces and bytes are mapped.
    reserved: u64,
    filled: (usize, u64),
    process: u32,
}

impl Mapped {
    /// Its pieces, if it has any, must then be [added](Self::add_pieces).
    pub fn open(ordinal: u32, handle: Handle) -> Result<Self, TransferError> {
        let device = Device::get(ordinal)?;
        let (_current, mut base, mut reserved) = (device.enter()?, 0, 0);
        match &handle.kind {
            Kind::Allocation(bytes) => {
                let bytes = <[u8; 64]>::try_from(&bytes[..]).map_err(|_| refused("its handle is damaged"))?;
                let raw = sys::CUipcMemHandle { reserved: bytes.map(|byte| byte as _) };
                let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
                // SAFETY: the out-pointer is a local, and the driver checks the handle.
                unsafe { driver!(cuIpcOpenMemHandle_v2(&mut base, raw, flags)) }?;
            }
            Kind::Pieces(lens) if lens.len() > MAX_PIECES => return Err(refused("it has too many pieces")),
            Kind::Pieces(lens) => {
                reserved = lens.iter().copied().fold(0, u64::saturating_add);
                // SAFETY: the out-pointer is a local, and the driver checks the size.
                unsafe { driver!(cuMemAddressReserve(&mut base, reserved as usize, 0, 0, 0)) }?;
            }
        }
        let mapped =
            Self { device, ordinal, handle, base, reserved, filled: (0, 0), process: std::process::id() };
        let len = if reserved > 0 { reserved } else { extent_of(base)?.end - base };
        if mapped.handle.offset.saturating_add(mapped.handle.len) > len {
            return Err(TransferError::OutOfBounds);
        }
        Ok(mapped)
    }

    /// Maps the next pieces, for reading.
    pub fn add_pieces(&mut self, files: &[OwnedFd]) -> Result<(), TransferError> {
        let Kind::Pieces(lens) = &self.handle.kind else { return Err(TransferError::OutOfBounds) };
        let (_current, first) = (self.device.enter()?, self.base + self.filled.1);
        for file in files {
            let (len, mut piece) = (*lens.get(self.filled.0).ok_or(TransferError::OutOfBounds)?, 0);
            // SAFETY: the descriptor is open, the addresses are within our reservation, and the driver refuses to map
            // more than the piece has. The mapping keeps it alive without the handle.
            unsafe {
                driver!(cuMemImportFromShareableHandle(
                    &mut piece,
                    file.as_raw_fd() as usize as *mut c_void,
                    FD
                ))?;
                let mapped = driver!(cuMemMap(self.base + self.filled.1, len as usize, 0, piece, 0));
                driver!(cuMemRelease(piece)).ok();
                mapped?;
            }
            self.filled = (self.filled.0 + 1, self.filled.1 + len);
        }
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ;
        let access = sys::CUmemAccessDesc { location: location(self.ordinal), flags };
        // SAFETY: the range was mapped above.
        unsafe { driver!(cuMemSetAccess(first, (self.base + self.filled.1 - first) as usize, &access, 1)) }
    }

    /// The addresses of the range, once all of it is mapped.
    pub fn range(&self) -> Option<Range<u64>> {
        let start = self.base + self.handle.offset;
        (self.filled.1 == self.reserved).then_some(start..start + self.handle.len)
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // CUDA does not survive a fork.
        if self.process != std::process::id() {
            return;
        }
        let Ok(_current) = self.device.enter() else { return };
        // SAFETY: the mappings are ours, and no copy outlives its borrow of them.
        unsafe {
            let Kind::Pieces(lens) = &self.handle.kind else {
                return drop(driver!(cuIpcCloseMemHandle(self.base)));
            };
            let mut address = self.base;
            for len in &lens[..self.filled.0] {
                driver!(cuMemUnmap(address, *len as usize)).ok();
                address += len;
            }
            driver!(cuMemAddressFree(self.base, self.reserved as usize)).ok();
        }
    }
}
