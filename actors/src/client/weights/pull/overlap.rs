//! Orders the targets of one pull that share memory, such as tied parameters, so that the last one counts.

use shardwell_tensor::Layout;

/// Of a run of targets whose ranges touch, at most this many are compared in pairs. More are filled one after another.
const MOST_COMPARED: usize = 1024;

/// The bytes that a target covers.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Footprint {
    start: u64,
    /// Bytes without a gap.
    run: u64,
    /// Strides and counts, from the smallest stride up.
    dims: Vec<(u64, u64)>,
}

impl Footprint {
    /// The layout's elements must not share memory with each other.
    pub fn of(first_element: u64, layout: &Layout) -> Self {
        let mut dims: Vec<_> = layout
            .strides()
            .iter()
            .map(|stride| stride.unsigned_abs())
            .zip(layout.shape().iter().copied())
            .collect();
        dims.retain(|(_, count)| *count > 1);
        dims.sort_unstable();
        let mut run = layout.dtype().size();
        while let Some((_, count)) = dims.first().filter(|(stride, _)| *stride == run) {
            run *= count;
            dims.remove(0);
        }
        Self { start: first_element.wrapping_sub(layout.reach().0), run, dims }
    }

    fn end(&self) -> u64 {
        self.start.saturating_add(self.len_below(u64::MAX))
    }

    /// The span of the dimensions whose strides are below this one.
    fn len_below(&self, stride: u64) -> u64 {
        let inner = self.dims.iter().filter(|(inner, _)| *inner < stride);
        self.run + inner.map(|(stride, count)| stride * (count - 1)).sum::<u64>()
    }

    /// False is certain. Columns of one matrix are told apart by their addresses modulo a stride.
    fn may_touch(&self, other: &Self) -> bool {
        let is_apart_modulo = |stride: u64| {
            let repeats = |(outer, _): &(u64, u64)| *outer < stride || outer % stride == 0;
            let gap = (other.start % stride + stride - self.start % stride) % stride;
            self.dims.iter().chain(&other.dims).all(repeats)
                && self.len_below(stride) <= gap
                && gap + other.len_below(stride) <= stride
        };
        self.start < other.end()
            && other.start < self.end()
            && !self.dims.iter().chain(&other.dims).any(|(stride, _)| is_apart_modulo(*stride))
    }
}

/// The round in which to fill each target, or `None` if a later one covers the same bytes. Targets of one round share none.
pub(super) fn rounds(targets: &[Footprint]) -> Vec<Option<usize>> {
    let mut by_address: Vec<_> = (0..targets.len()).collect();
    by_address.sort_unstable_by_key(|position| (&targets[*position], std::cmp::Reverse(*position)));
    by_address.dedup_by_key(|position| &targets[*position]);
    let (mut rounds, mut end) = (vec![None; targets.len()], 0);
    let touching = by_address.chunk_by_mut(|earlier, later| {
        end = end.max(targets[*earlier].end());
        targets[*later].start < end
    });
    for run in touching {
        run.sort_unstable();
        for (done, position) in run.iter().enumerate() {
            let touched =
                run[..done].iter().filter(|earlier| targets[**earlier].may_touch(&targets[*position]));
            let after_touched =
                || touched.filter_map(|earlier| rounds[*earlier]).max().map_or(0, |round| round + 1);
            rounds[*position] = Some(if done < MOST_COMPARED { after_touched() } else { done });
        }
    }
    rounds
}

#[cfg(test)]
mod tests {
    use shardwell_tensor::DType;

    use super::*;

    /// A box of a 4 x 6 x 5 array of bytes that starts at `base`, with its addresses.
    fn random_box(random: &mut fastrand::Rng, base: u64) -> (Footprint, Vec<u64>) {
        let mut dims = [(4, 30), (6, 5), (5, 1)].map(|(extent, stride)| {
            let start = random.u64(..extent);
            (start, random.u64(1..=extent - start), stride)
        });
        random.shuffle(&mut dims);
        let addresses = dims.iter().fold(vec![base], |outer, (start, count, stride)| {
            outer
                .iter()
                .flat_map(|at| (*start..start + count).map(move |index| at + index * stride))
                .collect()
        });
        let layout =
            Layout::strided(DType::U8, &dims.map(|dim| dim.1), &dims.map(|dim| dim.2 as i64)).unwrap();
        (Footprint::of(addresses[0], &layout), addresses)
    }

    #[test]
    fn filling_by_rounds_leaves_what_filling_in_order_would() {
        for seed in 0..2000 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let (footprints, addresses): (Vec<_>, Vec<_>) = (0..6)
                .map(|_| {
                    let base = [0, 0, 0, 7, 100][random.usize(..5)];
                    random_box(random, base)
                })
                .unzip();
            let (rounds, mut in_order, mut by_rounds) = (rounds(&footprints), [None; 256], [None; 256]);
            for (position, address) in
                (0..6).flat_map(|at| addresses[at].iter().map(move |byte| (at, *byte as usize)))
            {
                in_order[address] = Some(position);
                let Some(round) = rounds[position] else { continue };
                assert!(by_rounds[address].is_none_or(|(earlier, _)| earlier != round), "seed {seed}");
                by_rounds[address] = by_rounds[address].max(Some((round, position)));
            }
            assert_eq!(in_order, by_rounds.map(|last| last.map(|(_, position)| position)), "seed {seed}");
        }
    }

    #[test]
    fn columns_of_one_matrix_take_one_round() {
        let column = Layout::strided(DType::F32, &[100, 8], &[96, 4]).unwrap();
        assert_eq!(rounds(&[0, 32, 64].map(|start| Footprint::of(1000 + start, &column))), [Some(0); 3]);
    }
}
