//! Shared memory between simulated processes on one machine. As in life, it ignores the network's faults.

use std::{collections::BTreeMap, io, sync::Arc};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use shardwell_store::WriterId;
use shardwell_transport::{
    Segment,
    net::Token,
    shm::{Attachment, Guests, Sharing, Visitors},
};

#[derive(Clone)]
struct Offer {
    segment: Arc<Segment>,
    visitors: Arc<dyn Visitors>,
}

type Mapped = (WriterId, Arc<Segment>);

#[derive(Clone, Default)]
pub struct Machine {
    name: String,
    offers: Arc<Mutex<BTreeMap<String, Offer>>>,
    /// Who has which segment mapped.
    visits: Arc<Mutex<Vec<Mapped>>>,
}

impl Machine {
    pub fn new(name: String) -> Self {
        Self { name, ..Self::default() }
    }
}

impl Sharing for Machine {
    fn host(&self) -> &str {
        &self.name
    }

    fn writers_of(&self, segment: &Segment) -> io::Result<Vec<WriterId>> {
        // All mappings of one file show the same header.
        let header = |segment: &Segment| segment.journal().map(|journal| (journal.node(), journal.epoch()));
        let visits = self.visits.lock();
        Ok(visits
            .iter()
            .filter(|(_, mapped)| header(mapped) == header(segment))
            .map(|(writer, _)| *writer)
            .collect())
    }

    fn offer(
        &self,
        name: &str,
        segment: Arc<Segment>,
        visitors: Arc<dyn Visitors>,
        _: Guests,
    ) -> io::Result<BoxFuture<'static, ()>> {
        self.offers.lock().insert(name.into(), Offer { segment, visitors });
        let offered = Offered(self.clone(), name.into());
        Ok(Box::pin(async move {
            let _withdrawn_on_drop = offered;
            std::future::pending().await
        }))
    }

    fn attach<'a>(
        &'a self,
        name: &'a str,
        writer: WriterId,
        _: Option<&'a Token>,
    ) -> BoxFuture<'a, io::Result<Box<dyn Attachment>>> {
        Box::pin(async move {
            let offer = self.offers.lock().get(name).cloned().ok_or(io::ErrorKind::ConnectionRefused)?;
            offer.visitors.mapped(writer);
            self.visits.lock().push((writer, offer.segment.clone()));
            Ok(Box::new(Visit(offer, writer, self.clone())) as _)
        })
    }
}

struct Offered(Machine, String);

impl Drop for Offered {
    fn drop(&mut self) {
        self.0.offers.lock().remove(&self.1);
    }
}

struct Visit(Offer, WriterId, Machine);

impl Attachment for Visit {
    fn segment(&self) -> &Segment {
        &self.0.segment
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.visitors.unmapped(self.1, false);
        let mut visits = self.2.visits.lock();
        let own = visits
            .iter()
            .position(|(writer, segment)| *writer == self.1 && Arc::ptr_eq(segment, &self.0.segment));
        own.into_iter().for_each(|own| drop(visits.remove(own)));
    }
}
