//! A checksum of tensors' bytes that threads and GPUs can compute in any order. It detects change, not forgery.
//!
//! Versions store its values, so it is a stored format. `compute.cu` has the same function.

/// The checksum of bytes that begin at an 8-byte word of a longer run. Those of a run's parts add up, wrapping, to its own.
pub fn digest(bytes: &[u8], first_word: u64) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let mut last = [0; 8];
    last[..rest.len()].copy_from_slice(rest);
    let term = |(word, position): (&[u8; 8], u64)| mix(u64::from_le_bytes(*word), position);
    let of_rest = if rest.is_empty() { 0 } else { term((&last, first_word + words.len() as u64)) };
    words.iter().zip(first_word..).map(term).fold(of_rest, u64::wrapping_add)
}

/// SplitMix64's output function. It is a bijection, so a change of one word always shows.
fn mix(word: u64, position: u64) -> u64 {
    let mixed = word.wrapping_add((position + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_add_up_and_any_change_shows() {
        // The first output of SplitMix64 from seed 0.
        assert_eq!(digest(&[0; 8], 0), 0xe220_a839_7b1d_cdaf);
        let random = &mut fastrand::Rng::with_seed(0);
        for len in 17..200 {
            let mut bytes: Vec<u8> = (0..len).map(|_| random.u8(..)).collect();
            let (whole, word) = (digest(&bytes, 0), random.usize(..=len / 8));
            let (front, back) = bytes.split_at(8 * word);
            assert_eq!(digest(front, 0).wrapping_add(digest(back, word as u64)), whole);
            let swapped = [&bytes[8..16], &bytes[..8], &bytes[16..]].concat();
            bytes[random.usize(..len)] ^= 1 << random.u8(..8);
            assert!(digest(&bytes, 0) != whole && digest(&swapped, 0) != whole);
        }
    }
}
