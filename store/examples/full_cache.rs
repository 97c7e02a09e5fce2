//! Times what a leader does under the catalog's lock for each new key of a full cache. One thread at a time has that lock, so
//! this bounds the commits of a Raft group on any number of cores. The argument is the number of keys.

use std::time::{Duration, Instant};

use shardwell_store::{
    AllocationId, Extent, Key, Medium, NodeInfo, Object, Policy,
    catalog::{Catalog, Command, Mode, Put, Reply, RequestId},
    eviction::{Choice, Chooser, Eviction, Hand, Need, Protection, Scope},
    leases::LeaseTable,
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const BATCH: u64 = 4096;
const NODES: u32 = 4;

fn main() {
    let keys: u64 =
        std::env::args().nth(1).map_or(10_000_000, |keys| keys.parse().expect("a number of keys"));
    let (mut catalog, leases, mut freed) = (Catalog::new(1), LeaseTable::default(), Vec::new());
    let Reply::Session(session) = catalog.apply(Command::OpenSession { nonce: 0 }, &mut freed) else {
        unreachable!()
    };
    let join = |nonce: u32| {
        let ((name, address, host, domain), medium) = (Default::default(), Medium::Dram);
        let info = NodeInfo {
            name,
            address,
            host,
            domain,
            socket: None,
            capacity: 1 << 40,
            nics: 0,
            medium,
            process: nonce.into(),
        };
        let Reply::Node(node) = catalog.apply(Command::Join { nonce, info }, &mut freed) else {
            unreachable!()
        };
        (node, Hand::default())
    };
    let mut nodes: Vec<_> = (0..NODES).map(join).collect();

    let (filling, measured) = (keys / BATCH, 1000);
    let mut spent = [Duration::ZERO; 3];
    for round in 0..filling + measured {
        let (node, hand) = &mut nodes[round as usize % NODES as usize];
        let began = Instant::now();
        let first_slot = (round / u64::from(NODES) * BATCH) as u32;
        let ids: Vec<_> = if round < filling {
            (first_slot..).take(BATCH as usize).map(|slot| AllocationId::new(slot, 1)).collect()
        } else {
            let protection =
                Protection { now: 0, since: 0, soft_pin_ttl: 0, soft_pins_yield: true, leases: &leases };
            let (scope, need) = (&Scope::Node(*node), Need { required: 64, wanted: 64 * BATCH, disk: None });
            let chooser = Chooser { catalog: &catalog, policy: Eviction::Adaptive, protection, scope, need };
            let (Choice::Evict(mut victims), _) = chooser.choose(hand) else {
                panic!("nothing can be evicted")
            };
            let chosen = Instant::now();
            let command = victims.command(2);
            let listed = Instant::now();
            let Reply::Outcomes(outcomes) = catalog.apply(command, &mut freed) else { unreachable!() };
            (spent[0], spent[1]) = (spent[0] + (chosen - began), spent[1] + listed.elapsed());
            victims.forget_removed(&outcomes);
            victims.release(&catalog);
            freed.drain(..).map(|(_, id)| AllocationId::new(id.slot(), id.generation() + 1)).collect()
        };
        let put = |(number, id): (u64, AllocationId)| {
            let key = Key::from(format!("{:016x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15)).repeat(4));
            let extents = [Extent { node: *node, id, offset: u64::from(id.slot()) * 64, len: 1 }].into();
            let object = Object {
                size: 1,
                policy: Policy { replicas: 1, ..Policy::default() },
                tensor: None,
                extents,
            };
            Put { key, object, mode: Mode::Create }
        };
        let (request, puts) =
            (RequestId { session, slot: 0, sequence: round }, (round * BATCH..).zip(ids).map(put).collect());
        let began = Instant::now();
        catalog.apply(Command::Put { request, puts, max_keys: u64::MAX }, &mut freed);
        spent[2] += if round < filling { Duration::ZERO } else { began.elapsed() };
    }
    assert_eq!(catalog.key_count(), filling * BATCH);
    let [choice, eviction, put] = spent.map(|spent| spent.as_nanos() / u128::from(measured * BATCH));
    println!(
        "ns a key: {choice} to choose a victim, {eviction} to evict it, {put} to put; {} in all",
        choice + eviction + put
    );
}
