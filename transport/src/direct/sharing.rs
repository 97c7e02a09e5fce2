//! Passes a region of GPU memory to the process that will copy from it, and unmaps it there when it is released.
//!
//! With each export goes one end of a socket pair. The other end closes at the release, or when its process dies. So
//! a copy is valid if that end was still open after it.

use std::{
    collections::BTreeMap,
    io,
    net::Shutdown,
    ops::Range,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use parking_lot::Mutex;
use rustix::net::RecvFlags;
use tokio::{
    io::{AsyncReadExt, Interest, unix::AsyncFd},
    net::UnixStream,
};

use super::{
    blocking,
    messages::{Mapping, Serial, Share},
};
use crate::{
    TransferError,
    codec::malformed,
    cuda::{
        self,
        ipc::{self, Handle, Mapped},
    },
    fork::Uninherited,
    net::{self, unix},
    tcp::frames,
};

pub(super) struct Export {
    pub serial: Serial,
    ordinal: u32,
    start: u64,
    /// Engines that sleep map new GPU memory at the old addresses, without telling anybody.
    allocation: Option<u64>,
    handle: Handle,
    pieces: Vec<u64>,
    /// The end that stays here, and the one that importers get.
    ends: [Uninherited<std::os::unix::net::UnixStream>; 2],
}

impl Export {
    pub fn new(serial: Serial, ordinal: u32, range: Range<u64>) -> Result<Self, TransferError> {
        let (start, (handle, pieces)) = (range.start, Handle::of(ordinal, range)?);
        let ends = <[_; 2]>::from(std::os::unix::net::UnixStream::pair()?).map(Uninherited::new);
        Ok(Self { serial, ordinal, start, allocation: cuda::allocation_id(start), handle, pieces, ends })
    }

    pub fn is_current(&self) -> bool {
        cuda::allocation_id(self.start) == self.allocation
    }

    pub fn revoke(&self) {
        self.ends[0].shutdown(Shutdown::Both).ok();
    }

    pub async fn send(&self, socket: &mut UnixStream) -> Result<(), TransferError> {
        frames::send(socket, &(self.serial, &self.handle)).await?;
        unix::send(socket, 0, &[self.ends[1].as_fd()]).await?;
        for batch in self.pieces.chunks(unix::MAX_FILES) {
            let (ordinal, batch) = (self.ordinal, batch.to_vec());
            let export =
                move || batch.into_iter().map(|address| ipc::export_piece(ordinal, address)).collect();
            // A batch that cannot be exported goes empty, and the peer then takes another path.
            let files: Vec<OwnedFd> = blocking::<Result<_, _>>(export).await?.unwrap_or_default();
            unix::send(socket, 0, &Vec::from_iter(files.iter().map(AsFd::as_fd))).await?;
            // Descriptors in flight count against the limit on open ones.
            socket.read_u8().await?;
        }
        Ok(())
    }
}

pub(super) struct Import {
    mapped: Result<Mapped, String>,
    signal: AsyncFd<OwnedFd>,
}

impl Import {
    /// Where this process sees the region, or why it cannot.
    pub fn range(&self) -> Result<Range<u64>, String> {
        self.mapped.as_ref().map_err(Clone::clone)?.range().ok_or_else(|| "not all of it was shared".into())
    }

    pub fn is_revoked(&self) -> bool {
        let peeked =
            rustix::net::recv(self.signal.get_ref(), &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        peeked != Err(rustix::io::Errno::AGAIN)
    }
}

/// By export, and the GPU that it is mapped for.
type Table = BTreeMap<(Serial, u32), Arc<Import>>;

#[derive(Clone, Default)]
pub(super) struct Imports(Arc<Mutex<Table>>);

impl Imports {
    pub fn get(&self, serial: Serial, ordinal: u32) -> Option<Arc<Import>> {
        self.0.lock().get(&(serial, ordinal)).cloned()
    }

    pub fn mapping(&self, serial: Serial, ordinal: u32) -> Mapping {
        match self.get(serial, ordinal).map(|import| import.range()) {
            None => Mapping::Missing,
            Some(Ok(_)) => Mapping::Ready,
            Some(Err(cause)) => Mapping::Impossible(cause),
        }
    }

    pub fn clear(&self) {
        let imports = std::mem::take(&mut *self.0.lock());
        drop(imports);
    }

    /// The other side of [`Export::send`]. A failure to map is kept too, so that it is not tried again.
    pub async fn receive(&self, socket: &mut UnixStream, ordinal: u32) -> io::Result<Serial> {
        let (serial, handle): Share = frames::receive(socket).await?.ok_or(io::ErrorKind::UnexpectedEof)?;
        let signal =
            unix::receive(socket).await?.1.pop().ok_or_else(|| malformed("an export lacks its socket"))?;
        let batches = handle.pieces().div_ceil(unix::MAX_FILES);
        let mut mapped = blocking(move || Mapped::open(ordinal, handle)).await?;
        for _ in 0..batches {
            let (_, files) = unix::receive(socket).await?;
            mapped =
                blocking(move || mapped.and_then(|mut so_far| so_far.add_pieces(&files).map(|()| so_far)))
                    .await?;
            net::send(socket, &[0]).await?;
        }
        // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it is registered.
        let signal = unsafe { AsyncFd::register_with_interest(signal, Interest::READABLE) }?;
        let import = Arc::new(Import { mapped: mapped.map_err(|error| error.to_string()), signal });
        let is_first =
            Arc::ptr_eq(self.0.lock().entry((serial, ordinal)).or_insert_with(|| import.clone()), &import);
        let imports = self.clone();
        tokio::spawn(async move {
            if is_first {
                drop(import.signal.readable().await);
                imports.0.lock().remove(&(serial, ordinal));
            }
            // Unmapping may wait for the GPU.
            blocking(move || drop(import)).await
        });
        Ok(serial)
    }
}
