use fastrand::Rng;

use super::*;
use crate::{Place, plan::Step};

const LIMITS: Limits = Limits {
    submission_bytes: 8 << 20,
    direct_run: 64 << 10,
    direct_rows: 1 << 20,
    max_pitch: 1 << 31,
    has_staging: true,
};

fn steps(copies: impl IntoIterator<Item = StridedCopy>) -> Vec<Step> {
    copies.into_iter().map(|copy| Step { copy, place: Place::Host }).collect()
}

fn schedule(limits: Limits, is_load: bool, steps: &[Step], mut visit: impl FnMut(&Submission)) {
    let mut submit = |submission: &Submission| {
        visit(submission);
        Ok(())
    };
    Scheduler::new(limits, is_load, &mut |_| true, &mut submit).run(0, &Copies::of(steps)).unwrap();
}

fn apply(copies: &[StridedCopy], is_load: bool, object: &mut [u8], memory: &mut [u8]) {
    for copy in copies {
        copy.for_each_run(&mut |at, to| {
            let stored = &mut object[at as usize..][..copy.run as usize];
            let held = &mut memory[to as usize..][..copy.run as usize];
            if is_load { held.copy_from_slice(stored) } else { stored.copy_from_slice(held) }
        });
    }
}

/// Pages of a KV chunk in shuffled blocks: `heads` bytes of each `row`, for some planes and slots.
fn pages(planes: u64, blocks: &[Option<u64>], slots: u64, row: u64, heads: Range<u64>) -> Vec<StridedCopy> {
    let (width, count) = (heads.end - heads.start, blocks.len() as u64);
    let page = |(position, block): (u64, &Option<u64>)| {
        let dims = [
            Dim {
                count: planes,
                object_stride: count * slots * row,
                memory_stride: (count * slots * width) as i64,
            },
            Dim { count: slots, object_stride: row, memory_stride: width as i64 },
        ];
        let (object, memory) = (position * slots * row + heads.start, (*block)? * slots * width);
        Some(StridedCopy { object, memory, run: width, dims: dims[..].into() }.simplified())
    };
    (0..).zip(blocks).filter_map(page).collect()
}

#[test]
fn submissions_move_exactly_the_bytes_of_their_plan() {
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let (planes, count, slots, row) = (rng.u64(1..5), rng.u64(1..6), rng.u64(1..5), rng.u64(1..700));
        let first = rng.u64(..row);
        let heads = if rng.bool() { 0..row } else { first..rng.u64(first + 1..=row) };
        let mut blocks: Vec<_> = (0..count).map(|block| (rng.u8(..8) > 0).then_some(block)).collect();
        rng.shuffle(&mut blocks);
        let len = planes * count * slots * row;
        // An extent's boundary cuts anywhere.
        let (extent, mut copies) = (if rng.bool() { 0..len } else { rng.u64(..len)..len }, Vec::new());
        for page in pages(planes, &blocks, slots, row, heads) {
            page.clip(extent.clone(), &mut |part| copies.push(part));
        }
        let limits = Limits {
            submission_bytes: rng.u64(300..9000),
            direct_run: rng.u64(1..4000),
            direct_rows: rng.u64(1..20_000),
            has_staging: rng.u8(..8) > 0,
            ..LIMITS
        };
        let mut random = |len| Vec::from_iter((0..len).map(|_| rng.u8(..)));
        let (is_load, mut staging) = (seed % 2 == 0, random(limits.submission_bytes));
        let (mut object, mut memory) = (random(len), random(len));
        let (mut expected_object, mut expected_memory) = (object.clone(), memory.clone());
        apply(&copies, is_load, &mut expected_object, &mut expected_memory);

        schedule(limits, is_load, &steps(copies), |Submission { direct, images, scattered, .. }| {
            assert!(
                direct.iter().chain(images).map(StridedCopy::len).sum::<u64>() <= limits.submission_bytes
            );
            assert!(limits.has_staging || scattered.is_empty());
            apply(direct, is_load, &mut object, &mut memory);
            if is_load {
                apply(images, true, &mut object, &mut staging);
            }
            apply(scattered, is_load, &mut staging, &mut memory);
            if !is_load {
                apply(images, false, &mut object, &mut staging);
            }
        });
        assert!(object == expected_object && memory == expected_memory, "seed {seed}");
    }
}

#[test]
fn small_pages_and_shared_heads_need_few_dma_copies_and_no_spare_bytes() {
    let blocks = Vec::from_iter((0..16).rev().map(Some));
    for (heads, most_copies) in [(0..1024, 2), (256..512, 4)] {
        let (plan, mut copies, mut bytes) = (pages(64, &blocks, 16, 1024, heads), 0, 0);
        let wanted: u64 = plan.iter().map(StridedCopy::len).sum();
        schedule(Limits { direct_rows: 2 << 20, ..LIMITS }, true, &steps(plan), |submission| {
            assert!(submission.direct.is_empty());
            copies += submission.images.len();
            bytes += submission.images.iter().map(StridedCopy::len).sum::<u64>();
        });
        assert!(copies <= most_copies && bytes == wanted, "{copies} copies of {bytes} bytes");
    }
}

#[test]
fn large_pages_and_lone_runs_need_no_kernel() {
    let large = pages(32, &[Some(1), Some(0)], 16, 4096, 0..4096);
    for plan in [large, vec![StridedCopy::contiguous(5, 9, 100)]] {
        schedule(LIMITS, false, &steps(plan), |submission| assert!(submission.scattered.is_empty()));
    }
}
