//! Plans against models that move one byte or one element at a time.

use fastrand::Rng;
use shardwell_tensor::{
    Axis, AxisKind, DType, GeometryError, Layout, Region, Selection, Slice, StridedCopy, TensorMeta, assemble,
};

fn byte_pairs(copy: &StridedCopy) -> Vec<(u64, u64)> {
    let mut pairs = Vec::new();
    copy.for_each_run(&mut |object, memory| pairs.extend((0..copy.run).map(|i| (object + i, memory + i))));
    pairs
}

fn indices(region: &Region) -> Vec<Vec<u64>> {
    region.offset.iter().zip(&region.shape).fold(vec![vec![]], |all, (start, len)| {
        all.iter().flat_map(|head| (*start..start + len).map(move |i| [head, &[i][..]].concat())).collect()
    })
}

/// A permuted, padded and partly reversed layout, and the position of its first element.
fn random_layout(rng: &mut Rng, shape: &[u64]) -> (Layout, u64) {
    let mut order: Vec<usize> = (0..shape.len()).collect();
    if rng.bool() {
        rng.shuffle(&mut order);
    }
    let (mut strides, mut step) = (vec![0; shape.len()], 2);
    for &dim in order.iter().rev() {
        strides[dim] = if rng.u8(..5) == 0 { -step } else { step };
        step *= shape[dim].max(1) as i64 + i64::from(rng.u8(..4) == 0);
    }
    let layout = Layout::strided(DType::U16, shape, &strides).unwrap();
    let first = layout.reach().0;
    (layout, first)
}

fn address(layout: &Layout, first: u64, index: &[u64]) -> u64 {
    (first as i64 + index.iter().zip(layout.strides()).map(|(i, s)| *i as i64 * s).sum::<i64>()) as u64
}

fn random_shape(rng: &mut Rng, ndim: std::ops::Range<usize>) -> Vec<u64> {
    (0..rng.usize(ndim)).map(|_| if rng.u8(..20) == 0 { 0 } else { rng.u64(1..8) }).collect()
}

#[test]
fn whole_plans_visit_elements_in_row_major_order() {
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let shape = random_shape(rng, 0..5);
        let (layout, first) = random_layout(rng, &shape);
        let addresses = indices(&Region::whole(&shape)).into_iter().map(|i| address(&layout, first, &i));
        let expected: Vec<_> = (7..).zip(addresses.flat_map(|at| [at, at + 1])).collect();
        let copy = layout.plan_whole(7, first);
        assert_eq!(byte_pairs(&copy), expected, "seed {seed}");
        assert!(!layout.may_overlap(), "seed {seed}");
        if !copy.is_empty() {
            assert_eq!(copy.memory_bounds(), Some(0..first + layout.reach().1), "seed {seed}");
            assert_eq!(copy.object_end(), 7 + layout.data_len(), "seed {seed}");
        }
    }
}

#[test]
fn slicing_clipping_and_packing_keep_the_pairing_of_bytes() {
    for seed in 0..1000 {
        let rng = &mut Rng::with_seed(seed);
        let shape: Vec<u64> = (0..rng.usize(1..4)).map(|_| rng.u64(2..7)).collect();
        let stored = TensorMeta::describe(DType::U16, &shape, &[], None, None).unwrap();
        let slices: Vec<_> = shape.iter().map(|_| Slice { start: Some(rng.i64(0..2)), stop: None }).collect();
        let wanted = Selection::slices(&slices).region(&shape).unwrap();
        let (layout, first) = random_layout(rng, &wanted.shape);
        let copy = stored.plan_read(&wanted, &layout, first).unwrap();
        let all = byte_pairs(&copy);

        let start = rng.u64(0..=copy.len());
        let end = rng.u64(start..=copy.len());
        let mut sliced = Vec::new();
        copy.slice(start..end, &mut |part| sliced.extend(byte_pairs(&part)));
        assert_eq!(sliced, all[start as usize..end as usize], "seed {seed}");

        let window = rng.u64(0..stored.data_len())..rng.u64(0..stored.data_len() + 9);
        let mut clipped = Vec::new();
        copy.clip(window.clone(), &mut |part| clipped.extend(byte_pairs(&part)));
        let inside: Vec<_> = all.iter().copied().filter(|(object, _)| window.contains(object)).collect();
        assert_eq!(clipped, inside, "seed {seed}");

        let (objects, memories): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        assert_eq!(byte_pairs(&copy.packed(3)), (3..).zip(memories).collect::<Vec<_>>());
        assert_eq!(byte_pairs(&copy.mirrored().packed(0)), (0..).zip(objects).collect::<Vec<_>>());
    }
}

fn shard(shape: &[u64], axes: &[Axis]) -> TensorMeta {
    let local = Selection::shard(axes).region(shape).unwrap().shape;
    TensorMeta::describe(DType::U16, &local, axes, Some(shape), None).unwrap()
}

#[test]
fn any_layout_reads_exactly_its_elements_from_any_other() {
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let shape = random_shape(rng, 1..4);
        let dim = |rng: &mut Rng| rng.i32(-(shape.len() as i32)..shape.len() as i32);
        let (tp, tp_dim, dp, dp_dim) = (rng.u32(1..5), dim(rng), rng.u32(1..4), rng.bool().then(|| dim(rng)));
        let axes = |rank| {
            [
                Axis { kind: AxisKind::Dp, rank: rank / tp, size: dp, dim: dp_dim },
                Axis::tp(rank % tp, tp, tp_dim),
            ]
        };
        let shards: Vec<_> = (0..tp * dp).map(|rank| shard(&shape, &axes(rank))).collect();
        let readers = rng.u32(1..6);
        let mut selection = Selection::shard(&[Axis::tp(rng.u32(..readers), readers, dim(rng))]);
        if rng.bool() {
            selection.slices.push(Slice { start: Some(rng.i64(-9..4)), stop: Some(rng.i64(-2..9)) });
        }

        let assembly = assemble(&shards.iter().collect::<Vec<_>>(), &selection).unwrap();
        let (layout, first) = random_layout(rng, &assembly.region.shape);
        let mut filled = Vec::new();
        for source in assembly.sources.iter().map(|&position| &shards[position]) {
            let held = indices(&source.region);
            let pairs = byte_pairs(&source.plan_read(&assembly.region, &layout, first).unwrap());
            filled.extend(
                pairs.iter().step_by(2).map(|(object, at)| (held[*object as usize / 2].clone(), *at)),
            );
        }
        filled.sort();
        let places = indices(&Region::whole(layout.shape())).into_iter().map(|i| address(&layout, first, &i));
        assert_eq!(
            filled,
            indices(&assembly.region).into_iter().zip(places).collect::<Vec<_>>(),
            "seed {seed}"
        );
    }
}

#[test]
fn a_column_shard_is_one_strided_copy() {
    let layout = Layout::contiguous(DType::U16, &[1000, 64]).unwrap();
    let copy =
        shard(&[1000, 64], &[Axis::tp(1, 4, 1)]).plan_read(&Region::whole(&[1000, 64]), &layout, 0).unwrap();
    assert_eq!((copy.object, copy.memory, copy.run, copy.dims.len()), (0, 32, 32, 1));
}

#[test]
fn uneven_splits_follow_torch_chunk() {
    let extents =
        |n, size| (0..size).map(|r| shard(&[n], &[Axis::tp(r, size, 0)]).region.shape[0]).collect::<Vec<_>>();
    assert_eq!(extents(10, 4), [3, 3, 3, 1]);
    assert_eq!(extents(5, 4), [2, 2, 1, 0]);
}

#[test]
fn gaps_and_foreign_layouts_are_never_papered_over() {
    let (left, foreign) = (shard(&[8], &[Axis::tp(0, 2, 0)]), shard(&[8], &[Axis::tp(1, 2, 0), expert(0)]));
    let whole = assemble(&[&left, &foreign], &Selection::default());
    assert_eq!(
        whole,
        Err(GeometryError::Incomplete("the stored shards hold 4 of the 8 elements of [0:8]".into()))
    );
    assert_eq!(assemble(&[&left, &left], &Selection::default()), whole);
    assert_eq!(assemble(&[&left], &Selection::shard(&[Axis::tp(1, 4, 0)])).unwrap().sources, [0]);
}

fn expert(rank: u32) -> Axis {
    Axis { kind: AxisKind::Ep, rank, size: 3, dim: None }
}

#[test]
fn experts_must_be_named_and_data_parallel_copies_need_not() {
    let experts = [&shard(&[4], &[expert(0)]), &shard(&[4], &[expert(1)])];
    assert_eq!(assemble(&experts, &Selection::shard(&[expert(1)])).unwrap().sources, [1]);
    assert!(matches!(assemble(&experts, &Selection::shard(&[expert(2)])), Err(GeometryError::Incomplete(_))));
    assert!(matches!(assemble(&experts, &Selection::default()), Err(GeometryError::Invalid(_))));

    let copy = |rank| Axis { kind: AxisKind::Dp, ..expert(rank) };
    let copies = [&shard(&[4], &[copy(0)]), &shard(&[4], &[copy(1)])];
    assert_eq!(assemble(&copies, &Selection::default()).unwrap().sources, [0]);
    assert_eq!(assemble(&copies, &Selection::shard(&[copy(1)])).unwrap().sources, [1]);
}

#[test]
fn impossible_descriptions_name_their_fault() {
    let fault = |local: &[u64], axes: &[Axis], full: Option<&[u64]>, offset: Option<&[u64]>| {
        TensorMeta::describe(DType::F32, local, axes, full, offset).unwrap_err().to_string()
    };
    assert!(fault(&[4], &[Axis::tp(2, 2, 0)], None, None).contains("rank must be below"));
    assert!(fault(&[4], &[Axis::tp(0, 2, 1)], None, None).contains("has 1 dimensions"));
    assert!(fault(&[4], &[Axis::tp(0, 2, 0); 2], None, None).contains("twice"));
    assert!(fault(&[4], &[Axis::tp(0, 2, 0)], Some(&[9]), None).contains("has shape [5], not [4]"));
    assert!(fault(&[4], &[], Some(&[9]), Some(&[6])).contains("outside"));
    assert!(fault(&[1; 33], &[], None, None).contains("limit is 32"));
    assert!(fault(&[0, u64::MAX], &[], None, None).contains("larger than any memory"));
    assert!(Layout::strided(DType::F32, &[3, 2], &[0, 4]).unwrap().may_overlap());
}

#[test]
fn hundreds_of_shards_are_joined_like_a_few() {
    let rows: Vec<_> = (0..300).map(|rank| shard(&[600, 4], &[Axis::tp(rank, 300, 0)])).collect();
    let mut shards = Vec::from_iter(&rows);
    let middle = Selection::slices(&[Slice { start: Some(21), stop: Some(-21) }]);
    assert_eq!(assemble(&shards, &middle).unwrap().sources, Vec::from_iter(10..290));
    // The volume is still right.
    shards[100] = &rows[101];
    assert!(matches!(assemble(&shards, &middle), Err(GeometryError::Incomplete(_))));
    shards.push(&rows[100]);
    assert_eq!(assemble(&shards, &middle).unwrap().sources.len(), 280);
}
