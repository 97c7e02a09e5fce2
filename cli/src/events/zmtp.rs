//! The publishing end of one ZeroMQ connection: ZMTP 3.0 with the NULL mechanism.
//!
//! A library's PUB socket sends the same to all, and drops what a subscriber is slow to take. Here each subscriber has a
//! stream of its own, which begins with the stored keys and waits for it.

use std::io::{self, ErrorKind::InvalidData};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;
/// A subscriber sends only its properties, topics and pings.
const MAX_INCOMING_BYTES: u64 = 64 << 10;
const MECHANISM: std::ops::Range<usize> = 12..32;

/// What a subscriber has sent.
#[derive(Debug, PartialEq)]
pub enum Incoming {
    /// It wants the messages whose topic starts with this.
    Subscription(Vec<u8>),
    /// With the bytes to answer.
    Ping(Vec<u8>),
    Other,
}

pub async fn shake_hands(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
    let mut ours = [0; 64];
    ours[..16].copy_from_slice(b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL");
    stream.write_all(&ours).await?;
    let mut theirs = [0; 64];
    stream.read_exact(&mut theirs[..11]).await?;
    if (theirs[0], theirs[9]) != (0xff, 0x7f) || theirs[10] < 3 {
        return Err(io::Error::new(InvalidData, "it does not speak ZeroMQ's protocol, version 3"));
    }
    stream.read_exact(&mut theirs[11..]).await?;
    if theirs[MECHANISM] != ours[MECHANISM] {
        return Err(io::Error::new(
            InvalidData,
            "it wants a ZeroMQ security mechanism, and only NULL is served",
        ));
    }
    stream.write_all(&frame(COMMAND, b"\x05READY\x0bSocket-Type\0\0\0\x03PUB")).await?;
    match read_frame(stream).await? {
        (true, body) if body.starts_with(b"\x05READY") => Ok(()),
        _ => Err(io::Error::new(InvalidData, "its ZeroMQ handshake has no READY")),
    }
}

pub async fn receive(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Incoming> {
    let (is_command, body) = read_frame(stream).await?;
    let subscription: &[u8] = if is_command { b"\x09SUBSCRIBE" } else { b"\x01" };
    // A ping has two bytes for a time to live, and then what the answer repeats.
    let context = body.strip_prefix(b"\x04PING").filter(|_| is_command).and_then(|rest| rest.get(2..));
    Ok(match (body.strip_prefix(subscription), context) {
        (Some(topic), _) => Incoming::Subscription(topic.into()),
        (_, Some(context)) => Incoming::Ping(frame(COMMAND, &[b"\x04PONG", context].concat())),
        _ => Incoming::Other,
    })
}

/// The bytes of a message with several frames.
pub fn message(frames: &[&[u8]]) -> Vec<u8> {
    let flags = |position| if position + 1 < frames.len() { MORE } else { 0 };
    frames
        .iter()
        .enumerate()
        .map(|(position, body)| frame(flags(position), body))
        .collect::<Vec<_>>()
        .concat()
}

fn frame(flags: u8, body: &[u8]) -> Vec<u8> {
    match u8::try_from(body.len()) {
        Ok(len) => [&[flags, len], body].concat(),
        Err(_) => [&[flags | LONG][..], &(body.len() as u64).to_be_bytes(), body].concat(),
    }
}

/// With whether it is a command.
async fn read_frame(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<(bool, Vec<u8>)> {
    let flags = stream.read_u8().await?;
    let len = if flags & LONG == 0 { stream.read_u8().await?.into() } else { stream.read_u64().await? };
    if len > MAX_INCOMING_BYTES {
        let cause = format!("a ZeroMQ frame has {len} bytes; the limit is {MAX_INCOMING_BYTES}");
        return Err(io::Error::new(InvalidData, cause));
    }
    let mut body = vec![0; len as usize];
    stream.read_exact(&mut body).await?;
    Ok((flags & COMMAND != 0, body))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn frames_are_read_or_refused() {
        let read = async |bytes: Vec<u8>| receive(&mut &bytes[..]).await.map_err(|error| error.kind());
        let topic = vec![7; 300];
        assert_eq!(read(frame(0, &[&[1], &topic[..]].concat())).await, Ok(Incoming::Subscription(topic)));
        assert_eq!(read(frame(COMMAND, b"\x09SUBSCRIBE")).await, Ok(Incoming::Subscription(Vec::new())));
        assert_eq!(
            read(frame(COMMAND, b"\x04PING\0\x09ab")).await,
            Ok(Incoming::Ping(b"\x04\x07\x04PONGab".into()))
        );
        assert_eq!(read(frame(COMMAND, b"\x04PING")).await, Ok(Incoming::Other));
        assert_eq!(read([LONG].into_iter().chain([0xff; 8]).collect()).await, Err(InvalidData));
        assert_eq!(read(vec![0, 9, 1]).await, Err(io::ErrorKind::UnexpectedEof));
    }
}
