//! Where memory and NICs sit in a host.

use std::{cmp::Reverse, fs, path::Path};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Location {
    pub numa_node: Option<u32>,
    /// The host bridge, the bridges below it, and the device. It is empty for DRAM.
    pci_path: Vec<String>,
}

/// Two devices are nearer the more PCIe bridges they share, and then if they share a NUMA node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Distance {
    shared_bridges: Reverse<usize>,
    crosses_numa_nodes: bool,
}

impl Location {
    /// `link` leads to the device's folder in sysfs, which lies within those of its bridges.
    pub fn of_device(link: &Path) -> Self {
        let folder = fs::canonicalize(link).unwrap_or_default();
        let names = folder.iter().map(|name| name.to_string_lossy().into_owned());
        Self {
            numa_node: fs::read_to_string(link.join("numa_node"))
                .ok()
                .and_then(|text| text.trim().parse().ok()),
            pci_path: names.skip_while(|name| !(name.starts_with("pci") && name.contains(':'))).collect(),
        }
    }

    pub fn of_pci(address: &str) -> Self {
        Self::of_device(&Path::new("/sys/bus/pci/devices").join(address))
    }

    pub fn of_memory(address: u64) -> Self {
        const NODE_OF_ADDRESS: libc::c_ulong = 1 | 2;
        let mut node: libc::c_int = -1;
        // SAFETY: the call only writes `node`, and fails if the address is not mapped.
        unsafe {
            libc::syscall(libc::SYS_get_mempolicy, &raw mut node, 0usize, 0usize, address, NODE_OF_ADDRESS)
        };
        Self { numa_node: node.try_into().ok(), pci_path: Vec::new() }
    }

    pub fn distance(&self, other: &Self) -> Distance {
        let shared = self.pci_path.iter().zip(&other.pci_path).take_while(|(ours, theirs)| ours == theirs);
        Distance {
            shared_bridges: Reverse(shared.count()),
            crosses_numa_nodes: self.numa_node.is_some() && self.numa_node != other.numa_node,
        }
    }
}
