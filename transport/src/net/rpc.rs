//! tarpc over a [`Stream`](super::Stream), with bounded frames.

use std::{
    io,
    marker::PhantomData,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::{Bytes, BytesMut};
use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use shardwell_store::limits::MAX_FRAME_BYTES;
use tarpc::{
    ChannelError, ClientMessage, Response, ServerError,
    client::{self, RpcError},
    context::{self, Context},
    server::{BaseChannel, Channel, InFlightRequest},
};
use tokio::task::JoinSet;
use tokio_util::codec::{Decoder, Encoder, Framed, LengthDelimitedCodec};

use super::{
    BoxStream, Followed, Network, Service, Token, denied, dial, eagerly, is_denied, is_forbidden,
    refusal::forbidden, within,
};
use crate::codec::{self, malformed};

/// Requests that one connection may have in progress. A tarpc client stops at 1000.
const MAX_IN_FLIGHT: usize = 4096;
/// Callers time requests out themselves, on a clock that can be simulated. This only backs them up.
const BACKSTOP: Duration = Duration::from_secs(600);

/// The calling end of a connection.
pub trait Caller: Clone + Send + Sync + 'static {
    /// `version` is the protocol version that the two sides agreed on.
    fn start(stream: BoxStream, version: u16) -> Self;
}

/// A connection to one server, made on first use and made anew after any failure.
pub struct Link<C> {
    network: Arc<dyn Network>,
    address: String,
    service: Service,
    current: Mutex<Option<Arc<Connection<C>>>>,
}

type Dialled<C> = Result<C, Arc<io::Error>>;

struct Connection<C> {
    /// Shared, so that dialling survives the cancellation of the call that began it.
    channel: Shared<BoxFuture<'static, Dialled<C>>>,
    /// When the oldest call since the last answer began.
    waiting_since: Mutex<Option<tokio::time::Instant>>,
    /// A new token gets a new connection at once, since the server closes this one when it forgets the old.
    tokens: Option<Followed<Vec<Token>>>,
}

impl<C: Caller> Link<C> {
    pub fn new(network: Arc<dyn Network>, address: &str, service: Service) -> Self {
        Self { network, address: address.into(), service, current: Mutex::default() }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Ends the connection once its calls have ended. The next call makes another.
    pub fn close(&self) {
        *self.current.lock() = None;
    }

    /// Makes one call through the generated client `S`, giving up after `limit`.
    pub async fn call<S, T, F>(&self, limit: Duration, request: impl FnOnce(S, Context) -> F) -> io::Result<T>
    where
        F: Future<Output = Result<T, RpcError>>,
        S: From<C>,
    {
        let connection = self.connection(limit);
        let answer = within(limit, async {
            let dialled = connection.channel.clone().await;
            let channel = dialled.map_err(|error| match is_denied(&error) {
                true => denied(error.to_string()),
                false => io::Error::new(error.kind(), error.to_string()),
            })?;
            let mut context = context::current();
            context.deadline = Instant::now() + BACKSTOP;
            eagerly(request(channel.into(), context)).await.map_err(|error| match error {
                RpcError::Server(refusal) => as_sent(refusal),
                other => io::Error::other(other),
            })
        })
        .await;
        let is_open = || matches!(connection.channel.peek(), Some(Ok(_)));
        match &answer {
            Err(error) if !(is_forbidden(error) && is_open()) => {
                self.current.lock().take_if(|current| Arc::ptr_eq(current, &connection));
            }
            _ => *connection.waiting_since.lock() = None,
        }
        answer
    }

    fn connection(&self, limit: Duration) -> Arc<Connection<C>> {
        let (mut current, now) = (self.current.lock(), tokio::time::Instant::now());
        // Callers that give up early see no error, so a stalled stream is also noticed here.
        current.take_if(|connection| now - *connection.waiting_since.lock().get_or_insert(now) > limit);
        current.take_if(|connection| connection.tokens.as_ref().is_some_and(Followed::has_changed));
        let dial = || {
            let tokens = self.network.credentials().tokens.as_ref().map(Followed::watch);
            let (network, address, service) = (self.network.clone(), self.address.clone(), self.service);
            let channel = async move {
                let (stream, version) = dial(&*network, &address, service).await?;
                Ok(C::start(stream, version))
            };
            let channel: Shared<BoxFuture<'static, Dialled<C>>> = channel.boxed().shared();
            // A handshake that stopped with its caller would hold one of the server's few places for strangers.
            tokio::spawn(channel.clone());
            Arc::new(Connection { channel, waiting_since: Mutex::new(Some(now)), tokens })
        };
        current.get_or_insert_with(dial).clone()
    }
}

/// For a service whose messages are the same in every version. The connection ends with the last clone.
impl<Request, Reply> Caller for client::Channel<Request, Reply>
where
    Request: Serialize + Send + 'static,
    Reply: DeserializeOwned + Send + 'static,
{
    fn start(stream: BoxStream, _: u16) -> Self {
        let transport =
            Framed::new(stream, Frames::<Response<Reply>, ClientMessage<Request>>::new(|_| Ok(())));
        let client::NewClient { client, dispatch } = client::new(client::Config::default(), transport);
        tokio::spawn(async move {
            if let Err(error) = dispatch.await {
                tracing::debug!("a connection ended: {error}");
            }
        });
        client
    }
}

/// How a server tells of a request that the caller's grant does not allow, whatever the method's answer is.
pub fn refusal(error: io::Error) -> ServerError {
    ServerError::new(error.kind(), error.to_string())
}

/// tarpc encodes an error's kind as a signed number and decodes it as an unsigned one, so it arrives as another kind.
fn as_sent(ServerError { kind, detail, .. }: ServerError) -> io::Error {
    let was = |sent| {
        let arrived =
            codec::encode(&ServerError::new(sent, String::new())).and_then(|bytes| codec::decode(&bytes));
        arrived.is_ok_and(|arrived: ServerError| arrived.kind == kind)
    };
    match [io::ErrorKind::PermissionDenied, io::ErrorKind::ConnectionRefused]
        .into_iter()
        .find(|sent| was(*sent))
    {
        Some(io::ErrorKind::PermissionDenied) => forbidden(detail),
        sent => io::Error::new(sent.unwrap_or(io::ErrorKind::Other), detail),
    }
}

/// Answers requests until the stream ends. `execute` is `|request| request.execute(server.clone().serve())`.
pub async fn serve<Request, Reply, F>(
    stream: BoxStream,
    execute: impl Fn(InFlightRequest<Request, Reply>) -> F,
) -> io::Result<()>
where
    Request: DeserializeOwned,
    Reply: Serialize,
    F: Future<Output = ()> + Send + 'static,
{
    let transport =
        Framed::new(stream, Frames::<ClientMessage<Request>, Response<Reply>>::new(check_deadline));
    let mut requests = std::pin::pin!(BaseChannel::with_defaults(transport).requests());
    let (mut running, mut is_busy) = (JoinSet::new(), false);
    loop {
        let since = tokio::time::Instant::now();
        let next = if is_busy { eagerly(requests.next()).await } else { requests.next().await };
        let Some(request) = next else { return Ok(()) };
        // Requests this close together will probably be followed by another.
        is_busy = since.elapsed() < super::polling::WINDOW;
        let request = request.map_err(|error| match &error {
            ChannelError::Read(cause) => io::Error::new(cause.kind(), cause.to_string()),
            _ => io::Error::other(error),
        })?;
        while running.try_join_next().is_some() {}
        if running.len() >= MAX_IN_FLIGHT {
            return Err(malformed(format!("more than {MAX_IN_FLIGHT} requests are in flight")));
        }
        // Most lookups end at once, and then need no task.
        let mut answering = Box::pin(execute(request));
        if futures::poll!(&mut answering).is_pending() {
            running.spawn(answering);
        }
    }
}

/// tarpc adds a request's deadline to the clock while decoding it, and panics if that overflows.
fn check_deadline(frame: &[u8]) -> io::Result<()> {
    const REQUEST: u32 = 0;
    if codec::decode_prefix::<u32>(frame)? == REQUEST
        && codec::decode_prefix::<(u32, Duration)>(frame)?.1 > BACKSTOP
    {
        return Err(malformed("a request has an absurd deadline"));
    }
    Ok(())
}

struct Frames<In, Out> {
    lengths: LengthDelimitedCodec,
    check: fn(&[u8]) -> io::Result<()>,
    types: PhantomData<fn(Out) -> In>,
}

impl<In, Out> Frames<In, Out> {
    fn new(check: fn(&[u8]) -> io::Result<()>) -> Self {
        let lengths = LengthDelimitedCodec::builder().max_frame_length(MAX_FRAME_BYTES).new_codec();
        Self { lengths, check, types: PhantomData }
    }
}

impl<In: DeserializeOwned, Out> Decoder for Frames<In, Out> {
    type Item = In;
    type Error = io::Error;

    fn decode(&mut self, bytes: &mut BytesMut) -> io::Result<Option<In>> {
        let Some(frame) = self.lengths.decode(bytes)? else { return Ok(None) };
        (self.check)(&frame)?;
        codec::decode(&frame).map(Some)
    }
}

impl<In, Out: Serialize> Encoder<Out> for Frames<In, Out> {
    type Error = io::Error;

    fn encode(&mut self, message: Out, bytes: &mut BytesMut) -> io::Result<()> {
        let mut frame = Vec::with_capacity(256);
        frame.extend([0; 4]);
        codec::encode_into(&mut frame, &message)?;
        let len = frame.len() - 4;
        if len > MAX_FRAME_BYTES {
            let cause = format!("a message has {len} bytes; the limit is {MAX_FRAME_BYTES}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        frame[..4].copy_from_slice(&(len as u32).to_be_bytes());
        match bytes.is_empty() {
            // This saves a copy, and lets the last message's room go. A leader would keep a whole map's for every client.
            true => *bytes = Bytes::from(frame).into(),
            false => bytes.extend_from_slice(&frame),
        }
        Ok(())
    }
}
