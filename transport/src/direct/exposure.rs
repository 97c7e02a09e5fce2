//! One region, from its exposure to its release.

use std::{any::Any, fmt, ops::Range, sync::Arc};

use parking_lot::Mutex;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use super::{Descriptor, sharing::Export};
use crate::{After, Memory, Place, TransferError, rdma::Pinned};

pub struct Exposure {
    pub descriptor: Descriptor,
    pub(super) start: u64,
    pub(super) place: Place,
    /// Whether its own process may write to it.
    pub is_writable: bool,
    /// `None` from the release on.
    backing: Mutex<Option<Backing>>,
    uses: TaskTracker,
    pub(super) released: CancellationToken,
}

struct Backing {
    export: Option<Result<Arc<Export>, String>>,
    memory: Arc<Kept>,
}

/// Fields end in order, so NICs forget the memory before its owner frees it.
pub(super) struct Kept {
    pub _pinned: Arc<Pinned>,
    pub _owner: Box<dyn Any + Send + Sync>,
}

/// Permission to touch a region. A release waits for it. Fields end in order.
pub(super) struct Use {
    pub region: Arc<Exposure>,
    _memory: Arc<Kept>,
    _token: TaskTrackerToken,
}

impl Exposure {
    pub(super) fn new(
        descriptor: Descriptor,
        start: u64,
        place: Place,
        is_writable: bool,
        memory: Kept,
    ) -> Self {
        let backing = Mutex::new(Some(Backing { export: None, memory: Arc::new(memory) }));
        Self {
            descriptor,
            start,
            place,
            is_writable,
            backing,
            uses: TaskTracker::new(),
            released: CancellationToken::new(),
        }
    }

    pub fn range(&self) -> Range<u64> {
        self.start..self.start + self.descriptor.len
    }

    pub fn gpu(&self) -> Option<u32> {
        self.place.gpu()
    }

    pub fn is_released(&self) -> bool {
        self.released.is_cancelled()
    }

    pub(super) fn begin_use(self: &Arc<Self>) -> Result<Use, TransferError> {
        let backing = self.backing.lock();
        let memory = backing.as_ref().ok_or_else(|| self.stale())?.memory.clone();
        Ok(Use { region: self.clone(), _memory: memory, _token: self.uses.token() })
    }

    /// Ends every use. Nothing touches the memory once the result has been awaited.
    pub(super) fn release(&self) -> impl Future<Output = ()> + use<> {
        let memory = self.backing.lock().take().map(|Backing { export, memory }| {
            export.into_iter().flatten().for_each(|export| export.revoke());
            memory
        });
        self.released.cancel();
        self.uses.close();
        let uses = self.uses.clone();
        async move {
            uses.wait().await;
            drop(memory);
        }
    }

    /// What lets another process map it, or why none can. The first call asks the GPU's driver.
    pub(super) fn export(&self, serial: impl FnOnce() -> (u64, u64)) -> Result<Arc<Export>, String> {
        let mut backing = self.backing.lock();
        let (Some(Backing { export, .. }), Some(ordinal)) = (&mut *backing, self.gpu()) else {
            return Err("it is not GPU memory that is exposed".into());
        };
        if let Some(Ok(outdated)) =
            export.take_if(|export| export.as_ref().is_ok_and(|export| !export.is_current()))
        {
            outdated.revoke();
        }
        let create =
            || Export::new(serial(), ordinal, self.range()).map(Arc::new).map_err(|error| error.to_string());
        export.get_or_insert_with(create).clone()
    }

    pub(super) fn stale(&self) -> TransferError {
        TransferError::Stale(format!("this endpoint's region {} was released", self.descriptor.generation))
    }
}

impl fmt::Debug for Exposure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.descriptor.fmt(f)
    }
}

impl Use {
    /// The caller has checked that a [`Writable`](crate::Writable) region may be written.
    pub fn memory<A>(&self) -> Memory<'_, A> {
        let (start, gpu) = (self.region.start, self.region.gpu());
        let place = gpu.map_or(Place::Host, |ordinal| Place::Cuda { ordinal, after: After::NOTHING });
        // SAFETY: this use keeps the memory's owner alive and its release waiting, and whoever exposed it has given up
        // all references to it.
        unsafe { Memory::from_raw(start, self.region.descriptor.len, place) }
    }
}
