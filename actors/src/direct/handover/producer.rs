//! A prefill worker's side.

use std::{
    io,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use shardwell_transport::{Fence, codec, direct::Responder};

use super::{
    NewPart, PagedCache, Part,
    messages::{Description, Question, VERSION},
    offers::Offers,
};
use crate::{Result, direct::Endpoint, error::invalid};

/// No step takes longer.
const STEP_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_PATIENCE: Duration = Duration::from_secs(24 * 3600);

/// Some parts, the layer that is computed for them, and the GPU work that does it.
type Step = (Vec<Part>, Option<usize>, Arc<Fence>);

pub struct Producer {
    shared: Arc<Shared>,
    steps: mpsc::Sender<Step>,
}

struct Shared {
    offers: Arc<Offers>,
    workers: Mutex<Vec<String>>,
    description: Mutex<Description>,
}

impl Producer {
    /// An offer ends when it has had no new part and no reader's question for `patience`.
    pub fn start(endpoint: &Endpoint, patience: Duration) -> Result<Self> {
        let offers = Offers::new(patience.min(MAX_PATIENCE));
        let shared = Arc::new(Shared { offers, workers: Mutex::default(), description: Mutex::default() });
        endpoint
            .open()?
            .core
            .responder
            .set(shared.clone())
            .map_err(|_| invalid!("the endpoint has a producer"))?;
        let (steps, queue) = mpsc::channel::<Step>();
        let watch = move || {
            for (parts, layer, fence) in queue {
                match fence.wait(Instant::now() + STEP_TIMEOUT) {
                    Ok(()) => parts.iter().for_each(|part| part.mark_ready(layer)),
                    Err(_) => parts.iter().for_each(Part::withdraw),
                }
            }
        };
        std::thread::Builder::new().name("shardwell-layers".into()).spawn(watch)?;
        Ok(Self { shared, steps })
    }

    /// The addresses of all of the engine's workers that have layers.
    pub fn set_workers(&self, addresses: Vec<String>) {
        *self.shared.workers.lock() = addresses;
    }

    /// Ends every offer of the earlier tensors.
    pub fn set_cache(&self, cache: Option<&PagedCache>) {
        self.withdraw_all();
        *self.shared.description.lock() = cache.map(|cache| cache.description.clone()).unwrap_or_default();
    }

    pub fn offer(&self, part: NewPart) -> Result<Part> {
        let layers = self.shared.description.lock().layers.len();
        self.shared.offers.add(part, layers)
    }

    /// Lets readers have one layer of these parts, or all, once the GPU has passed `fence`.
    pub fn computed(&self, parts: Vec<Part>, layer: Option<usize>, fence: Option<Arc<Fence>>) {
        match fence {
            Some(fence) => drop(self.steps.send((parts, layer, fence))),
            None => parts.iter().for_each(|part| part.mark_ready(layer)),
        }
    }

    /// Its readers fail at once, even those that come later.
    pub fn withdraw(&self, name: &str) {
        self.shared.offers.withdraw(name).ok();
    }

    pub fn withdraw_all(&self) {
        self.shared.offers.withdraw_all();
    }
}

impl Responder for Shared {
    fn respond<'a>(&'a self, question: &'a [u8]) -> BoxFuture<'a, io::Result<Vec<u8>>> {
        fn reply(answer: Result<impl serde::Serialize>) -> io::Result<Vec<u8>> {
            codec::encode(&answer.map_err(|error| error.to_string()))
        }
        Box::pin(async move {
            let Some((&VERSION, question)) = question.split_first() else {
                return reply(Err::<(), _>(invalid!("it speaks version {VERSION} of the hand-over")));
            };
            match codec::decode(question)? {
                Question::Workers => reply(Ok(&*self.workers.lock())),
                Question::Describe => reply(Ok(&*self.description.lock())),
                Question::Follow { name, seen } => reply(self.offers.follow(&name, seen as usize).await),
                Question::Finish { name, serial, reader, readers } => {
                    reply(self.offers.finish(&name, serial, reader, readers))
                }
            }
        })
    }
}
