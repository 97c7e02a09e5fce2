use shardwell_store::Millis;
use tokio::time::Instant;

/// The time since this master started. Leases and silences are measured on it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn now(self) -> Millis {
        self.0.elapsed().as_millis() as Millis
    }
}
