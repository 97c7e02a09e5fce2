//! Streams that pass everything on to another.

use std::{
    io::{self, IoSlice, IoSliceMut},
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Stream;

pub(super) trait Wrapper: Send + Unpin {
    type Inner: Stream + ?Sized;

    fn inner(&self) -> &Self::Inner;

    fn inner_mut(&mut self) -> &mut Self::Inner;

    /// A read has ended.
    fn note_read(&self) {}

    /// A write has ended.
    fn note_write(&self) {}
}

pub(super) struct Wrapped<W>(pub W);

impl<W: Wrapper> Wrapped<W> {
    fn pass<T>(&mut self, note: fn(&W), poll: impl FnOnce(Pin<&mut W::Inner>) -> Poll<T>) -> Poll<T> {
        poll(Pin::new(self.0.inner_mut())).map(|result| {
            note(&self.0);
            result
        })
    }
}

impl<W: Wrapper> AsyncRead for Wrapped<W> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.pass(W::note_read, |inner| inner.poll_read(cx, buffer))
    }
}

impl<W: Wrapper> AsyncWrite for Wrapped<W> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.pass(W::note_write, |inner| inner.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.pass(W::note_write, |inner| inner.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        self.0.inner().is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.0.inner_mut()).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.0.inner_mut()).poll_shutdown(cx)
    }
}

impl<W: Wrapper> Stream for Wrapped<W> {
    fn poll_read_vectored(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        self.pass(W::note_read, |inner| inner.get_mut().poll_read_vectored(cx, buffers))
    }

    fn peer(&self) -> String {
        self.0.inner().peer()
    }
}
