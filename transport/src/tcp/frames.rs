//! Small messages on a data stream: a four-byte length, and that many bytes.

use std::io;

use serde::{Serialize, de::DeserializeOwned};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use super::STALL_TIMEOUT;
use crate::{
    codec::{self, malformed},
    net::{self, within},
};

const MAX_BYTES: usize = 8 << 20;

pub(crate) fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; 4];
    codec::encode_into(&mut frame, message)?;
    let len = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&len.to_le_bytes());
    Ok(frame)
}

pub(crate) async fn send(
    stream: &mut (impl AsyncWrite + Unpin + ?Sized),
    message: &impl Serialize,
) -> io::Result<()> {
    net::send(stream, &encode(message)?).await
}

/// `None` if the stream ends first.
pub(crate) async fn receive<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin + ?Sized),
) -> io::Result<Option<T>> {
    let len = match stream.read_u32_le().await {
        Ok(len) => len as usize,
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        Err(error) => return Err(error),
    };
    if len > MAX_BYTES {
        return Err(malformed(format!("a data header has {len} bytes; the limit is {MAX_BYTES}")));
    }
    let mut frame = vec![0; len];
    within(STALL_TIMEOUT, stream.read_exact(&mut frame)).await?;
    codec::decode(&frame).map(Some)
}
