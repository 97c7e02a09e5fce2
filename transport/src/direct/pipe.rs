//! The payload between two processes of one host. The sender lends its pages to a pipe, so the receiver's read is the
//! only copy, and neither side gets any access to the other's memory.

use std::{
    io::{self, IoSlice, IoSliceMut},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    pin::Pin,
    task::{Context, Poll, ready},
};

use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf, unix::AsyncFd};

use crate::{fork::Uninherited, net::Stream};

/// Each fill costs a wake-up on both sides. But all of a user's pipes share 64 MiB by default.
const PIPE_BYTES: usize = 512 << 10;

/// One end of a pipe.
pub(super) struct End {
    file: AsyncFd<Uninherited<OwnedFd>>,
    /// Whether writes lend their pages.
    lends: bool,
}

impl End {
    fn new(file: OwnedFd, interest: Interest) -> io::Result<Self> {
        // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it is registered.
        let file = unsafe { AsyncFd::register_with_interest(Uninherited::new(file), interest) }?;
        Ok(Self { file, lends: false })
    }

    pub fn receiving(file: OwnedFd) -> io::Result<Self> {
        Self::new(file, Interest::READABLE)
    }
}

pub(super) struct Sender {
    end: End,
    /// For taking back what the receiver has not read.
    far_end: Uninherited<OwnedFd>,
    is_grown: bool,
}

/// Pages stay in the pipe, and show every change to them, until they are read. Dropping this takes them back.
pub(super) struct Loan<'a>(&'a mut Sender);

impl Sender {
    pub fn new() -> io::Result<Self> {
        let (far_end, end) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        Ok(Self {
            end: End::new(end, Interest::WRITABLE)?,
            far_end: Uninherited::new(far_end),
            is_grown: false,
        })
    }

    pub fn far_end(&self) -> BorrowedFd<'_> {
        self.far_end.as_fd()
    }

    /// For a payload of `len` bytes. Unless it `lends`, the pipe gets a copy.
    pub fn begin(&mut self, len: u64, lends: bool) -> Loan<'_> {
        if len >= PIPE_BYTES as u64 / 2 && !std::mem::replace(&mut self.is_grown, true) {
            // Over the user's quota it stays small, and is only slower.
            fcntl_setpipe_size(self.far_end.as_fd(), PIPE_BYTES).ok();
        }
        self.end.lends = lends;
        Loan(self)
    }
}

impl Loan<'_> {
    pub fn stream(&mut self) -> &mut End {
        &mut self.0.end
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let file = self.0.far_end.as_fd();
        // One read takes all, so the receiver finds its payload cut short, and never with a gap.
        if let Ok(left @ 1..) = rustix::io::ioctl_fionread(file) {
            rustix::io::read(file, &mut vec![0; left as usize]).ok();
        }
    }
}

impl Stream for End {
    fn poll_read_vectored(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut ready = ready!(self.file.poll_read_ready(cx))?;
            if let Ok(read) = ready.try_io(|file| Ok(rustix::io::readv(file.get_ref().as_fd(), buffers)?)) {
                return Poll::Ready(read);
            }
        }
    }
}

impl AsyncRead for End {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = ready!(self.poll_read_vectored(cx, &mut [IoSliceMut::new(buffer.initialize_unfilled())]))?;
        buffer.advance(read);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for End {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let write =
            |file: &AsyncFd<Uninherited<OwnedFd>>| match self.lends.then(|| lend(file.as_raw_fd(), slices)) {
                Some(Ok(lent)) => Ok(lent),
                Some(Err(full)) if full.kind() == io::ErrorKind::WouldBlock => Err(full),
                // Some sandboxes forbid the call, and some memory cannot be lent.
                _ => Ok(rustix::io::writev(file.get_ref().as_fd(), slices)?),
            };
        loop {
            if let Ok(written) = ready!(self.file.poll_write_ready(cx))?.try_io(write) {
                return Poll::Ready(written);
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

fn lend(pipe: i32, slices: &[IoSlice<'_>]) -> io::Result<usize> {
    // SAFETY: an `IoSlice` has the layout of an `iovec`. On a pipe's writing end the call only takes references to
    // the pages, which the kernel keeps alive by itself.
    let lent = unsafe { libc::vmsplice(pipe, slices.as_ptr().cast(), slices.len(), libc::SPLICE_F_NONBLOCK) };
    usize::try_from(lent).map_err(|_| io::Error::last_os_error())
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn what_was_not_read_when_a_loan_ends_never_arrives() {
        let mut sender = Sender::new().unwrap();
        let mut receiver = End::receiving(sender.far_end().try_clone_to_owned().unwrap()).unwrap();
        let (pages, mut first, mut rest) = (vec![7; 20_000], [0; 5000], Vec::new());
        let mut loan = sender.begin(20_000, true);
        loan.stream().write_all(&pages).await.unwrap();
        receiver.read_exact(&mut first).await.unwrap();
        drop(loan);
        drop(sender);
        receiver.read_to_end(&mut rest).await.unwrap();
        assert_eq!((first, rest), ([7; 5000], Vec::new()));
    }
}
