//! Stands in for `verbs/` in a build without the verbs headers. No device opens, so nothing else can exist.

use std::{io, ops::Range, os::fd::BorrowedFd, sync::Arc};

use super::{Endpoint, Read, port::Port, settings::PathSettings};

#[derive(Debug)]
pub(super) enum Device {}

#[derive(Debug)]
pub(super) enum Region {}

#[derive(Debug)]
pub(super) enum QueuePair {}

impl Device {
    pub fn open(_: &str) -> io::Result<Arc<Self>> {
        Err(io::Error::other("this build was made without the verbs headers"))
    }

    pub fn max_region(&self) -> u64 {
        match *self {}
    }

    pub fn vendor(&self) -> u32 {
        match *self {}
    }

    pub fn copies_on_fork(&self) -> bool {
        match *self {}
    }

    /// # Safety
    ///
    /// It cannot be called.
    pub unsafe fn register(
        self: &Arc<Self>,
        _: Range<u64>,
        _: Option<BorrowedFd<'_>>,
        _: bool,
    ) -> io::Result<Region> {
        match **self {}
    }
}

impl Region {
    pub fn keys(&self) -> (u32, u32) {
        match *self {}
    }
}

impl QueuePair {
    pub fn check_support(device: Arc<Device>, _: &Port, _: &PathSettings) -> io::Result<()> {
        match *device {}
    }

    pub fn needs_grh(device: &Device, _: &Port) -> io::Result<bool> {
        match *device {}
    }

    pub fn new(device: Arc<Device>, _: &Port, _: &PathSettings) -> io::Result<Self> {
        match *device {}
    }

    pub fn endpoint(&self) -> Endpoint {
        match *self {}
    }

    pub fn max_scatter(&self) -> usize {
        match *self {}
    }

    pub fn connect(&mut self, _: &Port, _: &PathSettings, _: &Endpoint, _: bool) -> io::Result<()> {
        match *self {}
    }

    /// # Safety
    ///
    /// It cannot be called.
    pub unsafe fn post(&mut self, _: &[Read]) -> io::Result<()> {
        match *self {}
    }

    pub async fn completion(&mut self) -> io::Result<()> {
        match *self {}
    }

    pub fn destroy(&mut self) {
        match *self {}
    }
}
