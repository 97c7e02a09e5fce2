use std::fmt;

use super::topology::Location;

/// A device's port, and its address.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Port {
    pub(super) name: String,
    pub(super) port: u8,
    pub(super) gid_index: u8,
    pub(super) gid: [u8; 16],
    pub(super) is_ethernet: bool,
    pub(super) location: Location,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.name, self.port, self.gid_index)
    }
}
