//! The work of a command grows in step with its size. It is counted in bytes allocated, which no other load disturbs.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use shardwell_store::{
    AllocationId, Extent, Key, Medium, NodeInfo, Object, Policy, Touch,
    catalog::{Catalog, Command, Copied, Freed, Mode, Outcome, Purpose, Put, Reply, RequestId},
    repair::Repairs,
};
use shardwell_tensor::{Axis, DType, TensorMeta};

static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: both methods pass their arguments on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// What each step costs for 4,096 shards in all, under keys of `per_key`.
fn costs(per_key: u32) -> Vec<(&'static str, usize)> {
    let (mut catalog, freed, mut costs) = (Catalog::new(0), &mut Freed::new(), Vec::new());
    let Reply::Session(session) = catalog.apply(Command::OpenSession { nonce: 0 }, freed) else { panic!() };
    let [first, second] = [1, 2].map(|nonce| {
        let (name, address, host, domain) = Default::default();
        let (medium, process) = (Medium::Dram, nonce.into());
        let info = NodeInfo {
            name,
            address,
            host,
            domain,
            socket: None,
            nics: 0,
            capacity: 1 << 20,
            medium,
            process,
        };
        let Reply::Node(node) = catalog.apply(Command::Join { nonce, info }, freed) else { panic!() };
        node
    });
    let key = |number: u32| Key::from((number / per_key).to_string());
    let extent = |node, number, generation| Extent {
        node,
        id: AllocationId::new(number, generation),
        offset: 0,
        len: 1,
    };
    let put_all = |mode, generation: u32| {
        let put = |number| {
            let shard =
                TensorMeta::describe(DType::U8, &[1], &[Axis::tp(number % per_key, per_key, 0)], None, None);
            let policy = Policy { replicas: 1, shard: true, ..Policy::default() };
            let (tensor, extents) =
                (Some(Arc::new(shard.unwrap())), [extent(first, number + 4096 * generation, 1)].into());
            Put { key: key(number), object: Object { size: 1, policy, tensor, extents }, mode }
        };
        let request = RequestId { session, slot: 0, sequence: generation.into() };
        Command::Put { request, puts: (0..4096).map(put).collect(), max_keys: u64::MAX }
    };
    let copy = |number| Copied {
        key: key(number),
        source: extent(first, number + 2 * 4096, 1),
        extents: [extent(second, number, 1)].into(),
        purpose: Purpose::Add,
    };
    let mut measure = |step, work: &mut dyn FnMut()| {
        let before = ALLOCATED.load(Relaxed);
        work();
        costs.push((step, ALLOCATED.load(Relaxed) - before));
    };
    for (step, command, outcome) in [
        ("put", put_all(Mode::Create, 0), Outcome::Done),
        ("put again", put_all(Mode::Create, 1), Outcome::Exists),
        ("upsert", put_all(Mode::Replace, 2), Outcome::Done),
        ("add replicas", Command::AddReplicas((0..4096).map(copy).collect()), Outcome::Done),
    ] {
        measure(step, &mut || {
            assert_eq!(catalog.apply(command.clone(), freed), Reply::Outcomes(vec![outcome; 4096]))
        });
    }
    let keys: Vec<_> = (0..4096).map(key).collect();
    measure("exists", &mut || assert_eq!(catalog.exists(&keys, Touch::Peek, 0, 0), Ok(vec![true; 4096])));
    catalog.apply(Command::Drain { node: second, cache: true }, freed);
    let mut repairs = Repairs::default();
    measure("plan a drain", &mut || (0..8).for_each(|_| repairs.plan(&catalog, |_| (0, false), 0)));
    let ids: Vec<_> = (0..4096).map(|number| AllocationId::new(number, 1)).collect();
    measure("lose", &mut || drop(catalog.apply(Command::Lose { node: second, ids: ids.clone() }, freed)));
    costs
}

#[test]
fn one_key_of_many_shards_costs_what_many_keys_of_few_do() {
    for ((step, few), (_, many)) in costs(256).into_iter().zip(costs(4096)) {
        assert!(many < 4 * few, "{step} takes {many} bytes against {few}");
    }
}
