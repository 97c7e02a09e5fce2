//! Whether a set of boxes makes up a whole tensor.

use std::collections::BTreeMap;

use crate::{GeometryError, Region, invalid, region::volume};

/// The check's cost doubles with each.
const MAX_SPLIT_DIMS: usize = 8;

/// Checks that distinct boxes within a tensor hold each of its elements exactly once.
///
/// Comparing every pair would take too long for thousands of ranks. Instead each box counts +1 and -1 at its
/// corners, alternately: the sums equal those of the whole exactly when the boxes tile it.
pub fn check_tiling(shape: &[u64], boxes: &[&Region]) -> Result<(), GeometryError> {
    let (held, total) = (boxes.iter().map(|part| part.volume()).fold(0, u64::saturating_add), volume(shape));
    if held < total {
        return Err(GeometryError::Incomplete(format!("its shards hold {held} of its {total} elements")));
    }
    let (whole, boxes) = (Region::whole(shape), boxes.iter().filter(|part| part.volume() > 0));
    let split: Vec<_> =
        (0..shape.len()).filter(|dim| boxes.clone().any(|part| part.shape[*dim] != shape[*dim])).collect();
    if split.len() > MAX_SPLIT_DIMS {
        return Err(invalid!("it is split along {} dimensions; the limit is {MAX_SPLIT_DIMS}", split.len()));
    }
    let mut sums = BTreeMap::<Vec<u64>, i64>::new();
    for (part, weight) in boxes.map(|part| (*part, 1)).chain((total > 0).then_some((&whole, -1))) {
        for corner in 0..1u32 << split.len() {
            let end = |(bit, dim): (usize, &usize)| {
                part.offset[*dim] + u64::from(corner >> bit & 1) * part.shape[*dim]
            };
            let sign = if corner.count_ones() % 2 == 0 { weight } else { -weight };
            *sums.entry(split.iter().enumerate().map(end).collect()).or_default() += sign;
        }
    }
    if sums.values().all(|sum| *sum == 0) {
        Ok(())
    } else {
        Err(invalid!("its shards overlap without being equal"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_counting_each_element() {
        let mut tilings = 0;
        for seed in 0..3000 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let mut boxes = vec![Region::whole(&[4, 3, 2])];
            for _ in 0..rng.usize(..6) {
                let (mut low, dim) = (boxes.swap_remove(rng.usize(..boxes.len())), rng.usize(..3));
                let (mut high, cut) = (low.clone(), rng.u64(..=low.shape[dim]));
                (low.shape[dim], high.shape[dim]) = (cut, high.shape[dim] - cut);
                // Now and then a part stays behind, which keeps the volume and leaves a gap.
                high.offset[dim] += if rng.u8(..5) > 0 { cut } else { 0 };
                boxes.extend([low, high]);
            }
            let once = (0..24).all(|element| {
                let cell =
                    Region { offset: vec![element / 6, element / 2 % 3, element % 2], shape: vec![1; 3] };
                boxes.iter().filter(|part| part.overlaps(&cell)).count() == 1
            });
            assert_eq!(check_tiling(&[4, 3, 2], &Vec::from_iter(&boxes)).is_ok(), once, "seed {seed}");
            tilings += u32::from(once);
        }
        assert!((100..2900).contains(&tilings));
    }
}
