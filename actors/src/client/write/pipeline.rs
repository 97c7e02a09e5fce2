//! The actor that runs started puts in batches, so that one thread is not bound by a commit for each.
//!
//! Several batches run at once, so one is copied while another is committed. Puts of one key keep their order.

use std::{
    collections::{BTreeSet, VecDeque},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use shardwell_store::{Key, Namespace, limits::MAX_REQUEST_KEYS, size::format_size};
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot},
    time::{Instant, timeout_at},
};

use super::{Put, PutOptions, request::Content, write};
use crate::{
    Error, Result,
    client::{Call, call::CallState},
    data::Connection,
    error::invalid,
    supervise::{Mailbox, Role, Supervised},
};

/// What the puts that have not ended hold together. Starting another waits for room.
const MAX_HELD_BYTES: u32 = 64 << 20;
/// The largest value.
const MAX_STARTED_BYTES: u64 = 16 << 20;
/// What a put counts for at least, which bounds their number.
const LEAST_WEIGHT: usize = 1024;
const BATCH_BYTES: usize = 4 << 20;
const BATCHES_AT_ONCE: usize = 3;

/// A put that [`start_put`](crate::Client::start_put) has begun. It yields whether the value was stored. The put goes on
/// if this is dropped.
#[derive(Debug)]
pub struct StartedPut(oneshot::Receiver<Result<bool>>);

impl Future for StartedPut {
    type Output = Result<bool>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<bool>> {
        let unknown =
            |_| Err(Error::Unavailable("the store closed before the put ended".into()).after_change());
        Poll::Ready(ready!(self.0.poll_unpin(context)).unwrap_or_else(unknown))
    }
}

struct Queued {
    namespace: Namespace,
    key: Key,
    value: Vec<u8>,
    options: PutOptions,
    deadline: Instant,
    timeout: Duration,
    reply: oneshot::Sender<Result<bool>>,
    _room: OwnedSemaphorePermit,
}

#[derive(Default)]
struct Queue {
    puts: Mutex<VecDeque<Queued>>,
    grown: Notify,
}

pub(in crate::client) struct Pipeline {
    queue: Arc<Queue>,
    room: Arc<Semaphore>,
    mailbox: Mailbox<Run>,
}

/// Says that the queue is no longer empty.
struct Run;

#[derive(Clone)]
struct Runner {
    queue: Arc<Queue>,
    connection: Connection,
    call_state: Arc<CallState>,
}

impl Pipeline {
    /// It runs on the current runtime until the second result is dropped.
    pub async fn start(connection: &Connection, call_state: Arc<CallState>) -> Result<(Self, Supervised)> {
        let (queue, mailbox) = (Arc::<Queue>::default(), Mailbox::new(1));
        let runner = Runner { queue: queue.clone(), connection: connection.reconnected(), call_state };
        let actor = mailbox.supervise(move || runner.clone()).await?;
        Ok((Self { queue, room: Arc::new(Semaphore::new(MAX_HELD_BYTES as usize)), mailbox }, actor))
    }

    pub async fn submit(&self, call: Call<'_>, put: &Put<'_>, options: PutOptions) -> Result<StartedPut> {
        let (key, Content { size, tensor, plan }) = (put.key.clone(), put.content()?);
        options.check(1)?;
        if tensor.is_some() {
            return Err(invalid!("a started put stores bytes, and no tensor's description"));
        }
        if size > MAX_STARTED_BYTES {
            let limit = format_size(MAX_STARTED_BYTES);
            return Err(invalid!("a started put has {size} bytes; the limit is {limit}, so use a plain put"));
        }
        let weight = (key.as_bytes().len() + size as usize).max(LEAST_WEIGHT);
        let full = |_| Error::Unavailable("earlier started puts held all the room until the deadline".into());
        let room = timeout_at(call.deadline, self.room.clone().acquire_many_owned(weight as u32))
            .await
            .map_err(full)?;
        let (Call { deadline, timeout, .. }, (reply, result)) = (call, oneshot::channel());
        let (namespace, _room) = (call.catalog.namespace().clone(), room.map_err(|_| Error::Closed)?);
        let mut value = vec![0; size as usize];
        call.mover.engine().run_on_bytes(&mut value, &plan, deadline)?;
        let mut puts = self.queue.puts.lock();
        if self.room.is_closed() {
            return Err(Error::Closed);
        }
        puts.push_back(Queued { namespace, key, value, options, deadline, timeout, reply, _room });
        if puts.len() == 1 {
            self.queue.grown.notify_one();
            self.mailbox.offer(Run);
        }
        Ok(StartedPut(result))
    }

    /// Waits for the puts that were started, and refuses later ones. Those that have not begun by `deadline` fail.
    pub async fn close(&self, deadline: Instant) {
        let _all = timeout_at(deadline, self.room.acquire_many(MAX_HELD_BYTES)).await;
        self.room.close();
        self.queue.puts.lock().drain(..).for_each(|put| drop(put.reply.send(Err(Error::Closed))));
    }
}

impl Runner {
    /// The first puts that one call can make, up to any whose key is `running`.
    fn next_batch(&self, running: &mut BTreeSet<Key>) -> Vec<Queued> {
        let (mut puts, mut batch, mut bytes) = (self.queue.puts.lock(), Vec::<Queued>::new(), 0);
        let is_alike = |a: &Queued, b: &Queued| {
            (&a.namespace, &a.options, a.timeout) == (&b.namespace, &b.options, b.timeout)
        };
        while batch.len() < MAX_REQUEST_KEYS
            && bytes < BATCH_BYTES
            && let Some(put) = puts.pop_front_if(|put| {
                batch.first().is_none_or(|first| is_alike(first, put)) && running.insert(put.key.clone())
            })
        {
            bytes += put.value.len();
            batch.push(put);
        }
        batch
    }

    /// Returns the batch's keys.
    async fn run(&self, batch: Vec<Queued>) -> Vec<Key> {
        let Queued { namespace, options, deadline, timeout, .. } = &batch[0];
        let mut connection = self.connection.clone();
        connection.catalog = connection.catalog.in_namespace(namespace.clone());
        let puts: Vec<_> = batch.iter().map(|put| Put::bytes(put.key.clone(), &put.value)).collect();
        let results =
            write(Call::new(&connection, &self.call_state, *deadline, *timeout), &puts, options).await;
        drop(puts);
        let end = |(put, result): (Queued, _)| {
            put.reply.send(result).ok();
            put.key
        };
        batch.into_iter().zip(results).map(end).collect()
    }

    async fn run_all(&self) {
        let (mut batches, mut running) = (FuturesUnordered::new(), BTreeSet::new());
        loop {
            while batches.len() < BATCHES_AT_ONCE
                && let batch = self.next_batch(&mut running)
                && !batch.is_empty()
            {
                batches.push(Box::pin(self.run(batch)));
            }
            tokio::select! {
                biased;
                ended = batches.next() => match ended {
                    Some(keys) => keys.iter().for_each(|key| _ = running.remove(key)),
                    None => return,
                },
                () = self.queue.grown.notified() => {}
            }
        }
    }
}

impl Role for Runner {
    type Message = Run;
    const NAME: &'static str = "client's pipeline";

    async fn handle(&mut self, _: Run) {
        self.run_all().await;
    }

    /// A restart loses the mailbox's messages, but not the queue.
    async fn tick(&mut self) -> Option<Duration> {
        self.run_all().await;
        None
    }
}
