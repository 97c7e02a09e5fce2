//! Cuts tensors into pieces that fit in memory.

use shardwell::Region;

/// Bytes in memory at a time.
pub const PIECE_BYTES: u64 = 64 << 20;

/// Cuts a row-major tensor into consecutive boxes of at most `limit` bytes.
pub fn pieces(shape: &[u64], element_bytes: u64, limit: u64) -> impl Iterator<Item = Region> {
    let inner = move |dim: usize| {
        shape[dim..].iter().fold(element_bytes, |bytes, extent| bytes.saturating_mul(*extent))
    };
    // The outermost dimension along which one step is small enough.
    let cut = (0..shape.len()).find(|dim| inner(dim + 1) <= limit).filter(|_| inner(0) > limit);
    let (steps, extent) = cut.map_or((1, 1), |dim| (limit / inner(dim + 1), shape[dim]));
    let outer: u64 = shape[..cut.unwrap_or(0)].iter().product();
    (0..outer)
        .flat_map(move |index| (0..extent).step_by(steps as usize).map(move |start| (index, start)))
        .map(move |(mut index, start)| {
            let mut region = Region::whole(shape);
            if let Some(cut) = cut {
                (region.offset[cut], region.shape[cut]) = (start, steps.min(extent - start));
                for dim in (0..cut).rev() {
                    (region.offset[dim], region.shape[dim], index) =
                        (index % shape[dim], 1, index / shape[dim]);
                }
            }
            region
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_small_and_follow_each_other() {
        for shape in [&[][..], &[7], &[0, 9], &[3, 4, 5], &[1, 2, 30]] {
            for limit in [2, 6, 10, 45, 1000] {
                let mut next = 0;
                for piece in pieces(shape, 2, limit) {
                    let first = piece
                        .offset
                        .iter()
                        .zip(shape)
                        .fold(0, |first, (start, extent)| first * extent + start);
                    assert!(
                        first == next && piece.volume() * 2 <= limit && piece.fits(shape),
                        "{shape:?} {limit}"
                    );
                    next += piece.volume();
                }
                assert_eq!(next, shape.iter().product::<u64>());
            }
        }
    }
}
