//! What the parts of one pull share.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    relay,
    shards::{Listings, Read},
};
use crate::{Result, client::lifetime::ClientCore};

#[derive(Clone, Copy)]
pub(super) struct Reader<'a> {
    pub client: &'a ClientCore,
    pub listings: &'a Listings,
}

impl Reader<'_> {
    /// The reads fill different bytes.
    pub async fn read(self, mut reads: Vec<Read<'_>>) -> Result<()> {
        reads.retain(|read| !read.copy.is_empty());
        // Readers of one version begin at different tensors, and so on different nodes.
        let turn = self.client.connection.env.random() as usize % reads.len().max(1);
        reads.rotate_left(turn);
        match self.listings.may_relay.load(Relaxed) {
            true => Box::pin(relay::read_through_host(self.client, self.listings, reads)).await,
            false => Box::pin(relay::read_from_sources(self.client, self.listings, reads)).await,
        }
    }
}
