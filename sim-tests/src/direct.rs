//! Direct transfers under faults, while both sides release their regions and reuse the memory.
//!
//! All buffers are visible to the checks, whichever host they belong to. Each remembers what it must contain, and only a
//! transfer that is under way may change that.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
    time::Duration,
};

use fastrand::Rng;
use shardwell::{
    Env, Error, Place, Target,
    direct::{Descriptor, Endpoint, EndpointConfig, Plan, Reach, Region},
};
use tokio::time::{Instant, sleep};

use crate::{
    determinism,
    failure::Failure,
    history::Record,
    network::{PORT, SimNetwork},
};

/// Long enough to be sent without staging, so that each page is a message of its own.
const PAGE: usize = 2048;
const PAGES: usize = 24;
const TICK: Duration = Duration::from_millis(1);
const FAULTY: Duration = Duration::from_secs(12);
/// Longer than any transfer's timeout.
const SETTLING: Duration = Duration::from_secs(3);
const QUIET: Duration = Duration::from_secs(3);
const OWNERS: [&str; 2] = ["owner0", "owner1"];
const CALLERS: [&str; 3] = ["caller0", "caller1", "caller2"];

struct Buffer {
    bytes: Arc<[AtomicU8]>,
    /// `None` while a transfer may change it.
    expected: RefCell<Option<Vec<u8>>>,
}

/// One exposure of an owner's buffer.
struct Offer {
    buffer: Rc<Buffer>,
    descriptor: Descriptor,
    is_writable: bool,
    first_bytes: Vec<u8>,
    is_live: Cell<bool>,
    /// Whether a writer has it.
    is_taken: Cell<bool>,
}

#[derive(Default)]
struct Stage {
    record: Arc<Record>,
    offers: RefCell<Vec<Rc<Offer>>>,
    buffers: RefCell<Vec<Rc<Buffer>>>,
    counts: RefCell<BTreeMap<&'static str, u64>>,
}

impl Buffer {
    fn contents(&self) -> Vec<u8> {
        self.bytes.iter().map(|byte| byte.load(Relaxed)).collect()
    }

    fn check(&self) {
        let is_intact = self.expected.borrow().as_ref().is_none_or(|expected| *expected == self.contents());
        assert!(is_intact, "a buffer changed while no transfer had a right to it");
    }

    fn settle(&self) {
        self.expected.replace(Some(self.contents()));
    }

    fn refill(&self, random: &mut Rng) {
        self.check();
        for page in self.bytes.chunks(PAGE) {
            let tag = random.u64(..).to_le_bytes();
            page.iter().zip(tag.iter().cycle()).for_each(|(byte, value)| byte.store(*value, Relaxed));
        }
        self.settle();
    }

    fn expose(&self, endpoint: &Endpoint, reach: Reach) -> Region {
        // SAFETY: the bytes are atomics, the region keeps them alive, and the simulation has one thread.
        let memory =
            unsafe { Target::from_raw(self.bytes.as_ptr() as u64, self.bytes.len() as u64, Place::Host) };
        endpoint.expose(memory, reach, self.bytes.clone()).expect("a buffer can be exposed")
    }
}

impl Stage {
    fn buffer(&self) -> Rc<Buffer> {
        let bytes = (0..PAGES * PAGE).map(|_| AtomicU8::new(0)).collect();
        let buffer = Rc::new(Buffer { bytes, expected: RefCell::default() });
        self.buffers.borrow_mut().push(buffer.clone());
        buffer
    }

    fn count(&self, what: &'static str) {
        self.record.trace(what);
        *self.counts.borrow_mut().entry(what).or_default() += 1;
    }

    async fn endpoint(&self, host: &str, seed: u64) -> Result<Endpoint, Error> {
        let mut config = EndpointConfig::default();
        config.listen = format!("{host}:{PORT}");
        config.env =
            Env::new(Arc::new(SimNetwork::new(self.record.clone(), false, Duration::ZERO)), None, seed);
        Endpoint::start_here(config).await
    }
}

fn millis(random: &mut Rng, most: u64) -> Duration {
    Duration::from_millis(random.u64(1..=most))
}

async fn own(stage: &Stage, endpoint: &Endpoint, mut random: Rng) {
    let buffer = stage.buffer();
    loop {
        buffer.refill(&mut random);
        let is_writable = random.bool();
        let region = buffer.expose(endpoint, if is_writable { Reach::Write } else { Reach::Read });
        let offer = Rc::new(Offer {
            buffer: buffer.clone(),
            descriptor: region.descriptor().clone(),
            is_writable,
            first_bytes: buffer.contents(),
            is_live: true.into(),
            is_taken: false.into(),
        });
        stage.offers.borrow_mut().push(offer.clone());
        let longest = if random.bool() { 150 } else { 3000 };
        sleep(millis(&mut random, longest)).await;
        let (began, released) = (Instant::now(), region.released());
        offer.is_live.set(false);
        released.await;
        assert!(began.elapsed() <= TICK, "a release waited for a peer");
        if offer.is_taken.get() {
            stage.count("releases under a write");
        }
        buffer.refill(&mut random);
        sleep(millis(&mut random, 30)).await;
    }
}

async fn call(stage: &Stage, endpoint: &Endpoint, mut random: Rng) {
    let buffer = stage.buffer();
    loop {
        sleep(millis(&mut random, 40)).await;
        let offer = {
            let offers = stage.offers.borrow();
            let live = Vec::from_iter(offers.iter().filter(|offer| offer.is_live.get()));
            let chosen = if random.u8(..8) == 0 { random.choice(&*offers) } else { random.choice(live) };
            chosen.cloned()
        };
        if let Some(offer) = offer.filter(|offer| !offer.is_taken.replace(offer.is_writable)) {
            transfer(stage, endpoint, &buffer, &offer, &mut random).await;
            offer.is_taken.set(false);
        }
    }
}

/// Writes to the offer if it allows that, and else reads it.
async fn transfer(stage: &Stage, endpoint: &Endpoint, buffer: &Buffer, offer: &Offer, random: &mut Rng) {
    buffer.refill(random);
    let (region, mut plan, was_live) =
        (buffer.expose(endpoint, Reach::Private), Plan::default(), offer.is_live.get());
    let mut order = Vec::from_iter(0..PAGES);
    random.shuffle(&mut order);
    let pairs = Vec::from_iter(order.into_iter().enumerate().take(random.usize(1..=PAGES)));
    let pages = pairs.iter().map(|(ours, theirs)| (*ours as u64, *theirs as u64));
    plan.add_pages(&region, &offer.descriptor, PAGE as u64, pages).expect("the pages are in both regions");
    let (source, is_write) = (buffer.contents(), offer.is_writable);
    let target = if is_write { Some(&*offer.buffer).filter(|_| was_live) } else { Some(buffer) };
    target.inspect(|target| target.check()).inspect(|target| drop(target.expected.take()));

    let longest = if random.bool() { 100 } else { 2000 };
    let (timeout, began) = (millis(random, longest), Instant::now());
    let hurried = endpoint.with_timeout(timeout);
    let running = if is_write { hurried.write(&plan) } else { hurried.read(&plan) };
    let is_abandoned = random.u8(..6) == 0;
    if is_abandoned {
        sleep(millis(random, 20).min(timeout)).await;
        region.released().await;
        buffer.refill(random);
    }
    let outcome = running.await;
    assert!(began.elapsed() <= timeout + 2 * TICK, "a transfer outlasted its timeout");
    let page = |bytes: &[u8], number: usize| bytes[number * PAGE..][..PAGE].to_vec();
    match &outcome {
        Ok(()) => {
            assert!(was_live, "a transfer succeeded with a region that was released before it began");
            let (ours, theirs) = match is_write {
                true => (source, offer.buffer.contents()),
                false => (buffer.contents(), offer.first_bytes.clone()),
            };
            let is_reused = if is_write { !offer.is_live.get() } else { is_abandoned };
            let is_right = pairs.iter().all(|pair| page(&ours, pair.0) == page(&theirs, pair.1));
            assert!(is_right || is_reused, "a transfer succeeded with other bytes");
            stage.count(if is_write { "writes" } else { "reads" });
        }
        Err(Error::Stale(_)) if is_abandoned => stage.count("local releases"),
        Err(Error::Stale(_)) => {
            assert!(!offer.is_live.get(), "a live region was called stale");
            stage.count(if was_live { "stale in flight" } else { "stale from the start" });
        }
        Err(Error::Unavailable(_) | Error::OutcomeUnknown(_)) => stage.count("unanswered"),
        Err(other) => panic!("a transfer failed with {other:?}"),
    }
    if is_abandoned && is_write {
        // What a write has sent before its source is released may land until its timeout.
        sleep(timeout.saturating_sub(began.elapsed())).await;
    }
    if !is_write {
        buffer.check();
        buffer.settle();
    } else if offer.is_live.get() {
        offer.buffer.settle();
    }
}

pub fn simulate(seed: u64) -> Result<String, Failure> {
    determinism::begin(seed);
    let (stage, mut random, mut builder) =
        (Rc::new(Stage::default()), Rng::with_seed(seed), turmoil::Builder::new());
    builder.rng_seed(seed).tick_duration(TICK).simulation_duration(Duration::MAX).tcp_capacity(1024);
    let mut sim = builder.max_message_latency(millis(&mut random, 40)).build();
    for host in OWNERS.into_iter().chain(CALLERS) {
        let (stage, seeds) = (stage.clone(), RefCell::new(random.fork()));
        sim.host(host, move || {
            let (stage, mut random) = (stage.clone(), seeds.borrow_mut().fork());
            async move {
                let endpoint = stage.endpoint(host, random.u64(..)).await?;
                let work = async |random| match OWNERS.contains(&host) {
                    true => own(&stage, &endpoint, random).await,
                    false => call(&stage, &endpoint, random).await,
                };
                tokio::join!(work(random.fork()), work(random.fork()));
                Ok(())
            }
        });
    }
    let run_for = |sim: &mut turmoil::Sim<'_>, span: Duration| {
        let end = sim.elapsed() + span;
        while sim.elapsed() < end {
            determinism::advance_to(sim.elapsed());
            sim.step().map_err(|error| error.to_string())?;
        }
        stage.buffers.borrow().iter().for_each(|buffer| buffer.check());
        Ok::<_, Failure>(())
    };
    while sim.elapsed() < FAULTY {
        run_for(&mut sim, millis(&mut random, 500))?;
        let (owner, caller) = (OWNERS[random.usize(..OWNERS.len())], CALLERS[random.usize(..CALLERS.len())]);
        match random.u8(..8) {
            // Messages arrive late, as they do for a process that was frozen.
            0..5 => {
                sim.hold(owner, caller);
                run_for(&mut sim, millis(&mut random, 800))?;
                sim.release(owner, caller);
            }
            5..7 => {
                sim.partition(owner, caller);
                run_for(&mut sim, millis(&mut random, 800))?;
                sim.repair(owner, caller);
            }
            _ => {
                let is_gone = |offer: &&Rc<Offer>| offer.descriptor.address().starts_with(owner);
                stage.offers.borrow().iter().filter(is_gone).for_each(|offer| offer.is_live.set(false));
                sim.bounce(owner);
                stage.count("restarts");
            }
        }
    }
    run_for(&mut sim, SETTLING)?;
    let successes = || {
        ["reads", "writes"].map(|what| stage.counts.borrow().get(what).copied()).into_iter().flatten().sum()
    };
    let before: u64 = successes();
    run_for(&mut sim, QUIET)?;
    determinism::end();
    // Stopping the hosts would only run destructors outside the simulation.
    std::mem::forget(sim);
    if successes() == before {
        return Err("no convergence: no transfer succeeded after the faults had ended".into());
    }
    let counts = Vec::from_iter(stage.counts.borrow().iter().map(|(what, count)| format!("{count} {what}")));
    Ok(format!("{}; trace {:016x}", counts.join(", "), stage.record.trace_digest()))
}
