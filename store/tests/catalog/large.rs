//! Keys of many shards, and groups of many keys.

use std::sync::Arc;

use shardwell_store::Namespace;
use shardwell_tensor::{Axis, AxisKind, DType, TensorMeta};

use super::*;

/// A box of a 16 x 16 tensor of bytes, mostly a cell of a grid.
fn random_shard(fixture: &mut Fixture, rng: &mut Rng) -> Put {
    let shape = if rng.u8(..12) > 0 { [2, 2] } else { [rng.u64(1..4), rng.u64(1..6)] };
    let offset = shape.map(|extent| rng.u64(..16 / extent) * extent);
    let (dtype, axes) = (
        if rng.u8(..200) > 0 { DType::U8 } else { DType::I8 },
        [Axis { kind: AxisKind::Dp, rank: rng.u32(..2), size: 2, dim: None }],
    );
    let meta = TensorMeta::describe(dtype, &shape, &axes, Some(&[16, 16]), Some(&offset)).unwrap();
    let pin = [Pin::None, Pin::Soft][usize::from(rng.u8(..9) == 0)];
    let mut put = fixture.new_put(["a", "b"][rng.usize(..2)], &[rng.usize(..2)], pin);
    (put.object.size, put.object.extents[0].len) = (meta.data_len(), meta.data_len());
    (put.object.policy.shard, put.object.tensor) = (true, Some(Arc::new(meta)));
    put.object.policy.group = GroupId::named(if rng.u8(..150) > 0 { b"" } else { b"group" });
    Put {
        mode: [Mode::Create, Mode::Create, Mode::Defer, Mode::Replace, Mode::Update][rng.usize(..5)],
        ..put
    }
}

fn random_copies(fixture: &mut Fixture, rng: &mut Rng) -> Vec<Copied> {
    let sources = fixture.extents("a").unwrap_or_default();
    let copy = |source: Extent| {
        let purpose = [Purpose::Restore, Purpose::Add, Purpose::Move][rng.usize(..3)];
        let extent = Extent { len: source.len, ..fixture.extent(rng.usize(..3)) };
        Copied { key: "a".into(), source, extents: [extent].into(), purpose }
    };
    sources.iter().chain(&sources).copied().map(copy).collect()
}

#[test]
fn a_batch_on_one_key_does_what_its_items_would_do_one_at_a_time() {
    let (mut outcomes_seen, mut most_parts) = (BTreeSet::new(), 0);
    for seed in 0..20 {
        let (rng, mut batched, mut single) = (&mut Rng::with_seed(seed), Fixture::new(3), Fixture::new(3));
        for fixture in [&mut batched, &mut single] {
            fixture.apply(Command::SetQuota(Namespace::default(), (seed % 2 == 0).then_some(500)));
        }
        for _ in 0..4 {
            let puts: Vec<_> = (0..200).map(|_| random_shard(&mut batched, rng)).collect();
            let outcomes = batched.commit(puts.clone());
            assert_eq!(
                outcomes,
                Vec::from_iter(puts.into_iter().map(|put| single.commit(vec![put])[0])),
                "seed {seed}"
            );
            outcomes_seen.extend(outcomes.iter().map(|outcome| format!("{outcome:?}")));

            let copies = random_copies(&mut batched, rng);
            let Reply::Outcomes(outcomes) = batched.apply(Command::AddReplicas(copies.clone())) else {
                panic!()
            };
            for (copy, outcome) in copies.into_iter().zip(outcomes) {
                assert_eq!(
                    single.apply(Command::AddReplicas(vec![copy])),
                    Reply::Outcomes(vec![outcome]),
                    "seed {seed}"
                );
            }
            for key in ["a", "b"] {
                assert_eq!(batched.found(key), single.found(key), "seed {seed}");
                most_parts = most_parts.max(batched.found(key).map_or(0, |found| found.parts.len()));
            }
            batched.freed.sort_unstable();
            single.freed.sort_unstable();
            assert_eq!(batched.freed, single.freed, "seed {seed}");
        }
    }
    assert_eq!(Vec::from_iter(outcomes_seen), ["Conflict", "Done", "Exists", "OverQuota"]);
    assert!(most_parts > 50);
}

#[test]
fn a_group_whose_keys_fit_in_no_command_is_evicted_whole() {
    let mut fixture = Fixture::new(1);
    fixture.store(&["before"], &[0], Pin::None);
    let member = |number: usize| {
        let mut put = fixture.new_put(format!("{number:0>60000}"), &[0], Pin::None);
        put.object.policy.group = GroupId::named(b"group");
        put
    };
    let members = (0..200).map(member).collect();
    fixture.commit(members);
    fixture.store(&["after"], &[0], Pin::None);
    for left in [201, 1] {
        let Choice::Evict(victims) = fixture.choose(5, 0) else { panic!() };
        fixture.apply(victims.command(NEWEST_VERSION));
        assert_eq!(fixture.catalog.key_count(), left);
    }
}
