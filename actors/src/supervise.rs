//! Supervised ractor actors with bounded mailboxes.

use std::{marker::PhantomData, sync::Arc, time::Duration};

use parking_lot::RwLock;
use ractor::{Actor, ActorCell, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::{Error, Result};

/// Keeps an actor that fails at once from using a whole core.
const RESTART_DELAY: Duration = Duration::from_millis(100);

/// An actor's state and behaviour. After a panic it starts again from a fresh state.
pub(crate) trait Role: Send + 'static {
    type Message: Send + 'static;
    const NAME: &'static str;

    fn handle(&mut self, message: Self::Message) -> impl Future<Output = ()> + Send;

    /// Periodic work, first run at the start. Returns the pause before the next time, if there is one.
    fn tick(&mut self) -> impl Future<Output = Option<Duration>> + Send {
        async { None }
    }
}

enum Envelope<M> {
    Tick,
    Letter(M, OwnedSemaphorePermit),
}

/// An actor's address. It stays valid across restarts, which lose the messages that were queued.
pub(crate) struct Mailbox<M> {
    actor: Arc<RwLock<Option<ActorRef<Envelope<M>>>>>,
    permits: Arc<Semaphore>,
}

impl<M> Clone for Mailbox<M> {
    fn clone(&self) -> Self {
        Self { actor: self.actor.clone(), permits: self.permits.clone() }
    }
}

impl<M: Send + 'static> Mailbox<M> {
    pub fn new(capacity: usize) -> Self {
        Self { actor: Arc::default(), permits: Arc::new(Semaphore::new(capacity)) }
    }

    /// Sends unless the mailbox is full or its actor is not running, and says whether it did.
    pub fn offer(&self, message: M) -> bool {
        self.permits.clone().try_acquire_owned().is_ok_and(|permit| self.deliver(message, permit))
    }

    /// Waits for room, and then for the answer. `None` if the actor dropped the question or is not running.
    pub async fn ask<T>(&self, question: impl FnOnce(oneshot::Sender<T>) -> M) -> Option<T> {
        let permit = self.permits.clone().acquire_owned().await.ok()?;
        let (sender, receiver) = oneshot::channel();
        self.deliver(question(sender), permit);
        receiver.await.ok()
    }

    fn deliver(&self, message: M, permit: OwnedSemaphorePermit) -> bool {
        self.actor.read().as_ref().is_some_and(|actor| actor.cast(Envelope::Letter(message, permit)).is_ok())
    }

    /// Runs the actor behind this mailbox until the returned guard is dropped.
    pub async fn supervise<R>(&self, fresh: impl Fn() -> R + Send + Sync + 'static) -> Result<Supervised>
    where
        R: Role<Message = M>,
    {
        let supervisor = Supervisor { mailbox: self.clone(), fresh: Box::new(fresh) };
        // Unnamed, because ractor's names are global to the process.
        let (actor, _) =
            Actor::spawn(None, supervisor, ()).await.map_err(|error| Error::System(error.to_string()))?;
        Ok(Supervised(actor.get_cell()))
    }
}

/// Stops a supervisor and its actor when dropped.
pub(crate) struct Supervised(ActorCell);

impl Drop for Supervised {
    fn drop(&mut self) {
        let children = self.0.get_children();
        self.0.kill();
        children.iter().for_each(ActorCell::kill);
    }
}

struct Supervisor<R: Role> {
    mailbox: Mailbox<R::Message>,
    fresh: Box<dyn Fn() -> R + Send + Sync>,
}

impl<R: Role> Supervisor<R> {
    async fn start_child(&self, myself: ActorRef<()>) -> Result<(), ActorProcessingErr> {
        let (child, _) =
            Actor::spawn_linked(None, Player(PhantomData), (self.fresh)(), myself.get_cell()).await?;
        *self.mailbox.actor.write() = Some(child.clone());
        child.cast(Envelope::Tick).ok();
        Ok(())
    }
}

impl<R: Role> Actor for Supervisor<R> {
    type Msg = ();
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<()>, (): ()) -> Result<(), ActorProcessingErr> {
        self.start_child(myself).await
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<()>,
        event: SupervisionEvent,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        let SupervisionEvent::ActorFailed(_, cause) = event else { return Ok(()) };
        tracing::error!("restarting the {} after a failure: {cause}", R::NAME);
        tokio::time::sleep(RESTART_DELAY).await;
        self.start_child(myself).await
    }
}

/// Runs a [`Role`] as a ractor actor.
struct Player<R>(PhantomData<fn() -> R>);

impl<R: Role> Actor for Player<R> {
    type Msg = Envelope<R::Message>;
    type State = R;
    type Arguments = R;

    async fn pre_start(&self, _: ActorRef<Self::Msg>, role: R) -> Result<R, ActorProcessingErr> {
        Ok(role)
    }

    async fn handle(
        &self,
        myself: ActorRef<Self::Msg>,
        envelope: Self::Msg,
        role: &mut R,
    ) -> Result<(), ActorProcessingErr> {
        match envelope {
            Envelope::Letter(message, permit) => {
                drop(permit);
                role.handle(message).await;
            }
            Envelope::Tick => {
                if let Some(pause) = role.tick().await {
                    myself.send_after(pause, || Envelope::Tick);
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Counter(u32);

    enum Order {
        Count(oneshot::Sender<u32>),
        Fail,
    }

    impl Role for Counter {
        type Message = Order;
        const NAME: &'static str = "counter";

        async fn handle(&mut self, order: Order) {
            self.0 += 1;
            match order {
                Order::Count(reply) => drop(reply.send(self.0)),
                Order::Fail => panic!("as ordered"),
            }
        }
    }

    #[tokio::test]
    async fn a_failed_actor_comes_back_fresh_behind_the_same_bounded_mailbox() {
        let mailbox = Mailbox::new(1);
        let supervised = mailbox.supervise(|| Counter(0)).await.unwrap();
        assert_eq!([mailbox.ask(Order::Count).await, mailbox.ask(Order::Count).await], [Some(1), Some(2)]);
        assert_eq!([mailbox.offer(Order::Fail), mailbox.offer(Order::Fail)], [true, false]);
        let count = loop {
            match mailbox.ask(Order::Count).await {
                Some(count) => break count,
                None => tokio::task::yield_now().await,
            }
        };
        assert_eq!(count, 1);
        drop(supervised);
        assert_eq!(mailbox.ask(Order::Count).await, None);
    }
}
