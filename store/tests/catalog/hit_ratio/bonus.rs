//! The rule to beat: LRU in which a key that has been reused counts as younger.

use super::workloads::Requests;

#[derive(Debug, Clone, Copy)]
pub struct Bonus {
    /// By how many accesses, as a multiple of the capacity.
    pub size: f64,
    /// Whether a key that comes back after its eviction counts as reused. The memory for that has no limit.
    pub remembers: bool,
}

impl Bonus {
    /// From LRU itself to a bonus that never runs out.
    pub fn all() -> impl Iterator<Item = Self> {
        let sizes = [0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 1e6];
        sizes.into_iter().flat_map(|size| [false, true].map(|remembers| Self { size, remembers }))
    }

    /// It keeps a node's headroom, and cuts a chain from its tail, as the store does.
    pub fn hit_ratio(self, requests: &Requests, capacity: u64) -> f64 {
        let (blocks, capacity) = (*requests.iter().flatten().max().unwrap() as usize + 1, capacity as usize);
        let (mut ranks, mut seen, mut stored) = (vec![None; blocks], vec![false; blocks], Vec::new());
        let (mut hits, mut now) = (0, 0);
        for request in requests {
            hits += request.iter().take_while(|block| ranks[**block as usize].is_some()).count();
            now += request.len();
            let mut new = Vec::new();
            for (position, block) in request.iter().map(|block| *block as usize).enumerate() {
                let is_reused = ranks[block].is_some() || (self.remembers && seen[block]);
                let bonus = if is_reused { (self.size * capacity as f64) as usize } else { 0 };
                new.extend(ranks[block].replace(now - position + bonus).is_none().then_some(block));
                seen[block] = true;
            }
            if stored.len() + new.len() > capacity - capacity / 100 {
                let excess = (stored.len() + new.len() + capacity / 50 - capacity).min(stored.len());
                stored.select_nth_unstable_by_key(excess - 1, |block: &usize| ranks[*block]);
                stored.drain(..excess).for_each(|block| ranks[block] = None);
            }
            stored.append(&mut new);
        }
        hits as f64 / now as f64
    }
}
