//! Answers an endpoint's peers.

use std::{io, sync::Arc};

use futures::future::{BoxFuture, OptionFuture};
use tokio::{net::UnixStream, time::Instant};

use super::{
    Core, Reach,
    channel::{Channel, socket_name},
    mapped,
    messages::{Answer, Ask, Reply},
};
use crate::{
    TransferError,
    codec::malformed,
    net::{self, Agreement, Capacity, Credentials, Listener, Service, Stranger, unix, within},
    rdma,
    tcp::{self, MAX_PAYLOAD_BYTES, Piece, REQUEST_TIMEOUT, STALL_TIMEOUT, frames},
};

impl Core {
    /// Serves peers for as long as the result runs.
    pub fn serve(self: &Arc<Self>, listener: Box<dyn Listener>) -> io::Result<BoxFuture<'static, ()>> {
        let door = self.settings.is_sharing.then(|| unix::listen(&socket_name(self.id))).transpose()?;
        let [core, for_network, for_host] = [(); 3].map(|()| self.clone());
        let over_network = move |Agreement { service, version, .. }, stream| {
            let core = for_network.clone();
            async move {
                match service {
                    Service::Rdma => rdma::serve_direct(stream, version, &core).await,
                    _ => core.converse(Channel::Network(stream)).await,
                }
            }
        };
        let within_host = move |socket, stranger| for_host.clone().host_visit(socket, stranger);
        Ok(Box::pin(async move {
            let credentials = core.credentials();
            tokio::join!(
                net::serve(listener, credentials, &[Service::Direct, Service::Rdma], over_network),
                OptionFuture::from(door.map(|door| net::admit(door, Capacity::Half, within_host))),
                core.sweep(),
            );
        }))
    }

    /// Regions have no namespace, so an endpoint serves only the tokens that are its own.
    fn credentials(&self) -> Credentials {
        Credentials { grants: None, ..self.settings.network.credentials().clone() }
    }

    async fn host_visit(self: Arc<Self>, mut socket: UnixStream, stranger: Stranger) -> io::Result<()> {
        unix::check_user(&socket)?;
        let credentials = self.credentials();
        let greet = async {
            let caller = net::answer_locally(&mut socket, Service::Direct, &credentials).await?;
            Ok((caller, Channel::local(socket).await?))
        };
        let (caller, channel) = stranger.prove(within(STALL_TIMEOUT, greet)).await?;
        credentials.until_revoked(&caller, self.converse(channel)).await
    }

    async fn converse(&self, mut channel: Channel) -> io::Result<()> {
        let welcome = Answer::Welcome { endpoint: self.id, nics: self.settings.nics.usable.len() as u8 };
        channel.send(&self.reply(welcome)).await?;
        while let Some(ask) = frames::receive(channel.messages()).await? {
            let answered = async {
                match self.answer(&mut channel, ask).await {
                    Ok(Some(answer)) => channel.send(&self.reply(answer)).await,
                    Ok(None) => Ok(()),
                    Err(TransferError::Io(error)) => Err(error),
                    Err(error @ TransferError::OutOfBounds) => Err(malformed(error)),
                    Err(error @ (TransferError::Stale(_) | TransferError::Deadline)) => {
                        Err(io::Error::other(error))
                    }
                    Err(error) => {
                        tracing::warn!("a peer's transfer failed here: {error}");
                        Err(io::Error::other(error))
                    }
                }
            };
            within(REQUEST_TIMEOUT, answered).await?;
        }
        Ok(())
    }

    fn reply(&self, answer: Answer) -> Reply {
        Reply { clock: self.clock.now(), answer }
    }

    /// Returns the answer, unless that has been sent.
    async fn answer(&self, channel: &mut Channel, ask: Ask<'_>) -> Result<Option<Answer>, TransferError> {
        let answer = match ask {
            Ask::Ping => Answer::Done,
            Ask::Read { until, pieces } => {
                return self.read(channel, &pieces, self.clock.instant(until)).await;
            }
            Ask::Write { until, pieces } => self.write(channel, &pieces, self.clock.instant(until)).await?,
            Ask::List => {
                let table = self.regions.0.read();
                let is_listed = |reach| self.settings.is_listed && reach > Reach::Private;
                let listed = table.by_generation.values().filter(|region| is_listed(region.descriptor.reach));
                Answer::Listing(listed.map(|region| (region.start, region.descriptor.clone())).collect())
            }
            Ask::Question(question) => match self.responder.get() {
                Some(responder) => Answer::Reply(responder.respond(&question).await?),
                None => Answer::Stale,
            },
            Ask::Fetch { until, legs } => {
                channel.socket()?;
                mapped::fetch_for_peer(self, legs, self.clock.instant(until))?
            }
            Ask::Digest(ranges) => self.digest_for_peer(&ranges)?,
            sharing => return self.share(channel.socket()?, sharing).await,
        };
        Ok(Some(answer))
    }

    async fn read(
        &self,
        channel: &mut Channel,
        pieces: &[Piece],
        deadline: Instant,
    ) -> Result<Option<Answer>, TransferError> {
        tcp::check_limits(pieces, MAX_PAYLOAD_BYTES)?;
        match self.regions.admit(pieces.iter().map(|piece| piece.id.0), false) {
            None => Ok(Some(Answer::Stale)),
            Some(_) if Instant::now() >= deadline => Ok(Some(Answer::Late)),
            Some(uses) => {
                let (plan, reply) = (uses.plan(pieces)?, self.reply(Answer::Done));
                let sent = channel.send_with_payload::<()>(&self.engine, &reply, &plan, deadline);
                uses.guard(deadline, sent).await.map(|_| None)
            }
        }
    }

    async fn write(
        &self,
        channel: &mut Channel,
        pieces: &[Piece],
        deadline: Instant,
    ) -> Result<Answer, TransferError> {
        let len = tcp::check_limits(pieces, MAX_PAYLOAD_BYTES)?;
        let refusal = match self.regions.admit(pieces.iter().map(|piece| piece.id.0), true) {
            None => Answer::Stale,
            Some(_) if Instant::now() >= deadline => Answer::Late,
            Some(uses) => {
                let plan = uses.plan(pieces)?;
                let received = channel.receive_payload(&self.engine, &plan, deadline);
                return uses.guard(deadline, received).await.map(|()| Answer::Done);
            }
        };
        Ok(channel.discard_payload(len).await.map(|()| refusal)?)
    }

    /// The requests that come before a copy between GPUs.
    async fn share(&self, socket: &mut UnixStream, ask: Ask<'_>) -> Result<Option<Answer>, TransferError> {
        let (regions, is_write) = match &ask {
            Ask::Serials(regions) => (regions.clone(), false),
            Ask::Export(region) => (vec![*region], false),
            Ask::Mappings(wanted) => (wanted.iter().map(|(_, region)| *region).collect(), true),
            Ask::Import(region) => (vec![*region], true),
            _ => return Err(super::unexpected()),
        };
        let Some(uses) = self.regions.admit(regions.iter().copied(), is_write) else {
            return Ok(Some(Answer::Stale));
        };
        let export = |region| Ok::<_, TransferError>(uses.get(region)?.region.export(|| self.next_serial()));
        let gpu = |region| uses.get(region)?.region.gpu().ok_or(TransferError::OutOfBounds);
        let (done, deadline) = (self.reply(Answer::Done), Instant::now() + REQUEST_TIMEOUT);
        match ask {
            Ask::Export(region) => {
                let export = export(region)?.map_err(TransferError::Device)?;
                let share = async {
                    frames::send(socket, &done).await?;
                    export.send(socket).await
                };
                uses.guard(deadline, share).await.map(|()| None)
            }
            Ask::Import(region) => {
                let ordinal = gpu(region)?;
                drop(uses);
                frames::send(socket, &done).await?;
                let serial = self.imports.receive(socket, ordinal).await?;
                Ok(frames::send(socket, &self.imports.mapping(serial, ordinal)).await.map(|()| None)?)
            }
            Ask::Mappings(wanted) => {
                let mapping = |(serial, region)| Ok(self.imports.mapping(serial, gpu(region)?));
                wanted
                    .into_iter()
                    .map(mapping)
                    .collect::<Result<_, _>>()
                    .map(|all| Some(Answer::Mappings(all)))
            }
            _ => {
                let serial = |region| Ok(export(region)?.map(|export| export.serial));
                regions
                    .into_iter()
                    .map(serial)
                    .collect::<Result<_, _>>()
                    .map(|all| Some(Answer::Serials(all)))
            }
        }
    }
}
