/// Why a run failed.
pub type Failure = Box<dyn std::error::Error>;
