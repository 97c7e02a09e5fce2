//! The first bytes on every connection.
//!
//! 1. Each side sends `SHRDWELL`, the oldest and newest protocol version that it speaks (two bytes each,
//!    little-endian) and a service number. This much never changes. The connection uses the newest version that both
//!    speak.
//! 2. A byte of terms follows, which must be equal on both sides, and with a token 32 random bytes.
//! 3. With TLS, its handshake runs.
//! 4. With a token, the dialler sends its proof: a keyed hash of all the above. The server answers with its own,
//!    or with zeros to refuse. The dialler goes first, so that a stranger gets nothing to test guesses against.
//!    The proof alone tells the server which token it is. If that may not use the service, a third hash says so.

use std::{io, ops::RangeInclusive, sync::Arc, time::Duration};

use ring::rand::SecureRandom;
use shardwell_store::catalog::NEWEST_VERSION;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use super::{
    BoxStream, Credentials, Followed, Identity, Network, Service, Tls, Token,
    refusal::{denied, forbidden, incompatible},
    send, within,
};
use crate::codec::malformed;

const MAGIC: &[u8; 8] = b"SHRDWELL";
/// Version 2 has other messages for [`Service::Master`] and [`Service::Rdma`]. The rest are the same in both.
const VERSIONS: RangeInclusive<u16> = 1..=NEWEST_VERSION;
/// In an answer: the service asked for is not offered here.
const NO_SERVICE: u8 = 0;

const TOKEN: u8 = 1;
const TLS: u8 = 2;
const CERTIFICATES: u8 = 4;

const DIALLER: &str = "shardwell handshake 1 dialler";
const SERVER: &str = "shardwell handshake 1 server";
const FORBIDDEN: &str = "shardwell handshake 1 forbidden";
const DIFFERENT_TOKENS: &str = "the two sides have different tokens";

/// For each trip, more or less: a token adds one, and so does TLS.
const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// What a server and its caller have settled on.
#[derive(Debug, Clone)]
pub struct Agreement {
    pub service: Service,
    pub version: u16,
    pub caller: Identity,
}

/// Connects to `address`, and has both sides prove themselves. Returns the protocol version that they agreed on too.
pub async fn dial(network: &dyn Network, address: &str, service: Service) -> io::Result<(BoxStream, u16)> {
    let (token, tls) = current(network.credentials());
    let trips = 1 + u32::from(token.is_some()) + u32::from(tls.is_some());
    let dialling = async {
        let mut stream = network.connect(address).await?;
        let (version, mut transcript) =
            open(&mut stream, service, terms(token.as_ref(), tls.as_deref())).await?;
        if let Some(tls) = &tls {
            let binding;
            (stream, binding) = tls.connect(stream, address).await?;
            transcript.extend(binding);
        }
        prove_first(&mut stream, service, token.as_ref(), &transcript).await.map(|()| (stream, version))
    };
    // A slow name server is not the peer's fault, so its time does not count.
    network.look_up(address).await?;
    // Boxed, since a TLS handshake is large and would weigh on every call that might dial.
    within(trips * DIAL_TIMEOUT, Box::pin(dialling)).await
}

pub(super) async fn answer(
    mut stream: BoxStream,
    services: &[Service],
    credentials: &Credentials,
) -> io::Result<(Agreement, BoxStream)> {
    let (token, tls) = current(credentials);
    let answering = async {
        let terms = terms(token.as_ref(), tls.as_deref());
        let (service, version, mut transcript) = reply(&mut stream, services, terms).await?;
        if let Some(tls) = &tls {
            let binding;
            (stream, binding) = tls.accept(stream).await?;
            transcript.extend(binding);
        }
        let caller = prove_second(&mut stream, service, credentials, &transcript).await?;
        Ok((Agreement { service, version, caller }, stream))
    };
    within(ANSWER_TIMEOUT, Box::pin(answering)).await
}

/// The same on a Unix socket, which needs no TLS.
pub(crate) async fn dial_locally(
    stream: &mut impl Duplex,
    service: Service,
    token: Option<&Token>,
) -> io::Result<()> {
    let (_, transcript) = open(stream, service, terms(token, None)).await?;
    prove_first(stream, service, token, &transcript).await
}

pub(crate) async fn answer_locally(
    stream: &mut impl Duplex,
    service: Service,
    credentials: &Credentials,
) -> io::Result<Identity> {
    let (.., transcript) = reply(stream, &[service], terms(credentials.token().as_ref(), None)).await?;
    prove_second(stream, service, credentials, &transcript).await
}

fn current(credentials: &Credentials) -> (Option<Token>, Option<Arc<Tls>>) {
    (credentials.token(), credentials.tls.as_ref().map(Followed::get))
}

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Duplex for S {}

/// Returns the agreed version, and both hellos.
async fn open(stream: &mut impl Duplex, service: Service, terms: u8) -> io::Result<(u16, Vec<u8>)> {
    let mut transcript = hello(service as u8, terms)?;
    send(stream, &transcript).await?;
    let (versions, offered) = receive_head(stream, &mut transcript).await?;
    let version = agree(&versions)?;
    if offered != service as u8 {
        let role = match service {
            Service::Master | Service::Raft => "master",
            Service::Direct => "direct endpoint",
            _ => "node",
        };
        return Err(incompatible(format!("the Shardwell process there is not a {role}")));
    }
    receive_terms(stream, terms, &mut transcript).await.map(|()| (version, transcript))
}

async fn reply(
    stream: &mut impl Duplex,
    services: &[Service],
    terms: u8,
) -> io::Result<(Service, u16, Vec<u8>)> {
    let mut transcript = Vec::new();
    let (versions, asked) = receive_head(stream, &mut transcript).await?;
    let service = services.iter().copied().find(|service| *service as u8 == asked);
    // Read first, since closing on unread bytes would reset the connection and could lose the answer.
    let agreed = match agree(&versions) {
        Ok(version) => receive_terms(stream, terms, &mut transcript).await.map(|()| version),
        Err(mismatch) => Err(mismatch),
    };
    // Answer before refusing, so that the other side can name the cause too.
    let ours = hello(service.map_or(NO_SERVICE, |service| service as u8), terms)?;
    send(stream, &ours).await?;
    transcript.extend(ours);
    let absent = || incompatible(format!("the peer asked for service {asked}, which is not offered here"));
    agreed.and_then(|version| Ok((service.ok_or_else(absent)?, version, transcript)))
}

async fn prove_first(
    stream: &mut impl Duplex,
    service: Service,
    token: Option<&Token>,
    transcript: &[u8],
) -> io::Result<()> {
    let Some(token) = token else { return Ok(()) };
    send(stream, token.prove(DIALLER, transcript).as_bytes()).await?;
    match receive_proof(stream).await? {
        proof if token.prove(SERVER, transcript) == proof => Ok(()),
        proof if token.prove(FORBIDDEN, transcript) == proof => {
            Err(forbidden(format!("this token's grant does not allow {}", describe(service))))
        }
        _ => Err(denied(DIFFERENT_TOKENS)),
    }
}

/// Every door's callers pass here, so none can forget to ask whether they may use it.
async fn prove_second(
    stream: &mut impl Duplex,
    service: Service,
    credentials: &Credentials,
    transcript: &[u8],
) -> io::Result<Identity> {
    let proof = if credentials.tokens.is_some() { receive_proof(stream).await? } else { [0; 32] };
    let Some(caller) = credentials.identify(|token| token.prove(DIALLER, transcript) == proof) else {
        send(stream, &[0; 32]).await.ok();
        return Err(denied(DIFFERENT_TOKENS));
    };
    let may_enter = caller.grant.may_use(service);
    if let Some(token) = &caller.token {
        send(stream, token.prove(if may_enter { SERVER } else { FORBIDDEN }, transcript).as_bytes()).await?;
    }
    match may_enter {
        true => Ok(caller),
        false => Err(caller.grant.refuse(format_args!("does not allow {}", describe(service)))),
    }
}

async fn receive_proof(stream: &mut impl Duplex) -> io::Result<[u8; 32]> {
    let mut proof = [0; 32];
    stream.read_exact(&mut proof).await.map(|_| proof)
}

fn describe(service: Service) -> &'static str {
    match service {
        Service::Master | Service::Node | Service::Data => "requests",
        Service::Raft => "acting as a master",
        Service::Rdma => "RDMA",
        Service::Segment => "mapping a node's memory",
        Service::Direct => "direct transfers",
    }
}

/// The newest version that both sides speak.
fn agree(theirs: &RangeInclusive<u16>) -> io::Result<u16> {
    if theirs.start() <= VERSIONS.end() && VERSIONS.start() <= theirs.end() {
        return Ok(*theirs.end().min(VERSIONS.end()));
    }
    let show = |versions: &RangeInclusive<u16>| format!("{} to {}", versions.start(), versions.end());
    let (theirs, ours) = (show(theirs), show(&VERSIONS));
    Err(incompatible(format!("the peer speaks protocol versions {theirs}, and this release speaks {ours}")))
}

fn terms(token: Option<&Token>, tls: Option<&Tls>) -> u8 {
    let secrecy = tls.map_or(0, |tls| if tls.has_certificates { TLS | CERTIFICATES } else { TLS });
    token.map_or(0, |_| TOKEN) | secrecy
}

fn hello(service: u8, terms: u8) -> io::Result<Vec<u8>> {
    let mut nonce = vec![0; nonce_len(terms)];
    if !nonce.is_empty() {
        ring::rand::SystemRandom::new().fill(&mut nonce).map_err(|_| io::Error::other("no randomness"))?;
    }
    let (oldest, newest) = (VERSIONS.start().to_le_bytes(), VERSIONS.end().to_le_bytes());
    Ok([&MAGIC[..], &oldest, &newest, &[service, terms], &nonce].concat())
}

fn nonce_len(terms: u8) -> usize {
    if terms & TOKEN == 0 { 0 } else { 32 }
}

async fn receive_head(
    stream: &mut impl Duplex,
    transcript: &mut Vec<u8>,
) -> io::Result<(RangeInclusive<u16>, u8)> {
    let mut head = [0; 13];
    stream.read_exact(&mut head).await?;
    transcript.extend(head);
    let [magic @ .., a, b, c, d, service] = head;
    if magic != *MAGIC {
        return Err(malformed("the peer does not speak Shardwell's protocol"));
    }
    Ok((u16::from_le_bytes([a, b])..=u16::from_le_bytes([c, d]), service))
}

async fn receive_terms(stream: &mut impl Duplex, ours: u8, transcript: &mut Vec<u8>) -> io::Result<()> {
    let theirs = stream.read_u8().await?;
    let mut nonce = vec![0; nonce_len(theirs)];
    stream.read_exact(&mut nonce).await?;
    transcript.extend([theirs].into_iter().chain(nonce));
    let named = [
        (TOKEN, "a token (SHARDWELL_TOKEN)"),
        (TLS, "TLS (SHARDWELL_TLS)"),
        (CERTIFICATES, "certificates (SHARDWELL_TLS_CA)"),
        (u8::MAX, "terms of a later release"),
    ];
    match named.into_iter().find(|(term, _)| (ours ^ theirs) & term != 0) {
        None => Ok(()),
        Some((term, what)) if theirs & !ours & term != 0 => {
            Err(denied(format!("the peer uses {what}, and this side does not")))
        }
        Some((_, what)) => Err(denied(format!("this side uses {what}, and the peer does not"))),
    }
}
