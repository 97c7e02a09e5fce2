//! One connection between two endpoints, from either side.

use std::io;

use serde::{Serialize, de::DeserializeOwned};
use tokio::{io::AsyncReadExt, net::UnixStream, time::Instant};

use super::pipe;
use crate::{
    Engine, Plan, ReadOnly, TransferError, Writable,
    codec::malformed,
    fork::Uninherited,
    net::{self, BoxStream, Stream, unix},
    tcp::{
        frames,
        payload::{self, Limit},
    },
};

pub(super) enum Channel {
    Network(BoxStream),
    Local { socket: Uninherited<UnixStream>, outgoing: pipe::Sender, incoming: pipe::End },
}

/// The abstract socket of an endpoint. Only processes that share its boot and its network namespace find it.
pub(super) fn socket_name(endpoint: u64) -> String {
    format!("shardwell-direct-{endpoint:016x}")
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection")
}

async fn receive<T: DeserializeOwned>(stream: &mut dyn Stream) -> io::Result<T> {
    frames::receive(stream).await?.ok_or_else(closed)
}

impl Channel {
    /// Exchanges pipes over a socket whose handshake is over.
    pub async fn local(socket: UnixStream) -> io::Result<Self> {
        let (socket, outgoing) = (Uninherited::new(socket), pipe::Sender::new()?);
        unix::send(&socket, 0, &[outgoing.far_end()]).await?;
        let incoming =
            unix::receive(&socket).await?.1.pop().ok_or_else(|| malformed("the peer sent no pipe"))?;
        Ok(Self::Local { socket, outgoing, incoming: pipe::End::receiving(incoming)? })
    }

    pub fn socket(&mut self) -> io::Result<&mut UnixStream> {
        match self {
            Self::Local { socket, .. } => Ok(socket),
            Self::Network(_) => Err(malformed("GPU memory is only shared within a host")),
        }
    }

    pub fn messages(&mut self) -> &mut dyn Stream {
        match self {
            Self::Network(stream) => &mut **stream,
            Self::Local { socket, .. } => &mut **socket,
        }
    }

    fn incoming(&mut self) -> &mut dyn Stream {
        match self {
            Self::Network(stream) => &mut **stream,
            Self::Local { incoming, .. } => incoming,
        }
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        frames::send(self.messages(), message).await
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        receive(self.messages()).await
    }

    /// Sends a message and a payload. Through a pipe it then waits for the peer's next message, which says that the
    /// pages have been read.
    pub async fn send_with_payload<T: DeserializeOwned>(
        &mut self,
        engine: &Engine,
        message: &impl Serialize,
        plan: &Plan<'_, ReadOnly>,
        deadline: Instant,
    ) -> Result<Option<T>, TransferError> {
        let (frame, limit) = (frames::encode(message)?, Limit::strict(deadline));
        let (socket, outgoing) = match self {
            Self::Network(stream) => {
                return payload::send(&mut **stream, engine, &frame, plan, Vec::new, limit)
                    .await
                    .map(|()| None);
            }
            Self::Local { socket, outgoing, .. } => (&mut **socket, outgoing),
        };
        net::send(socket, &frame).await?;
        let mut loan = outgoing.begin(plan.len(), payload::is_unstaged(plan));
        tokio::select! {
            biased;
            sent = payload::send(loan.stream(), engine, &[], plan, Vec::new, limit) => sent?,
            // The pipe cannot show the peer's end, since this side holds both of its ends.
            _ = socket.read_u8() => return Err(closed().into()),
        }
        Ok(Some(receive(socket).await?))
    }

    pub async fn receive_payload(
        &mut self,
        engine: &Engine,
        plan: &Plan<'_, Writable>,
        deadline: Instant,
    ) -> Result<(), TransferError> {
        payload::receive(self.incoming(), engine, plan, &mut [], Limit::strict(deadline)).await
    }

    pub async fn discard_payload(&mut self, len: u64) -> io::Result<()> {
        tokio::io::copy(&mut self.incoming().take(len), &mut tokio::io::sink()).await.map(drop)
    }
}
