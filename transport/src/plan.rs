//! Plans whose every copy is known to lie inside the caller's memory.

use std::{collections::BTreeMap, marker::PhantomData, ops::Range};

use shardwell_tensor::{Dim, StridedCopy};

use crate::{Memory, Place, TransferError};

/// Borrowed ranges of one length that are evenly spaced. What lies between them is not borrowed.
#[derive(Debug)]
pub struct Comb<'a, A> {
    first: Memory<'a, A>,
    count: u64,
    stride: i64,
}

impl<'a, A> From<Memory<'a, A>> for Comb<'a, A> {
    fn from(first: Memory<'a, A>) -> Self {
        Self { first, count: 1, stride: 0 }
    }
}

impl<'a, A> Comb<'a, A> {
    /// Adds a range if it continues the pattern.
    pub fn extend(&mut self, next: &Memory<'a, A>) -> bool {
        let distance = i128::from(next.start) - i128::from(self.first.start);
        let stride = if self.count == 1 { distance as i64 } else { self.stride };
        let fits = (next.len, next.place) == (self.first.len, self.first.place)
            && distance == i128::from(stride) * i128::from(self.count);
        if fits {
            (self.count, self.stride) = (self.count + 1, stride);
        }
        fits
    }
}

/// A copy whose memory side holds absolute addresses.
#[derive(Debug, Clone)]
pub(crate) struct Step {
    pub copy: StridedCopy,
    pub place: Place,
}

/// Strided copies between object offsets and borrowed memory. Every data call becomes one.
#[derive(Debug)]
pub struct Plan<'a, A> {
    /// None is empty, and each lies inside memory borrowed for `'a`.
    steps: Vec<Step>,
    /// These three sum the steps up, since a batch of KV blocks has too many to walk for each question.
    len: u64,
    object_end: u64,
    is_mixed: bool,
    borrow: PhantomData<(&'a [u8], A)>,
}

impl<A> Default for Plan<'_, A> {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl<'a, A> Plan<'a, A> {
    pub(crate) const EMPTY: Self =
        Self { steps: Vec::new(), len: 0, object_end: 0, is_mixed: false, borrow: PhantomData };

    pub(crate) fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The steps, in runs that have one place.
    pub(crate) fn by_place(&self) -> impl Iterator<Item = &[Step]> {
        let (whole, mixed) = self.steps.split_at(if self.is_mixed { 0 } else { self.steps.len() });
        mixed.chunk_by(|a, b| a.place == b.place).chain(Some(whole).filter(|steps| !steps.is_empty()))
    }

    /// The step must be part of another plan for memory that is borrowed as long.
    #[inline]
    pub(crate) fn push_step(&mut self, step: Step) {
        self.len = self.len.saturating_add(step.copy.len());
        self.object_end = self.object_end.max(step.copy.object_end());
        self.is_mixed |= self.steps.first().is_some_and(|first| first.place != step.place);
        self.steps.push(step);
    }

    /// Adds a copy whose memory side counts from the start of `memory`.
    pub fn push(&mut self, memory: &Memory<'a, A>, copy: StridedCopy) -> Result<(), TransferError> {
        self.push_repeated(memory, copy, None)
    }

    fn push_repeated(
        &mut self,
        memory: &Memory<'a, A>,
        mut copy: StridedCopy,
        outer: Option<Dim>,
    ) -> Result<(), TransferError> {
        if copy.is_empty() {
            return Ok(());
        }
        let inside =
            |bounds: Range<u64>| bounds.end <= memory.len && memory.start.checked_add(bounds.end).is_some();
        if !copy.memory_bounds().is_some_and(inside) {
            return Err(TransferError::OutOfBounds);
        }
        copy.memory += memory.start;
        if let Some(outer) = outer {
            copy.dims.insert(0, outer);
        }
        self.push_step(Step { copy, place: memory.place });
        Ok(())
    }

    /// Adds a copy for each of a comb's ranges. In the object the first is moved by `shift`, and each further one
    /// by another `stride`.
    pub fn push_comb(
        &mut self,
        comb: &Comb<'a, A>,
        shift: u64,
        stride: u64,
        copy: &StridedCopy,
    ) -> Result<(), TransferError> {
        let outer = (comb.count > 1).then_some(Dim {
            count: comb.count,
            object_stride: stride,
            memory_stride: comb.stride,
        });
        self.push_repeated(&comb.first, StridedCopy { object: copy.object + shift, ..copy.clone() }, outer)
    }

    /// Pairs the object's bytes in `range` with `pieces`, in order, until either runs out.
    pub fn push_pieces(
        &mut self,
        pieces: &[Memory<'a, A>],
        mut range: Range<u64>,
    ) -> Result<(), TransferError> {
        self.steps.reserve(pieces.len());
        for piece in pieces {
            let len = piece.len.min(range.end.saturating_sub(range.start));
            if piece.start.checked_add(len).is_none() {
                return Err(TransferError::OutOfBounds);
            }
            if len > 0 {
                self.push_step(Step {
                    copy: StridedCopy::contiguous(range.start, piece.start, len),
                    place: piece.place,
                });
            }
            range.start += len;
        }
        Ok(())
    }

    /// The part that touches the object's bytes in `range`, moved to start at offset `to`.
    pub fn placed(&self, range: Range<u64>, to: u64) -> Placed<'_, 'a, A> {
        // Most objects are one extent, which starts at 0 and takes every step.
        Placed(match range.start == 0 && self.object_end <= range.end {
            true => Part::Whole(self, to),
            false => Part::Clipped(self.clipped(range, to)),
        })
    }

    fn clipped(&self, range: Range<u64>, to: u64) -> Self {
        let mut clipped = Self::EMPTY;
        clipped.steps.reserve(if range.start == 0 { self.steps.len() } else { 0 });
        for Step { copy, place } in &self.steps {
            let mut add = |mut copy: StridedCopy| {
                copy.object = copy.object - range.start + to;
                clipped.push_step(Step { copy, place: *place });
            };
            if range.start <= copy.object && copy.object_end() <= range.end {
                add(copy.clone());
            } else if copy.object < range.end && range.start < copy.object_end() {
                copy.clip(range.clone(), &mut add);
            }
        }
        clipped
    }

    /// The plan between the same memory and a buffer that holds its payload without gaps.
    pub(crate) fn packed(&self) -> Self {
        let mut packed = Self::EMPTY;
        for Step { copy, place } in &self.steps {
            packed.push_step(Step { copy: copy.packed(packed.len), place: *place });
        }
        packed
    }

    /// Bytes that the plan moves.
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }
}

/// A plan, or a part of one, whose object offsets are moved to where an extent lies.
#[derive(Debug)]
pub struct Placed<'p, 'a, A>(Part<'p, 'a, A>);

#[derive(Debug)]
enum Part<'p, 'a, A> {
    /// With what is still to be added to its object offsets.
    Whole(&'p Plan<'a, A>, u64),
    Clipped(Plan<'a, A>),
}

impl<'p, 'a, A> From<&'p Plan<'a, A>> for Placed<'p, 'a, A> {
    fn from(plan: &'p Plan<'a, A>) -> Self {
        Self(Part::Whole(plan, 0))
    }
}

impl<'a, A> Placed<'_, 'a, A> {
    /// A plan, and what to add to its object offsets.
    pub(crate) fn unshifted(&self) -> (&Plan<'a, A>, u64) {
        match &self.0 {
            Part::Whole(plan, shift) => (plan, *shift),
            Part::Clipped(plan) => (plan, 0),
        }
    }

    /// One past the last object byte touched.
    pub(crate) fn object_end(&self) -> u64 {
        let (plan, shift) = self.unshifted();
        plan.object_end.saturating_add(shift)
    }

    /// A plan of its own, at the cost of copying every step.
    pub fn to_plan(&self) -> Plan<'a, A> {
        let (plan, shift) = self.unshifted();
        plan.clipped(0..u64::MAX, shift)
    }

    pub fn len(&self) -> u64 {
        self.unshifted().0.len
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

/// Copies whose memory has one place.
#[derive(Debug, Default)]
pub(crate) struct Copies<'p> {
    /// Each with what to add to its object offsets.
    runs: Vec<(u64, &'p [Step])>,
    len: u64,
}

impl<'p> Copies<'p> {
    pub fn of(steps: &'p [Step]) -> Self {
        Self { runs: vec![(0, steps)], len: steps.iter().map(|step| step.copy.len()).sum() }
    }

    /// Sorts plans' copies by place, and checks that their objects end by `end`.
    pub fn sorted<A>(
        plans: impl IntoIterator<Item = &'p Placed<'p, 'p, A>>,
        end: u64,
    ) -> Result<BTreeMap<Place, Self>, TransferError>
    where
        A: 'p,
    {
        let mut sorted = BTreeMap::<_, Self>::new();
        for placed in plans {
            if placed.object_end() > end {
                return Err(TransferError::OutOfBounds);
            }
            let (plan, shift) = placed.unshifted();
            for steps in plan.by_place() {
                let copies = sorted.entry(steps[0].place).or_default();
                copies.len += if plan.is_mixed { Self::of(steps).len } else { plan.len };
                copies.runs.push((shift, steps));
            }
        }
        Ok(sorted)
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// The steps of each object, with the address that their object offsets count from.
    pub fn by_object(&self, base: u64) -> impl Iterator<Item = (u64, &'p [Step])> {
        self.runs.iter().map(move |(shift, steps)| (base + shift, *steps))
    }

    /// Each copy, with the address that its object offsets count from, if the segment's count from `base`.
    pub fn at(&self, base: u64) -> impl Iterator<Item = (u64, &'p StridedCopy)> {
        self.by_object(base).flat_map(|(base, steps)| steps.iter().map(move |step| (base, &step.copy)))
    }
}

/// Cuts steps into consecutive groups of at most `bytes` of payload.
pub(crate) fn windows(steps: impl IntoIterator<Item = Step>, bytes: u64) -> Vec<Vec<Step>> {
    let (mut windows, mut room) = (Vec::<Vec<Step>>::new(), 0);
    for Step { copy, place } in steps {
        let mut done = 0;
        while done < copy.len() {
            if room == 0 {
                windows.push(Vec::new());
                room = bytes;
            }
            let (last, len) = (windows.len() - 1, room.min(copy.len() - done));
            copy.slice(done..done + len, &mut |copy| windows[last].push(Step { copy, place }));
            (done, room) = (done + len, room - len);
        }
    }
    windows
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{After, Source};

    /// Each byte's place, object offset and address.
    type Pairs = Vec<(Place, u64, u64)>;

    fn pairs(placed: &Placed<'_, '_, crate::ReadOnly>) -> Pairs {
        let mut pairs = Pairs::new();
        for (place, copies) in Copies::sorted([placed], u64::MAX).unwrap() {
            let before = pairs.len() as u64;
            for (base, copy) in copies.at(0) {
                pairs.extend((0..copy.run).map(|at| (place, base + copy.object + at, copy.memory + at)));
            }
            assert_eq!(copies.len(), pairs.len() as u64 - before);
        }
        pairs.sort_unstable_by_key(|(_, object, _)| *object);
        pairs
    }

    #[test]
    fn a_placed_plan_pairs_the_same_bytes_further_on() {
        for seed in 0..300 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let (mut pieces, mut model) = (Vec::new(), Pairs::new());
            for number in 0..rng.u64(1..6) {
                let gpu = Place::Cuda { ordinal: 0, after: After::Device };
                let (start, len, place) =
                    (1000 * number, rng.u64(..9), if rng.u8(..4) == 0 { gpu } else { Place::Host });
                model.extend(
                    (0..len).zip(model.len() as u64..).map(|(at, object)| (place, object, start + at)),
                );
                // SAFETY: the plan is never run.
                pieces.push(unsafe { Source::from_raw(start, len, place) });
            }
            let mut plan = Plan::default();
            plan.push_pieces(&pieces, 0..u64::MAX).unwrap();
            let range = if rng.bool() { 0..50 } else { rng.u64(..10)..rng.u64(10..50) };
            model.retain(|(_, object, _)| range.contains(object));
            model.iter_mut().for_each(|(_, object, _)| *object = *object - range.start + 7000);

            let placed = plan.placed(range, 7000);
            assert_eq!(pairs(&placed), model, "seed {seed}");
            assert_eq!(pairs(&Placed::from(&placed.to_plan())), model, "seed {seed}");
            if let Some((_, last, _)) = model.last() {
                assert!(
                    Copies::sorted([&placed], *last).is_err() && Copies::sorted([&placed], last + 1).is_ok()
                );
            }
        }
    }
}
