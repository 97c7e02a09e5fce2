//! Limits the connections of clients, so that some are always left for nodes, other masters and operators.

use std::{
    io,
    sync::{Arc, OnceLock},
};

use shardwell_transport::net::Capacity;
use tarpc::ServerError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::protocol::{MasterRequest, requests};

pub(in crate::master) struct Seats {
    free: Arc<Semaphore>,
    count: usize,
}

/// One connection's, which it takes with its first request as a client.
pub(super) type Seat = OnceLock<OwnedSemaphorePermit>;

impl Seats {
    pub fn new() -> Self {
        let count = Capacity::Most.connections() / 8 * 7;
        Self { free: Arc::new(Semaphore::new(count)), count }
    }

    pub(super) fn check(&self, seat: &Seat, request: &MasterRequest) -> Result<(), ServerError> {
        let is_of_client = matches!(request, MasterRequest::Client(request) if !matches!(request, requests::Client::Locate {}));
        if is_of_client && seat.get().is_none() {
            let full = |_| {
                let cause = format!(
                    "it serves {} connections of clients, which is all that its `ulimit -n` allows",
                    self.count
                );
                ServerError::new(io::ErrorKind::ConnectionRefused, cause)
            };
            seat.set(self.free.clone().try_acquire_owned().map_err(full)?).ok();
        }
        Ok(())
    }
}
