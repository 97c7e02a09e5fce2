//! Guesses which of our NICs reach which of a node's. The guess only decides the order of the probes.

use std::net::Ipv6Addr;

use super::NicInfo;

/// One of our NICs and one of a node's, by their places in the two lists.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rail {
    pub ours: usize,
    pub theirs: u8,
    /// Whether their port needs a global routing header.
    pub needs_grh: bool,
    /// Whether another of their NICs is nearer to the memory that the node lends.
    pub is_far: bool,
}

/// The rails that might work, with the best and likeliest first. A node of protocol version 1 describes no NIC.
pub(super) fn candidates(ours: &[NicInfo], theirs: &[Option<NicInfo>]) -> Vec<Rail> {
    let (mut ranked, period) = (Vec::new(), ours.len().min(theirs.len()));
    for (our, our_nic) in ours.iter().enumerate() {
        for (their, their_nic) in theirs.iter().map(Option::as_ref).enumerate() {
            let is = |test: &dyn Fn(&NicInfo) -> bool| their_nic.is_some_and(test);
            if is(&|nic| nic.is_ethernet != our_nic.is_ethernet) {
                continue;
            }
            let rail = Rail {
                ours: our,
                theirs: their as u8,
                needs_grh: is(&|nic| nic.needs_grh),
                is_far: is(&|nic| nic.is_far),
            };
            let same_subnet = is(&|nic| subnet(&nic.gid) == subnet(&our_nic.gid));
            let same_name = is(&|nic| (&nic.device, nic.port) == (&our_nic.device, our_nic.port));
            // The places wrap around, so that the NICs of the longer list are shared out evenly.
            let shift = our.abs_diff(their) % period;
            let places = (shift.min(period - shift), our < their, our.abs_diff(their));
            ranked.push(((rail.is_far, !same_subnet, !same_name, places), rail));
        }
    }
    ranked.sort();
    ranked.into_iter().map(|(_, rail)| rail).collect()
}

/// A GID has no netmask, so this takes the usual one: 24 bits of an IPv4 address, and 64 of any other.
fn subnet(gid: &[u8; 16]) -> &[u8] {
    if Ipv6Addr::from(*gid).to_ipv4_mapped().is_some() { &gid[..15] } else { &gid[..8] }
}

/// The NICs on both sides that have a rail. The aim is a rail for each, and not all rails.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Cover {
    ours: u64,
    theirs: u64,
}

impl Cover {
    pub fn add(&mut self, rail: Rail) {
        self.ours |= 1 << rail.ours;
        self.theirs |= 1 << rail.theirs;
    }

    /// How many ends of a rail still want one. A far NIC is only there to serve ours.
    pub fn gain(&self, rail: Rail) -> u8 {
        u8::from(self.ours >> rail.ours & 1 == 0)
            + u8::from(!rail.is_far && self.theirs >> rail.theirs & 1 == 0)
    }

    /// The first of the rails that add the most, if any adds something.
    pub fn best(&self, rails: impl Iterator<Item = Rail>) -> Option<Rail> {
        rails.filter(|rail| self.gain(*rail) > 0).min_by_key(|rail| std::cmp::Reverse(self.gain(*rail)))
    }
}

impl FromIterator<Rail> for Cover {
    fn from_iter<I: IntoIterator<Item = Rail>>(rails: I) -> Self {
        let mut cover = Self::default();
        rails.into_iter().for_each(|rail| cover.add(rail));
        cover
    }
}
