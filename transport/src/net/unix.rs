//! Abstract Unix sockets, over which processes of one host pass descriptors.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{BorrowedFd, OwnedFd},
        linux::net::SocketAddrExt,
        unix::net::SocketAddr,
    },
};

use futures::future::BoxFuture;
use rustix::{
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
        SendFlags,
    },
    process::geteuid,
};
use tokio::{
    io::Interest,
    net::{UnixListener, UnixStream},
};

use super::{Door, Stream, denied};
use crate::fork::Uninherited;

/// Descriptors in one message.
pub(crate) const MAX_FILES: usize = 64;

pub(crate) fn listen(name: &str) -> io::Result<Uninherited<UnixListener>> {
    let listener = std::os::unix::net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true)?;
    Ok(Uninherited::new(UnixListener::from_std(listener)?))
}

pub(crate) async fn connect(name: &str) -> io::Result<UnixStream> {
    UnixStream::connect(format!("\0{name}")).await
}

impl Door for Uninherited<UnixListener> {
    type Connection = UnixStream;

    fn accept(&mut self) -> BoxFuture<'_, io::Result<(UnixStream, String)>> {
        Box::pin(async { Ok((UnixListener::accept(self).await?.0, "this host".into())) })
    }
}

impl Stream for UnixStream {}

pub(crate) fn check_user(stream: &UnixStream) -> io::Result<()> {
    let (theirs, ours) = (stream.peer_cred()?.uid(), geteuid().as_raw());
    if theirs == ours {
        return Ok(());
    }
    Err(denied(format!("the other process is user {theirs}, not {ours}")))
}

/// Sends a word, with at most [`MAX_FILES`] descriptors.
pub(crate) async fn send(stream: &UnixStream, word: u64, files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let attempt = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        let word = word.to_le_bytes();
        Ok(rustix::net::sendmsg(stream, &[IoSlice::new(&word)], &mut control, SendFlags::NOSIGNAL)?)
    };
    stream.async_io(Interest::WRITABLE, attempt).await.map(drop)
}

pub(crate) async fn receive(stream: &UnixStream) -> io::Result<(u64, Vec<OwnedFd>)> {
    let attempt = || {
        let (mut word, mut space) =
            ([0; 8], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(&mut word)];
        if rustix::net::recvmsg(stream, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes != word.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let files = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(files) => Some(files.collect()),
            _ => None,
        });
        Ok((u64::from_le_bytes(word), files.unwrap_or_default()))
    };
    stream.async_io(Interest::READABLE, attempt).await
}
