//! The first bytes on every connection. Each side sends `SHRDWELL`, the oldest and newest protocol version
//! that it speaks (two bytes each, little-endian) and a service number. This layout never changes.

use std::{io, ops::RangeInclusive, time::Duration};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{BoxStream, Network, within};
use crate::codec::malformed;

const MAGIC: &[u8; 8] = b"SHRDWELL";
const VERSIONS: RangeInclusive<u16> = 1..=1;
/// In an answer: the service asked for is not offered here.
const NO_SERVICE: u8 = 0;

const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// What a connection is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Service {
    Master = 1,
    Raft = 2,
    Node = 3,
    Data = 4,
    Rdma = 5,
}

/// Connects to `address` and agrees on a protocol.
pub async fn dial(network: &dyn Network, address: &str, service: Service) -> io::Result<BoxStream> {
    within(DIAL_TIMEOUT, async {
        let mut stream = network.connect(address).await?;
        send(&mut stream, service as u8).await?;
        let (versions, offered) = receive(&mut stream).await?;
        check_versions(&versions)?;
        if offered != service as u8 {
            let role = if matches!(service, Service::Master | Service::Raft) { "master" } else { "node" };
            return Err(incompatible(format!("the Shardwell process there is not a {role}")));
        }
        Ok(stream)
    })
    .await
}

pub(super) async fn answer(stream: &mut BoxStream, services: &[Service]) -> io::Result<Service> {
    within(ANSWER_TIMEOUT, async {
        let (versions, asked) = receive(stream).await?;
        let service = services.iter().copied().find(|service| *service as u8 == asked);
        // Answer before refusing, so that the other side can name the cause too.
        send(stream, service.map_or(NO_SERVICE, |service| service as u8)).await?;
        check_versions(&versions)?;
        service.ok_or_else(|| {
            incompatible(format!("the peer asked for service {asked}, which is not offered here"))
        })
    })
    .await
}

/// Whether an error means that trying the same peer again is pointless.
pub fn is_incompatible(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::Unsupported
}

fn incompatible(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, message)
}

fn check_versions(theirs: &RangeInclusive<u16>) -> io::Result<()> {
    if theirs.start() <= VERSIONS.end() && VERSIONS.start() <= theirs.end() {
        return Ok(());
    }
    let show = |versions: &RangeInclusive<u16>| format!("{} to {}", versions.start(), versions.end());
    let (theirs, ours) = (show(theirs), show(&VERSIONS));
    Err(incompatible(format!("the peer speaks protocol versions {theirs}, and this release speaks {ours}")))
}

async fn send(stream: &mut BoxStream, service: u8) -> io::Result<()> {
    let hello = [&MAGIC[..], &VERSIONS.start().to_le_bytes(), &VERSIONS.end().to_le_bytes(), &[service]];
    stream.write_all(&hello.concat()).await
}

async fn receive(stream: &mut BoxStream) -> io::Result<(RangeInclusive<u16>, u8)> {
    let mut hello = [0; 13];
    stream.read_exact(&mut hello).await?;
    let [magic @ .., a, b, c, d, service] = hello;
    if magic != *MAGIC {
        return Err(malformed("the peer does not speak Shardwell's protocol"));
    }
    Ok((u16::from_le_bytes([a, b])..=u16::from_le_bytes([c, d]), service))
}
